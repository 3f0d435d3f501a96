"""A guard gives a verdict on each image."""

import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from advjury.detectors.attack_target import JuryTarget
from advjury.detectors.jury import Jury
from advjury.detectors.p_values import knots
from advjury.errors import InputError, NonFiniteScoreError, require, unknown
from advjury.evaluation.metrics import conformal_rank, threshold_at
from advjury.evaluation.thresholds import scores_in_turn, worst_version
from advjury.guard import files
from advjury.guard.drift import Drift
from advjury.guard.harmless import Harmless
from advjury.guard.kept_scores import KeptScores
from advjury.networks import Classifier
from advjury.support.batches import ImageBatch
from advjury.support.chunks import Chunks
from advjury.support.devices import check_device, refuse_mps
from advjury.support.image_files import Preprocessing
from advjury.support.torch_modes import check_images, full_precision, per_row
from advjury.tables import FOLDS

_CPU_CHUNK = 64
_TRADED_RATES = (0.01, 0.02, 0.05, 0.1)
_LOGITS, _OBJECTIONS = "/logits", "/objections"  # no detector's name holds a slash


@dataclass(frozen=True)
class Verdict:
    """This is what a guard makes of N images. Each tensor is [N]."""

    label: Tensor
    """This is the classifier's prediction, or -1 for an image that is not finite."""
    score: Tensor
    """A higher score is more suspicious. It is infinite where the image or a score is not finite."""
    rejected: Tensor
    """An image is rejected if its score is above the threshold."""
    members: dict[str, Tensor]
    """Each detector that `score` draws on has its separate score here."""
    objected: dict[str, Tensor]
    """These masks say who rejects the image: each member of a veto, or else the deciding detector."""
    confidence: Tensor
    """This is the classifier's probability of `label`, or 0 where that is -1."""


class Guard(nn.Module):
    """A guard labels images, and rejects those that look adversarial. `Guard.load` opens a saved one.

    Calls are safe from several threads, and under `inference_mode`. A guard always computes in
    float32, ignores casts such as `half()`, and judges fewer images at once when memory runs out.
    An image's score does not depend on its batch.

    Attributes:
        detector: The name of the detector, fusion or aggregate that decides.
        preprocessing: `preprocessing.read(path)` makes an input from an image file.
        class_names: By label: a published model's own, or those of the run's class folders.
        measured: The false alarms that were counted on the test split, at the saved rate.
        harmless: The bundled harmless changes that the threshold allows for.
        kept: Scores of attacks and of the user's own harmless changes, from the run.
    """

    natural_scores: Tensor

    def __init__(
        self, classifier: Classifier, jury: Jury, detector: str, preprocessing: Preprocessing
    ) -> None:
        super().__init__()
        self.classifier, self.jury, self.detector = classifier, jury, detector
        self.preprocessing, self.shape = preprocessing, preprocessing.shape
        self.class_names: dict[int, str] = {}
        self.measured: list[dict[str, Any]] = []
        self.harmless, self.kept = Harmless(), KeptScores.read({})
        self.register_buffer("natural_scores", torch.empty(0, dtype=torch.float64, device="cpu"))
        self._origin: files.Origin | None = None
        self._rate, self._threshold = math.nan, -math.inf

    @classmethod
    def load(
        cls,
        path: str | Path,
        model: Any = None,
        members: Mapping[str, Any] | None = None,
        false_alarm_rate: float | None = None,
        device: str | torch.device = "cpu",
    ) -> "Guard":
        """Open a run's `guard` folder. Nothing that its files name is imported or run.

        A Hugging Face architecture needs a version of `transformers` that names the weights as the
        version that saved them did.

        Args:
            model: Only if the classifier is your own code or a `torch.export` file: the module, its
                class, an import path or the `.pt2` file. The weights come from the guard. A class
                or function gets the run's `init_args`; if it needs others, pass an instance.
            members: Likewise your own detectors, by their names in the experiment.
            false_alarm_rate: Replaces the saved one.
            path: The guard's folder, or its run's.
            device: Where the guard runs, such as `cuda`.
        """
        check_device(device)
        with torch.inference_mode(False):
            stored = files.read(Path(path), model, members or {})
            guard = cls(*stored.parts)
            guard.natural_scores, guard.measured = stored.natural_scores, stored.measured
            guard.class_names, guard._origin = stored.class_names, stored.origin
            guard.harmless, guard.kept = stored.harmless, stored.kept
            rate = stored.origin.rate if false_alarm_rate is None else false_alarm_rate
            guard.false_alarm_rate = rate
            return guard.to(device)

    def save(self, path: str | Path) -> None:
        """Write the guard as a folder that `load` opens. Only an earlier `save`'s folder is replaced."""
        if self._origin is None:
            raise InputError("Only a guard that came from `Guard.load` can be saved.")
        files.save(Path(path), self, self._origin)

    def calibrate(self, x: Tensor | Iterable[Any], false_alarm_rate: float | None = None) -> Drift:
        """Set the threshold from clean images, and say how far they are from the earlier ones.

        The images go through the guard's harmless changes, and a veto's members get their shares of
        the false alarms anew. Changes that were the user's own count with the scores that they had
        in the run. No detector is fitted again, and `measured` is emptied, because its counts were
        for the old threshold. After an error nothing has changed.

        Args:
            x: Images [N, C, H, W] in [0, 1], or batches of them, with or without labels.
            false_alarm_rate: Replaces the present one.
        """
        pair = isinstance(x, tuple | list) and len(x) == 2 and getattr(x[1], "ndim", 0) == 1
        batches = [torch.as_tensor(x)] if isinstance(x, Tensor | np.ndarray) else [x] if pair else x
        labelled = list | tuple | ImageBatch
        parts = [
            self._votes(batch[0] if isinstance(batch, labelled) else batch) for batch in batches
        ]
        require(parts, "There are no images to calibrate on. Pass a batch of clean images.")
        votes = torch.cat(parts).to(self.natural_scores.device)
        faulty = int((~votes.flatten(1).isfinite().all(1)).sum())
        require(
            not faulty,
            f"{faulty} of the images or their scores are not finite. Remove those images.",
        )
        rate = self._rate if false_alarm_rate is None else false_alarm_rate
        conformal_rank(len(votes), rate, "give more images")
        places = torch.arange(len(votes), device=votes.device)
        if (changes := self.kept.changes.to(votes.device)).numel():
            votes = torch.cat([votes, changes[places % len(changes)]], 1)
        old, before = (self.natural_scores, self._threshold), worst_version(self._combined(votes))
        with torch.inference_mode(False):
            scores = before
            if self.voters != [self.detector]:
                members = dict(zip(self.voters, votes.clone().unbind(-1), strict=True))
                for name, versions in members.items():
                    self.jury.detectors[name].natural_ranks = knots(worst_version(versions))
                scores = scores_in_turn(self.jury, members, places % FOLDS)[self.detector]
            self.natural_scores, self.measured = scores.clone(), []
        self.false_alarm_rate = rate
        return Drift.between(*old, before, self._threshold)

    def _votes(self, x: Any) -> Tensor:
        """Return the voters' scores [N, versions, V] of images and of their harmless changes."""
        verdicts = [self(x)]
        if len(x) and verdicts[0].score.isfinite().all():
            x = x.float().clamp(0, 1)
            verdicts += [self(change.apply(x)) for change in self.harmless.changes.values()]
        else:  # `calibrate` refuses these
            verdicts *= 1 + len(self.harmless.changes)
        scores = ({**verdict.members, self.detector: verdict.score} for verdict in verdicts)
        return torch.stack([torch.stack([row[n] for n in self.voters], -1) for row in scores], 1)

    def _combined(self, votes: Tensor) -> Tensor:
        """Return the guard's scores [...] from its voters' [..., V]."""
        if self.voters == [self.detector]:
            return votes[..., 0]
        members = dict(zip(self.voters, votes.unbind(-1), strict=True))
        return self.jury.objections(self.detector, members).amax(-1)

    def trade_off(self) -> list[dict[str, Any]]:
        """Return the share `caught` of each of the run's fitting groups, at several false-alarm rates.

        Each row has a `rate`. Where there are too few calibration images for it, `caught` is None.
        A guard that was fitted on no attacks has no rows.
        """
        device, attacks = self.natural_scores.device, sorted(self.kept.attacks.items())
        lowest = {group: self._combined(votes.to(device)).amin(1) for group, votes in attacks}
        rows = []
        for rate in sorted({*_TRADED_RATES, self._rate}) if lowest else ():
            caught = None
            with suppress(InputError):
                threshold = threshold_at(self.natural_scores, rate)
                caught = {
                    name: float((s > threshold).double().mean()) for name, s in lowest.items()
                }
            rows.append({"rate": rate, "caught": caught})
        return rows

    @property
    def false_alarm_rate(self) -> float:
        """Return the share of natural images that may be rejected. Setting it moves the threshold."""
        return self._rate

    @false_alarm_rate.setter
    def false_alarm_rate(self, rate: float) -> None:
        rate = float(rate)
        self._rate, self._threshold = rate, threshold_at(self.natural_scores, rate)

    @property
    def threshold(self) -> float:
        """Return the score above which an image is rejected."""
        return self._threshold

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Move the guard, but never cast it: its threshold holds only in its own precision."""
        refuse_mps(fn(torch.empty(0, device=self.natural_scores.device)).device)

        def moved(tensor: Tensor) -> Tensor:
            return tensor.to(fn(tensor.new_empty(0)).device)

        return super()._apply(moved, recurse)

    def as_target(self, name: str | None, naturals: Tensor) -> JuryTarget:
        """Return what an adaptive attack needs of the detector `name`, by default the deciding one."""
        if name is None or name == self.detector:
            floor = float(self.natural_scores.min())
            return JuryTarget(self.jury, self.detector, naturals, floor, threshold=self.threshold)
        if name not in self.jury.names:
            raise unknown("detector", name, self.jury.names)
        return JuryTarget(self.jury, name, naturals)

    def forward(self, x: Tensor) -> Verdict:
        """Judge images [N, C, H, W] in [0, 1]. The verdict is on their device."""
        finite = None
        if isinstance(x, Tensor) and x.is_floating_point() and x.ndim == 4:
            finite = x.flatten(1).isfinite().all(1)
            x = torch.where(per_row(finite, x), x.detach(), 0)
        check_images(x)
        assert finite is not None
        refuse_mps(x.device)
        if x.shape[1:] != self.shape:
            raise InputError(
                f"This guard takes images {list(self.shape)}, not {list(x.shape[1:])}. Resize them, "
                "or read files with `guard.preprocessing.read(path)`."
            )
        device = self.natural_scores.device
        # Detectors need an image to work on, so an empty batch borrows one.
        images = x if len(x) else x.new_zeros(1, *self.shape)
        with torch.no_grad(), full_precision(device):
            size = self.classifier.pass_size(images[:1].to(device, torch.float32))
            chunks = Chunks(_CPU_CHUNK if device.type == "cpu" else size)
            outputs = chunks.named(self._judged, images)
        outputs = {name: column[: len(x)].to(x.device) for name, column in outputs.items()}
        return self._verdict(outputs, finite)

    def _verdict(self, outputs: dict[str, Tensor], finite: Tensor) -> Verdict:
        """Return the verdict from `_judged`'s outputs, and the mask [N] of `finite` images."""
        scores = dict(outputs)
        logits, objections = scores.pop(_LOGITS), scores.pop(_OBJECTIONS)
        finite = finite & logits.isfinite().all(1)
        label = torch.where(finite, logits.argmax(1), -1)
        confidence = torch.where(finite, logits.softmax(1).amax(1), 0)
        for name, values in scores.items():
            scores[name] = torch.where(finite & values.isfinite(), values, math.inf)
        valid = torch.stack(list(scores.values())).isfinite().all(0)
        score = torch.where(valid, scores[self.detector], math.inf)
        names = [name for name in self.jury.members_of(self.detector) if name in scores]
        members = {name: scores[name] for name in names or [self.detector]}
        objecting = ~valid[:, None] | (objections > self._threshold)
        objected = dict(zip(self.voters, objecting.unbind(1), strict=True))
        return Verdict(label, score, objecting.any(1), members, objected, confidence)

    @property
    def voters(self) -> list[str]:
        """Return the members of a veto, or else the one detector that decides."""
        aggregates = self.jury.aggregates
        vetoes = self.detector in aggregates and aggregates[self.detector].vetoes
        return self.jury.members_of(self.detector) if vetoes else [self.detector]

    def _judged(self, x: Tensor) -> dict[str, Tensor]:
        """Return scores, logits and objections. A detector's failure on one image spares the rest."""
        x = x.to(self.natural_scores.device, torch.float32).clamp(0, 1).contiguous()
        try:
            logits, scores = self.jury(self.classifier, x)
        except NonFiniteScoreError:
            if len(x) > 1:
                return Chunks(1).named(self._judged, x)
            worst = x.new_full((1,), math.inf, dtype=torch.float64)
            logits, scores = self.classifier(x), dict.fromkeys(self.jury.scorers, worst)
        if self.voters == [self.detector]:
            return scores | {_LOGITS: logits, _OBJECTIONS: scores[self.detector][:, None]}
        return scores | {_LOGITS: logits, _OBJECTIONS: self.jury.objections(self.detector, scores)}
