"""This module judges a guard on images that were attacked anywhere, as `advjury evaluate` does."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, get_args

import torch
from torch import Tensor

from advjury.attacks.rounding import is_8_bit
from advjury.data.stores import UNKNOWN, spread
from advjury.errors import require, unknown
from advjury.evaluation.at_threshold import Operation
from advjury.evaluation.metrics import Classes, auroc_interval, detection, share_interval
from advjury.evaluation.results import Row
from advjury.exchange.attack_folder import TABLE
from advjury.exchange.labels import PREDICTED, clean_labels
from advjury.exchange.pairs import AttackedSet, Pairer, Pairing
from advjury.exchange.victims import Victim
from advjury.guard import Guard
from advjury.reports.terminal import plain_console
from advjury.support.image_sets import ArraySet, ImageSet, names_arrays, open_images, paths_of
from advjury.support.progress import Bar

_SAMPLED = 16


class _Judged(NamedTuple):
    """These are a guard's `predictions` [N] and `scores` [N] of one set."""

    predictions: Tensor
    scores: Tensor


def evaluate(
    guard: Guard | str | Path,
    clean: Any,
    attacked: Any,
    *,
    labels: Any = None,
    pairing: Pairing = "check",
    keep_misclassified: bool = True,
    keep_floats: bool = False,
    batch_size: int = 64,
) -> dict[str, Any]:
    """Return a guard's false alarms, and what it catches of each attacked set and of all together.

    The result is what `advjury evaluate --format json` prints, with NaN for its nulls.

    The shares' 95% intervals are exact, and the AUROC's comes from a bootstrap over source images.
    If a set holds only some of the images, such as the successful attacks, `evaded` is a share of
    those.

    Args:
        guard: A `Guard` or its folder.
        clean: Files and folders, a `.npy`, `.npz` or `.pt` file, an array, or `(images, labels)`.
        attacked: One such set, a list of them, or a mapping from names to them.
        labels: The clean images' labels as an array or a file, or `predicted`. They replace those
            that are stored with clean and with paired images.
        pairing: `check` refuses pairs that the pixels contradict, and `trust` takes any. With
            `none`, the attacked images are taken to come from other sources, and need labels. Under
            attacks as large as L∞ 0.3, the check can miss a few exchanged rows.
        keep_misclassified: Whether clean images that the classifier gets wrong take part.
        keep_floats: Do not round attacked arrays to 8 bits, although the clean images are.
        batch_size: How many images are judged at once.
    """
    if pairing not in get_args(Pairing):
        raise unknown("pairing", pairing, get_args(Pairing))
    require(batch_size >= 1, "The batch size must be at least 1.")
    given = _named_sets(attacked)
    require(given, "There are no attacked images. Name at least one set.")
    naturals = open_images(clean, name="clean", apart_from=[source for _, source in given])
    opened = [open_images(source, True, name, [clean]) for name, source in given]
    for images, (name, _) in zip(opened, given, strict=True):
        images.name = name or images.name
    guard = guard if isinstance(guard, Guard) else Guard.load(guard)
    victim, console = Victim.of_guard(guard), plain_console(stderr=True)
    with console.status("Checking the images"):
        victim.check_shape(naturals)
        known = clean_labels(naturals, victim, labels)
        rounded = not keep_floats and _are_8_bit(naturals)
        pairer = Pairer(victim, naturals, known, pairing, rounded, uses_labels=labels is None)
        sets = [found for images in opened for found in pairer.sets_of(images)]

    everything = [naturals, *(found.images for found in sets)]
    with Bar("evaluate", console, sum(images.count for images in everything)) as bar:
        base, *judged = (_judge(guard, images, rounded, batch_size, bar) for images in everything)
    scoring = _Scoring(base, known.values, guard.threshold, keep_misclassified)
    rows, origin = [], known.origin
    for found, verdicts in zip(sets, judged, strict=True):
        if scoring.borrows_labels(found):
            scoring.check_labels(found, verdicts)
            origin = f"an attacked set's own, or else {known.origin}"
        row = {"name": found.images.name} | scoring.figures([(found, verdicts)])
        row |= {f"l{norm}": found.largest.get(norm, math.nan) for norm in ("inf", "2")}
        changed = rounded and not _are_8_bit(found.images)
        rows.append(row | {"paired": found.sources is not None, "rounded": changed})
    paired = [pair for pair in zip(sets, judged, strict=True) if pair[0].sources is not None]
    together = None
    if len(paired) > 1:
        together = {"name": "together", "sets": [found.images.name for found, _ in paired]}
        together |= scoring.figures(paired)
    rejected = int((base.scores > guard.threshold).sum())
    return {
        "detector": guard.detector,
        "threshold": guard.threshold,
        "false_alarm_rate": guard.false_alarm_rate,
        "clean_images": naturals.count,
        "rejected": rejected,
        **_share("false_alarms", rejected, naturals.count),
        "labels": origin,
        "attacked": rows,
        "together": together,
    }


class _Scoring(NamedTuple):
    """This compares attacked sets with the `clean` images, which have these `labels` [N]."""

    clean: _Judged
    labels: Tensor
    threshold: float
    keep_misclassified: bool

    def borrows_labels(self, found: AttackedSet) -> bool:
        """Return whether a paired set brings labels that its clean images lack."""
        return found.sources is not None and bool(
            (found.labels != self.labels[found.sources]).any()
        )

    def check_labels(self, found: AttackedSet, verdicts: _Judged) -> None:
        """Refuse a paired set's labels if its attack leads to them, by a sign test at about 1%."""
        before = self.clean.predictions[found.sources] == found.labels
        after = verdicts.predictions == found.labels
        gained, lost = int((after & ~before).sum()), int((before & ~after).sum())
        require(
            gained - lost <= 2.5 * math.sqrt(gained + lost),
            f"The labels of '{found.images.name}' look like targets or predictions: the classifier "
            f"gives them to {int(after.sum()):,} attacked images, but to {int(before.sum()):,} clean "
            f"ones. Give the true labels as `--labels FILE`, or use `--labels {PREDICTED}`.",
        )

    def figures(self, sets: list[tuple[AttackedSet, _Judged]]) -> Row:
        """Return MEAD's figures for one unpaired set, or for paired sets that hit the same images."""
        predicted, count = self.clean.predictions, len(self.labels)
        # Unpaired images are sources of their own, which follow the clean ones and give no negatives.
        total = count + sum(found.images.count for found, _ in sets if found.sources is None)
        scores = self.clean.scores.new_zeros(total, 1 + len(sets))
        scores[:count, 0] = self.clean.scores
        fooled = torch.zeros_like(scores[:, 1:], dtype=torch.bool)
        attacked, wrong = torch.zeros_like(fooled[:, 0]), torch.zeros_like(fooled[:, 0])
        wrong[:count] = (self.labels != UNKNOWN) & (self.labels != predicted)
        for place, (found, verdicts) in enumerate(sets):
            rows, labels = torch.arange(count, total, device="cpu"), found.labels
            if found.sources is not None:
                rows = found.sources
                labels = labels.where(labels != UNKNOWN, predicted[rows])
                wrong[rows] = labels != predicted[rows]
            scores[rows, 1 + place], attacked[rows] = verdicts.scores, True
            fooled[rows, place] = verdicts.predictions != labels
        keep = ~wrong | self.keep_misclassified
        classes = Classes.of(scores, fooled, keep)
        classes = classes._replace(negatives=classes.negatives[: int(keep[:count].sum())])
        caught = classes.is_positive & (classes.lowest > self.threshold)
        counts = Operation(
            int(attacked[keep].sum()), int(classes.is_positive.sum()), int(caught.sum())
        )
        metrics, (low, high) = detection(*classes.flat), auroc_interval(*classes)
        return {
            "images": counts.images,
            "fooled": counts.positives,
            **_share("caught", counts.caught, counts.positives),
            "auroc": metrics.auroc,
            "auroc_low": low,
            "auroc_high": high,
            "fpr95": metrics.fpr95,
            "evaded": counts.evaded,
            "misclassified": int((wrong & attacked & keep).sum()),
        }


def _judge(guard: Guard, images: ImageSet, rounded: bool, size: int, bar: Bar) -> _Judged:
    # Small tensors that outlive their batch would keep the allocator from reusing its memory.
    predictions = torch.empty(images.count, dtype=torch.long, device="cpu")
    scores = torch.empty_like(predictions, dtype=torch.float64)
    for start in range(0, images.count, size):
        rows = slice(start, start + size)
        verdict = guard(images.read(range(images.count)[rows], guard.preprocessing, rounded))
        predictions[rows], scores[rows] = verdict.label, verdict.score
        bar.show(bar.done + len(verdict.label))
    return _Judged(predictions, scores)


def _named_sets(attacked: Any) -> list[tuple[str, Any]]:
    """Return the attacked sets with their names, or "" for a path. Loose image files are one set."""
    if isinstance(attacked, Mapping):
        return [(str(name), source) for name, source in attacked.items()]
    if paths := paths_of(attacked):
        paths = [path for path in paths if path.name != TABLE]  # as from `DIR/*`
        loose = [path for path in paths if path.is_file() and not names_arrays(path)]
        whole = dict.fromkeys(paths).keys() - loose
        return [("", path) for path in paths if path in whole] + [("", loose)] * bool(loose)
    sets = attacked if isinstance(attacked, list) else [attacked]
    return [("" if paths_of(s) else f"attacked {n}", s) for n, s in enumerate(sets, 1)]


def _are_8_bit(images: ImageSet) -> bool:
    rows = spread(images.count, _SAMPLED)
    return not isinstance(images, ArraySet) or is_8_bit(images.as_stored(rows))


def _share(name: str, count: int, total: int) -> Row:
    low, high = share_interval(count, total)
    return {name: count / total if total else math.nan, f"{name}_low": low, f"{name}_high": high}
