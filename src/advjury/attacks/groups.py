"""A group of attacks that hit the same images: one cell of MEAD's table."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from advjury.attacks import norms
from advjury.attacks.base import Attack, Outcome
from advjury.networks import Classifier
from advjury.randomness import Draws, derive_seed
from advjury.records import AttackedBatch, ImageBatch
from advjury.runtime import per_row


@dataclass(frozen=True)
class Group:
    """Named attacks, the arms, that are all run on each image."""

    name: str
    arms: Mapping[str, Attack]

    @property
    def budget(self) -> str:
        """Norms, radii and effort as text, such as `Linf 0.03125; fgsm, pgd 20 steps`."""
        balls = (arm.ball for arm in self.arms.values())
        radii = (
            f"L{norm} {'unbounded' if eps is None else format(eps, '.4g')}"
            for norm, eps in balls
            if norm
        )
        efforts = (f"{arm.family} {arm.effort}".strip() for arm in self.arms.values())
        parts = (", ".join(dict.fromkeys(texts)) for texts in (radii, efforts))
        return "; ".join(filter(None, parts))

    def describe(self) -> dict[str, Any]:
        """Everything that decides this group's images, as plain values."""
        return {"arms": {name: arm.describe() for name, arm in self.arms.items()}}

    def seeded(self, *labels: object) -> "Group":
        """The same attacks with other random draws."""
        arms = {
            name: dataclasses.replace(arm, seed=derive_seed(arm.seed, *labels))
            for name, arm in self.arms.items()
        }
        return dataclasses.replace(self, arms=arms)

    @torch.no_grad()
    def attack(
        self,
        classifier: Classifier,
        batch: ImageBatch,
        noise: bool = False,
        known: Mapping[str, Outcome] | None = None,
    ) -> AttackedBatch:
        """Run every arm on `batch`, on its device.

        Args:
            noise: Also make a copy with random noise of each arm's size.
            known: Outcomes of arms that need not run again, by name.
        """
        x, y = batch.images, batch.labels
        logits = classifier(x)
        outcomes = [
            known[name] if known and name in known else arm.run(classifier, x, y, logits)
            for name, arm in self.arms.items()
        ]
        variants = torch.stack([outcome.images for outcome in outcomes], 1)
        variant_logits = torch.stack([classifier(images) for images in variants.unbind(1)], 1)
        noisy = variants[:, :0]
        if noise:
            pairs = zip(self.arms.values(), variants.unbind(1), strict=True)
            noisy = torch.stack([noisy_copy(arm, x, attacked) for arm, attacked in pairs], 1)
        return AttackedBatch(
            ids=batch.ids,
            labels=y,
            group=self.name,
            arms=tuple(self.arms),
            logits=logits,
            variant_logits=variant_logits,
            fooled=variant_logits.argmax(2) != y[:, None],
            stalled=torch.stack([outcome.stalled for outcome in outcomes], 1),
            images=x,
            variants=variants,
            noisy=noisy,
        )


def noisy_copy(attack: Attack, x: Tensor, attacked: Tensor) -> Tensor:
    """`x` plus random noise as large as each image's perturbation, clipped to [0, 1].

    Size is measured in the attack's norm, or in L2 where it has none. The noise is uniform for L∞,
    Gaussian for L2 and Laplacian for L1.
    """
    norm = attack.ball[0] or "2"
    draws = Draws.for_images(x, "noise", sorted(attack.describe().items()))
    radius = per_row(norms.size(attacked - x, norm), x)
    return (x + radius * norms.random_direction(x, norm, draws)).clamp(0, 1)
