"""A target is a fitted detector as its attacker sees it."""

import copy
import math

import torch
from torch import Tensor

from advjury.attacks.adaptive import Reading
from advjury.detectors.jury import Jury
from advjury.networks import Classifier
from advjury.support.chunks import Chunks
from advjury.support.imports import is_bundled
from advjury.support.randomness import derive_seed

MOST_GUIDES = 100


class JuryTarget:
    """This is an `attacks.adaptive.Target` for one detector, fusion or aggregate of a jury.

    It works on a copy, so an attack changes neither the jury's device nor its draws.

    Args:
        naturals: Images [M, C, H, W] among which feature matching finds its guides.
        threshold: The detector's, if it has one. A random detector is judged on another draw, so
            there an attacker can rely only on the `floor`.
    """

    def __init__(
        self,
        jury: Jury,
        name: str,
        naturals: Tensor | None = None,
        floor: float = -math.inf,
        version: str = "",
        threshold: float = -math.inf,
    ) -> None:
        with torch.inference_mode(False):  # autograd refuses a state made under inference mode
            self._jury = copy.deepcopy(jury.behind(name))
        self._name, self._naturals, self.floor, self.version = name, naturals, floor, version
        is_random = any(member.is_random for member in self._jury.members.values())
        self.threshold = floor if is_random else max(floor, threshold)
        self._guides: tuple[Tensor, Reading] | None = None

    @property
    def uses_user_code(self) -> bool:
        """Return whether the attacker's gradient passes through a user's code."""
        return any(
            detector.wraps_code
            or detector.network_code() is not None
            or not all(is_bundled(type(part)) for part in (detector, detector.head))
            for detector in self._jury.detectors.values()
        )

    def move(self, device: torch.device) -> None:
        self._jury.to(device)
        if self._naturals is not None and self._naturals.device != device:
            self._naturals, self._guides = self._naturals.to(device), None

    def read(
        self, classifier: Classifier, images: Tensor, logits: Tensor, draws: int, label: int = 0
    ) -> Reading:
        jury = self._jury
        random = [name for name, member in jury.members.items() if member.is_random]
        seen = jury.observe(classifier, images, logits)
        features = jury.extract(seen, [name for name in jury.members if name not in random])
        readings = []
        for draw in range(draws if random else 1):
            for name in random:
                jury.detectors[name].redraw(derive_seed("attacker", label, draw))
            readings.append(self._reading(features | jury.extract(seen, random)))
        return Reading(*(torch.stack(parts).mean(0) for parts in zip(*readings, strict=True)))

    def opinion(self, images: Tensor, logits: Tensor) -> Tensor:
        members = list(self._jury.members.values())
        # Only a witness is hard to fool, so the others' votes must not lead away from its weak classes.
        witnesses = [member for member in members if member.second_classifier() is not None]
        cast = (member.vote(images, logits.shape[1]) for member in witnesses or members)
        votes = [vote.log_softmax(1) for vote in cast if vote is not None]
        return torch.stack(votes).sum(0) if votes else logits

    @torch.no_grad()
    def guides(self, classifier: Classifier) -> tuple[Tensor, Reading]:
        assert self._naturals is not None
        naturals = self._naturals[:MOST_GUIDES].detach().float()

        def work(rows: slice) -> tuple[Tensor, ...]:
            logits = classifier(naturals[rows])
            return logits, *self.read(classifier, naturals[rows], logits, 1)

        if self._guides is None:
            logits, *reading = Chunks(classifier.pass_size(naturals)).map(work, len(naturals))
            self._guides = logits, Reading(*reading)
        return self._guides

    def _reading(self, features: dict[str, Tensor]) -> Reading:
        jury = self._jury
        scores, aggregate = jury.score(features), jury.aggregates.get(self._name)
        joined = torch.cat([features[name].double() for name in jury.members], 1)
        score = scores[self._name]
        if aggregate and aggregate.vetoes:
            objections = jury.objections(self._name, scores)
            return Reading(score, objections, joined, objections.logsumexp(1))
        log_odds = scores | jury.log_odds(scores)
        if aggregate:
            return Reading(score, jury.votes(self._name, scores, log_odds), joined, score)
        vote = score if jury.detectors[self._name].gives_log_odds else log_odds[self._name]
        return Reading(score, vote[:, None], joined, score)
