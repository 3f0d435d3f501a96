"""Making a classifier from a registry's name, from a user's own code or from an exported file."""

import copy
import importlib
import importlib.util
import inspect
import pkgutil
import re
import sys
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from advjury.errors import InputError, require, unknown
from advjury.networks.architectures import build_network
from advjury.networks.classifier import Classifier, _Borrowed
from advjury.networks.outputs import Adapter, Holder, Outputs
from advjury.storage import fingerprint


@dataclass(frozen=True)
class ModelSpec:
    """How to make a classifier, apart from its weights, in plain JSON values.

    Args:
        architecture: A bundled name, `torchvision:NAME` or `timm:NAME`; None for a user's own.
        shape: (C, H, W) of its images.
        outputs: What the network returns.
        output_key: Where those are in a tuple, mapping or object.
        single_output: One number for each image stands for class 1 of 2.
        code: A hash of a user's own code or exported file.
    """

    architecture: str | None
    shape: Sequence[int]
    classes: int
    mean: list[float] | None = None
    std: list[float] | None = None
    outputs: Outputs = "logits"
    output_key: int | str | None = None
    single_output: bool = False
    code: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", tuple(self.shape))  # JSON gives it back as a list

    def network(self) -> nn.Module:
        """The untrained network. Nothing is downloaded, and only registries are asked."""
        if self.architecture is None:
            raise InputError(
                "This classifier is your own code or a torch.export file, which is never loaded "
                "unasked. Pass it as `model=`, or with --model."
            )
        width = 1 if self.single_output else self.classes
        library, _, name = self.architecture.rpartition(":")
        if library == "timm":
            return _timm_network(name, self.shape, width)
        if library == "torchvision":
            return _torchvision_network(name, self.shape, width)
        return build_network(self.architecture, self.shape, width)

    def classifier(self, network: nn.Module, compile: bool = False) -> Classifier:
        """A frozen copy of `network` that takes pixels in [0, 1] and returns logits."""
        adapter = Adapter(self.outputs, self.output_key, self.single_output)
        model = adapter.around(unwrapped(network))
        if self.code is None and adapter == Adapter():
            return Classifier(model, self.mean, self.std, compile=compile)
        classifier = _OwnClassifier(model, self.mean, self.std, compile=compile)
        classifier.beyond_weights = fingerprint(self.code, vars(adapter))
        return classifier

    def weights(self, classifier: Classifier) -> dict[str, Tensor]:
        """The state dict that `network()`, or the user's own class, loads."""
        model: Any = classifier.model
        while isinstance(model, _Borrowed | Holder):
            model = model.inner
        return dict(model.state_dict()) if isinstance(model, nn.Module) else {}


class _OwnClassifier(Classifier):
    """One whose code or output settings can change while its weights stay the same."""

    beyond_weights: str

    def fingerprint(self) -> str:
        return fingerprint(super().fingerprint(), self.beyond_weights)


def unwrapped(network: nn.Module) -> nn.Module:
    """The network inside `torch.compile` and the parallel wrappers, ready for any batch size."""
    if isinstance(network, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(network.module)
    if hasattr(network, "_orig_mod"):
        return unwrapped(network.get_submodule("_orig_mod"))
    # `ExportedProgram.module()` replaces `train` by a refusal.
    if isinstance(network, torch.fx.GraphModule) and "train" in vars(network):
        return _FixedBatches(network)
    if isinstance(network, torch.jit.ScriptModule):
        with torch.no_grad():  # or its copy's weights would stay tied to it by autograd
            network = copy.deepcopy(network)
        for weight in network.parameters():
            weight.requires_grad_(False)
    return network


def import_timm() -> Any:
    """The optional library."""
    try:
        return importlib.import_module("timm")
    except ImportError:
        raise InputError("timm models need timm. Run `pip install timm`.") from None


def timm_config(name: str) -> Any:
    """The registry's entry for `ARCHITECTURE` or `ARCHITECTURE.TAG`."""
    timm = import_timm()
    if not re.fullmatch(r"[\w.-]+", name) or not timm.is_model(name):
        raise _unknown_model("timm", name, timm.list_models())
    try:
        return timm.models.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    except RuntimeError:
        tagged = timm.list_pretrained(f"{name.partition('.')[0]}.*")
        raise _unknown_model("timm", name, tagged) from None


def torchvision_weights(name: str) -> Any:
    """The registry's entry for `ARCHITECTURE` or `ARCHITECTURE.WEIGHTS`."""
    from torchvision import models  # slow to import

    architecture, _, tag = name.partition(".")
    if architecture not in models.list_models(models):
        raise _unknown_model("torchvision", architecture, models.list_models(models))
    known = models.get_model_weights(architecture).__members__
    if (tag.upper() or "DEFAULT") not in known:
        raise unknown(f"weights of {architecture}", tag, known)
    return known[tag.upper() or "DEFAULT"]


def _unknown_model(library: str, name: str, known: list[str]) -> InputError:
    error = unknown(f"{library} model", name, known)
    if len(str(error)) < 200:
        return error
    return InputError(f"Unknown {library} model '{name}'. See its `list_models()`.")


def _timm_network(name: str, shape: Sequence[int], classes: int) -> nn.Module:
    size = {"img_size": tuple(shape[1:])} if timm_config(name).fixed_input_size else {}
    return import_timm().create_model(name, num_classes=classes, in_chans=shape[0], **size)


def _torchvision_network(name: str, shape: Sequence[int], classes: int) -> nn.Module:
    from torchvision.models import get_model

    torchvision_weights(name)
    architecture, _, tag = name.partition(".")
    options: dict[str, Any] = {"image_size": shape[1]} if architecture.startswith("vit_") else {}
    if architecture in ("googlenet", "inception_v3"):
        options = {"init_weights": False}
        if tag:  # as torchvision builds them around its own weights
            options |= {"transform_input": True, "aux_logits": architecture == "inception_v3"}
    return get_model(architecture, num_classes=classes, **options)


def own_network(path_or_import: str, init_args: Mapping[str, Any] | None = None) -> nn.Module:
    """A `.pt2` file's network, or the one that an import path names or makes."""
    if path_or_import.lower().endswith(".pt2"):
        require(not init_args, "A torch.export file takes no `init_args`. Leave them out.")
        return _exported(Path(path_or_import).expanduser())
    return make_imported(path_or_import, nn.Module, init_args)


def make_imported(path: str, kind: type, init_args: Mapping[str, Any] | None = None) -> Any:
    """The `kind` that `pkg.mod.Name`, `pkg.mod:Name` or `file.py:Name` is, or returns if called."""
    found, arguments = _imported(path), dict(init_args or {})
    if callable(found) and not isinstance(found, kind):
        try:
            inspect.signature(found).bind(**arguments)
        except TypeError as error:
            remedy = "Give `init_args`" if kind is nn.Module else "Give it defaults"
            raise InputError(
                f"Cannot call '{path}': {error}. {remedy}, or name a function without arguments."
            ) from None
        found = found(**arguments)
    require(
        isinstance(found, kind),
        f"'{path}' gives a {type(found).__name__}. Name a {kind.__name__}, or what makes one.",
    )
    return found


def _imported(path: str) -> Any:
    file, _, name = path.rpartition(":")
    require(
        file.endswith(".py") or re.fullmatch(r"[\w.]+[.:][\w.]+(?<!\.py)", path),
        f"'{path}' is no import path. Write module.Name or file.py:Name.",
    )
    home = Path(file).expanduser().resolve() if file.endswith(".py") else None
    # These stay, for imports that the code makes later. At the end, they shadow nothing.
    folders = [Path.cwd(), home.parent] if home else [Path.cwd()]
    sys.path += [str(folder) for folder in dict.fromkeys(folders) if str(folder) not in sys.path]
    importlib.invalidate_caches()
    try:
        if home is not None:
            require(home.is_file(), f"There is no file '{file}'. Check the path.")
            spec = importlib.util.spec_from_file_location(f"advjury_own_{home.stem}", home)
            assert spec is not None
            sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
            exec(compile(home.read_bytes(), home, "exec"), vars(module))
            return getattr(module, name)
        return pkgutil.resolve_name(path if file else _with_colon(path))
    except (ImportError, AttributeError, SyntaxError) as error:
        raise InputError(f"Cannot import '{path}': {error}. Check the name and code.") from None


def _with_colon(path: str) -> str:
    """Without the colon, a module's own failed import would be reported as a missing name."""
    return ":".join(path.rsplit(".", 1))


def _exported(path: Path) -> nn.Module:
    require(path.is_file(), f"There is no file '{path}'. Check the path.")
    unreadable = f"'{path}' is no torch.export file that this torch can read. Export it again."
    require(zipfile.is_zipfile(path), unreadable)
    from torch.export.passes import move_to_device_pass

    try:
        program = move_to_device_pass(torch.export.load(path), "cpu")
    except Exception:  # the reader raises errors of many kinds
        raise InputError(unreadable) from None
    whole = _FixedBatches(program.module())
    generator = torch.Generator().manual_seed(0)
    probe = torch.rand(whole.size + 1, *whole.example_shape, generator=generator, device="cpu")
    try:
        # This form has the original's layers, and most graphs work on any batch size.
        network: Any = torch.export.unflatten(program)
        network.check_input_constraints = False
        with torch.no_grad():
            for x in (probe, probe[:1]):
                torch.testing.assert_close(network(x), whole(x), rtol=1e-3, atol=1e-4)
    except Exception:
        return whole
    for module in network.modules():  # a deep copy warns of the fake tensors in there
        for node in module.graph.nodes if hasattr(module, "graph") else ():
            node.meta.pop("val", None)
    network.exported_shape = whole.exported_shape
    return network


def _trains(node: torch.fx.Node) -> bool:
    """Whether this is dropout or batch norm in training mode."""
    if not re.search("dropout|batch_norm", str(node.target)) or not hasattr(node.target, "_schema"):
        return False
    names = (argument.name for argument in node.target._schema.arguments)
    given = dict(zip(names, node.args, strict=False)) | node.kwargs
    return bool((given.get("train") and given.get("p")) or given.get("training"))


class _FixedBatches(nn.Module):
    """Runs an exported graph on batches of the one size that it takes."""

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
