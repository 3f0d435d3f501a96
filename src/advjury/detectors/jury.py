"""Detectors that work together: the one way from images to scores."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor, nn

from advjury.detectors.aggregation import RULES
from advjury.detectors.observation import Observation
from advjury.detectors.ranks import surprise
from advjury.errors import InputError
from advjury.networks import Classifier
from advjury.support.arithmetic import arithmetic
from advjury.support.chunks import by_version
from advjury.support.runtime import full_precision

if TYPE_CHECKING:
    from advjury.detectors.base import Detector

Columns = dict[str, Tensor]
"""By name, one row for each image."""


@dataclass(frozen=True)
class Aggregate:
    """A rule of `aggregation.RULES`, or `veto`, over named members; over all if `members` is None."""

    rule: str
    members: tuple[str, ...] | None = None
    calibrated: bool = True
    """False takes the members' scores as log-odds, as the paper does with its shallow detectors."""
    shares: tuple[float, ...] | None = None
    """A veto's: each member's part of the false alarms. They sum to 1."""

    @property
    def vetoes(self) -> bool:
        return self.rule == "veto"

    def describe(self) -> dict[str, Any]:
        """As plain values."""
        return {key: value for key, value in vars(self).items() if key != "shares" or self.vetoes}


class Jury(nn.Module):
    """Named members, fusions of their features, and aggregates of their scores.

    It checks no input and owns no classifier. The first that it meets is the one it is bound to.
    """

    def __init__(
        self, detectors: Mapping[str, "Detector"], aggregates: Mapping[str, Aggregate] | None = None
    ) -> None:
        super().__init__()
        self.detectors, self.aggregates = dict(detectors), dict(aggregates or {})
        self._held = nn.ModuleList(detectors.values())  # a ModuleDict refuses a dot in a name
        self._layers: dict[str, tuple[str, ...]] = {}

    @property
    def names(self) -> list[str]:
        """Of all detectors and aggregates."""
        return [*self.detectors, *self.aggregates]

    @property
    def scorers(self) -> list[str]:
        """`names`, without the members whose heads were never fitted and that only lend features."""
        lent = {part for name in self.detectors for part in self.members_of(name)}
        return [n for n in self.names if n not in lent or self.detectors[n].head.is_fitted]

    @property
    def members(self) -> dict[str, "Detector"]:
        """The detectors that look at images themselves."""
        return {name: own for name, own in self.detectors.items() if not self.members_of(name)}

    def members_of(self, name: str) -> list[str]:
        """Those of this jury that a fusion or an aggregate is made of; none for a member."""
        if name in self.aggregates:
            return list(self.aggregates[name].members or self.members)
        return [part for part in self.detectors[name].member_names() if part in self.detectors]

    def subset(self, names: Iterable[str]) -> "Jury":
        """These, with the members that they name. An aggregate of all takes whichever remain."""
        wanted = set(names)
        for name in wanted & self.aggregates.keys():
            wanted |= set(self.aggregates[name].members or ())
        for name in wanted & self.detectors.keys():
            wanted |= set(self.members_of(name))
        return Jury(
            {name: detector for name, detector in self.detectors.items() if name in wanted},
            {name: aggregate for name, aggregate in self.aggregates.items() if name in wanted},
        )

    def behind(self, name: str) -> "Jury":
        """All that the score `name` draws on."""
        return self.subset([name, *self.members_of(name)])

    @contextmanager
    def on(self, device: torch.device) -> Iterator[Self]:
        """Move to `device` for a block. Between stages a jury is on the CPU, with its tables."""
        try:
            yield self.to(device)
        finally:
            self.cpu()

    def bind(self, classifier: Classifier, x: Tensor) -> Self:
        """Settle which of the classifier's layers each member reads in images like `x`."""
        self._layers = {n: tuple(d.hidden_layers(classifier, x)) for n, d in self.members.items()}
        return self

    def forward(self, classifier: Classifier, x: Tensor) -> tuple[Tensor, Columns]:
        """The logits [N, classes] and every score [N] of images [N, C, H, W]."""
        seen = self.observe(classifier, x)
        scores = self.score(self.extract(seen))
        return seen.logits, scores

    def observe(
        self, classifier: Classifier, x: Tensor, logits: Tensor | None = None
    ) -> Observation:
        """The one pass that all members share. It runs when the first asks for it."""
        if not self._layers:
            self.bind(classifier, x)
        layers = [name for own in self._layers.values() for name in own]
        return Observation(classifier, x, layers, logits)

    def extract(self, seen: Observation, names: Iterable[str] | None = None) -> Columns:
        """The features [N, F] of these members, or of all."""
        with full_precision(seen.images.device):
            wanted = self.members if names is None else names
            return {n: _columns(self.detectors[n].extract(seen), seen.images) for n in wanted}

    def reference(self, classifier: Classifier, x: Tensor, labels: Tensor) -> Columns:
        """What the members' `prepare` needs of clean images, as `MEMBER/KEY`."""
        seen = self.observe(classifier, x)
        with torch.no_grad(), full_precision(x.device):
            parts = {name: own.reference(seen, labels) for name, own in self.members.items()}
        return {f"{name}/{key}": rows for name, own in parts.items() for key, rows in own.items()}

    def prepare(self, rows: Mapping[str, Tensor], labels: Tensor) -> None:
        """Fit the members' statistics of clean images, from all batches of `reference` joined."""
        for name, member in self.members.items():
            own = {
                k.removeprefix(f"{name}/"): v for k, v in rows.items() if k.startswith(f"{name}/")
            }
            with torch.no_grad(), full_precision(labels.device):
                member.prepare(own, labels)
            member.keep_tensors(vars(member))

    def features(self, classifier: Classifier, *versions: Tensor) -> Columns:
        """Each member's features [N, all V, F] of `versions` [N, V, C, H, W], in passes that fit.

        Where attacks search in less than float32, the members that tolerate TF32 use it.
        """
        sample, members = versions[0][:, 0], self.members
        rough = sample.is_cuda and classifier.searcher(sample).rough

        def read(x: Tensor) -> Columns:
            found: Columns = {}
            for tf32 in (True, False):
                names = [n for n, own in members.items() if tf32 == (rough and own.tolerates_tf32)]
                with arithmetic(x.device, tf32):
                    found |= self.extract(self.observe(classifier, x), names)
            return {name: found[name] for name in members}

        return by_version(read, *versions, size=classifier.pass_size(sample))

    def inputs(self, name: str, features: Mapping[str, Tensor]) -> Tensor:
        """A detector's features [..., F], from those of the members."""
        parts = self.members_of(name)
        return (
            torch.cat([features[part].double() for part in parts], -1) if parts else features[name]
        )

    def score(self, features: Mapping[str, Tensor]) -> Columns:
        """Every score [...] from the members' features [..., F], once fitted and calibrated."""
        scores, scorers = {}, self.scorers
        for name, detector in self.detectors.items():
            if name in scorers:
                inputs = self.inputs(name, features)
                scores[name] = detector.score(inputs.flatten(0, -2)).reshape(inputs.shape[:-1])
        return scores | self.aggregate(scores, self.log_odds(scores))

    def log_odds(self, scores: Mapping[str, Tensor]) -> Columns:
        """Each calibrated detector's log-odds [...], from its scores."""
        lines = {name: detector.calibration for name, detector in self.detectors.items()}
        return {name: line[0] * scores[name] + line[1] for name, line in lines.items() if len(line)}

    def aggregate(
        self,
        scores: Mapping[str, Tensor],
        log_odds: Mapping[str, Tensor],
        ranks: Mapping[str, Tensor] | None = None,
    ) -> Columns:
        """Each aggregate's score [...], from the detectors' scores and log-odds [...]."""
        combined = {}
        for name, aggregate in self.aggregates.items():
            if aggregate.vetoes:
                combined[name] = self.objections(name, scores, ranks).amax(-1)
                continue
            source = log_odds if aggregate.calibrated else scores
            members = torch.stack([source[member] for member in self.members_of(name)], -1)
            combined[name] = RULES[aggregate.rule](members)
        return combined

    def objections(
        self, name: str, scores: Mapping[str, Tensor], ranks: Mapping[str, Tensor] | None = None
    ) -> Tensor:
        """[..., K]: log(share / p) for each member of the veto `name`, whose score is their largest.

        p is the share of natural images that the member scores as high, by its own or these `ranks`.
        So at any threshold each member raises its share of the false alarms, and none is outvoted.
        """
        members, shares = self.members_of(name), self.aggregates[name].shares or ()
        ranks = ranks or {member: self.detectors[member].natural_ranks for member in members}
        pairs = zip(members, shares, strict=True)
        return torch.stack([surprise(scores[n], ranks[n]) + math.log(s) for n, s in pairs], -1)


def _columns(features: Any, images: Tensor) -> Tensor:
    """[N, F], also from one number for each image."""
    if (
        isinstance(features, Tensor)
        and features.ndim in (1, 2)
        and features.shape[0] == images.shape[0]
    ):
        return features if features.ndim == 2 else features[:, None]
    found = list(features.shape) if isinstance(features, Tensor) else type(features).__name__
    raise InputError(f"`extract` must return a tensor [N] or [N, features], not {found}.")
