"""A problem is a batch under attack, and the only way in which a search reaches the classifier."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from advjury.attacks import losses, norms
from advjury.networks import Classifier
from advjury.networks.logit_range import magnitude, ruled_out
from advjury.networks.precision import Searcher
from advjury.support.chunks import Chunks
from advjury.support.randomness import Draws

Objective = Callable[[Tensor, Tensor, slice], Tensor]
"""An objective maps images [n, C, H, W], their logits and their rows to values [n] to maximise."""

OVERFLOW = 1 << 32
"""A non-finite pass adds this much to `stalls`. A zero gradient adds 1."""

_STEPS_BETWEEN_SYNCS = 8


@dataclass(frozen=True)
class Aim:
    """An aim is an `Objective` of the logits and `columns` [N, ...] alone, which a graph can hold."""

    function: Callable[..., Tensor]
    columns: tuple[Tensor, ...]

    def __call__(self, images: Tensor, logits: Tensor, rows: slice) -> Tensor:
        return self.function(logits, *(column[rows] for column in self.columns))


@dataclass
class Problem:
    """A problem holds the images to attack, with what a search needs to know about them.

    Its methods take one point [N, C, H, W] for each row, work in chunks and in the search's
    precision, and return no graph.
    """

    classifier: Classifier
    x: Tensor
    """The clean images [N, C, H, W] are in float32 or better."""
    y: Tensor
    """The labels [N] are class indices."""
    logits: Tensor
    """The clean logits [N, classes] are those at `x`."""
    ids: Tensor
    """The ids [N] are the images' places in their data set."""
    draws: Draws
    chunks: Chunks
    stalls: Tensor
    """These counts of zero or non-finite gradients are shared by all parts of a problem."""
    places: Tensor
    """The places [N] say where each row counts in `stalls`."""
    searcher: Searcher = field(default_factory=Searcher)
    targets: Tensor | None = None
    """The targets [N] are the classes that a targeted attack has to reach."""
    mask: Tensor | None = None
    """Where the mask [N, C, H, W] is false, the classifier sees `x` whatever the point."""
    eot: int = 1
    """So many passes of a random model are averaged."""

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, rows: Tensor | slice) -> "Problem":
        names = ("x", "y", "logits", "ids", "draws", "places", "targets", "mask")
        columns = {name: getattr(self, name) for name in names}
        return dataclasses.replace(
            self, **{n: v[rows] for n, v in columns.items() if v is not None}
        )

    def fork(self, *labels: object) -> "Problem":
        """Return the same images with other random draws."""
        return dataclasses.replace(self, draws=self.draws.fork(*labels))

    def in_float32(self) -> "Problem":
        """Return the same problem, with passes in the precision that judges."""
        return dataclasses.replace(self, searcher=self.searcher.exact())

    @property
    def goals(self) -> Tensor:
        """Return the labels or the targets [N], as `losses.lead` takes them."""
        return self.y if self.targets is None else ~self.targets

    @property
    def correct(self) -> Tensor:
        """Return whether [N] each clean image is classified correctly, or not as its target."""
        return ~losses.reached(self.logits, self.goals)

    def visible(self, point: Tensor, rows: slice = slice(None)) -> Tensor:
        """Return `point`, of these rows, with the pixels of `x` outside the mask."""
        return point if self.mask is None else torch.where(self.mask[rows], point, self.x[rows])

    @property
    def rounding(self) -> Tensor:
        """Return by how much [N], in float64, a clean logit may differ in the search's passes."""
        if self.searcher.rough:
            return self.clearance(self.logits).double()
        return torch.full_like(self.y, losses.ROUNDING, dtype=torch.float64)

    def clearance(self, logits: Tensor) -> Tensor:
        """Return the lead [N] that a wrong class needs to be more than rounding error."""
        return clearance(logits, self.searcher.clearance)

    def fooled(self, logits: Tensor, confidence: float = 0) -> Tensor:
        """Return whether [N] a wrong class, or the target, leads by more than `confidence`."""
        return losses.lead(logits, self.goals) > confidence + self.clearance(logits)

    def lead(self, images: Tensor, logits: Tensor, rows: slice) -> Tensor:
        """Return the objective max z_k − z_y over k ≠ y, or the target's lead."""
        return losses.lead(logits, self.goals[rows])

    def rivals(self, logits: Tensor, count: int) -> Tensor:
        """Return the likeliest wrong classes [N, at most `count`] in order, or else the target.

        The likeliest stands in for those that the model rules out.
        """
        if self.targets is not None:
            return self.targets[:, None]
        ranked = logits.topk(min(count + 1, logits.shape[1])).indices
        label_last = (ranked == self.y[:, None]).byte().argsort(dim=1, stable=True)
        rivals = ranked.gather(1, label_last[:, :-1])
        return torch.where(ruled_out(logits).gather(1, rivals), rivals[:, :1], rivals)

    def forward(self, images: Tensor, eager: bool = False) -> Tensor:
        """Return the logits with their graph. Ask for `eager` to take more than one gradient."""
        if self.eot == 1:
            return self._pass(images, eager)
        return torch.stack([self._pass(images, eager) for _ in range(self.eot)]).mean(0)

    def measure(self, images: Tensor, objective: Objective, rows: slice) -> tuple[Tensor, Tensor]:
        """Return these rows' objective and logits, with their graph, averaged over `eot` passes."""
        logits = [self._pass(images) for _ in range(self.eot)]
        values = [objective(images, draw, rows) for draw in logits]
        if self.eot == 1:
            return values[0], logits[0]
        return torch.stack(values).mean(0), torch.stack(logits).mean(0)

    def predict(self, points: Tensor) -> Tensor:
        """Return the logits [M, classes] of any images. Under a mask, each row's are adjacent."""
        if self.mask is not None:
            by_row = points.unflatten(0, (len(self), -1))
            points = torch.where(self.mask[:, None], by_row, self.x[:, None]).flatten(0, 1)
        return self.chunks.map(lambda rows: (self.forward(points[rows]),), len(points))[0]

    def evaluate(self, point: Tensor, objective: Objective) -> tuple[Tensor, Tensor]:
        """Return the objective [N] and the logits at `point`."""

        def work(rows: slice) -> tuple[Tensor, ...]:
            return self.measure(self.visible(point[rows], rows), objective, rows)

        value, logits = self.chunks.map(work, len(point))
        return value, logits

    def gradient(self, point: Tensor, objective: Objective) -> tuple[Tensor, Tensor, Tensor]:
        """Return the objective [N], its finite gradient and the logits at `point`."""

        @torch.enable_grad()
        def work(rows: slice) -> tuple[Tensor, ...]:
            images = point[rows].detach().requires_grad_()
            value, logits = self.measure(self.visible(images, rows), objective, rows)
            slope = differentiate(value, images, self.searcher.scale)
            return value.detach(), slope, logits.detach()

        value, gradient, logits = self.chunks.map(work, len(point))
        return value, self._checked(gradient), logits

    def linearise(self, point: Tensor, classes: Tensor) -> tuple[Tensor, Tensor]:
        """Return z_k − z_y [N, K] for `classes` [N, K], less the clearance, and its gradients.

        For a target, y is the best other class.
        """

        @torch.enable_grad()
        def work(rows: slice) -> tuple[Tensor, ...]:
            images, scale = point[rows].detach().requires_grad_(), self.searcher.scale
            logits = self.forward(self.visible(images, rows), eager=True)
            gaps = logits.gather(1, classes[rows]) - logits.gather(1, self.y[rows, None])
            if self.targets is not None:
                gaps = self.lead(images, logits, rows)[:, None]
            slopes = [differentiate(gap, images, scale, retain=True) for gap in gaps.unbind(1)]
            return (gaps - 2 * self.clearance(logits)[:, None]).detach(), torch.stack(slopes, 1)

        gaps, slopes = self.chunks.map(work, len(point))
        return gaps.to(point.dtype), self._checked(slopes)

    def _pass(self, images: Tensor, eager: bool = False) -> Tensor:
        if self.searcher.network is None:
            return self.classifier(images, eager=eager)
        return self.searcher.network(images)

    def _checked(self, gradient: Tensor) -> Tensor:
        gradient, stalls = usable(gradient, self.searcher.scale)
        self.stalls.index_add_(0, self.places, stalls)
        return gradient


def clearance(logits: Tensor, share: float) -> Tensor:
    """Return that `share` [N] of each row's largest logit, without those that are ruled out."""
    return share * magnitude(logits)[:, 0]


def differentiate(value: Tensor, images: Tensor, scale: float, retain: bool = False) -> Tensor:
    """Return `scale` times the gradient of each row's `value` [N] in its image."""
    if not value.requires_grad:
        return torch.zeros_like(images)
    weights = torch.full_like(value, scale)
    return torch.autograd.grad(value, images, weights, retain, materialize_grads=True)[0]


def usable(gradient: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """Return `gradient` [N, ...], finite and divided by `scale`, and its count [N] of stalls."""
    largest = norms.size(gradient, "inf")
    gradient = gradient.contiguous().nan_to_num(0, 0, 0)
    stalls = (largest == 0) + OVERFLOW * ~largest.isfinite()
    return gradient if scale == 1 else gradient / scale, stalls


class Unfinished:
    """This tracks the rows that are left, for searches that stop at success.

    Finding those rows makes the host wait for an accelerator, so there it happens only every few
    steps. In between, the search must leave its finished rows as they are.
    """

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self._rows = torch.arange(len(problem), device=problem.x.device)
        self._result = problem.x.clone()

    def __bool__(self) -> bool:
        return len(self.problem) > 0

    def drop(self, step: int, done: Tensor, point: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        """Put the `done` rows of `point` aside; return the rest of `done`, `point` and `state`."""
        if not _may_wait(done.device, step) or not done.any():
            return done, point, *state
        self._result[self._rows] = point
        keep = (~done).nonzero()[:, 0]
        self.problem, self._rows = self.problem[keep], self._rows[keep]
        return tuple(tensor[keep] for tensor in (done, point, *state))

    def next_drop(self, step: int) -> int:
        """Return the first step after this one at which `drop` looks for finished rows."""
        return next(n for n in itertools.count(step + 1) if _may_wait(self._rows.device, n))

    def finish(self, point: Tensor) -> Tensor:
        """Return every row's result, given the last `point` of those that are left."""
        self._result[self._rows] = point
        return self._result


def _may_wait(device: torch.device, step: int) -> bool:
    return device.type == "cpu" or step % _STEPS_BETWEEN_SYNCS == 0


def in_turn(problem: Problem, searches: Sequence[Callable[[Problem], Tensor]]) -> Tensor:
    """Give each search the images that are still classified correctly. The rest stay clean."""
    result = problem.x.clone()
    rows = problem.correct.nonzero()[:, 0]
    for turn, search in enumerate(searches):
        if not len(rows):
            break
        part = problem[rows].fork("turn", turn)
        found = search(part)
        # Each search returns a success or the clean image, which saves a pass to find out.
        changed = (found != part.x).flatten(1).any(1)
        result[rows] = found
        rows = rows[~changed]
    return result
