"""A batch under attack: the only way in which a search reaches the classifier."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from advjury.attacks import losses, norms
from advjury.attacks.chunks import Chunks
from advjury.networks import Classifier
from advjury.randomness import Draws

Objective = Callable[[Tensor, Tensor, slice], Tensor]
"""(images [n, C, H, W], their logits [n, classes], their rows in the problem) -> [n], to maximise."""

# Of the largest logit. Two float32 passes differ by less, so a success survives another batch.
_CLEARANCE = 1e-5
_STEPS_BETWEEN_SYNCS = 8


@dataclass
class Problem:
    """The images to attack, with what a search needs to know about them.

    Its methods take one point [N, C, H, W] for each row, work in chunks and return no graph.
    """

    classifier: Classifier
    x: Tensor
    """[N, C, H, W], float32 or better."""
    y: Tensor
    """[N]."""
    logits: Tensor
    """[N, classes] at `x`."""
    ids: Tensor
    """[N]: each image's place in its data set."""
    draws: Draws
    chunks: Chunks
    stalls: Tensor
    """Counts of zero or non-finite gradients, shared with every part of the whole problem."""
    places: Tensor
    """[N]: where each row counts in `stalls`."""

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, rows: Tensor | slice) -> "Problem":
        names = ("x", "y", "logits", "ids", "draws", "places")
        return dataclasses.replace(self, **{name: getattr(self, name)[rows] for name in names})

    def fork(self, *labels: object) -> "Problem":
        """The same images with other random draws."""
        return dataclasses.replace(self, draws=self.draws.fork(*labels))

    @property
    def correct(self) -> Tensor:
        """[N] bool: the clean image is classified correctly."""
        return self.logits.argmax(1) == self.y

    def clearance(self, logits: Tensor) -> Tensor:
        """[N]: the lead that a wrong class needs to be more than rounding error."""
        return _CLEARANCE * logits.abs().nan_to_num(0, 0, 0).amax(1)

    def fooled(self, logits: Tensor, confidence: float = 0) -> Tensor:
        """[N] bool: a wrong class leads by more than `confidence`."""
        return losses.lead(logits, self.y) > confidence + self.clearance(logits)

    def lead(self, images: Tensor, logits: Tensor, rows: slice) -> Tensor:
        """The objective max z_k − z_y over k ≠ y."""
        return losses.lead(logits, self.y[rows])

    def rivals(self, logits: Tensor, count: int) -> Tensor:
        """[N, at most `count`]: the wrong classes with the highest logits, in order."""
        ranked = logits.topk(min(count + 1, logits.shape[1])).indices
        label_last = (ranked == self.y[:, None]).byte().argsort(dim=1, stable=True)
        return ranked.gather(1, label_last[:, :-1])

    def predict(self, points: Tensor) -> Tensor:
        """Logits [M, classes] for any number of images."""
        return self.chunks.map(lambda rows: (self.classifier(points[rows]),), len(points))[0]

    def evaluate(self, point: Tensor, objective: Objective) -> tuple[Tensor, Tensor]:
        """The objective [N] and the logits at `point`."""

        def work(rows: slice) -> tuple[Tensor, ...]:
            logits = self.classifier(point[rows])
            return objective(point[rows], logits, rows), logits

        value, logits = self.chunks.map(work, len(point))
        return value, logits

    def gradient(self, point: Tensor, objective: Objective) -> tuple[Tensor, Tensor, Tensor]:
        """The objective [N], its finite gradient and the logits at `point`."""

        @torch.enable_grad()
        def work(rows: slice) -> tuple[Tensor, ...]:
            images = point[rows].detach().requires_grad_()
            logits = self.classifier(images)
            value = objective(images, logits, rows)
            return value.detach(), _differentiate(value, images), logits.detach()

        value, gradient, logits = self.chunks.map(work, len(point))
        return value, self._checked(gradient), logits

    def linearise(self, point: Tensor, classes: Tensor) -> tuple[Tensor, Tensor]:
        """z_k − z_y [N, K] for `classes` [N, K], less the clearance; and its gradients [N, K, ...]."""

        @torch.enable_grad()
        def work(rows: slice) -> tuple[Tensor, ...]:
            images = point[rows].detach().requires_grad_()
            logits = self.classifier(images, eager=True)
            gaps = logits.gather(1, classes[rows]) - logits.gather(1, self.y[rows, None])
            slopes = [_differentiate(gap, images, again=True) for gap in gaps.unbind(1)]
            return (gaps - 2 * self.clearance(logits)[:, None]).detach(), torch.stack(slopes, 1)

        gaps, slopes = self.chunks.map(work, len(point))
        return gaps.to(point.dtype), self._checked(slopes)

    def _checked(self, gradient: Tensor) -> Tensor:
        largest = norms.size(gradient, "inf")
        self.stalls.index_add_(0, self.places, ((largest == 0) | ~largest.isfinite()).long())
        return gradient.nan_to_num(0, 0, 0)


def _differentiate(value: Tensor, images: Tensor, again: bool = False) -> Tensor:
    if not value.requires_grad:
        return torch.zeros_like(images)
    total = value.sum()
    (gradient,) = torch.autograd.grad(total, images, retain_graph=again, materialize_grads=True)
    return gradient.contiguous()


class Unfinished:
    """The rows that a search still works on, for searches that stop at success.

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

    def finish(self, point: Tensor) -> Tensor:
        """Every row's result, given the last `point` of those that are left."""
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
