"""Attacks run a classifier in the fastest precision that a probe finds sound."""

import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from advjury.networks.agreement import FallbackWarning, Network, flaw_of, respond
from advjury.networks.fast_copy import Variant, compiled, in_channels_last
from advjury.networks.model_checks import CUDNN_REFUSES, Habits, copied
from advjury.support.chunks import Evictable, pass_size
from advjury.support.cuda import arithmetic

Precision = Literal["auto", "float32", "tf32", "float16"]

# Leads, as shares of the largest logit, that rounding does not undo. TF32 and float16 keep 10 bits.
_EXACT_CLEARANCE, _FINISH_CLEARANCE, _SEARCH_CLEARANCE = 1e-5, 1e-3, 2e-3
_BFLOAT16_CLEARANCE = 2e-2
_GRADIENT_SCALES = (256.0, 1.0)  # the first keeps small gradients above float16's subnormals


class Needs(NamedTuple):
    """These are the resources that a gradient through a network takes on a GPU."""

    footprint: int = 0
    """Each image takes so many bytes."""
    size: int = 0
    """One pass takes so many images."""
    cudnn: bool = True
    """This is false for recurrent layers, which cuDNN differentiates only in training mode."""


class Search(nn.Module):
    """This maps pixels to logits of float32 or better with no check or lock, so that it compiles."""

    def __init__(
        self, normalize: nn.Module, variant: Variant, habits: Habits, dtype: torch.dtype
    ) -> None:
        super().__init__()
        self.normalize, self.module, self.habits = normalize, variant.module, habits
        self.channels_last, self.dtype, self.autocast = variant.channels_last, dtype, False

    def in_float16(self) -> "Search":
        """Return a copy whose network is in float16. The normalisation stays in float32."""
        twin = cast(Search, copied(self))
        twin.module.half()
        twin.dtype = torch.float16
        return twin

    def in_bfloat16(self) -> "Search":
        """Return a copy whose convolutions and products are in bfloat16, for a CPU."""
        twin = cast(Search, copied(self))
        for layer in twin.module.modules():
            if type(layer) in (nn.Conv2d, nn.Linear):
                layer.bfloat16()  # once, where autocast would convert the weights in every pass
        twin.autocast = True
        return twin

    def forward(self, x: Tensor) -> Tensor:
        with (
            torch.autocast("cpu", torch.bfloat16) if self.autocast else nullcontext(),
            _WideSoftmax() if self.habits.probabilities else nullcontext(),
        ):
            return self.habits.run(self._run, self.normalize(x).to(self.dtype))

    def _run(self, x: Tensor) -> Tensor:
        return in_channels_last(self.module, x) if self.channels_last else self.module(x)


class _WideSoftmax(TorchFunctionMode):
    """This mode takes a softmax over classes in float32, as float16 rounds small values to 0."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function in (F.softmax, torch.softmax, Tensor.softmax) and args and args[0].ndim == 2:
            args = args[0].to(torch.promote_types(args[0].dtype, torch.float32)), *args[1:]
        return function(*args, **kwargs or {})


@dataclass(frozen=True)
class Searcher:
    """A searcher says in which form and precision a search reaches the classifier."""

    precision: str = "float32"
    network: Network | None = None
    """The network is None where the `Classifier` itself has to be called."""
    clearance: float = _EXACT_CLEARANCE
    """The clearance is the lead, as a share of the largest logit, that counts as a success."""
    scale: float = 1.0
    """Gradients are multiplied by this scale on their way back."""
    needs: Needs = field(default_factory=Needs)
    compile: bool = False
    """Compiling was asked for."""
    long: bool = False
    """The run is long enough to repay compiling."""
    recordings: Evictable = field(default_factory=Evictable)
    """The CUDA graphs of its steps, which last as long as this copy at most."""
    failures: set[Any] = field(default_factory=set)
    """These steps could not be recorded or compiled."""
    precise: "Searcher | None" = None
    """This searcher in float32 confirms what a rough one finds."""

    @property
    def rough(self) -> bool:
        """Return whether float32 has to confirm what this searcher finds."""
        return self.precision != "float32"

    def exact(self) -> "Searcher":
        """Return the searcher that works in float32."""
        return self.precise or self

    def arithmetic(self, device: torch.device) -> AbstractContextManager[None]:
        """Return the block in which the search's passes run, backward ones too."""
        return arithmetic(device, self.precision == "tf32", self.needs.cudnn)


def fastest(exact: Searcher, asked: Precision, original: Network, probe: Tensor) -> Searcher:
    """Return `exact` in the precision `asked` for, or else the next that agrees with `original`."""
    if asked == "float32":
        return exact
    # Detectors in TF32 must not undo what float32 confirms.
    precise = Searcher(network=exact.network, needs=exact.needs, clearance=_FINISH_CLEARANCE)
    rough = replace(exact, clearance=_SEARCH_CLEARANCE, precise=precise)
    candidates = [replace(rough, precision="tf32")] if probe.is_cuda else []
    cause = ""
    if asked != "tf32" and isinstance(exact.network, Search):
        half = replace(rough, precision="float16", network=exact.network.in_float16())
        candidates[:0] = [replace(half, scale=scale) for scale in _GRADIENT_SCALES]
    elif asked == "float16":
        cause = "it cannot be copied"
    with exact.arithmetic(probe.device):
        expected = respond(original, probe)
    chosen = exact
    for candidate in candidates:
        with candidate.arithmetic(probe.device):
            network = candidate.network or original
            flaw = flaw_of(network, probe, expected, torch.float16, candidate.scale)
        if not flaw:
            chosen = candidate
            break
        cause = flaw
    if cause and chosen.precision != "float16":
        tried = "TF32" if asked == "tf32" or (asked == "auto" and not exact.network) else "float16"
        message = (
            f"The classifier fails in {tried}: {cause}. Attacks search in {chosen.precision} "
            "instead, which can be slower but needs no action."
        )
        warnings.warn(message, FallbackWarning, stacklevel=2)
    return chosen


def in_bfloat16(exact: Searcher, original: Network, probe: Tensor) -> Searcher:
    """Return a searcher in bfloat16 if that agrees with `original`, and otherwise a plain one.

    Nothing is said of a failure, since float32 is what other CPUs use anyway.
    """
    if not isinstance(exact.network, Search):
        return Searcher()
    network: Network = exact.network.in_bfloat16()
    if flaw_of(network, probe, respond(original, probe), torch.bfloat16):
        return Searcher()
    if exact.compile:
        network = compiled(network, original, probe, torch.bfloat16)
    return Searcher("bfloat16", network, _BFLOAT16_CLEARANCE, precise=Searcher())


def precision_key(precision: str) -> dict[str, str]:
    """Return what the key of stored work takes from its searches' precision: nothing for float32."""
    return {} if precision == "float32" else {"precision": precision}


def measure_needs(model: Network, probe: Tensor) -> Needs:
    """Take one gradient, and count the activations that it keeps."""
    saved_bytes: dict[int, int] = {}

    def count(tensor: Tensor) -> Tensor:
        if tensor.grad_fn is not None:
            saved_bytes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    cudnn = True
    try:
        with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
            respond(model, probe)
    except Exception as error:  # any other fault shows in the pass that meets it
        cudnn = CUDNN_REFUSES not in str(error)
    footprint = sum(saved_bytes.values()) // len(probe)
    return Needs(footprint, pass_size(probe, footprint), cudnn)
