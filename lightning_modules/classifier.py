"""Training the classifier that the attacks will target."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from advjury.attacks import Attack, load_suite
from advjury.attacks.adaptive import Adaptive
from advjury.attacks.base import run_stacked
from advjury.datamodules.augmentation import augment
from advjury.errors import require
from advjury.lightning_modules.base import Module, Optimizer, Schedule
from advjury.lightning_modules.graphed import Graphed
from advjury.networks import Classifier, build_network
from advjury.networks.architectures import check_architecture
from advjury.networks.classifier import Normalize
from advjury.support.randomness import derive_seed
from advjury.support.records import ImageBatch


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
        # While fitting. In a dict, so that they are no submodules.
        self._helpers: dict[str, Any] = {}

    def make_network(self, shape: Sequence[int], classes: int) -> nn.Module:
        return build_network(self.hparams["architecture"], shape, classes)

    def frozen(self, compile: bool = False) -> Classifier:
        """A frozen copy, for attacks and detectors."""
        return Classifier(self.network, self.hparams["mean"], self.hparams["std"], compile=compile)

    def forward(self, x: Tensor) -> Tensor:
        """Logits [N, classes] of images [N, C, H, W] in [0, 1]."""
        return self.network(self.normalize(x))

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if stage == "fit" and self.trainer.strategy.root_device.type == "cuda":
            self.network.to(memory_format=torch.channels_last)

    def teardown(self, stage: str) -> None:
        self._helpers.clear()
        if stage == "fit":  # as it is when loaded, so that both round alike
            self.network.to(memory_format=torch.contiguous_format)

    def training_step(self, batch: ImageBatch, batch_idx: int) -> Tensor:
        x = augment(batch.images, self.hparams["shift"], self.hparams["flip"])
        if self._attack is not None:
            x = self._attacked(self._attack, x, batch.labels)
        return self.log_loss(F.cross_entropy(self._training_logits(x), batch.labels), batch)

    def _training_logits(self, x: Tensor) -> Tensor:
        if not x.is_cuda or type(self).forward is not ClassifierModule.forward:
            return self(x)
        x, trainer = self.normalize(x).contiguous(memory_format=torch.channels_last), self.trainer
        # DDP's hooks and gradients that accumulate need the passes as they are.
        plain = trainer.world_size == trainer.accumulate_grad_batches == 1
        if not plain:
            return self.network(x)
        return self._helpers.setdefault("graphed", Graphed(self.network))(x)

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        with warnings.catch_warnings():  # the graphs were recorded on another stream, by design
            warnings.filterwarnings("ignore", "The AccumulateGrad node's stream")
            super().backward(loss, *args, **kwargs)

    def _attacked(self, attack: Attack, x: Tensor, y: Tensor) -> Tensor:
        attack = replace(attack, seed=derive_seed(attack.seed, self.data.seed, self.global_step))
        self.network.eval()  # the attack's passes must not enter batch norm's statistics
        if "target" not in self._helpers:
            self._helpers["target"] = Classifier(self.forward)
        found = run_stacked([attack], self._helpers["target"], x, y, trusted=True)[0].images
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
