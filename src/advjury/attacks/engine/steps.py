"""A search's step is made of pure functions of tensors, so that a CUDA graph can hold it."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

import torch
from torch import Tensor

from advjury.attacks import losses
from advjury.attacks.engine.problem import OVERFLOW, clearance, differentiate, usable
from advjury.networks.precision import Searcher

State = dict[str, Tensor]
"""A state holds tensors [N, ...] with one row for each image."""

Measure = Callable[[Tensor], tuple[Tensor, Tensor]]
"""A measure maps images [N, C, H, W] to the objective [N] and the logits."""


class Seen(NamedTuple):
    """This holds the classifier's checked response to a step's `point` [N, C, H, W]."""

    point: Tensor
    value: Tensor
    """The value [N] is that of the objective."""
    gradient: Tensor
    """The gradient is finite. It is meaningful only for a step that `differentiates`."""
    logits: Tensor
    share: float
    """This share of the largest logit is the clearance."""

    @property
    def clearance(self) -> Tensor:
        """Return the lead [N] that counts as a success."""
        return clearance(self.logits, self.share)

    def fooled(self, y: Tensor, confidence: float = 0) -> Tensor:
        """Return whether [N] a class other than `y`, or the target ~y, leads by over `confidence`."""
        return losses.lead(self.logits, y) > confidence + self.clearance


@dataclass(frozen=True)
class Step:
    """A step proposes a point, shows it to the classifier, and updates the state.

    Neither method changes a tensor or reads a value on the host. Equal steps share a CUDA graph, so
    whatever differs between arms or between steps belongs in the state, and not in a field.
    """

    rows: ClassVar[Literal["all", "some", "fewer"]] = "all"
    """The step gets a whole batch, most of one, or fewer images as the search goes on."""

    @property
    def differentiates(self) -> bool:
        return True

    def propose(self, state: State) -> Tensor:
        """Return the point [N, C, H, W] to try."""
        return state["point"]

    def shown(self, state: State, point: Tensor) -> Tensor:
        """Return what the classifier gets for `point`. The gradient comes back through this."""
        return point

    def update(self, state: State, seen: Seen) -> State:
        """Return the entries of `state` that change. They keep their shapes and types."""
        raise NotImplementedError


class Reading(NamedTuple):
    """A reading is a step's pass as it came back, before any check or scaling."""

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
    """Yield what each step finds beside the state: its part of a schedule [N, times, F]."""
    if isinstance(times, int):
        return itertools.repeat({}, times)
    return ({"now": times[:, turn]} for turn in range(times.shape[1]))


def proposed(step: Step, state: State) -> Tensor:
    """Return the step's point, within any mask."""
    point = step.propose(state)
    return torch.where(state["mask"], point, state["x"]) if "mask" in state else point


def conclude(step: Step, state: State, reading: Reading, scale: float, share: float) -> State:
    """Do the part of a step that follows its pass, and return the entries that change."""
    point, value, gradient, logits = reading
    if step.differentiates:
        gradient, stalls = usable(gradient * state["mask"] if "mask" in state else gradient, scale)
    else:
        stalls = OVERFLOW * ~logits.amax(1).isfinite()
    changes = step.update(state, Seen(point, value, gradient, logits, share))
    return {**changes, "stalls": state["stalls"] + stalls}
