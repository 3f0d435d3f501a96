"""A jury holds detectors that work together, and is the one way from images to their scores."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from advjury.detectors.aggregation import RULES
from advjury.detectors.base import Detector, extract_features, prepare_and_keep
from advjury.detectors.observation import Observation
from advjury.detectors.p_values import joint_surprise, surprise
from advjury.networks import Classifier
from advjury.support.chunks import by_version
from advjury.support.cuda import arithmetic
from advjury.support.torch_modes import full_precision

Columns = dict[str, Tensor]
"""Columns are named tensors with one row for each image."""


@dataclass(frozen=True)
class Aggregate:
    """An aggregate applies a rule of `RULES`, or `veto`, to its `members`, by default to all."""

    rule: str
    members: tuple[str, ...] | None = None
    calibrated: bool = True
    """If false, a member that `gives_log_odds` is not calibrated, as in AGREE's paper."""
    shares: tuple[float, ...] | None = None
    """A veto's shares are each member's part of the false alarms. They sum to 1."""
    together: tuple[str, ...] = ()
    """These members of a veto add up their evidence, and object as one with their shares joined."""

    @property
    def vetoes(self) -> bool:
        return self.rule == "veto"

    def describe(self) -> dict[str, Any]:
        """Return the settings as plain values."""
        optional = ("shares", "together")
        return {key: value for key, value in vars(self).items() if value or key not in optional}


class Jury(nn.Module):
    """A jury holds named members, fusions of their features, and aggregates of their scores.

    It checks no input and owns no classifier, but binds itself to the first that it meets.
    """

    def __init__(
        self, detectors: Mapping[str, Detector], aggregates: Mapping[str, Aggregate] | None = None
    ) -> None:
        super().__init__()
        self.detectors, self.aggregates = dict(detectors), dict(aggregates or {})
        self._held = nn.ModuleList(detectors.values())  # a ModuleDict refuses a dot in a name
        self._layers: dict[str, tuple[str, ...]] = {}

    @property
    def names(self) -> list[str]:
        """Return the names of all detectors and aggregates."""
        return [*self.detectors, *self.aggregates]

    @property
    def scorers(self) -> list[str]:
        """Return `names`, without members that only lend features and have no fitted head."""
        lent = {part for name in self.detectors for part in self.members_of(name)}
        return [n for n in self.names if n not in lent or self.detectors[n].head.is_fitted]

    @property
    def members(self) -> dict[str, Detector]:
        """Return the detectors that look at images themselves."""
        return {name: self.detectors[name] for name in self.detectors if not self.members_of(name)}

    def members_of(self, name: str) -> list[str]:
        """Return the names that a fusion or an aggregate is made of. A member has none."""
        if name in self.aggregates:
            return list(self.aggregates[name].members or self.members)
        return [part for part in self.detectors[name].member_names() if part in self.detectors]

    def subset(self, names: Iterable[str]) -> "Jury":
        """Return a jury of `names` and their members. An aggregate of all takes whichever remain."""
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
        """Return the jury of all that the score `name` draws on."""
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
        """Return the logits [N, classes] and every score [N] of images [N, C, H, W]."""
        seen = self.observe(classifier, x)
        scores = self.score(self.extract(seen))
        return seen.logits, scores

    def observe(
        self, classifier: Classifier, x: Tensor, logits: Tensor | None = None
    ) -> Observation:
        """Return the one pass that all members share. It runs when the first asks for it."""
        if not self._layers:
            self.bind(classifier, x)
        layers = [name for member_layers in self._layers.values() for name in member_layers]
        return Observation(classifier, x, layers, logits)

    def extract(self, seen: Observation, names: Iterable[str] | None = None) -> Columns:
        """Return the features [N, F] of these members, or of all."""
        wanted = self.members if names is None else names
        return {name: extract_features(self.detectors[name], seen) for name in wanted}

    def reference(self, classifier: Classifier, x: Tensor, labels: Tensor) -> Columns:
        """Return what the members' `prepare` needs of clean images, as `MEMBER/KEY`."""
        seen = self.observe(classifier, x)
        with torch.no_grad(), full_precision(x.device):
            return {
                f"{name}/{key}": rows
                for name, member in self.members.items()
                for key, rows in member.reference(seen, labels).items()
            }

    def prepare(self, rows: Mapping[str, Tensor], labels: Tensor) -> None:
        """Fit the members' statistics of clean images, from all batches of `reference` joined."""
        for name, member in self.members.items():
            keys = [key for key in rows if key.startswith(f"{name}/")]
            references = {key.removeprefix(f"{name}/"): rows[key] for key in keys}
            prepare_and_keep(member, references, labels)

    def features(self, classifier: Classifier, *versions: Tensor) -> Columns:
        """Return each member's features [N, all V, F] of `versions` [N, V, C, H, W], in chunks.

        Where attacks search in less than float32, the members that tolerate TF32 use it.
        """
        sample, members = versions[0][:, 0], self.members
        rough = sample.is_cuda and classifier.searcher(sample).rough

        def read(x: Tensor) -> Columns:
            features: Columns = {}
            for tf32 in (True, False):
                names = [n for n in members if tf32 == (rough and members[n].tolerates_tf32)]
                with arithmetic(x.device, tf32):
                    features |= self.extract(self.observe(classifier, x), names)
            return {name: features[name] for name in members}

        return by_version(read, *versions, size=classifier.pass_size(sample))

    def inputs(self, name: str, features: Mapping[str, Tensor]) -> Tensor:
        """Return a detector's features [..., F], from those of the members."""
        parts = self.members_of(name)
        if not parts:
            return features[name]
        return torch.cat([features[part].double() for part in parts], -1)

    def score(self, features: Mapping[str, Tensor]) -> Columns:
        """Return every score [...] from the members' features [..., F], once the jury is calibrated."""
        scores, scorers = {}, self.scorers
        for name, detector in self.detectors.items():
            if name in scorers:
                inputs = self.inputs(name, features)
                scores[name] = detector.score(inputs.flatten(0, -2)).reshape(inputs.shape[:-1])
        return scores | self.aggregate(scores, self.log_odds(scores))

    def log_odds(self, scores: Mapping[str, Tensor]) -> Columns:
        """Return each calibrated detector's log-odds [...], from its scores."""
        lines = {name: detector.calibration for name, detector in self.detectors.items()}
        return {name: line[0] * scores[name] + line[1] for name, line in lines.items() if len(line)}

    def aggregate(
        self,
        scores: Mapping[str, Tensor],
        log_odds: Mapping[str, Tensor],
        ranks: Mapping[str, Tensor] | None = None,
    ) -> Columns:
        """Return each aggregate's score [...], from the detectors' scores and log-odds [...]."""
        combined = {}
        for name, aggregate in self.aggregates.items():
            if aggregate.vetoes:
                combined[name] = self.objections(name, scores, ranks).amax(-1)
                continue
            combined[name] = RULES[aggregate.rule](self.votes(name, scores, log_odds))
        return combined

    def votes(
        self, name: str, scores: Mapping[str, Tensor], log_odds: Mapping[str, Tensor]
    ) -> Tensor:
        """Return the members' log-odds [..., K] that an aggregate other than a veto combines."""
        scaled = self.calibrated_members(name)
        votes = [(log_odds if m in scaled else scores)[m] for m in self.members_of(name)]
        return torch.stack(votes, -1)

    def calibrated_members(self, name: str) -> list[str]:
        """Return the members whose scores an aggregate needs calibrated on attacks. A veto has none."""
        aggregate = self.aggregates[name]
        return [
            member
            for member in (() if aggregate.vetoes else self.members_of(name))
            if aggregate.calibrated or not self.detectors[member].gives_log_odds
        ]

    def objections(
        self, name: str, scores: Mapping[str, Tensor], ranks: Mapping[str, Tensor] | None = None
    ) -> Tensor:
        """Return log(share / p) [..., K] for the members of a veto, whose score is the largest.

        p is the share of natural images that the member scores as high, by its own or these `ranks`.
        So at any threshold each member raises its share of the false alarms, and none is outvoted.
        Members that vote `together` all get the p of their sum of −log p, by Fisher's method.
        """
        members, veto = self.members_of(name), self.aggregates[name]
        ranks = ranks or {member: self.detectors[member].natural_ranks for member in members}
        shares = dict(zip(members, veto.shares or (), strict=True))
        surprises = {member: surprise(scores[member], ranks[member]) for member in members}
        if veto.together:
            surprises |= dict.fromkeys(
                veto.together, joint_surprise([surprises[n] for n in veto.together])
            )
            shares |= dict.fromkeys(veto.together, sum(shares[n] for n in veto.together))
        return torch.stack([surprises[n] + math.log(shares[n]) for n in members], -1)
