"""`Classifier` is the one wrapper around the model under attack."""

import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any, Self, cast, get_args

import torch
from torch import Tensor, nn

from advjury.errors import InputError, require, unknown
from advjury.networks.exported import move_graphs
from advjury.networks.fast_copy import Speedups, Variant, recording
from advjury.networks.logit_range import contrasts
from advjury.networks.model_changes import Original, training_mark
from advjury.networks.model_checks import Habits, plain_tensors
from advjury.networks.model_copies import Borrowed, evaluating, private_copy
from advjury.networks.normalize import Normalize, Statistics
from advjury.networks.precision import (
    Needs,
    Precision,
    Search,
    Searcher,
    fastest,
    in_bfloat16,
    measure_needs,
)
from advjury.support.chunks import pass_size
from advjury.support.cuda import arithmetic, has_bfloat16_instructions, in_tf32
from advjury.support.output_hash import probes, sketch
from advjury.support.storage import fingerprint
from advjury.support.torch_modes import full_precision

# What is known of bare models, with the modules and shapes that they then had.
_EXAMINED: weakref.WeakKeyDictionary[Any, tuple[Any, Speedups]] = weakref.WeakKeyDictionary()


class Classifier(nn.Module):
    """A classifier is a frozen model in evaluation mode that maps pixels in [0, 1] to logits.

    It works on its own copy of `model`, so the original keeps its mode, weights and gradients.
    If the original changes, it is copied again. Passes run on a second copy, with batch norm
    folded and in channels-last memory, wherever its logits and gradients are the same.

    Args:
        model: Maps images [N, C, H, W] to logits or probabilities [N, classes], in any float
            precision. It may change its input. One that is random needs an attack's `eot`, and one
            that lets the images of a batch affect one another cannot be attacked. It may end in a
            softmax, fail on a single image, use activation checkpointing, weight norm or pruning,
            or rule classes out with a logit of minus infinity. A model in half or double precision
            is attacked in that precision, and one that gets hooks later runs without CUDA graphs.
        mean, std: The normalisation that `model` expects, if any.
        compile: Always use `torch.compile`, whose first passes are slow. On a GPU, attacks use it
            unasked where they run long enough to repay that.
        precision: Attacks search in `float16`, `tf32` or `float32`. `auto` is float16 on a GPU. On
            a CPU it is float32 or, with the instructions and for attacks that lose nothing by it,
            bfloat16. Success is judged in float32, as is a call of this module. Images that were
            made in bfloat16 differ between kinds of CPU. A run keeps those that either kind has
            finished, and setting `float32` makes them again.
        live: Copy nothing, which is faster for a model that changes between attacks. Its modes,
            buffers and gradients stay as they were. There is then no folding, float16 or CUDA graph.
    """

    def __init__(
        self,
        model: Callable[[Tensor], Tensor],
        mean: Statistics = None,
        std: Statistics = None,
        compile: bool = False,
        precision: Precision = "auto",
        live: bool = False,
    ) -> None:
        super().__init__()
        if precision not in get_args(Precision):
            raise unknown("precision", precision, get_args(Precision))
        self.precision = precision
        self.gives_logits = False  # if that is known, they are never taken for probabilities
        self.known_code = False  # a registry's architecture, which its weights identify
        self.planned_passes = 0.0  # of a whole run, which may repay compiling where no call does
        require(callable(model), f"The model must be an nn.Module, not {type(model).__name__}.")
        # Weights made under inference mode could never take part in a backward pass.
        with torch.inference_mode(False):
            if isinstance(model, nn.parallel.DistributedDataParallel):
                model = model.module  # its own forward would wait for a backward pass
            self.model: nn.Module
            if live:  # no submodule, so that it enters no checkpoint twice and may hold this itself
                vars(self)["model"] = Borrowed(model)
            else:
                self.model = private_copy(model)
            weight = self._weight()
            self.normalize = Normalize(mean, std, None if weight is None else weight.device)
        self._speedups = Speedups(compile and not live)
        copied = isinstance(model, nn.Module) and not isinstance(self.model, Borrowed)
        self._original = Original(cast(nn.Module, model), self) if copied else Original()
        self.train(False)
        self._original.note(self.model)

    @classmethod
    def of(cls, model: Callable[[Tensor], Tensor]) -> "Classifier":
        """Return `model` wrapped, or as it is if it is a `Classifier` already."""
        return model if isinstance(model, Classifier) else cls(model)

    @classmethod
    def following(cls, model: Callable[[Tensor], Tensor]) -> "Classifier":
        """Return `model` wrapped with `live=True`, so that it is not copied.

        A model is examined once, however often it is passed.
        """
        if isinstance(model, Classifier):
            return model
        classifier = cls(model, live=True)
        if any(t.is_inference() for t in classifier._tensors()):
            return cls(model).fixed()  # only a copy of those can be differentiated
        module_ids = list(map(id, classifier.model.modules()))[1:]
        outline = module_ids, [weight.shape for weight in classifier.model.parameters()]
        with suppress(TypeError):  # not every callable can be a weak key
            if _EXAMINED.get(model, [None])[0] != outline:
                _EXAMINED[model] = outline, classifier._speedups
            classifier._speedups = _EXAMINED[model][1]
        return classifier

    def fixed(self) -> Self:
        """Keep the weights that were copied, whatever becomes of the original."""
        self._original = Original()
        return self

    @property
    def may_change(self) -> bool:
        """Return whether the weights are those of a model that someone else holds."""
        return isinstance(self.model, Borrowed) or self._original.model is not None

    def training_mark(self) -> float | None:
        """Return a number that follows the weights of a model that is being trained, or None."""
        if isinstance(self.model, Borrowed):
            return training_mark(self.model.inner)
        original = self._original.model
        return training_mark(original) if original is not None and original.training else None

    @contextmanager
    def held(self) -> Iterator[None]:
        """Run a block of many passes on the model as it now is.

        A model that was not copied stays in evaluation mode through backward passes, which may
        recompute.
        """
        self._follow(thorough=True)
        with (
            evaluating(self.model) if isinstance(self.model, Borrowed) else self._original.paused()
        ):
            yield

    def _follow(self, thorough: bool = False) -> None:
        """Copy the original again if it has changed."""
        if (model := self._original.model) is None:
            return
        if not self._original.differs(self.model, thorough):
            return
        placed = self.normalize.mean
        with torch.inference_mode(False):
            self.model = private_copy(model, without=self)
            self.train(False)
            if isinstance(self.model, Borrowed):  # it can no longer be copied
                self.fixed()
            else:
                self.model.to(
                    placed.device, None if placed.dtype == torch.float32 else placed.dtype
                )
                move_graphs(self.model, placed.device)
        self._speedups.clear()
        self._original.note(self.model, compare=True)

    def train(self, mode: bool = True) -> Self:
        """Stay in evaluation mode, whatever a parent module asks for."""
        return super().train(False)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        with torch.inference_mode(False):  # a move inside an evaluation hook must keep gradients
            with torch.no_grad():
                stays = all(fn(t) is t for t in itertools.chain(self.parameters(), self.buffers()))
            if not stays:  # each of a run's Trainers moves it to where it already is
                super()._apply(fn, recurse)
                self._speedups.clear()
                move_graphs(self.model, self.normalize.mean.device)
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._speedups.clear()
        super()._load_from_state_dict(*args, **kwargs)

    def forward(self, x: Tensor, *, eager: bool = False) -> Tensor:
        """Return the logits [N, classes], in float32 or better, of images [N, C, H, W].

        A compiled graph allows one backward pass; ask for `eager` to take more.
        """
        self._follow()
        x = self._prepared(x)
        variant = self._variant(x)
        if variant is None:
            return self._logits(self.model, x)
        run = variant.run if eager else self._speedups.compiled(self.model, variant, x)
        return self._logits(run, x)

    def plain(self, x: Tensor) -> Tensor:
        """Return the logits from `self.model` itself, whose submodules' hooks are then called."""
        self._follow()
        return self._logits(self.model, self._prepared(x))

    def with_hidden(self, x: Tensor, layers: Sequence[str]) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the logits and, from the same pass, the outputs of the model's named submodules."""
        self._follow()
        modules = dict(self.model.named_modules())
        for name in layers:
            if name not in modules:
                raise unknown("layer", name, filter(None, modules))
        hidden: dict[str, Tensor] = {}

        def record(name: str, module: nn.Module, inputs: Any, output: Tensor) -> None:
            # A copy, because the next operation may work in place.
            dtype = torch.promote_types(output.dtype, torch.float32)
            hidden[name] = output.to(dtype, copy=True, memory_format=torch.contiguous_format)

        x = self._prepared(x)
        variant = self._variant(x)
        self._needs(x)  # neither probe may be recorded
        self._habits(x)
        fast = variant is not None and variant.faithful.issuperset(layers)
        module, run = (variant.module, variant.run) if variant and fast else (self.model,) * 2
        with recording(module, layers, record):
            logits = self._logits(run, x)
        return logits, {name: output[: x.shape[0]] for name, output in hidden.items()}

    def check(self, x: Tensor, gradients: bool = False, random: bool = False) -> Habits:
        """Refuse a model that cannot be judged on images like `x` [N, C, H, W]. It may be `random`."""
        habits = self._habits(self._prepared(x[:1]))
        habits.check(gradients, random)
        return habits

    def count_classes(self, x: Tensor) -> int:
        """Return the number of logits for images like `x` [N, C, H, W]."""
        return self._speedups.cached("classes", x, lambda probe: self.plain(probe).shape[1])

    def behaviour(self, shape: Sequence[int]) -> list[int]:
        """Return a sketch of the logits and gradients on fixed images of `shape` (C, H, W)."""
        device, weight = self.normalize.mean.device, self._weight()
        step = 1e-3 if weight is None else max(1e-3, 4 * torch.finfo(weight.dtype).eps)

        def read(x: Tensor) -> Tensor:
            return contrasts(self(x, eager=True))

        @torch.enable_grad()
        def gradient() -> Iterable[Tensor]:
            x = probes(shape, device).requires_grad_()
            return torch.autograd.grad(read(x).square().sum(), x)

        def make(_: Tensor) -> list[int]:
            logits = sketch(lambda: [read(probes(shape, device))], device, step)
            return logits + sketch(gradient, device, max(0.1, 20 * step))  # rounding flips ReLUs

        blank = self.normalize.mean.new_zeros(1, *shape)
        self._variant(self._prepared(blank))  # which forgets the answer if the weights changed
        return self._speedups.cached("behaviour", blank, make)

    def pass_size(self, x: Tensor) -> int:
        """Return how many images like `x` [N, C, H, W] should go through at once."""
        return self._needs(self._prepared(x[:1])).size if x.is_cuda else pass_size(x)

    def searcher(self, x: Tensor, tolerates_bfloat16: bool = False) -> Searcher:
        """Return the form in which an attack searches on images like `x` [N, C, H, W]."""
        contrast = self._habits(self._prepared(x[:1])).contrast
        if contrast == 1:
            return self._searcher(x, self.precision, tolerates_bfloat16)
        exact = self._searcher(x, "float32", False)  # fewer bits would hold only the offset
        return replace(exact, clearance=contrast * exact.clearance)

    def _searcher(self, x: Tensor, asked: Precision, tolerates_bfloat16: bool) -> Searcher:
        may_round = tolerates_bfloat16 and asked == "auto"
        use_bfloat16 = may_round and x.is_cpu and has_bfloat16_instructions()
        if not (x.is_cuda or asked == "float16" or use_bfloat16):
            return Searcher()
        prepared = self._prepared(x[:1])
        # A copy would miss what a subclass or a hook adds, and what changes in a borrowed model.
        copyable = type(self).forward is Classifier.forward and not isinstance(self.model, Borrowed)
        hooked = self._forward_hooks or self._forward_pre_hooks
        variant = self._variant(prepared) if copyable and not hooked else None
        habits, needs = self._habits(prepared), self._needs(prepared)

        def make(probe: Tensor) -> Searcher:
            network = None
            if variant and habits.mendable:
                network = Search(self.normalize, variant, habits, prepared.dtype)
            exact = Searcher(network=network, needs=needs, compile=self._speedups.compile)
            if prepared.dtype != torch.float32:  # the model's own precision stands
                return Searcher() if use_bfloat16 else exact
            original = self.plain if network else partial(self, eager=True)
            if use_bfloat16:
                return in_bfloat16(exact, original, probe)
            return fastest(exact, asked, original, probe)

        return self._speedups.cached(("searcher", asked, variant is None), x, make)

    def precisions(self, shape: Sequence[int]) -> list[str]:
        """Return the precision of searches on images (C, H, W), then others whose results will do.

        With `auto`, what one kind of CPU has found stands on any other.
        """
        blank = self.normalize.mean.new_zeros(1, *shape)
        others = ["float32", "bfloat16"] if self.precision == "auto" and blank.is_cpu else []
        return list(dict.fromkeys([self.searcher(blank, True).precision, *others]))

    def fingerprint(self) -> str:
        """Return a hash of the weights and the normalisation."""
        self._follow(thorough=True)
        return fingerprint(plain_tensors(self.model), self.normalize.mean, self.normalize.std)

    def _tensors(self) -> Iterable[Tensor]:
        return itertools.chain(self.model.parameters(), self.model.buffers())

    def _weight(self) -> Tensor | None:
        return next((tensor for tensor in self._tensors() if tensor.is_floating_point()), None)

    def _prepared(self, x: Tensor) -> Tensor:
        weight = self._weight()
        return self.normalize(x).to(x.dtype if weight is None else weight.dtype)

    def _variant(self, x: Tensor) -> Variant | None:
        # What is borrowed can change unseen, so a copy of it could go stale.
        if isinstance(self.model, Borrowed) and not self._speedups.compile:
            return None
        return self._speedups.variant(self.model, x)

    def _habits(self, x: Tensor) -> Habits:
        habits = self._speedups.habits(self.model, x)
        return habits._replace(probabilities=False) if self.gives_logits else habits

    def _needs(self, x: Tensor) -> Needs:
        if not x.is_cuda:
            return Needs()
        return self._speedups.cached("needs", x, partial(measure_needs, self.model))

    def _logits(self, network: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        with full_precision(x.device), arithmetic(x.device, in_tf32(), self._needs(x).cudnn):
            return _checked(self._habits(x).run(network, x))


def _checked(logits: Tensor) -> Tensor:
    if not isinstance(logits, Tensor) or logits.ndim != 2 or logits.shape[1] < 2:
        returned = list(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
        raise InputError(
            f"The model must return logits [N, classes] for two or more classes, not {returned}. "
            "Wrap it in a module that does."
        )
    return logits
