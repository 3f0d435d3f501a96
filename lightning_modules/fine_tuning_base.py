"""What the modules that tune a copy of the classifier share."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from advjury.datamodules.cache import behaviours
from advjury.lightning_modules.base import Module


class Tuning(Module):
    """A module whose network starts as the classifier's. Loading it needs `classifier=` again."""

    def inputs(self) -> dict[str, Any]:
        if not self._given:
            return {}
        sketches = behaviours(self.classifier, self._built_for[0]) if self._built_for else {}
        return {"classifier": self.classifier.fingerprint(), **sketches}


def freeze_unused(weights: Sequence[Tensor], logits: Tensor) -> None:
    """Freeze the weights that take no part in `logits`, such as an auxiliary head's, for DDP."""
    gradients = torch.autograd.grad(logits.sum(), weights, allow_unused=True)
    for weight, gradient in zip(weights, gradients, strict=True):
        weight.requires_grad_(gradient is not None)
