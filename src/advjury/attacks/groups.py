"""A group holds attacks that hit the same images. It is one cell of MEAD's table."""

import dataclasses
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from advjury.attacks import norms
from advjury.attacks.adaptive import Adaptive
from advjury.attacks.base import Attack
from advjury.attacks.custom import as_attack
from advjury.attacks.engine.running import Outcome, predict, run_stacked
from advjury.attacks.engine.shared_search import SharedSearches
from advjury.attacks.rounding import rounded, stops_at_boundary
from advjury.attacks.universal import Patterned
from advjury.networks import Classifier
from advjury.support.batches import AttackedBatch, ImageBatch
from advjury.support.randomness import Draws
from advjury.support.settings import plain
from advjury.support.torch_modes import check_images, per_row


@dataclass(frozen=True)
class Group:
    """A group's arms are named attacks that are all run on each image.

    Args:
        arms: A callable `(model, x, y) -> x_adv` is wrapped in `Custom`.
        quantize: Round the images to 8 bits, within budget, before success is judged. An attack
            that stops at the boundary goes on until it survives that.
        harmless: The arms are harmless changes, so nobody asks whether they fool the classifier.
            They count as keeping the clean logits, which saves a pass for each.
    """

    name: str
    arms: Mapping[str, Attack]
    quantize: bool = False
    harmless: bool = False
    _shared: SharedSearches | None = dataclasses.field(default=None, compare=False, repr=False)

    def __post_init__(self) -> None:
        arms = {name: as_attack(arm) for name, arm in self.arms.items()}
        for name, arm in arms.items():
            if self.quantize and isinstance(arm, Adaptive):
                arms[name] = dataclasses.replace(arm, quantize=True)
        object.__setattr__(self, "arms", arms)

    @property
    def budget(self) -> str:
        """Return the norms, radii and effort as text, such as `Linf 0.03125; fgsm, pgd 20 steps`."""
        balls = (arm.ball for arm in self.arms.values())
        radii = (
            f"L{norm} {'unbounded' if eps is None else format(eps, '.4g')}"
            for norm, eps in balls
            if norm
        )
        efforts = (f"{arm.family} {arm.effort}".strip() for arm in self.arms.values())
        options = (text for arm in self.arms.values() for text in _option_texts(arm))
        parts = (", ".join(dict.fromkeys(texts)) for texts in (radii, efforts, options))
        return "; ".join(filter(None, (*parts, "8-bit" if self.quantize else "")))

    def describe(self) -> dict[str, Any]:
        """Return everything that decides this group's images, as plain values."""
        arms = {name: plain(arm.describe()) | arm.inputs for name, arm in self.arms.items()}
        for name, arm in self.arms.items():
            arms[name] |= (
                {"outlasts_rounding": True} if self.quantize and stops_at_boundary(arm) else {}
            )
        return {"arms": arms, "quantize": self.quantize}

    def seeded(self, *labels: object) -> "Group":
        """Return the same attacks with other random draws."""
        arms = {name: arm.seeded(*labels) for name, arm in self.arms.items()}
        return dataclasses.replace(self, arms=arms)

    @property
    def unfitted(self) -> dict[str, Patterned]:
        """Return the universal arms that have yet to learn their patterns."""
        arms = self.arms.items()
        return {n: arm for n, arm in arms if isinstance(arm, Patterned) and arm.needs_fitting}

    @property
    def examples(self) -> int:
        """Return the most images that one of the `unfitted` arms learns on."""
        return max((arm.examples for arm in self.unfitted.values()), default=0)

    def learn_patterns(self, classifier: Classifier, batch: ImageBatch) -> dict[str, Tensor]:
        """Return the pattern that each of the `unfitted` arms learns on `batch`."""
        x, y = batch.images, batch.labels
        return {name: arm.fit(classifier, x, y).pattern for name, arm in self.unfitted.items()}

    def with_patterns(self, patterns: Mapping[str, Tensor]) -> "Group":
        """Return the group with the `patterns` that `learn_patterns` gave."""
        fitted = {name: arm.with_pattern(patterns[name]) for name, arm in self.unfitted.items()}
        return dataclasses.replace(self, arms={**self.arms, **fitted})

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
        check_images(x)
        logits = predict(classifier, x)
        outcomes = self._outcomes(classifier, batch, logits, known or {})
        arms = self.arms.values()
        images = [outcome.images for outcome in outcomes]
        wanted = [arm.targets_for(x, y, logits) for arm in arms]
        for place, (arm, targets) in enumerate(zip(arms, wanted, strict=True)):
            if self.quantize:
                goals = y if targets is None else ~targets
                images[place] = rounded(arm, classifier, x, goals, images[place])
        # With no arms, the clean images' columns give the shapes.
        variants = torch.stack(images, 1) if images else x[:, None][:, :0]
        variant_logits, stalled = logits[:, None][:, :0], x.new_zeros(len(x), 0, dtype=torch.bool)
        if images:
            variant_logits = (
                logits[:, None].expand(-1, len(images), -1)
                if self.harmless
                else predict(classifier, variants.flatten(0, 1)).unflatten(0, (len(x), -1))
            )
            stalled = torch.stack([outcome.stalled for outcome in outcomes], 1)
        fooled = variant_logits.argmax(2) != y[:, None]
        for place, targets in enumerate(wanted):
            if targets is not None:
                fooled[:, place] &= variant_logits[:, place].argmax(1) == targets
        noisy = variants[:, :0]
        if noise:
            copies = [noisy_copy(arm, x, v) for arm, v in zip(arms, images, strict=True)]
            noisy = torch.stack(copies, 1)
            if self.quantize:
                noisy = norms.to_8_bits(noisy, noisy, None, None)
        return AttackedBatch(
            ids=batch.ids,
            labels=y,
            group=self.name,
            arms=tuple(self.arms),
            logits=logits,
            variant_logits=variant_logits,
            fooled=fooled,
            stalled=stalled,
            images=x,
            variants=variants,
            noisy=noisy,
        )

    def _outcomes(
        self,
        classifier: Classifier,
        batch: ImageBatch,
        logits: Tensor,
        known: Mapping[str, Outcome],
    ) -> list[Outcome]:
        stacks: dict[Hashable, list[str]] = {}
        for name, arm in self.arms.items():
            if name not in known:
                key = name if arm.stack_key is None else (arm.stack_key,)
                stacks.setdefault(key, []).append(name)
        outcomes = dict(known)
        for names in stacks.values():
            arms = [self.arms[name] for name in names]
            run = run_stacked if self._shared is None else self._shared.run
            stack_outcomes = run(arms, classifier, batch.images, batch.labels, logits, batch.ids)
            outcomes.update(zip(names, stack_outcomes, strict=True))
        return [outcomes[name] for name in self.arms]


def _option_texts(arm: Attack) -> list[str]:
    texts = {
        "target": "target {}",
        "restarts": "{} restarts",
        "eot": "{} draws",
        "surrogate": "on a surrogate",
    }
    return [texts[name].format(value) for name, value in arm.options.items() if name in texts]


def noisy_copy(attack: Attack, x: Tensor, attacked: Tensor) -> Tensor:
    """Return `x` plus random noise as large as each image's perturbation, clipped to [0, 1].

    Size is measured in the attack's norm, or in L2 where it has none. The noise is uniform for L∞,
    Gaussian for L2 and Laplacian for L1.
    """
    norm = attack.ball[0] or "2"
    draws = Draws.for_images(x, "noise", sorted(attack.describe().items()))
    radius = per_row(norms.size(attacked - x, norm), x)
    return (x + radius * norms.random_direction(x, norm, draws)).clamp(0, 1)
