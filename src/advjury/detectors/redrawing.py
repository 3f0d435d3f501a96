"""Fixed random draws for the detectors that need some."""

from typing import Self

import torch

from advjury.support.randomness import Draws, derive_seed


class Redrawable:
    """Uses the same draws for every image and every call, until `redraw`."""

    seed: int

    def redraw(self, seed: int | None = None) -> Self:
        """Switch to the draws of `seed`, or to the next ones. The fitted state stays valid."""
        self.seed = derive_seed(self.seed, "redraw") if seed is None else seed
        return self

    def _draws(self, device: torch.device) -> Draws:
        """One stream, so its numbers have shape [1, ...]."""
        return Draws(torch.zeros(1, dtype=torch.long, device=device)).fork("detector", self.seed)
