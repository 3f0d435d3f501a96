"""Harmless changes are everyday changes to an image, which a guard should not take for attacks."""

import io
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from advjury.attacks import Attack, Problem
from advjury.errors import require, unknown
from advjury.support.randomness import Draws
from advjury.support.settings import build


@dataclass(frozen=True, kw_only=True)
class Change(Attack):
    """This is one harmless change. It is an `Attack`, so that it reaches a feature table as one."""

    family: ClassVar[str] = "harmless"
    seeks_boundary: ClassVar[bool] = False
    needs_float32: ClassVar[bool] = True

    kind: Literal["noise", "jpeg", "brightness"]
    amount: float

    @property
    def label(self) -> str:
        if self.kind == "noise":
            return f"Gaussian noise, σ = {255 * self.amount:.3g}/255"
        if self.kind == "jpeg":
            return f"JPEG, quality {self.amount:g}"
        return f"{abs(self.amount - 1):.0%} {'darker' if self.amount < 1 else 'brighter'}"

    def apply(self, x: Tensor) -> Tensor:
        """Return the images `x` [N, C, H, W] in [0, 1] with this change."""
        if self.kind == "noise":
            x = x + self.amount * Draws.for_images(x, "harmless").normal(*x.shape[1:])
        else:
            x = _jpeg(x, round(self.amount)) if self.kind == "jpeg" else self.amount * x
        return x.clamp(0, 1)

    def search(self, problem: Problem) -> Tensor:
        return self.apply(problem.x)


@dataclass(frozen=True)
class Harmless:
    """These are the settings of the `harmless` section.

    Args:
        noise: The standard deviation of Gaussian noise.
        jpeg: The quality of compression.
        brightness: The share by which images are made darker, and brighter.
    """

    noise: float | None = None
    jpeg: int | None = None
    brightness: float | None = None

    def __post_init__(self) -> None:
        for name, most in (("noise", 1), ("jpeg", 100), ("brightness", 1)):
            value = getattr(self, name)
            require(
                value is None or 0 < value <= most,
                f"{name} must be above 0 and at most {most}, not {value}.",
            )

    @property
    def changes(self) -> dict[str, Change]:
        """Return the changes by their labels."""
        changes = [Change(kind="noise", amount=self.noise)] if self.noise else []
        changes += [Change(kind="jpeg", amount=self.jpeg)] if self.jpeg else []
        if self.brightness:
            factors = 1 - self.brightness, 1 + self.brightness
            changes += [Change(kind="brightness", amount=factor) for factor in factors]
        return {change.label: change for change in changes}


USUAL = Harmless(2 / 255, 75, 0.2)
"""A guard's false alarms are always counted on these amounts, which are also the defaults."""


def read_harmless(section: Any) -> Harmless:
    """Return the settings from a name, a list of names, or a mapping from names to amounts."""
    section = [section] if isinstance(section, str) else section or {}
    given = dict.fromkeys(map(str, section)) if isinstance(section, list) else section
    require(isinstance(given, dict), f"harmless must list changes such as noise, not {section!r}.")
    known = [field.name for field in fields(Harmless)]
    for name in given.keys() - known:
        raise unknown("harmless change", name, known)
    wanted = {name: amount for name, amount in given.items() if amount is not False}
    usual = [name for name, amount in given.items() if amount is None or amount is True]
    return build(Harmless, wanted | {name: getattr(USUAL, name) for name in usual}, "harmless")


def _jpeg(x: Tensor, quality: int) -> Tensor:
    """Return compressed images. Colour ones are compressed whole, and others channel by channel."""
    pixels = (x * 255).round().to("cpu", torch.uint8)
    colour = x.shape[1] == 3
    decoded = []
    for picture in (pixels.permute(0, 2, 3, 1) if colour else pixels.flatten(0, 1)).numpy():
        file = io.BytesIO()
        Image.fromarray(picture).save(file, "JPEG", quality=quality)
        decoded.append(np.asarray(Image.open(file)))
    stacked = torch.from_numpy(np.stack(decoded)).to(x.device) / 255
    return stacked.permute(0, 3, 1, 2).contiguous() if colour else stacked.reshape(x.shape)
