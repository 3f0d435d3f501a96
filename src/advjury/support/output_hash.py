"""This module identifies users' code by its outputs, wherever its settings are kept.

A sketch is a few whole numbers. Rounding moves each by one at most, and a real change by more.

A change counts once it moves a model's logits or a detector's features by about 0.3%, or an
attack's perturbation by 3%.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from advjury.support.cuda import arithmetic
from advjury.support.randomness import Draws, seeded

SUFFIX = "'s behaviour"
"""A stage's input is a sketch if its name ends in this."""
_DIRECTIONS = 6


def probes(shape: Sequence[int], device: torch.device) -> Tensor:
    """Return four images of `shape` (C, H, W): noise that is even, dark, bright and faint."""
    noise = Draws(torch.arange(4, device=device)).fork("behaviour").uniform(*shape)
    return torch.stack([noise[0], noise[1] ** 4, 1 - noise[2] ** 4, 0.4 + noise[3] / 5])


def sketch(
    work: Callable[[], Iterable[Tensor]], device: torch.device, step: float = 1e-3
) -> list[int]:
    """Return the size and direction of each tensor that `work` gives, in units of `step` of that size.

    It is empty for work that fails on probes, or that a seed does not make repeatable.
    """

    def once() -> list[int]:
        with seeded(0, device), arithmetic(device, tf32=False), torch.no_grad():
            return [number for values in work() for number in _numbers(values, step)]

    with suppress(Exception):  # the real work will meet the error, and name it
        first = once()
        return first if _alike(first, once()) else []
    return []


def as_before(inputs: Mapping[str, Any], before: Mapping[str, Any]) -> dict[str, Any]:
    """Return a stage's `inputs`, with the sketches of `before` where only rounding differs."""
    same = (name for name in inputs.keys() & before.keys() if name.endswith(SUFFIX))
    return {**inputs, **{name: before[name] for name in same if _alike(inputs[name], before[name])}}


def _numbers(values: Tensor, step: float) -> list[int]:
    flat = values.detach().flatten().double().nan_to_num(0, 0, 0)
    length = flat.norm().clamp(min=1e-300)
    directions = Draws(torch.arange(_DIRECTIONS, device=flat.device)).normal(len(flat)).double()
    measures = torch.cat([length.log()[None], directions @ flat / length])
    return (measures / step).round().long().tolist()


def _alike(first: list[int], second: Any) -> bool:
    with suppress(TypeError, ValueError):  # a record may hold anything
        return all(abs(number - other) <= 1 for number, other in zip(first, second, strict=True))
    return False
