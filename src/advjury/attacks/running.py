"""Running attacks on a batch: in blocks, in the right precision, and within their budgets."""

import dataclasses
from collections.abc import Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from advjury.attacks.finish import finished
from advjury.attacks.graphs import forget_stale
from advjury.attacks.inputs import classes_of
from advjury.attacks.problem import Problem
from advjury.errors import require
from advjury.networks import Classifier
from advjury.networks.precision import Searcher
from advjury.support.arithmetic import arithmetic
from advjury.support.chunks import Chunks
from advjury.support.randomness import Draws, derive_seed, seeded
from advjury.support.runtime import check_images, input_gradients

if TYPE_CHECKING:
    from advjury.attacks.base import Attack

_PASSES_PER_BLOCK = 16  # a search holds its state for so many chunks at a time
# Passes times the bytes that each keeps. Compiling takes a minute, and saves 1 µs for every 4 MB.
_REPAYS_COMPILING = 2.4e14


class Outcome(NamedTuple):
    """An attack's images [N, C, H, W], and which of them [N] met a useless gradient."""

    images: Tensor
    stalled: Tensor


@torch.no_grad()
def predict(classifier: Classifier, x: Tensor) -> Tensor:
    """The logits [N, classes] of any number of images, in float32: what judges an attack."""
    with arithmetic(x.device, tf32=False):
        return Chunks(classifier.pass_size(x)).map(lambda rows: (classifier(x[rows]),), len(x))[0]


def run_stacked(
    arms: Sequence["Attack"],
    classifier: Classifier,
    x: Tensor,
    y: Tensor,
    logits: Tensor | None = None,
    ids: Tensor | None = None,
    trusted: bool = False,
    targets: Tensor | None = None,
    mask: Tensor | None = None,
) -> list[Outcome]:
    """`Attack.run` for one attack, or for several with the same `stack_key` in one search.

    `trusted` images and labels are not checked, which would make the host wait for a GPU.
    `targets` [N] replace those of the attack's setting, and `mask` is shaped like `x`.
    """
    if not trusted:
        check_images(x)
    if len(x) == 0:
        return [Outcome(x.detach().clone(), x.new_zeros(0, dtype=torch.bool)) for _ in arms]
    first, eot = arms[0], arms[0].option("eot") or 1
    if targets is None and "target" in first.options:
        logits = predict(classifier, x) if logits is None else logits
        targets = first.targets_for(x, classes_of(y, logits), logits)
    first._check_aims(targets is not None, mask is not None)
    if (source := first.option("surrogate")) is not None:
        require(isinstance(source, Classifier), "Outside a run, a surrogate must be a module.")
        classifier, logits = source.to(x.device), None
    with input_gradients(x.device), torch.no_grad(), classifier.held(), ExitStack() as stack:
        precision = torch.promote_types(x.dtype, torch.float32)
        clean = x.detach().to(precision, copy=True).contiguous().clamp_(0, 1)
        draws = [Draws.for_images(clean, _draw_labels(arm)) for arm in arms]
        classifier.check(clean, first.needs_gradient, random=eot > 1)
        if eot > 1:
            stack.enter_context(seeded(derive_seed(draws[0].keys.tolist()), x.device))
        searcher = _searcher(arms, classifier, clean)
        size = max(1, classifier.pass_size(clean) // eot)
        clean_logits = (
            _clean_logits(arms, classifier, searcher, clean) if logits is None else logits
        )
        labels = y.clone() if trusted else classes_of(y, clean_logits)
        if source is not None and targets is not None:
            classes_of(targets, clean_logits, "On the surrogate, targets")
        sources = torch.arange(len(x), device=x.device) if ids is None else ids.to(x.device)

        def work(rows: slice) -> tuple[Tensor, ...]:
            block = clean[rows]
            places = torch.arange(len(arms) * len(block), device=x.device)
            problem = Problem(
                classifier=classifier,
                x=torch.cat([block] * len(arms)),
                y=labels[rows].repeat(len(arms)),
                logits=clean_logits[rows].repeat(len(arms), 1),
                ids=sources[rows].repeat(len(arms)),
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
                own = slice(index * len(block), (index + 1) * len(block))
                part = arm._enforce(found[own], block)
                part = finished(arm, problem[own], part) if searcher.rough else part
                images.append(_round_inwards(part, block, x.dtype))
            stalled = problem.stalls > 0
            if problem.mask is not None:  # an empty one leaves no gradient
                stalled &= problem.mask.flatten(1).any(1)
            return *images, *stalled.split(len(block))

        results = Chunks(max(1, _PASSES_PER_BLOCK * size // len(arms))).map(work, len(x))
    return list(map(Outcome, results[: len(arms)], results[len(arms) :]))


def _searcher(arms: Sequence["Attack"], classifier: Classifier, x: Tensor) -> Searcher:
    coarse = all(arm.tolerates_bfloat16 and not arm.uses_own_code for arm in arms)
    searcher = classifier.searcher(x, coarse)
    if not classifier.known_code:
        forget_stale(searcher, x)
    if arms[0].needs_float32:
        return searcher.exact()
    passes = max(classifier.planned_passes, len(x) * sum(arm.passes for arm in arms))
    long = passes * searcher.needs.footprint >= _REPAYS_COMPILING
    return dataclasses.replace(searcher, long=long)


def _draw_labels(arm: "Attack") -> list[tuple[str, Any]]:
    """More restarts begin with the same run, and so never do worse."""
    skipped = {"restarts"} & arm.options.keys()
    return sorted(item for item in arm.describe().items() if item[0] not in skipped)


def _clean_logits(
    arms: Sequence["Attack"], classifier: Classifier, searcher: Searcher, x: Tensor
) -> Tensor:
    """On a GPU a pass in float32 costs as much as eight steps, so only a judgement gets one."""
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
