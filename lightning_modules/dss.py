"""DSS as a LightningModule: features over the epoch, logistic regression at its end."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from advjury.detectors import DSS
from advjury.detectors.jury import Jury
from advjury.distributed import ranks
from advjury.errors import require
from advjury.evaluation.protocols import example_rows, feature_columns, joined_examples
from advjury.lightning_modules.detector_base import DetectingModule
from advjury.lightning_modules.inpainter import InpainterModule
from advjury.lightning_modules.stored_settings import UNSAVED
from advjury.networks import Inpainter
from advjury.support.storage import fingerprint
from advjury.tables import FeatureTable


class DSSModule(DetectingModule):
    """Runs Algorithm 1 on clean, noisy and attacked images, and fits the head on all ranks' rows.

    One epoch is enough. Give the datamodule `train_split: fit`, so that the head sees images that
    the classifier was not trained on.

    Args:
        inpainter: An `InpainterModule` or its checkpoint. Its weights become part of this module,
            so only fitting needs it.
        loops: How many times pixels are removed and inpainted (n of the paper's Algorithm 1).
        ratio: r, the share of elements disrupted in each loop.
        norms: The norms in which each drift is measured.
        space: Use the distances in `pixel` space, in `logit` space, or `both`.
        c: The inverse regularisation strength of the logistic regression that scores the features.
        classifier: A module, a checkpoint or the settings of `classifier:`. Together with
            `attacks`, it replaces an `AttackedDataModule`.
        attacks: The suite to attack batches with, if the datamodule yields clean images.
    """

    network: DSS

    def __init__(
        self,
        inpainter: Any = None,
        loops: int = 5,
        ratio: float = 0.03,
        norms: Sequence[str | float] = ("1", "2"),
        space: Literal["both", "pixel", "logit"] = "both",
        c: float = 1.0,
        classifier: Any = None,
        attacks: Any = None,
    ) -> None:
        super().__init__(classifier, attacks)
        self.save_hyperparameters(logger=False, ignore=("inpainter", *UNSAVED))
        self.automatic_optimization = False
        self._inpainter: tuple[Any] | None = None  # in a tuple, so that it is no child
        if isinstance(inpainter, str | Path):
            inpainter = InpainterModule.load_from_checkpoint(inpainter)
        if inpainter is not None:
            self._inpainter = (copy.deepcopy(getattr(inpainter, "network", inpainter)),)
        self._rows = ranks.GroupedRows()
        self._collecting = False
        # DDP refuses a module with nothing to train.
        self.anchor = nn.Parameter(torch.zeros(()))

    @classmethod
    def around(cls, detector: DSS, shape: Sequence[int], classes: int) -> Self:
        """Return a module that fits `detector` itself, also from tables that hold its features alone."""
        module = cls()
        module.network, module._inpainter = detector, (detector.inpainter,)
        module._built_for = list(shape), classes
        return module

    def make_network(self, shape: Sequence[int], classes: int) -> nn.Module:
        return DSS(self._inpainter[0] if self._inpainter else Inpainter(shape[0]), **self.hparams)

    def inputs(self) -> dict[str, str]:
        """Return a hash of the inpainter, so that a new one makes a new fit."""
        return {"inpainter": fingerprint([net.state_dict() for net in self._inpainter or ()])}

    def adopt(self, about: dict[str, Any]) -> None:
        super().adopt(about)
        self.network.inpainter = Inpainter(*about["inpainter"]).eval().requires_grad_(False)
        self._inpainter = (self.network.inpainter,)

    def configure_optimizers(self) -> Any:
        return torch.optim.SGD([self.anchor], lr=0)

    def on_train_start(self) -> None:
        super().on_train_start()
        require(self._inpainter, "Fitting DSS needs `inpainter`, a checkpoint of InpainterModule.")

    def training_step(self, batch: Any, batch_idx: int) -> None:
        batch = self.training_batch(batch, batch_idx)
        if isinstance(batch, FeatureTable):
            (features,) = batch.values.values()
            rows = example_rows(features, batch.fooled, batch.harmless)
        else:
            with torch.no_grad():
                found = feature_columns(Jury({"dss": self.network}), self.classifier, batch)
            rows = example_rows(found["values/dss"], batch.fooled, found["harmless"])
            keep = batch.correct | self.attacker.train_suite.keep_misclassified
            rows["counts"] &= keep[:, None]
        self._rows[batch.group].add(batch.ids, rows)
        self._collecting = True
        self.log("train/attack_success", batch.fooled.float().mean(), batch_size=len(batch))
        self.manual_backward(0 * self.anchor)  # a gradient scaler insists on one
        self.optimizers().step()  # type: ignore[union-attr]  # changes nothing, but counts the step

    def on_validation_start(self) -> None:
        self._fit_head()  # validation comes before `on_train_epoch_end`

    def on_train_epoch_end(self) -> None:
        self._fit_head()
        self._rows.clear()

    def _fit_head(self) -> None:
        if self._collecting:
            examples = joined_examples(list(self._rows.join().values()))
            self.network.fit(*(tensor.to(self.device) for tensor in examples))
            self._collecting = False

    def detector_log_odds(self, images: Tensor) -> dict[str, Tensor]:
        if self._trainer is not None and self.trainer.sanity_checking:
            return {}
        features = self.network.features(self.classifier.to(images.device), images)
        return {"dss": self.network.log_odds(features)}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint["advjury"]["inpainter"] = self.network.network_sizes()
        checkpoint["advjury"]["rows"] = self._rows.join() if self._collecting else {}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        for group, rows in checkpoint["advjury"]["rows"].items():
            self._rows[group].add(rows["ids"], rows)
