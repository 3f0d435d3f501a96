"""A guard keeps some scores, so that a new threshold needs neither attacks nor a user's code."""

from collections.abc import Mapping
from typing import NamedTuple, Self

import torch
from torch import Tensor

FAILED = 1e30
"""An attack that did not fool the classifier has this score, which any threshold rejects."""
_ATTACKS, _CHANGES = "attack_scores/", "change_scores"


class KeptScores(NamedTuple):
    """These are scores of the calibration split, on the CPU, by each of the guard's V voters."""

    attacks: Mapping[str, Tensor]
    """Each fitting group has [N, A, V] for the N images that some of its A attacks fooled."""
    changes: Tensor
    """These [M, K, V] are of M images under the K harmless changes that the user added."""

    @classmethod
    def read(cls, tensors: Mapping[str, Tensor]) -> Self:
        """Return those among a file's `tensors`. Formats 1 and 2 have none."""
        attacks = {
            k.removeprefix(_ATTACKS): v for k, v in tensors.items() if k.startswith(_ATTACKS)
        }
        return cls(attacks, tensors.get(_CHANGES, torch.empty(0, 0, 0, device="cpu")))

    def tensors(self) -> dict[str, Tensor]:
        """Return the scores as `read` takes them."""
        changes = {_CHANGES: self.changes} if self.changes.numel() else {}
        return changes | {_ATTACKS + group: scores for group, scores in self.attacks.items()}
