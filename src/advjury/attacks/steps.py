"""One step of a search as pure functions of tensors, which a CUDA graph can hold."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

import torch
from torch import Tensor

from advjury.attacks import losses
from advjury.attacks.problem import OVERFLOW, clearance, differentiate, usable
from advjury.networks.precision import Searcher

State = dict[str, Tensor]
"""Tensors [N, ...], one row for each image."""

Measure = Callable[[Tensor], tuple[Tensor, Tensor]]
"""Images [N, C, H, W] -> the objective [N] and the logits."""


class Seen(NamedTuple):
    """What the classifier made of a step's `point` [N, C, H, W]."""

    point: Tensor
    value: Tensor
    """[N]: the objective."""
    gradient: Tensor
    """Finite. Only for a step that `differentiates`."""
    logits: Tensor
    clearance: Tensor
    """[N]: the lead that counts as a success."""

    def fooled(self, y: Tensor, confidence: float = 0) -> Tensor:
        """[N] bool: a class other than `y` [N], or the target ~y, leads by more than `confidence`."""
        return losses.lead(self.logits, y) > confidence + self.clearance


@dataclass(frozen=True)
class Step:
    """Propose a point, show it to the classifier, and update the state.

    Neither method changes a tensor or reads a value on the host. Equal steps share a CUDA graph, so
    whatever differs between arms or between steps belongs in the state, and not in a field.
    """

    rows: ClassVar[Literal["all", "some", "fewer"]] = "all"
    """It gets a whole batch, most of one, or fewer images as the search goes on."""

    @property
    def differentiates(self) -> bool:
        return True

    def propose(self, state: State) -> Tensor:
        """The point [N, C, H, W] to try."""
        return state["point"]

    def shown(self, state: State, point: Tensor) -> Tensor:
        """What the classifier gets for `point`. The gradient comes back through this."""
        return point

    def update(self, state: State, seen: Seen) -> State:
        """The entries of `state` that change. They keep their shapes and types."""
        raise NotImplementedError


class Reading(NamedTuple):
    """A step's pass as it came back, before any check or scaling."""

    point: Tensor
    value: Tensor
    gradient: Tensor
    logits: Tensor


def take(step: Step, state: State, measure: Measure, searcher: Searcher) -> tuple[State, Reading]:
    """Take one whole step, and return the entries that change, with `stalls` among them."""
    point = proposed(step, state)
    with torch.set_grad_enabled(step.differentiates):
        images = point.detach().requires_grad_(step.differentiates)
        value, logits = measure(step.shown(state, images))
        gradient = differentiate(value, images, searcher.scale) if step.differentiates else point
    reading = Reading(point, value.detach(), gradient, logits.detach())
    return conclude(step, state, reading, searcher.scale, searcher.clearance), reading


def turns(times: int | Tensor) -> Iterator[State]:
    """What each of so many steps finds beside the state: its part of a schedule [N, times, F]."""
    if isinstance(times, int):
        return itertools.repeat({}, times)
    return ({"now": times[:, turn]} for turn in range(times.shape[1]))


def proposed(step: Step, state: State) -> Tensor:
    """The step's point, within any mask."""
    point = step.propose(state)
    return torch.where(state["mask"], point, state["x"]) if "mask" in state else point


def conclude(step: Step, state: State, reading: Reading, scale: float, share: float) -> State:
    """The part of a step that follows its pass."""
    point, value, gradient, logits = reading
    if step.differentiates:
        gradient, useless = usable(gradient * state["mask"] if "mask" in state else gradient, scale)
    else:
        useless = OVERFLOW * ~logits.amax(1).isfinite()
    changes = step.update(state, Seen(point, value, gradient, logits, clearance(logits, share)))
    return {**changes, "stalls": state["stalls"] + useless}
