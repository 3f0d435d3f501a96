"""Training the classifier that the attacks will target."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from advjury.attacks import Attack, load_suite
from advjury.attacks.adaptive import Adaptive
from advjury.datamodules.augmentation import augment
from advjury.errors import require
from advjury.lightning_modules.base import Module, Optimizer, Schedule
from advjury.networks import Classifier, build_network
from advjury.networks.architectures import check_architecture
from advjury.networks.classifier import Normalize
from advjury.randomness import derive_seed
from advjury.records import ImageBatch


class ClassifierModule(Module):
    """A bundled architecture, trained with cross-entropy.

    Args:
        architecture: lenet, vgg19, resnet18, resnet50, resnet20, resnet32, resnet44 or resnet56.
        mean: Of the normalisation, for each channel. None by default, as in AGREE.
        std: Likewise.
        shift: Move training images by up to this many pixels.
        flip: Mirror half of the training images.
        attack: Train on attacked images (Madry et al., 2018): one attack as a suite gives it, such
            as `{attack: pgd, eps: 8/255, steps: 7}`. They fade in over the first third of training.
    """

    def __init__(
        self,
        architecture: str = "lenet",
        mean: list[float] | None = None,
        std: list[float] | None = None,
        shift: int = 0,
        flip: bool = False,
        optimizer: Optimizer = "adam",
        lr: float = 1e-3,
        momentum: float = 0.9,
        weight_decay: float = 0.0,
        schedule: Schedule = "cosine",
        attack: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        check_architecture(architecture)
        require(shift >= 0, f"shift must be 0 or more pixels, not {shift}.")
        self.save_hyperparameters(logger=False)
        self.normalize = Normalize(mean, std)
        self._attack = None if attack is None else _one_attack(attack)

    def make_network(self, shape: Sequence[int], classes: int) -> nn.Module:
        return build_network(self.hparams["architecture"], shape, classes)

    def frozen(self, compile: bool = False) -> Classifier:
        """A frozen copy, for attacks and detectors."""
        return Classifier(self.network, self.hparams["mean"], self.hparams["std"], compile=compile)

    def forward(self, x: Tensor) -> Tensor:
        """Logits [N, classes] of images [N, C, H, W] in [0, 1]."""
        return self.network(self.normalize(x))

    def training_step(self, batch: ImageBatch, batch_idx: int) -> Tensor:
        x = augment(batch.images, self.hparams["shift"], self.hparams["flip"])
        if self._attack is not None:
            x = self._attacked(self._attack, x, batch.labels)
        return self.log_loss(F.cross_entropy(self(x), batch.labels), batch)

    def _attacked(self, attack: Attack, x: Tensor, y: Tensor) -> Tensor:
        attack = replace(attack, seed=derive_seed(attack.seed, self.data.seed, self.global_step))
        self.network.eval()  # the attack's passes must not enter batch norm's statistics
        found = attack.run(Classifier(self.forward), x, y).images
        self.network.train()
        return x.lerp(found, min(1, 3 * self.global_step / self.trainer.estimated_stepping_batches))

    def measure(self, batch: ImageBatch) -> dict[str, Tensor]:
        logits = self(batch.images).float()
        loss = F.cross_entropy(logits, batch.labels, reduction="none")
        return {"loss": loss, "accuracy": logits.argmax(1) == batch.labels}

    def predict_step(self, batch: ImageBatch, batch_idx: int) -> dict[str, Tensor]:
        confidence, prediction = self(batch.images).float().softmax(1).max(1)
        return {"label": batch.labels, "prediction": prediction, "confidence": confidence}


def _one_attack(settings: dict[str, Any]) -> Attack:
    (group,) = load_suite({"groups": {"training": {"attack": "pgd"} | settings}}, "attack").groups
    first, *others = group.arms.values()
    require(
        not others and not isinstance(first, Adaptive),
        "attack must be one attack on the classifier alone, such as {attack: pgd, eps: 8/255}.",
    )
    return first
