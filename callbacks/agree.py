"""AGREE and MEAD at every validation."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, nn
from torchmetrics.functional.classification import binary_auroc

from advjury.attacks import load_suite
from advjury.detectors.aggregation import Solver, agree, agree_log_odds
from advjury.detectors.jury import Jury
from advjury.distributed import ranks
from advjury.errors import require, unknown
from advjury.evaluation.metrics import Classes, detection
from advjury.evaluation.results import mean_known
from advjury.networks import Classifier
from advjury.support.batches import AttackedBatch
from advjury.support.chunks import by_version
from advjury.support.image_ids import Numbering
from advjury.support.torch_modes import full_precision
from advjury.tables import FeatureTable

_NO_DETECTORS = (
    "AgreeCallback needs the module to have `detector_probabilities(images)` or "
    "`detector_log_odds(images)`, which returns {name: tensor [N]}."
)


class AgreeCallback(Callback):
    """Aggregates a module's detectors and logs MEAD's metrics, at validation and at test.

    The module offers its detectors through `detector_probabilities(images)` or, to avoid ties near
    0 and 1, `detector_log_odds(images)`. Either returns `{name: tensor [N]}`. A module with a fitted
    `jury` and its `classifier` needs neither: all its members, fusions and aggregates are judged.

    For each detector and for `agree` it logs `val/<group>/<detector>/auroc` and `.../fpr95`, and
    their means over the groups as `val/<detector>/auroc` and `.../fpr95`.

    Args:
        attacks: A suite. Needed only where the batches are plain `(images, labels)` and do not
            come from an `AttackedDataModule`.
        classifier: What `attacks` target. By default the module itself, as it is at that moment.
        solver: `slsqp` aggregates with SciPy, as a slow reference.
    """

    def __init__(
        self,
        attacks: Any = None,
        classifier: nn.Module | None = None,
        solver: Solver = "closed-form",
    ) -> None:
        if solver not in ("closed-form", "slsqp"):
            raise unknown("solver", solver, ("closed-form", "slsqp"))
        self.suite = None if attacks is None else load_suite(attacks, "attacks")
        self.classifier, self.solver = classifier, solver
        self._rows = ranks.GroupedRows()
        self.means: dict[str, float] = {}
        """The latest means over the groups, as `DETECTOR/METRIC`."""
        self._numbered = Numbering()
        self._target: Classifier | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        offers = ("jury", "detector_log_odds", "detector_probabilities")
        require(any(hasattr(pl_module, name) for name in offers), _NO_DETECTORS)

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        for attacked in self._attacked(trainer, pl_module, batch, dataloader_idx):
            if scores := self._scores(pl_module, attacked):
                columns = {f"scores/{name}": values for name, values in scores.items()}
                masks = {"fooled": attacked.fooled, "correct": attacked.correct}
                # Plain loaders each number their images from 0.
                ids = attacked.ids + (0 if attacked is batch else dataloader_idx << 40)
                self._rows[attacked.group].add(ids, columns | masks)

    on_test_batch_end = on_validation_batch_end

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        prefix = "test" if trainer.testing else "val"
        attacker = getattr(getattr(trainer, "datamodule", None), "attacker", None)
        attacker = attacker or getattr(pl_module, "_attacker", None)
        suite = self.suite or (attacker and attacker.suite)
        values, by_detector = {}, defaultdict(list)
        for group, rows in self._rows.join().items():
            keep = rows["correct"] | (suite is None or suite.keep_misclassified)
            for name in (k.removeprefix("scores/") for k in rows if k.startswith("scores/")):
                classes = Classes.of(rows[f"scores/{name}"], rows["fooled"], keep)
                values[f"{group}/attack_success"] = float(classes.is_positive.float().mean())
                for metric, value in _judge(*classes.flat).items():
                    values[f"{group}/{name}/{metric}"] = value
                    by_detector[f"{name}/{metric}"].append(value)
        self.means = {name: mean_known(each) for name, each in by_detector.items()}
        self._rows.clear()
        self._numbered, self._target = Numbering(), None
        for name, value in (values | self.means).items():
            shown = name == "agree/auroc"
            pl_module.log(f"{prefix}/{name}", value, prog_bar=shown, sync_dist=True)

    on_test_epoch_end = on_validation_epoch_end

    def _scores(self, module: Any, batch: AttackedBatch | FeatureTable) -> dict[str, Tensor]:
        """Return each detector's scores [N, 1 + A + M]."""
        if isinstance(batch, FeatureTable):
            return module.jury.score(batch.values)
        versions = batch.images[:, None], batch.variants, batch.noisy
        if isinstance(getattr(module, "jury", None), Jury):
            return module.jury.score(module.jury.features(module.classifier, *versions))
        scores = by_version(partial(_log_odds, module), *versions)
        return scores and scores | {"agree": self._aggregate(torch.stack([*scores.values()], -1))}

    def _aggregate(self, log_odds: Tensor) -> Tensor:
        if self.solver == "slsqp":
            return agree(log_odds.sigmoid(), "slsqp").clamp(0, 1).logit()
        return agree_log_odds(log_odds)

    def _attacked(self, trainer: Trainer, module: Any, batch: Any, loader: int) -> Iterable[Any]:
        if isinstance(batch, AttackedBatch | FeatureTable):
            require(
                self.suite is None,
                "These batches are already attacked. Leave `attacks` out of AgreeCallback.",
            )
            return [batch]
        batch = self._numbered(trainer, batch, loader)
        if self.suite is None:
            require(
                hasattr(module, "attacked"),
                "AgreeCallback needs attacked images. Use an AttackedDataModule, or give the "
                "callback a suite of attacks, as in `attacks='mead'`.",
            )
            return module.attacked(batch)
        if self._target is None:
            # The module's bound method is not copied, and validation has it in evaluation mode.
            given = module.forward if self.classifier is None else self.classifier
            self._target = Classifier.of(given).to(module.device)
        target, noise = self._target, self.suite.protocol == "dss"
        return (group.attack(target, batch, noise=noise) for group in self.suite.groups)


def _log_odds(module: Any, images: Tensor) -> dict[str, Tensor]:
    direct = hasattr(module, "detector_log_odds")
    with full_precision(images.device):
        offered = (module.detector_log_odds if direct else module.detector_probabilities)(images)
    require(isinstance(offered, Mapping), _NO_DETECTORS)
    require(
        "agree" not in offered,
        "The name `agree` is reserved for the combined score. Give your detector another name.",
    )
    members = {}
    for name, values in offered.items():
        require(
            isinstance(values, Tensor) and values.numel() == len(images),
            f"Detector '{name}' must return a tensor with one value for each image.",
        )
        values = values.detach().double().flatten()
        members[name] = values if direct else values.logit()
        require(
            not members[name].isnan().any(),
            f"Detector '{name}' returned NaN{'' if direct else ' or a value outside [0, 1]'}. "
            "Probabilities go in `detector_probabilities`, log-odds in `detector_log_odds`.",
        )
    return members


def _judge(negatives: Tensor, positives: Tensor) -> dict[str, float]:
    if len(negatives) == 0 or len(positives) == 0:  # torchmetrics would say 0
        return {"auroc": math.nan, "fpr95": math.nan}
    # torchmetrics squashes scores outside [0, 1] into ties, so it is given their ranks.
    distinct, places = torch.cat([negatives, positives]).unique(return_inverse=True)
    is_positive = torch.arange(len(places), device=places.device) >= len(negatives)
    auroc = binary_auroc(places.double() / len(distinct), is_positive.long())
    return {"auroc": float(auroc), "fpr95": detection(negatives, positives).fpr95}
