"""The Square attack is a random search that reads logits and needs no gradient."""

import bisect
import math
from collections import Counter
from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
from torch import Tensor

from advjury.attacks import losses, norms
from advjury.attacks.base import Bounded
from advjury.attacks.engine.cuda_graphs import repeat
from advjury.attacks.engine.problem import Aim, Objective, Problem, Unfinished
from advjury.attacks.engine.steps import Seen, State, Step
from advjury.attacks.norms import select
from advjury.errors import require
from advjury.support.randomness import Draws
from advjury.support.torch_modes import per_row

_HALVINGS = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)  # of the area, in 10,000 queries
_DRAWN_AHEAD = 64  # queries; drawing for one alone costs as much as a small model's pass


@dataclass(frozen=True, kw_only=True)
class Square(Bounded):
    """Square follows Andriushchenko et al. (2020) and, for L1, Croce and Hein (2021).

    A change to one window is kept if it raises the best wrong class's lead. An image stops at its
    first success; one that is never fooled returns its best try. Unlike in the authors' code of
    algorithms 1 to 3, each image draws its own windows, and they reach every row and column. In L∞,
    a proposal that would change nothing has its signs flipped.

    Args:
        queries: The most queries that each image gets.
        area: The first windows' share of the image.
        rescale: Fit the schedule of shrinking windows to `queries`, instead of to 10,000.
    """

    family: ClassVar[str] = "square"

    queries: int = 5000
    area: float = 0.8
    rescale: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("queries", "area")
        require(self.area <= 1, f"area is a share of the image, such as 0.8, not {self.area:g}.")

    @property
    def effort(self) -> str:
        return f"{self.queries} queries"

    @property
    def passes(self) -> float:
        return min(self.queries, 8 * math.sqrt(self.queries))

    def objective(self, problem: Problem) -> Objective:
        """Return the objective that the search raises. An image is finished once it is above 0."""
        return Aim(losses.lead, (problem.goals,))

    def _finished(self, problem: Problem) -> Tensor:
        """Return which images [N] need no attack."""
        return ~problem.correct

    def search(self, problem: Problem) -> Tensor:
        unfinished = Unfinished(problem)
        point, done = problem.x, self._finished(problem)
        value = torch.full_like(problem.logits[:, 0], -torch.inf)
        uniform = point.new_empty(len(point), 0)
        sides = [0, *(self._side(query, point) for query in range(1, self.queries))]
        planned, query = Counter(sides), 0
        while query < self.queries:
            done, point, value, uniform = unfinished.drop(query, done, point, value, uniform)
            if not unfinished:
                break
            part, side, drawn = unfinished.problem, sides[query], query % _DRAWN_AHEAD
            if drawn == 0:
                uniform = part.draws.fork(query).uniform(_DRAWN_AHEAD, 5 + point.shape[1])
            eps = torch.full_like(value, self.eps, dtype=torch.float64)
            state = {"point": point, "value": value, "done": done, "eps": eps}
            if query == 0:
                state["start"] = self._start(part.x, eps, part.draws)
            count = sides[query : unfinished.next_drop(query)].count(side)
            step, ahead = _Query(self.norm, side), uniform[:, drawn : drawn + count]
            state = repeat(step, part, self.objective(part), state, ahead, planned[side])
            point, value, done = state["point"], state["value"], state["done"]
            query += ahead.shape[1]
        return unfinished.finish(point)

    def _side(self, query: int, x: Tensor) -> int:
        progress = (query - 1) * 10_000 // self.queries if self.rescale else query - 1
        area = self.area / 2 ** bisect.bisect_left(_HALVINGS, progress)
        side = max(round(math.sqrt(area * x.shape[2] * x.shape[3])), 1)
        return min(side if self.norm == "inf" else max(side, 3) | 1, *x.shape[2:])

    def _start(self, x: Tensor, eps: Tensor, draws: Draws) -> Tensor:
        """Return vertical stripes for L∞, and otherwise a centred grid of randomly signed bumps."""
        _, channels, height, width = x.shape
        if self.norm == "inf":
            return (x + self.eps * draws.signs(channels, 1, width).to(x.dtype)).clamp(0, 1)
        side = max(min(height, width) // 5, 1)
        down, across = height // side, width // side
        bump = _bump(side, self.norm, x)[:, None]
        turned = draws.fork("turn").uniform(1, down, 1, across, 1) < 0.5
        tiles = torch.where(turned, bump.transpose(0, 2), bump)
        tiles = tiles * draws.signs(channels, down, 1, across, 1)
        delta = torch.zeros_like(x)
        top, left = height % side // 2, width % side // 2
        grid = tiles.reshape(len(x), channels, down * side, across * side)
        delta[:, :, top : top + down * side, left : left + across * side] = grid
        if self.norm == "1":  # each bump has mass 1, unless that leaves budget unused
            delta = delta * max(1, self.eps / (channels * down * across))
        return _spend(delta, x, self.norm, eps)


@dataclass(frozen=True)
class _Query(Step):
    """A query tries a change to one window of this `side` or, with 0, the state's `start`."""

    rows: ClassVar[Literal["fewer"]] = "fewer"

    norm: str
    side: int

    @property
    def differentiates(self) -> bool:
        return False

    def propose(self, state: State) -> Tensor:
        if self.side == 0:
            return state["start"]
        change = self._recolour if self.norm == "inf" else self._move_mass
        return change(state["point"], state["x"], state["eps"], state["now"])

    def update(self, state: State, seen: Seen) -> State:
        better = (seen.value > state["value"]) & ~state["done"]
        return {
            "point": select(better, seen.point, state["point"]),
            "value": torch.where(better, seen.value, state["value"]),
            "done": state["done"] | (better & (seen.value > seen.clearance)),
        }

    def _recolour(self, point: Tensor, x: Tensor, eps: Tensor, uniform: Tensor) -> Tensor:
        """Set one window to ±ε in each channel."""
        window = _window(x, self.side, uniform[:, :2])
        clean, current = x.flatten(2).gather(2, window), point.flatten(2).gather(2, window)
        shift = _signs(uniform, x) * per_row(eps.to(x.dtype), clean)
        patch = (clean + shift).clamp(0, 1)
        # A proposal that changes nothing would waste its query.
        same = (patch == current).flatten(1).all(1)
        patch = select(same, (clean - shift).clamp(0, 1), patch)
        return point.flatten(2).scatter(2, window, patch).reshape(x.shape)

    def _move_mass(self, point: Tensor, x: Tensor, eps: Tensor, uniform: Tensor) -> Tensor:
        """Empty one window, and spend what that frees on a bump in another."""
        side, power, channels = self.side, int(self.norm), x.shape[1]
        receiver, donor = _window(x, side, uniform[:, :2]), _window(x, side, uniform[:, 2:4])
        delta = (point - x).flatten(2)
        emptied = delta.scatter(2, donor, 0.0).scatter_(2, receiver, 0.0)
        mass, kept = (part.abs().pow(power).sum(2, keepdim=True) for part in (delta, emptied))
        unused = (per_row((eps**power).to(x.dtype), mass) - mass.sum(1, keepdim=True)).clamp(min=0)
        freed = ((mass - kept).clamp(min=0) + unused / channels) ** (1 / power)

        def unit(windows: Tensor) -> Tensor:
            return norms.unit(windows.flatten(0, 1), self.norm).reshape(windows.shape)

        bump = _bump(side, self.norm, x)
        bumps = torch.where(uniform[:, 4, None, None] < 0.5, bump.T.flatten(), bump.flatten())
        patch = unit(bumps * _signs(uniform, x) + unit(delta.gather(2, receiver))) * freed
        if self.norm == "1":  # too much on purpose: the projection then makes the rest sparser
            patch = patch * channels
        return _spend(emptied.scatter_(2, receiver, patch).reshape(x.shape), x, self.norm, eps)


def _spend(delta: Tensor, x: Tensor, norm: str, eps: Tensor) -> Tensor:
    if norm == "1":
        return norms.project_l1(x + delta, x, (eps * (1 - 1e-6)).to(x.dtype))
    return (x + per_row(eps.to(x.dtype), x) * norms.unit(delta, "2")).clamp(0, 1)


def _signs(uniform: Tensor, x: Tensor) -> Tensor:
    """Return −1 or 1 for each channel, as [N, C, 1]."""
    return (uniform[:, 5:, None] < 0.5).to(x.dtype) * 2 - 1


def _window(x: Tensor, side: int, uniform: Tensor) -> Tensor:
    """Return a square's places [N, C, side²] in each flat channel, from `uniform` draws [N, 2]."""
    _, channels, height, width = x.shape
    top = (uniform[:, 0] * (height - side + 1)).long().clamp_(max=height - side)
    left = (uniform[:, 1] * (width - side + 1)).long().clamp_(max=width - side)
    offsets = torch.arange(side, device=x.device)
    square = (offsets[:, None] * width + offsets).flatten()
    return ((top * width + left)[:, None, None] + square).expand(-1, channels, -1)


def _bump(side: int, norm: str, like: Tensor) -> Tensor:
    """Return a peak above a trough [side, side] of norm 1, each a sum of nested rectangles."""

    def peak(height: int) -> Tensor:
        rows, columns = (torch.arange(n, device=like.device) - n // 2 for n in (height, side))
        ring = torch.maximum(rows.abs()[:, None], columns.abs())
        rings = torch.arange(side // 2 + 1, 0, -1, device=like.device, dtype=like.dtype)
        heights = rings.pow(-2 if norm == "2" else -4).cumsum(0).flip(0)
        return norms.unit(heights[ring][None], norm)[0]

    upper = [peak(side // 2)] if side > 1 else []
    return norms.unit(torch.cat([*upper, -peak(side - side // 2)])[None], norm)[0]
