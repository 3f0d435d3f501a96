"""The dynamically stable system (DSS, Algorithm 1) masks, inpaints, and watches the image drift."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from advjury.attacks.losses import ace
from advjury.attacks.norms import parse_norm, size
from advjury.detectors.base import Detector, TrainedNetwork
from advjury.detectors.gradient_estimates import is_attacked
from advjury.detectors.heads import Logistic
from advjury.detectors.observation import Observation
from advjury.errors import require
from advjury.networks import Classifier, Inpainter
from advjury.support.torch_modes import input_gradients


class Loop(NamedTuple):
    """This is the state after one loop t. Images are [N, C, H, W] and logits [N, classes]."""

    mask: Tensor
    """The mask M_t of equation 6 is false where the image was disrupted."""
    generated: Tensor
    """The generated image is x̂_t of equation 7, clipped to [0, 1]."""
    composed: Tensor
    """The composed image is x_t of equation 8."""
    composed_logits: Tensor


class DSS(Detector):
    """DSS repeatedly removes and inpaints the most influential pixels, and measures the drift.

    It fits logistic regression to how far the image and its logits lie from the input's in each
    loop (equations 10 and 11). The features are [N, loops × kinds × norms], flattened in that
    order. The kinds are the composed and the generated image's distance in pixels, then the same
    two in logits.

    The paper leaves the loop count and the norm open. Its mask is read as the elements, channel by
    channel, with the most negative gradient of the predicted class's cross-entropy. An attacker's
    gradient holds the masks fixed.

    Args:
        inpainter: A trained inpainter.
        loops: How many times pixels are removed and inpainted (n of the paper's Algorithm 1).
        ratio: r, the share of elements disrupted in each loop.
        norms: The norms in which each drift is measured.
        space: Use the distances in `pixel` space, in `logit` space, or `both`.
        c: The inverse regularisation strength of the logistic regression that scores the features.
    """

    head_settings = ("c",)
    head_module = "advjury.lightning_modules.DSSModule"
    trained_network = TrainedNetwork(
        "inpainter", "advjury.lightning_modules.InpainterModule", argument="inpainter"
    )

    def __init__(
        self,
        inpainter: Inpainter,
        loops: int = 5,
        ratio: float = 0.03,
        norms: Sequence[str | float] = ("1", "2"),
        space: Literal["both", "pixel", "logit"] = "both",
        c: float = 1.0,
    ) -> None:
        super().__init__(Logistic(c))
        require(loops >= 1, f"loops must be at least 1, not {loops}.")
        require(0 < ratio < 1, f"ratio must lie between 0 and 1, such as 0.03, not {ratio}.")
        require(norms, "norms is empty. Give at least one of 1, 2 and inf.")
        require(space in ("both", "pixel", "logit"), "space must be both, pixel or logit.")
        self.inpainter = inpainter.eval().requires_grad_(False)
        self.loops, self.ratio, self.space = loops, ratio, space
        self.norms = [parse_norm(norm) for norm in norms]

    def network_sizes(self) -> list[int]:
        return [self.inpainter.channels, self.inpainter.width, self.inpainter.levels]

    @classmethod
    def blank_network(
        cls, sizes: Sequence[int], classifier: Classifier, state: Mapping[str, Tensor]
    ) -> nn.Module:
        return Inpainter(*sizes)

    def drifts(self, features: Tensor) -> tuple[str, dict[str, Tensor]]:
        """Return a norm and, by space, the composed image's distances [..., loops] in `features`."""
        spaces = ("pixel", "logit") if self.space == "both" else (self.space,)
        norm = "2" if "2" in self.norms else self.norms[0]
        distances = features.unflatten(-1, (self.loops, len(spaces), 2, len(self.norms)))
        composed = distances[..., 0, self.norms.index(norm)]
        return norm, dict(zip(spaces, composed.unbind(-1), strict=True))

    def trajectory(self, classifier: Classifier, x: Tensor) -> Iterator[Loop]:
        """Yield the state after each loop, starting from images `x` [N, C, H, W]."""
        require(
            x.shape[1] == self.inpainter.channels,
            f"The inpainter was trained on {self.inpainter.channels} channels, but the images have "
            f"{x.shape[1]}. Train an inpainter on these images.",
        )
        x = x.float()
        _, gradient = _saliency(classifier, x)
        for remaining in reversed(range(self.loops)):
            mask = _keep_mask(gradient, self.ratio)
            generated = self.inpainter(x, mask).clamp(0, 1)
            x = torch.where(mask, x, generated)
            if remaining:  # one pass gives this loop's logits and the next loop's gradient
                logits, gradient = _saliency(classifier, x)
            else:
                logits = classifier(x)
            yield Loop(mask, generated, x, logits)

    def extract(self, seen: Observation) -> Tensor:
        drifts = []
        for loop in self.trajectory(seen.classifier, seen.images):
            if self.space != "logit":
                drifts += [loop.composed - seen.images, loop.generated - seen.images]
            if self.space != "pixel":
                generated_logits = seen.classifier(loop.generated)
                drifts += [loop.composed_logits - seen.logits, generated_logits - seen.logits]
        return torch.stack(
            [size(drift, norm).float() for drift in drifts for norm in self.norms], 1
        )


def _saliency(classifier: Classifier, x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the logits, and G_t of equation 5 up to a positive factor for each image."""
    attacked = is_attacked(x)  # then the logits keep their graph
    with input_gradients(x.device):
        point = x if attacked else x.detach().clone().requires_grad_()
        logits = classifier(point, eager=attacked)
        loss = ace(logits, logits.argmax(1), logits).sum()
        (gradient,) = torch.autograd.grad(loss, point, retain_graph=attacked)
    return logits if attacked else logits.detach(), gradient


def _keep_mask(gradient: Tensor, ratio: float) -> Tensor:
    """Return the mask of equation 6, with exactly the share `ratio` disrupted, also under ties."""
    flat = gradient.flatten(1)
    lowest = flat.topk(max(1, round(ratio * flat.shape[1])), largest=False, sorted=False).indices
    return torch.ones_like(flat, dtype=torch.bool).scatter(1, lowest, False).reshape(gradient.shape)
