"""The guard's mistakes are pictures on a page of their own, so that the report can be sent without."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from advjury.support.storage import read_tensors, write_tensors

PAGE = "mistakes.html"


class Mistake(NamedTuple):
    """A mistake is a harmless image that the guard rejects, or a successful attack that it accepts."""

    image: Tensor
    """The pixels are uint8 [C, H, W]."""
    id: int
    label: str
    predicted: str
    score: float
    rejected: bool
    cause: str
    """This names the attack or the harmless change, or is `clean`."""


def save_mistakes(path: Path, mistakes: Sequence[Mistake], threshold: float) -> None:
    """Write the mistakes of a guard with this `threshold` as one safetensors file."""
    images = {str(place): mistake.image for place, mistake in enumerate(mistakes)}
    write_tensors(path, images, {"threshold": threshold, "facts": [m[1:] for m in mistakes]})


def load_mistakes(path: Path) -> tuple[list[Mistake], float]:
    """Return the mistakes and the threshold that `save_mistakes` wrote."""
    images, about = read_tensors(path)
    mistakes = [Mistake(images[str(place)], *facts) for place, facts in enumerate(about["facts"])]
    return mistakes, about["threshold"]
