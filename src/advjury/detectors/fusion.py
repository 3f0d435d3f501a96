"""A fusion is one head on the features of several detectors."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from advjury.detectors.base import Detector
from advjury.detectors.heads import FIT_FIRST, Head, Logistic, check_examples, standardisation
from advjury.detectors.observation import Observation
from advjury.errors import require
from advjury.networks import Classifier
from advjury.support.torch_modes import input_gradients


class Joined(Detector):
    """This detector has one head on the features of its `members`, side by side."""

    takes_members = True

    def __init__(self, members: Mapping[str, Detector], head: Head) -> None:
        require(
            members,
            f"A {type(self).__name__.lower()} needs at least one member. Name some under `members`.",
        )
        super().__init__(head)
        self.names = list(members)
        self.members = nn.ModuleList(members.values())

    def member_names(self) -> Sequence[str]:
        return self.names

    def hidden_layers(self, classifier: Classifier, images: Tensor) -> Sequence[str]:
        members = self._detectors()
        return [name for member in members for name in member.hidden_layers(classifier, images)]

    def extract(self, seen: Observation) -> Tensor:
        return torch.cat([member.extract(seen).double() for member in self._detectors()], 1)

    def _detectors(self) -> list[Detector]:
        return [member for member in self.members if isinstance(member, Detector)]


class Fusion(Joined):
    """A fusion learns from its members' features, which come from one shared classifier pass.

    With `head="logistic"` and two members this is the feature combination of DSS's Table 1.
    Members' own heads are not used, but those that compare with clean images must have seen them.

    Args:
        members: The detectors whose features are joined: in an experiment their names or a preset,
            and in Python a mapping from names to detectors. In the presets, `fs` leaves out
            non-local means.
        head: A small `network`, or `logistic` regression.
        width: The width of the network's two hidden layers.
        epochs: How many epochs the network is trained for.
        c: The inverse strength of logistic regression's L2 penalty. A small one spreads the weight
            over the members, which carries over better to attacks that were not fitted on.
    """

    def __init__(
        self,
        members: Mapping[str, Detector],
        head: Literal["network", "logistic"] = "network",
        width: int = 64,
        epochs: int = 50,
        c: float = 1.0,
    ) -> None:
        require(head in ("network", "logistic"), "head must be network or logistic.")
        super().__init__(members, Network(width, epochs) if head == "network" else Logistic(c))


class Squashing(Head):
    """This head standardises its features. Features that are never negative enter as logarithms."""

    floor: Tensor
    mean: Tensor
    std: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.declare("floor", "mean", "std")

    def _fit_scales(self, x: Tensor) -> None:
        self.floor = torch.where((x >= 0).all(0), 1e-2 * x.median(0).values, 0)
        self.mean, self.std = standardisation(self._logarithms(x))

    def _logarithms(self, x: Tensor) -> Tensor:
        logged = self.floor > 0
        return torch.where(logged, (x.clamp(min=0) + torch.where(logged, self.floor, 1)).log(), x)

    def _inputs(self, x: Tensor) -> Tensor:
        standard = (self._logarithms(x) - self.mean) / self.std
        return 3 * torch.asinh(standard / 3)  # outliers must not swamp the rest


class Network(Squashing):
    """This head averages the log-odds of four small networks, trained on balanced batches.

    Training drops 10% of their inputs.
    """

    _ENSEMBLE, _BATCH, _LR, _DECAY, _DROPOUT = 4, 128, 3e-3, 0.1, 0.1

    def __init__(self, width: int = 64, epochs: int = 50) -> None:
        super().__init__()
        require(min(width, epochs) >= 1, "width and epochs must be at least 1.")
        self.width, self.epochs = width, epochs
        self._layers = [f"{kind}{layer}" for layer in range(3) for kind in ("weight", "bias")]
        self.declare(*self._layers)

    def fit(self, features: Tensor, adversarial: Tensor) -> None:
        check_examples(features, adversarial)
        x, adversarial = features.detach().cpu().double(), adversarial.cpu()
        self._fit_scales(x)
        with _one_thread(), input_gradients(x.device), torch.device("cpu"):
            weights = self._train(self._inputs(x).float(), adversarial)
        for name, weight in zip(self._layers, weights, strict=True):
            setattr(self, name, weight.detach().double())
        self.to(features.device)

    def seconds(self, examples: int) -> float:
        return 1e-3 * self.epochs * examples / self._BATCH

    def forward(self, features: Tensor) -> Tensor:
        self.require_fitted(self.mean, FIT_FIRST)
        weights = [getattr(self, name) for name in self._layers]
        return _log_odds(self._inputs(features.double()), weights).mean(0)

    def _train(self, x: Tensor, adversarial: Tensor) -> list[Tensor]:
        generator = torch.Generator().manual_seed(0)
        weights = []
        for inputs, outputs in itertools.pairwise([x.shape[1], self.width, self.width, 1]):
            weight = torch.randn(self._ENSEMBLE, inputs, outputs, generator=generator)
            weights += [weight / math.sqrt(inputs), torch.zeros(self._ENSEMBLE, 1, outputs)]
        weights = [weight.requires_grad_() for weight in weights]
        optimizer = torch.optim.AdamW(weights, self._LR, weight_decay=self._DECAY, fused=True)
        steps = math.ceil(self.epochs * len(x) / self._BATCH)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
        classes, half = (x[~adversarial], x[adversarial]), (self._ENSEMBLE, self._BATCH // 2)
        targets = torch.cat([torch.zeros(half), torch.ones(half)], 1)
        for _ in range(steps):
            drawn = [side[torch.randint(len(side), half, generator=generator)] for side in classes]
            batch = torch.cat(drawn, 1)
            # Dropping inputs stops the head from leaning on whichever member suits the mixture.
            kept = torch.rand(batch.shape, generator=generator) >= self._DROPOUT
            log_odds = _log_odds(batch * kept / (1 - self._DROPOUT), weights)
            optimizer.zero_grad()
            F.binary_cross_entropy_with_logits(log_odds, targets).backward()
            optimizer.step()
            schedule.step()
        return weights


def _log_odds(x: Tensor, weights: Sequence[Tensor]) -> Tensor:
    """Return each network's log-odds [ensemble, N] for inputs [N, F] or [ensemble, N, F]."""
    for layer in range(0, len(weights), 2):
        x = (F.relu(x) if layer else x) @ weights[layer] + weights[layer + 1]
    return x[..., 0]


@contextmanager
def _one_thread() -> Iterator[None]:
    """Run a block on one thread, since sums depend on the threads, and those on the processes."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
