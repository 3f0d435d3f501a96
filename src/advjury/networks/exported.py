"""This module loads networks that were saved with `torch.export`."""

import re
import zipfile
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.fx.node import map_aggregate
from torch.jit import ScriptModule
from torch.utils._pytree import tree_flatten, tree_unflatten

from advjury.errors import InputError, require
from advjury.networks.plain_exports import plain_copy


def exported_network(path: Path, allow_pickle: bool = False) -> nn.Module:
    """Return the network in a `.pt2` file, on the CPU, for batches of any size.

    Only its graph and tensors are read, unless `allow_pickle` lets the file run its own code.
    """
    require(path.is_file(), f"There is no file '{path}'. Check the path.")
    unreadable = (
        f"'{path}' is not a torch.export file that this version of torch can read. Export it again."
    )
    require(zipfile.is_zipfile(path), unreadable)
    from torch.export.passes import move_to_device_pass

    try:
        program = torch.export.load(path if allow_pickle else plain_copy(path))
        program = move_to_device_pass(program, "cpu")
    except InputError:
        raise
    except Exception:  # the reader raises errors of many kinds
        raise InputError(unreadable) from None
    fixed_batches = FixedBatches(program.module())
    if fixed_batches.is_static and any(map(_is_recurrent, program.graph.nodes)):
        return fixed_batches  # on another size these kernels write out of bounds, and do not raise
    generator = torch.Generator().manual_seed(0)
    shape = fixed_batches.size + 1, *fixed_batches.example_shape
    probe = torch.rand(shape, generator=generator, device="cpu")
    try:
        # This form has the original's layers, and most graphs work on any batch size.
        network: Any = torch.export.unflatten(program)
        network.check_input_constraints = False
        with torch.no_grad():
            for x in (probe, probe[:1]):
                torch.testing.assert_close(network(x), fixed_batches(x), rtol=1e-3, atol=1e-4)
    except Exception:
        return fixed_batches
    for module in network.modules():  # a deep copy warns of the fake tensors in there
        for node in module.graph.nodes if hasattr(module, "graph") else ():
            node.meta.pop("val", None)
    network.exported_shape = fixed_batches.exported_shape
    return network


def move_graphs(network: nn.Module, device: torch.device) -> None:
    """Finish a move to `device`: an exported graph names its device, and holds constants.

    torch's `move_to_device_pass` takes only a whole program, which a module no longer is.
    """

    def moved(value: Any) -> Any:
        named = isinstance(value, torch.device) or (isinstance(value, str) and value == "cpu")
        return device if named else value

    for module in network.modules():
        graph = None if isinstance(module, ScriptModule) else getattr(module, "graph", None)
        if not isinstance(graph, torch.fx.Graph):
            continue
        for node in graph.nodes:
            node.args, node.kwargs = map_aggregate((node.args, node.kwargs), moved)
            if node.op == "get_attr":
                parent, _, name = node.target.rpartition(".")
                owner = vars(module.get_submodule(parent))
                if isinstance(owner.get(name), Tensor):
                    owner[name] = owner[name].to(device)
        for holder in (module, getattr(module, "graph_module", None)):
            if isinstance(holder, torch.fx.GraphModule):
                holder.recompile()


def _is_recurrent(node: torch.fx.Node) -> bool:
    return bool(re.match(r"aten\.\w*(lstm|gru|rnn)", str(node.target)))


def _trains(node: torch.fx.Node) -> bool:
    """Return whether this is dropout or batch norm in training mode."""
    if not re.search("dropout|batch_norm", str(node.target)) or not hasattr(node.target, "_schema"):
        return False
    names = (argument.name for argument in node.target._schema.arguments)
    arguments = dict(zip(names, node.args, strict=False)) | node.kwargs
    return bool((arguments.get("train") and arguments.get("p")) or arguments.get("training"))


class FixedBatches(nn.Module):
    """This wrapper runs an exported graph on batches of the one size that it takes."""

    def __init__(self, graph: torch.fx.GraphModule) -> None:
        super().__init__()
        inputs = [node.meta.get("val") for node in graph.graph.find_nodes(op="placeholder")]
        require(
            [getattr(example, "ndim", 0) for example in inputs] == [4],
            "The exported model must take one input, images [N, C, H, W]. Export it again.",
        )
        require(
            not any(map(_trains, graph.graph.nodes)),
            "The model was exported in training mode. Call `model.eval()`, and export it again.",
        )
        self.graph, sides = graph, inputs[0].shape
        # A dynamic side was exported with some value, which its range is sure to allow.
        self.size, *self.example_shape = (n if type(n) is int else n.node.hint or 2 for n in sides)
        self.is_static = type(sides[0]) is int
        self.exported_shape = self.example_shape if all(type(n) is int for n in sides[1:]) else None

    def train(self, mode: bool = True) -> Self:
        return self  # the graph refuses to change its mode

    def forward(self, x: Tensor) -> Any:
        padded = torch.cat([x, x.new_zeros(-len(x) % self.size, *x.shape[1:])])
        chunks = [tree_flatten(self.graph(chunk)) for chunk in padded.split(self.size)]
        joined = [
            torch.cat(parts)[: len(x)] if getattr(parts[0], "ndim", 0) else parts[0]
            for parts in zip(*(leaves for leaves, _ in chunks), strict=True)
        ]
        return tree_unflatten(joined, chunks[0][1])
