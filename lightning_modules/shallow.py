"""Training AGREE's shallow detectors."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from advjury.attacks import Group, Penalised, load_suite
from advjury.attacks.losses import LOSSES
from advjury.detectors import Shallow
from advjury.detectors.attack_target import JuryTarget
from advjury.detectors.jury import Jury
from advjury.detectors.shallow import shallow_network
from advjury.errors import require
from advjury.lightning_modules.base import Optimizer, Schedule
from advjury.lightning_modules.detector_base import DetectingModule
from advjury.lightning_modules.stored_settings import UNSAVED
from advjury.support.batches import LogitBatch
from advjury.support.settings import build, parse_number

# The authors' attack for training: 5 steps of ε/8, from the clean image.
_ATTACK = {"attack": "bim", "eps": 0.125, "steps": 5, "loss": list(LOSSES)}


class ShallowAttacks:
    """What the shallow detectors learn from in a run: the `attack` and `harden` of their section.

    Args:
        attack: Changes to the attack that the detectors learn from, which by default is
            `{attack: bim, eps: 0.125, steps: 5}` with steps of eps/8. It runs once with each of the
            four losses.
        harden: Settings of the `penalised` attack, such as `{alpha: 0.1}`. The detectors are then
            trained a second time, also on that attack against themselves.
    """

    def __init__(self, attack: Any = None, harden: Any = None) -> None:
        require(isinstance(attack, dict | None), "shallow.attack must hold an attack's settings.")
        attack = _ATTACK | (attack or {})
        if attack["attack"] == "fgsm":
            del attack["steps"]
        elif "step_size" not in attack:
            attack["step_size"] = parse_number(attack["eps"], "shallow.attack.eps") / 8
        (self.first,) = load_suite({"groups": {"training": attack}}, "shallow.attack").groups
        losses = {getattr(arm, "loss", None) for arm in self.first.arms.values()}
        require(
            losses >= LOSSES.keys(),
            "shallow.attack needs all four losses (ace, kl, fr and gini), one for each detector. "
            "Leave `loss` out.",
        )
        require(
            isinstance(harden, Mapping | None),
            "shallow.harden must hold settings, such as {alpha: 0.1}.",
        )
        norm, eps = next(iter(self.first.arms.values())).ball
        # For each loss, the paper's adaptive attack on that loss's detector.
        self._adaptive = {
            f"penalised-{loss}": build(
                Penalised,
                {"norm": norm, "eps": eps, **harden},
                "shallow.harden",
                loss=loss,
                against=f"shallow-{loss}",
            )
            for loss in (() if harden is None else LOSSES)
        }
        self.all = replace(self.first, arms={**self.first.arms, **self._adaptive})

    def second(self, module: "ShallowModule", version: str) -> Group | None:
        """With `harden`, return all the attacks, aimed at what `module` has learnt so far."""
        jury = Jury(module.detectors())
        for detector in jury.detectors.values():  # their scores are log-odds already
            detector.calibration = torch.tensor([1.0, 0.0], dtype=torch.float64, device="cpu")
        aimed = {
            name: arm.aimed_at(JuryTarget(jury, str(arm.against), version=version))
            for name, arm in self._adaptive.items()
        }
        return replace(self.first, arms={**self.first.arms, **aimed}) if aimed else None


class ShallowModule(DetectingModule):
    """Four detectors on logits, trained together; each sees only the attacks with its own loss.

    Clean images are the negatives, and the positives are the successful attacks on correctly
    classified images. The two classes weigh the same in each batch; the authors' code weights each
    by the other's count over its own, which over-corrects. The defaults are the paper's (section
    4.1).

    Args:
        width: The width of the two hidden layers.
        classifier: A module, a checkpoint or the settings of `classifier:`. Together with
            `attacks`, it replaces an `AttackedDataModule`.
        attacks: The suite to attack batches with, if the datamodule yields clean images. It needs
            all four losses.
    """

    network: nn.ModuleDict
    curriculum = ShallowAttacks

    def __init__(
        self,
        width: int = 256,
        optimizer: Optimizer = "sgd",
        lr: float = 0.01,
        momentum: float = 0.0,
        weight_decay: float = 5e-4,
        schedule: Schedule = "constant",
        classifier: Any = None,
        attacks: Any = None,
    ) -> None:
        super().__init__(classifier, attacks)
        require(width >= 1, f"width must be at least 1, not {width}.")
        self.save_hyperparameters(logger=False, ignore=UNSAVED)
        self._arms: dict[tuple[str, str], list[int]] = {}

    def make_network(self, shape: Sequence[int], classes: int) -> nn.Module:
        width = self.hparams["width"]
        return nn.ModuleDict({loss: shallow_network(classes, width) for loss in LOSSES})

    def detectors(self) -> dict[str, Shallow]:
        """Return frozen copies of the four detectors, by name."""
        return {
            f"shallow-{loss}": Shallow(copy.deepcopy(net)) for loss, net in self.network.items()
        }

    def setup(self, stage: str) -> None:
        super().setup(stage)
        groups = self.attacker.train_suite.groups
        for loss in LOSSES:
            for group in groups:
                losses = [getattr(arm, "loss", None) for arm in group.arms.values()]
                self._arms[group.name, loss] = [i for i, used in enumerate(losses) if used == loss]
            require(
                stage != "fit" or any(self._arms[group.name, loss] for group in groups),
                f"No training attack has the loss '{loss}'. Set `loss: [ace, kl, fr, gini]` on one "
                "of the attacks.",
            )

    def on_train_start(self) -> None:
        super().on_train_start()
        self.attacker.largest = next(self.network.parameters()).shape[1]

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        batch = self.training_batch(batch, batch_idx)
        losses = self._losses(batch)
        self.log_dict(
            {f"train/{name}/loss": v for name, v in losses.items()}, batch_size=len(batch)
        )
        self.log("train/attack_success", batch.fooled.float().mean(), batch_size=len(batch))
        return self.log_loss(torch.stack(list(losses.values())).sum(), batch)

    def detector_log_odds(self, images: Tensor) -> dict[str, Tensor]:
        """Return each detector's log-odds [N] for images [N, C, H, W]."""
        jury = Jury(self.detectors())
        features = jury.extract(jury.observe(self.classifier.to(images.device), images))
        return {name: column[:, 0] for name, column in features.items()}

    def _losses(self, batch: LogitBatch) -> dict[str, Tensor]:
        """Return balanced binary cross-entropy. Masks keep every weight in the graph, for DDP."""
        losses = {}
        for loss, network in self.network.items():
            arms = self._arms[batch.group, loss]
            fooled, logits = (
                _picked(values, arms) for values in (batch.fooled, batch.variant_logits)
            )
            counts = fooled & batch.correct[:, None]
            missed = F.softplus(-network(logits.float()).float())
            alarms = F.softplus(network(batch.logits.float()).float())
            positives = (missed * counts).sum() / counts.sum().clamp(min=1)
            losses[f"shallow-{loss}"] = (alarms.mean() + positives) / 2
        return losses


def _picked(values: Tensor, arms: Sequence[int]) -> Tensor:
    """Return `values[:, arms]`, without sending the list to a GPU and waiting for it."""
    return torch.cat([values[:, :0], *(values[:, arm, None] for arm in arms)], 1)
