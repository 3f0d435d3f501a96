"""Training the classifier that the attacks will target."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from advjury.attacks import Attack, load_suite
from advjury.attacks.adaptive import Adaptive
from advjury.attacks.engine.running import run_stacked
from advjury.data.load_model import OWN_MODEL, LoadedModel, ModelConfig, load_with_network
from advjury.data.sources import Sources
from advjury.datamodules import user_loaders
from advjury.datamodules.augmentation import augment
from advjury.datamodules.cache import behaviours
from advjury.errors import require
from advjury.lightning_modules.base import Module, Optimizer, Schedule, grey_sources
from advjury.lightning_modules.layout import prefer_channels_last
from advjury.lightning_modules.stored_settings import UNSAVED
from advjury.networks import ARCHITECTURES, Classifier
from advjury.networks.architectures import check_architecture
from advjury.networks.loading.models import ModelSpec
from advjury.networks.loading.outputs import Adapter, heads
from advjury.networks.loading.saved_settings import saved_arguments, storable
from advjury.networks.normalize import Normalize
from advjury.support.batches import ImageBatch
from advjury.support.imports import import_object
from advjury.support.output_hash import probes
from advjury.support.randomness import derive_seed, seeded

DEFAULT_ARCHITECTURE = "lenet"
_AUXILIARY_WEIGHT = 0.3  # GoogLeNet's (Szegedy et al., 2015)


class Classifying(Module):
    """A module whose `forward` returns logits [N, classes]."""

    def measure(self, batch: ImageBatch) -> dict[str, Tensor]:
        logits = self(batch.images).float()
        loss = F.cross_entropy(logits, batch.labels, reduction="none")
        return {"loss": loss, "accuracy": logits.argmax(1) == batch.labels}

    def predictions(self, batch: ImageBatch) -> dict[str, Tensor]:
        confidence, prediction = self(batch.images).float().softmax(1).max(1)
        return {"label": batch.labels, "prediction": prediction, "confidence": confidence}


class ClassifierModule(Classifying):
    """Any classifier, trained with cross-entropy. Auxiliary heads each add theirs, times 0.3.

    Args:
        architecture: lenet, vgg19, resnet9, resnet18, resnet50, resnet20, resnet32, resnet44 or
            resnet56; or `torchvision:NAME` or `timm:NAME`, which start from their published
            weights. By default that of `checkpoint`, or lenet.
        mean, std: The normalisation, for each channel. None by default, as in AGREE.
        shift: Move training images by up to this many pixels.
        flip: Mirror half of the training images.
        attack: Train on attacked images (Madry et al., 2018): one attack as a suite gives it, such
            as `{attack: pgd, eps: 8/255, steps: 7}`. They fade in over the first third of training.
        model: Instead of `architecture`: an `nn.Module`, which is trained in place, its class, an
            import path or a `.pt2` file. Loading the checkpoint needs it again.
        init_args: The arguments of the class or function that `model` names.
        checkpoint: Weights to start from.
        classes: The number of classes of an `architecture`. Published or given weights for another
            number get a new last layer.
    """

    def __init__(
        self,
        architecture: str | None = None,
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
        model: Any = None,
        init_args: dict[str, Any] | None = None,
        checkpoint: str | None = None,
        classes: int | None = None,
    ) -> None:
        super().__init__()
        self.start = ModelConfig(
            checkpoint, architecture, mean, std, model=model, init_args=init_args
        )
        if not self.start.given and architecture not in (None, OWN_MODEL):
            check_architecture(str(architecture))
        self._classes = classes
        require(shift >= 0, f"shift must be 0 or more pixels, not {shift}.")
        self.save_hyperparameters(logger=False, ignore=UNSAVED)
        self.hparams["architecture"] = architecture or DEFAULT_ARCHITECTURE
        self.normalize = Normalize(mean, std)
        self._attack = None if attack is None else _one_attack(attack)
        # Networks are kept in this dict where they must not be submodules.
        self._helpers: dict[str, Any] = {}

    @property
    def attack_passes(self) -> float:
        """Return how many forward passes it takes to attack a training image."""
        return 0 if self._attack is None else self._attack.passes

    def load_model(self, sources: Sources) -> LoadedModel | None:
        """Load the weights that training starts from, if there are any."""
        if self._model or self._built_for or not self.start.given:
            return self._model
        with seeded(0, torch.device("cpu")):  # a class draws the same weights in every process
            model, network = load_with_network(self.start, sources)
            if (spec := model.spec).architecture and self._classes not in (None, spec.classes):
                spec, trained = replace(spec, classes=self._classes), network.state_dict()
                state = (network := spec.network()).state_dict()
                fitting = {k: v for k, v in trained.items() if v.shape == state[k].shape}
                network.load_state_dict(state | fitting)
        self._model = LoadedModel(spec.classifier(network), spec, model.preferred)
        self._helpers["start"] = network
        self.hparams.update(
            architecture=spec.architecture or OWN_MODEL, mean=spec.mean, std=spec.std
        )
        self.normalize = Normalize(spec.mean, spec.std)
        return self._model

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        if self._model and self._model.spec.init_args:
            checkpoint["advjury"]["init_args"] = storable(self._model.spec.init_args)

    def adopt(self, about: dict[str, Any]) -> None:
        if about.get("init_args") and isinstance(model := self.start.model, str | type):
            factory = import_object(model) if isinstance(model, str) else model
            saved = saved_arguments(factory, {"advjury": about})
            self.start = replace(self.start, init_args=saved | (self.start.init_args or {}))
        super().adopt(about)

    def inputs(self) -> dict[str, Any]:
        if self._model is None:
            return {}
        start, shape = self._model.classifier, self._model.spec.shape
        return {"starting classifier": start.fingerprint(), **behaviours(start, shape)}

    def count_classes(self, loader: Any, x: Tensor) -> int:
        known = self._model.spec.classes if self._model else self._classes
        return known or user_loaders.count_classes(loader)

    def make_network(self, shape: Sequence[int], classes: int) -> nn.Module:
        if self.start.model is not None:  # a checkpoint restores the weights, but holds no code
            self.load_model(grey_sources(shape))
        if self._model is None:
            architecture = self.hparams["architecture"]
            require(
                architecture != OWN_MODEL,
                "This checkpoint holds the weights of your own model, but not its code. Pass the "
                "model as `model=`.",
            )
            return ModelSpec(architecture, shape, self._classes or classes).network()
        network = self._helpers.pop("start").train()
        frozen = not any(weight.requires_grad for weight in network.parameters())
        return network.requires_grad_() if frozen else network

    @property
    def spec(self) -> ModelSpec:
        """Return how the network becomes a classifier."""
        if self._model:
            return self._model.spec
        assert self._built_for is not None
        (shape, classes), given = self._built_for, self.hparams
        return ModelSpec(
            given["architecture"], shape, self._classes or classes, given["mean"], given["std"]
        )

    def frozen(self, compile: bool = False) -> Classifier:
        """Return a frozen copy, for attacks and detectors."""
        return self.spec.classifier(self.network, compile)

    def forward(self, x: Tensor) -> Tensor:
        """Return logits [N, classes] of images [N, C, H, W] in [0, 1]."""
        spec = self.spec
        adapter = Adapter(spec.outputs, spec.output_key, spec.single_output)
        output = self.network(self.normalize(x))
        if spec.output_key is not None:
            return adapter(self, x, output)
        logits, *auxiliary = (adapter(self, x, head) for head in heads(output, spec.classes))
        self._helpers["auxiliary"] = auxiliary
        return logits

    @property
    def _bundled(self) -> bool:
        """Return whether the network is a bundled one, which is written for channels-last memory too."""
        plain = type(self).forward is ClassifierModule.forward
        return plain and self.hparams["architecture"] in ARCHITECTURES

    def setup(self, stage: str) -> None:
        super().setup(stage)
        device = self.trainer.strategy.root_device
        has_matrix_units = device.type == "cuda" or self.trainer.precision == "bf16-mixed"
        if stage == "fit" and self._bundled and has_matrix_units:
            # Already now, since DDP lays its gradients out like the weights that it finds.
            prefer_channels_last(self.network, probes(self.spec.shape, device))

    def teardown(self, stage: str) -> None:
        self._helpers.clear()
        if stage == "fit" and self._bundled:  # as it is when loaded, so that both round alike
            self.network.to(memory_format=torch.contiguous_format)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        batch = self.numbered(batch)
        x = augment(batch.images, self.hparams["shift"], self.hparams["flip"])
        if self._attack is not None:
            x = self._attacked(self._attack, x, batch.labels)
        loss = F.cross_entropy(self(x), batch.labels)
        for logits in self._helpers.pop("auxiliary", ()):
            loss = loss + _AUXILIARY_WEIGHT * F.cross_entropy(logits, batch.labels)
        return self.log_loss(loss, batch)

    def _attacked(self, attack: Attack, x: Tensor, y: Tensor) -> Tensor:
        attack = replace(attack, seed=derive_seed(attack.seed, self.seed, self.global_step))
        if "target" not in self._helpers:
            self._helpers["target"] = Classifier(self.forward)
        found = run_stacked([attack], self._helpers["target"], x, y, trusted=True)[0].images
        return x.lerp(found, min(1, 3 * self.global_step / self.trainer.estimated_stepping_batches))


def _one_attack(settings: dict[str, Any]) -> Attack:
    (group,) = load_suite({"groups": {"training": {"attack": "pgd"} | settings}}, "attack").groups
    first, *others = group.arms.values()
    require(
        not others and not isinstance(first, Adaptive),
        "attack must be one attack that targets no detector, such as {attack: pgd, eps: 8/255}.",
    )
    return first
