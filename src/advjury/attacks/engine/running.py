"""This module runs attacks on a batch: in blocks, in the right precision and within their budgets."""

import dataclasses
from collections.abc import Hashable, Sequence
from contextlib import ExitStack
from typing import Any, ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor

from advjury.attacks.engine.confirm_float32 import Confirmable, confirmed
from advjury.attacks.engine.cuda_graphs import forget_stale
from advjury.attacks.engine.inputs import classes_of
from advjury.attacks.engine.problem import Problem
from advjury.errors import require
from advjury.networks import Classifier
from advjury.networks.precision import Searcher
from advjury.support.chunks import Chunks
from advjury.support.cuda import arithmetic
from advjury.support.randomness import Draws, derive_seed, seeded
from advjury.support.torch_modes import check_images, input_gradients

_PASSES_PER_BLOCK = 16  # a search holds its state for so many chunks at a time
# Passes times the bytes that each keeps. Compiling takes a minute, and saves 1 µs for every 4 MB.
_REPAYS_COMPILING = 2.4e14


class Arm(Confirmable, Protocol):
    """Running a search needs this much of an `Attack`, which documents each member."""

    needs_float32: ClassVar[bool]
    needs_gradient: ClassVar[bool]
    tolerates_bfloat16: ClassVar[bool]

    @property
    def target(self) -> int | str | None: ...
    @property
    def eot(self) -> int: ...
    @property
    def surrogate(self) -> Any: ...
    @property
    def passes(self) -> float: ...
    @property
    def reads_logits(self) -> bool: ...
    @property
    def uses_user_code(self) -> bool: ...
    @property
    def draw_labels(self) -> list[tuple[str, Any]]: ...
    @property
    def stack_key(self) -> Hashable: ...
    def targets_for(self, x: Tensor, y: Tensor, logits: Tensor) -> Tensor | None: ...
    def _check_target_and_mask(self, targeted: bool, masked: bool) -> None: ...


class Outcome(NamedTuple):
    """An outcome holds the attacked images [N, C, H, W], and which [N] met a useless gradient."""

    images: Tensor
    stalled: Tensor


@torch.no_grad()
def predict(classifier: Classifier, x: Tensor) -> Tensor:
    """Return the logits [N, classes] of any number of images in float32, which judges attacks."""
    with arithmetic(x.device, tf32=False):
        return Chunks(classifier.pass_size(x)).map(lambda rows: (classifier(x[rows]),), len(x))[0]


def run_stacked(
    arms: Sequence[Arm],
    classifier: Classifier,
    x: Tensor,
    y: Tensor,
    logits: Tensor | None = None,
    ids: Tensor | None = None,
    trusted: bool = False,
    targets: Tensor | None = None,
    mask: Tensor | None = None,
) -> list[Outcome]:
    """Run one attack, or several with the same `stack_key` in one search.

    `trusted` images and labels are not checked, which would make the host wait for a GPU.
    `targets` [N] replace those of the attack's setting, and `mask` is shaped like `x`.
    """
    if not trusted:
        check_images(x)
    if len(x) == 0:
        return [Outcome(x.detach().clone(), x.new_zeros(0, dtype=torch.bool)) for _ in arms]
    first, eot = arms[0], arms[0].eot
    if targets is None and first.target is not None:
        logits = predict(classifier, x) if logits is None else logits
        targets = first.targets_for(x, classes_of(y, logits), logits)
    first._check_target_and_mask(targets is not None, mask is not None)
    if (surrogate := first.surrogate) is not None:
        require(
            isinstance(surrogate, Classifier),
            "Outside `advjury run`, a surrogate must be a module. Load the model, and pass it as "
            "`surrogate=`.",
        )
        classifier, logits = surrogate.to(x.device), None
    with input_gradients(x.device), torch.no_grad(), classifier.held(), ExitStack() as stack:
        dtype = torch.promote_types(x.dtype, torch.float32)
        clean = x.detach().to(dtype, copy=True).contiguous().clamp_(0, 1)
        draws = [Draws.for_images(clean, arm.draw_labels) for arm in arms]
        classifier.check(clean, first.needs_gradient, random=eot > 1)
        if eot > 1:
            stack.enter_context(seeded(derive_seed(draws[0].keys.tolist()), x.device))
        searcher = _searcher(arms, classifier, clean)
        size = max(1, classifier.pass_size(clean) // eot)
        size *= 2 if searcher.precision == "bfloat16" else 1  # the cache holds twice as many
        clean_logits = (
            _clean_logits(arms, classifier, searcher, clean) if logits is None else logits
        )
        labels = y.clone() if trusted else classes_of(y, clean_logits)
        if surrogate is not None and targets is not None:
            classes_of(targets, clean_logits, "On the surrogate, targets")
        source_ids = torch.arange(len(x), device=x.device) if ids is None else ids.to(x.device)

        def work(rows: slice) -> tuple[Tensor, ...]:
            block = clean[rows]
            places = torch.arange(len(arms) * len(block), device=x.device)
            problem = Problem(
                classifier=classifier,
                x=torch.cat([block] * len(arms)),
                y=labels[rows].repeat(len(arms)),
                logits=clean_logits[rows].repeat(len(arms), 1),
                ids=source_ids[rows].repeat(len(arms)),
                draws=Draws(torch.cat([stream.keys[rows] for stream in draws])),
                chunks=Chunks(size),
                stalls=torch.zeros_like(places),
                places=places,
                searcher=searcher,
                targets=None if targets is None else targets[rows].clone(),
                mask=None if mask is None else mask[rows].clone(),
                eot=eot,
            )
            with searcher.arithmetic(x.device):
                found = problem.visible(first.search_stacked(arms, problem))
            images = []
            for index, arm in enumerate(arms):
                arm_rows = slice(index * len(block), (index + 1) * len(block))
                attacked = arm._enforce(found[arm_rows], block)
                if searcher.rough:
                    attacked = confirmed(arm, problem[arm_rows], attacked)
                images.append(_round_inwards(attacked, block, x.dtype))
            stalled = problem.stalls > 0
            if problem.mask is not None:  # an empty one leaves no gradient
                stalled &= problem.mask.flatten(1).any(1)
            return *images, *stalled.split(len(block))

        results = Chunks(max(1, _PASSES_PER_BLOCK * size // len(arms))).map(work, len(x))
    return list(map(Outcome, results[: len(arms)], results[len(arms) :]))


def _searcher(arms: Sequence[Arm], classifier: Classifier, x: Tensor) -> Searcher:
    coarse = all(arm.tolerates_bfloat16 and not arm.uses_user_code for arm in arms)
    searcher = classifier.searcher(x, coarse)
    if not classifier.known_code:
        forget_stale(searcher, x)
    if arms[0].needs_float32:
        return searcher.exact()
    passes = max(classifier.planned_passes, len(x) * sum(arm.passes for arm in arms))
    long = passes * searcher.needs.footprint >= _REPAYS_COMPILING
    return dataclasses.replace(searcher, long=long)


def _clean_logits(
    arms: Sequence[Arm], classifier: Classifier, searcher: Searcher, x: Tensor
) -> Tensor:
    """Return the clean logits, in float32 only for a judgement: on a GPU that costs eight steps."""
    if not any(arm.reads_logits for arm in arms):
        return x.new_zeros(len(x), classifier.count_classes(x))
    if arms[0].seeks_boundary or not searcher.rough:
        return predict(classifier, x)
    network = searcher.network or classifier
    with searcher.arithmetic(x.device):
        return Chunks(classifier.pass_size(x)).map(lambda rows: (network(x[rows]),), len(x))[0]


def _round_inwards(images: Tensor, x: Tensor, dtype: torch.dtype) -> Tensor:
    """Cast to a coarser `dtype` without moving any pixel further from `x`."""
    if images.dtype == dtype:
        return images
    rounded = images.to(dtype)
    further = (rounded - x).abs() > (images - x).abs()
    return torch.where(further, torch.nextafter(rounded, x.to(dtype)), rounded)
