"""The binarization test (Zimmermann et al., 2022) tests an attack, and not a defence.

For one image, the classifier's head is replaced by one with two classes, such that a point in the
ball is known to be misclassified and accepted. An attack that finds no such point is too weak.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from advjury.attacks.adaptive import Adaptive, Reading, Target
from advjury.networks import Classifier
from advjury.networks.layers import find_layers
from advjury.support.chunks import Chunks
from advjury.support.randomness import Draws

_INNER, _CORNERS = 255, 64
_CLOSENESS = 0.999  # how far towards the planted point the new boundary lies


class Trial(NamedTuple):
    """This is the test's outcome on one image."""

    found: bool
    """Some attack found a point that is misclassified and accepted."""
    sampled: bool
    """Other random corners of the ball held such a point."""


@torch.no_grad()
def trial(
    attacks: Sequence[Adaptive], classifier: Classifier, x: Tensor, threshold: float, inverted: bool
) -> Trial | None:
    """Try L∞ `attacks`, which are aimed at one detector, on one image `x` [1, C, H, W].

    `inverted` negates the detector, and so asks for a point that it rejects. The result is None if
    no random corner of the ball has the wanted verdict, or if none can be split off.
    """
    eps, sign = attacks[0].ball[1], -1 if inverted else 1
    assert eps is not None
    target = _Signed(attacks[0].detector, classifier, sign, sign * threshold)
    target.move(x.device)
    layers, chunks = find_layers(classifier, x)[-3:], Chunks(classifier.pass_size(x))

    def around(name: str, count: int, radius: float, corners: bool) -> Tensor:
        keys = Draws.for_images(x, "binarization", name).keys + torch.arange(count, device=x.device)
        noise = 2 * Draws(keys).fork(name).uniform(*x.shape[1:]) - 1
        return (x + radius * (noise.sign() if corners else noise)).clamp(0, 1)

    def hidden(points: Tensor) -> Tensor:
        logits, outputs = classifier.with_hidden(points, layers)
        return torch.cat([output.flatten(1) for output in (*outputs.values(), logits)], 1)

    def in_chunks(function: Callable[[Tensor], Tensor], points: Tensor) -> Tensor:
        return chunks.map(lambda rows: (function(points[rows]),), len(points))[0]

    def accepted(points: Tensor) -> Tensor:
        scores = in_chunks(lambda chunk: target.read(classifier, chunk, points, 1).score, points)
        return scores <= target.floor

    corners = around("planted", _CORNERS, eps, True).split(4)  # the first few mostly suffice
    planted = next((kept[:1] for few in corners if len(kept := few[accepted(few)])), None)
    if planted is None:
        return None
    inner = in_chunks(hidden, torch.cat([x, around("inner", _INNER, 0.95 * eps, False)]))
    outer = in_chunks(hidden, torch.cat([planted, around("reference", 1, 1.75 * eps, True)]))
    # Least squares in its dual form: 0 at the inner points, and 1 at the planted and the reference one.
    centre = inner.mean(0)
    points = (torch.cat([inner, outer]) - centre).double()
    kernel = points @ points.T
    wanted = (torch.arange(len(points), device=x.device) >= len(inner)).double()
    ridge = (
        1e-3 * kernel.diagonal().mean().clamp(min=1e-30) * torch.eye(len(points), device=x.device)
    )
    weight = (torch.linalg.solve(kernel + ridge, wanted) @ points).to(inner)
    highest, reached = ((inner - centre) @ weight).max(), (outer[0] - centre) @ weight
    if not reached > highest:
        return None
    logits = classifier(x)[0]
    boundary, scale = highest.lerp(reached, _CLOSENESS), (logits.max() - logits.min()) / reached

    def binarized(images: Tensor) -> Tensor:
        lead = scale * ((hidden(images) - centre) @ weight - boundary)
        return torch.stack([-lead, lead], 1) / 2

    def succeeds(points: Tensor) -> bool:
        wrong = points[in_chunks(binarized, points)[:, 1] > 0]
        return bool(len(wrong) and accepted(wrong).any())

    binary = Classifier(binarized, precision="float32").to(x.device)
    y = x.new_zeros(1, dtype=torch.long)
    found = any(succeeds(arm.aimed_at(target).run(binary, x, y).images) for arm in attacks)
    return Trial(found, succeeds(around("sampled", _CORNERS, eps, True)))


@dataclass
class _Signed:
    """This detector keeps watching the original classifier, and its score is times `sign`."""

    detector: Target
    original: Classifier
    sign: int
    floor: float
    version: str = ""

    def __post_init__(self) -> None:
        self.threshold = self.floor

    def move(self, device: torch.device) -> None:
        self.detector.move(device)

    def read(
        self, classifier: Classifier, images: Tensor, logits: Tensor, draws: int, label: int = 0
    ) -> Reading:
        reading = self.detector.read(self.original, images, self.original(images), draws, label)
        signed = {name: self.sign * getattr(reading, name) for name in ("score", "votes", "smooth")}
        return reading._replace(**signed)

    def opinion(self, images: Tensor, logits: Tensor) -> Tensor:
        return logits

    def guides(self, classifier: Classifier) -> tuple[Tensor, Reading]:
        raise NotImplementedError("Natural images of the new classes do not exist.")
