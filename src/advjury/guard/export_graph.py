"""This module traces a guard into one graph of torch's own operators, for batches of any size."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.fx.experimental.proxy_tensor import make_fx

from advjury.guard.guard import Guard
from advjury.support.torch_modes import ROUNDING, per_row

aten = torch.ops.aten
Work = Callable[[Tensor], tuple[Tensor, ...]]
_EXAMPLES = 7  # a batch size that no other side is likely to equal


def verdicts(guard: Guard) -> Work:
    """Return a function from images [N, C, H, W] to `label`, `score` and `rejected`.

    A graph cannot raise, so an image outside [0, 1] is rejected like one that is not finite.
    """

    def work(x: Tensor) -> tuple[Tensor, ...]:
        valid = ((x >= -ROUNDING) & (x <= 1 + ROUNDING)).flatten(1).all(1)
        verdict = guard._verdict(guard._judged(torch.where(per_row(valid, x), x, 0)), valid)
        return verdict.label, verdict.score, verdict.rejected

    return work


def parts(guard: Guard) -> dict[str, Work]:
    """Return the classifier and each detector as functions, to find one that cannot be exported."""

    def scores(name: str) -> Work:
        jury = guard.jury.subset([name])
        if name in guard.jury.scorers:
            return lambda x: (jury(guard.classifier, x)[1][name],)
        return lambda x: (jury.extract(jury.observe(guard.classifier, x))[name],)

    detectors = {f"the detector '{name}'": scores(name) for name in guard.jury.detectors}
    return {"the classifier": lambda x: (guard.classifier(x),)} | detectors


def traced(work: Work, shape: tuple[int, ...], portable: bool) -> ExportedProgram:
    """Trace `work` on CPU images of `shape` (C, H, W); if `portable`, in operators that ONNX has.

    `torch.export` alone would hide the values of fitted sizes, and cannot follow DSS's backward pass.
    """
    x = torch.rand(_EXAMPLES, *shape, generator=torch.Generator().manual_seed(0), device="cpu")
    decompositions: Mapping[Any, Any] = _PORTABLE if portable else {}
    with torch.no_grad():
        work(x)  # settles, on real values, whatever is found out at a first call
        graph = make_fx(
            lambda x: work(x.reshape(-1, *shape)),
            decompositions,
            "symbolic",
            _allow_non_fake_inputs=True,
        )(x)
    graph.graph.eliminate_dead_code()
    graph.recompile()
    program = torch.export.export(_Images(graph), (x,), dynamic_shapes=({0: Dim("batch")},))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds this machine's paths
    return program


def on_the_cpu(guard: Guard) -> Guard:
    """Return `guard` if it is on the CPU, and otherwise a copy of it that is."""
    return guard if guard.natural_scores.is_cpu else copy.deepcopy(guard).cpu()


class _Images(nn.Module):
    """This wrapper gives the graph's input the name `images`."""

    def __init__(self, graph: nn.Module) -> None:
        super().__init__()
        self.guard = graph

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        return self.guard(images.clone(memory_format=torch.contiguous_format))  # as it was traced


def _asinh(x: Tensor) -> Tensor:
    return x.sign() * (x.abs() + (x * x + 1).sqrt()).log()


def _log_sigmoid(x: Tensor) -> tuple[Tensor, Tensor]:
    small = (-x.abs()).exp()
    return x.clamp(max=0) - torch.where(small < 1e-8, small, (1 + small).log()), small


def _kthvalue(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, ...]:
    values, indices = (part.narrow(dim, k - 1, 1) for part in x.topk(k, dim, largest=False))
    return (values, indices) if keepdim else (values.squeeze(dim), indices.squeeze(dim))


def _logsumexp(x: Tensor, dim: list[int], keepdim: bool = False) -> Tensor:
    top = x.amax(dim, keepdim=True)
    total = (x - top).exp().sum(dim, keepdim=True).log() + top
    return total if keepdim else total.squeeze(dim)


def _xlogy(x: Tensor, y: Tensor) -> Tensor:
    return x * torch.where(x == 0, torch.ones_like(y), y).log()


# ONNX Runtime lacks these in float64, or their usual translations overflow.
_PORTABLE = {
    aten.asinh.default: _asinh,
    aten.log_sigmoid_forward.default: _log_sigmoid,
    aten.kthvalue.default: _kthvalue,
    aten.logsumexp.default: _logsumexp,
    aten.xlogy.Tensor: _xlogy,
    aten.hardshrink.default: lambda x, limit=0.5: x * (x.abs() > limit),
    aten.searchsorted.Tensor: lambda table, x: (table < x[..., None]).sum(-1),
}
