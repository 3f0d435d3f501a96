"""Detectors that work together: members, fusions of their features, aggregates of their scores."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from advjury.detectors.aggregation import RULES
from advjury.detectors.base import Detector
from advjury.detectors.fusion import Fusion
from advjury.detectors.observation import Observation
from advjury.networks import Classifier
from advjury.support.arithmetic import arithmetic
from advjury.support.chunks import by_version
from advjury.support.runtime import full_precision


@dataclass(frozen=True)
class Aggregate:
    """A rule of `aggregation.RULES` over named members; over all of them if `members` is None."""

    rule: str
    members: tuple[str, ...] | None = None
    calibrated: bool = True
    """False takes the members' scores as log-odds, as the paper does with its shallow detectors."""


@dataclass
class Jury:
    """Named detectors, fusions among them, and aggregates."""

    detectors: dict[str, Detector]
    aggregates: dict[str, Aggregate] = field(default_factory=dict)

    @property
    def members(self) -> dict[str, Detector]:
        """The detectors that look at images themselves."""
        return {name: d for name, d in self.detectors.items() if not isinstance(d, Fusion)}

    def members_of(self, name: str) -> list[str]:
        """Those that a fusion or an aggregate is made of; none for a member."""
        if name in self.aggregates:
            return list(self.aggregates[name].members or self.members)
        detector = self.detectors[name]
        return detector.names if isinstance(detector, Fusion) else []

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

    def inputs(self, name: str, features: Mapping[str, Tensor]) -> Tensor:
        """A detector's features [..., F], from those of the members."""
        parts = self.members_of(name)
        return (
            torch.cat([features[part].double() for part in parts], -1) if parts else features[name]
        )

    def score(self, features: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Every score [...] from the members' features [..., F], once fitted and calibrated."""
        scores, log_odds = {}, {}
        for name, detector in self.detectors.items():
            inputs = self.inputs(name, features)
            scores[name] = detector.score(inputs.flatten(0, -2)).reshape(inputs.shape[:-1])
            slope, intercept = detector.calibration
            log_odds[name] = slope * scores[name] + intercept
        return scores | self.aggregate(scores, log_odds)

    def aggregate(
        self, scores: Mapping[str, Tensor], log_odds: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        """Each aggregate's log-odds [...], from the detectors' scores and log-odds [...]."""
        combined = {}
        for name, aggregate in self.aggregates.items():
            source = log_odds if aggregate.calibrated else scores
            members = torch.stack([source[member] for member in self.members_of(name)], -1)
            combined[name] = RULES[aggregate.rule](members)
        return combined


def shared_features(
    detectors: Mapping[str, Detector], classifier: Classifier, *versions: Tensor
) -> dict[str, Tensor]:
    """Each detector's features [N, all V, F] of `versions` [N, V, C, H, W], from shared passes.

    Where attacks search in less than float32, the detectors that tolerate TF32 use it.
    """
    sample = versions[0][:, 0]
    rough = sample.is_cuda and classifier.searcher(sample).rough

    def read(x: Tensor) -> dict[str, Tensor]:
        features: dict[str, Tensor] = {}
        for tf32 in (True, False):
            own = {n: d for n, d in detectors.items() if tf32 == (rough and d.tolerates_tf32)}
            layers = [name for d in own.values() for name in d.hidden_layers(classifier, x)]
            seen = Observation(classifier, x, layers)
            with arithmetic(x.device, tf32), full_precision(x.device):
                features |= {name: detector.extract(seen) for name, detector in own.items()}
        return {name: features[name] for name in detectors}

    return by_version(read, *versions, size=classifier.pass_size(sample))
