"""The form in which attacks run a classifier: the fastest precision that a probe finds sound."""

import warnings
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from advjury.errors import first_line
from advjury.networks.habits import copied
from advjury.networks.speedups import Network, Variant, in_channels_last
from advjury.support.arithmetic import arithmetic
from advjury.support.chunks import out_of_memory, pass_size

Precision = Literal["auto", "float32", "tf32", "float16"]

# Leads, as shares of the largest logit, that rounding does not undo. Both fast forms keep 10 bits.
_EXACT_CLEARANCE, _FINISH_CLEARANCE, _SEARCH_CLEARANCE = 1e-5, 1e-3, 2e-3
_LOGIT_TOLERANCE, _LEAST_COSINE = 1e-2, 0.9
_GRADIENT_SCALES = (256.0, 1.0)  # the first keeps small gradients above float16's subnormals


class FallbackWarning(UserWarning):
    """A faster way did not work for this model, so a slower one is used."""


class Needs(NamedTuple):
    """What a gradient through a network takes on a GPU."""

    footprint: int = 0
    """Bytes for each image."""
    size: int = 0
    """Images in one pass."""
    cudnn: bool = True
    """False for recurrent layers, which cuDNN differentiates only in training mode."""


class Search(nn.Module):
    """Pixels to logits of float32 or better, with no check or lock, so that it can be compiled."""

    def __init__(self, normalize: nn.Module, variant: Variant, dtype: torch.dtype) -> None:
        super().__init__()
        self.normalize, self.module = normalize, variant.module
        self.channels_last, self.dtype = variant.channels_last, dtype

    def halved(self) -> "Search":
        """A copy whose network is in float16. The normalisation stays in float32."""
        twin = cast(Search, copied(self))
        twin.module.half()
        twin.dtype = torch.float16
        return twin

    def forward(self, x: Tensor) -> Tensor:
        x = self.normalize(x).to(self.dtype)
        logits = in_channels_last(self.module, x) if self.channels_last else self.module(x)
        return logits.to(torch.promote_types(logits.dtype, torch.float32))


@dataclass(frozen=True)
class Searcher:
    """How a search reaches the classifier."""

    precision: str = "float32"
    network: Search | None = None
    """None where the `Classifier` itself has to be called."""
    clearance: float = _EXACT_CLEARANCE
    """The lead, as a share of the largest logit, that counts as a success."""
    scale: float = 1.0
    """Gradients are multiplied by it on their way back."""
    needs: Needs = field(default_factory=Needs)
    compile: bool = False
    """Compiling was asked for."""
    long: bool = False
    """The run is long enough to repay compiling."""
    recordings: dict[Any, Any] = field(default_factory=dict)
    """The CUDA graphs of `attacks.graphs`, which last as long as this copy."""
    precise: "Searcher | None" = None
    """Of a rough one: float32, with a clearance that detectors in TF32 do not undo."""

    @property
    def rough(self) -> bool:
        """Whether float32 has to confirm what it finds."""
        return self.precision != "float32"

    def exact(self) -> "Searcher":
        """The one in float32."""
        return self.precise or self

    def arithmetic(self, device: torch.device) -> AbstractContextManager[None]:
        """The block in which its passes run, backward ones too."""
        return arithmetic(device, self.precision == "tf32", self.needs.cudnn)


def fastest(exact: Searcher, asked: Precision, reference: Network, probe: Tensor) -> Searcher:
    """`exact` in the precision that was `asked` for, or else in the next that agrees with it."""
    if asked == "float32":
        return exact
    precise = replace(exact, clearance=_FINISH_CLEARANCE, compile=False, recordings={})
    rough = replace(exact, clearance=_SEARCH_CLEARANCE, precise=precise)
    candidates = [replace(rough, precision="tf32")] if probe.is_cuda else []
    cause = ""
    if asked != "tf32" and exact.network is not None:
        half = replace(rough, precision="float16", network=exact.network.halved())
        candidates[:0] = [replace(half, scale=scale) for scale in _GRADIENT_SCALES]
    elif asked == "float16":
        cause = "it cannot be copied"
    with exact.arithmetic(probe.device):
        expected = _logits_and_gradient(reference, probe, 1.0)
    chosen = exact
    for candidate in candidates:
        try:
            with candidate.arithmetic(probe.device):
                found = _logits_and_gradient(candidate.network or reference, probe, candidate.scale)
            flaw = disagreement(found, expected)
        except Exception as error:  # a user's model can raise anything
            if out_of_memory(error):
                raise
            flaw = first_line(error)
        if not flaw:
            chosen = candidate
            break
        cause = flaw
    if cause and chosen.precision != "float16":
        tried = "TF32" if asked == "tf32" or (asked == "auto" and not exact.network) else "float16"
        message = f"The classifier fails in {tried}: {cause}. Attacks search in {chosen.precision}."
        warnings.warn(message, FallbackWarning, stacklevel=2)
    return chosen


def disagreement(found: tuple[Tensor, Tensor], expected: tuple[Tensor, Tensor]) -> str:
    """How two pairs of logits and gradients differ by more than 10-bit rounding, if they do."""
    if any(
        new.isfinite().sum() < old.isfinite().sum()
        for new, old in zip(found, expected, strict=True)
    ):
        return "it overflows"
    (logits, gradient), (right_logits, right_gradient) = (
        [tensor.double().nan_to_num(0, 0, 0).flatten(1) for tensor in pair]
        for pair in (found, expected)
    )
    if (logits - right_logits).abs().max() > _LOGIT_TOLERANCE * right_logits.abs().max():
        return "its logits differ"
    cosines = F.cosine_similarity(gradient, right_gradient, eps=1e-100)
    aligned = cosines.where(right_gradient.any(1), 1).median() >= _LEAST_COSINE
    return "" if aligned else "its gradients differ"


@torch.enable_grad()
def _logits_and_gradient(network: Network, probe: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    x = probe.clone().requires_grad_()
    logits = network(x.clone())
    if not logits.requires_grad:
        return logits, torch.zeros_like(x)
    gap = scale * (logits[:, 0] - logits[:, 1]).sum()
    return logits.detach(), torch.autograd.grad(gap, x, materialize_grads=True)[0]


def measure_needs(model: Network, probe: Tensor) -> Needs:
    """Take one gradient, and count the activations that it keeps."""
    kept: dict[int, int] = {}

    def count(tensor: Tensor) -> Tensor:
        if tensor.grad_fn is not None:
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    cudnn = True
    try:
        with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
            _logits_and_gradient(model, probe, 1.0)
    except Exception as error:  # any other fault shows in the pass that meets it
        cudnn = "cudnn RNN" not in str(error)
    footprint = sum(kept.values()) // len(probe)
    return Needs(footprint, pass_size(probe, footprint), cudnn)
