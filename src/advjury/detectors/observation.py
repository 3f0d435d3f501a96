"""An observation is one classifier pass that all detectors share."""

from collections.abc import Callable, Sequence

from torch import Tensor

from advjury.networks import Classifier
from advjury.networks.layers import find_layers, layouts, pooled


class Observation:
    """An observation holds images [N, C, H, W], and computes the classifier's outputs on demand.

    Args:
        layers: Hidden layers that will be asked for, so that one pass records them all.
        logits: The logits, if they are known already.
    """

    def __init__(
        self,
        classifier: Callable[[Tensor], Tensor],
        images: Tensor,
        layers: Sequence[str] = (),
        logits: Tensor | None = None,
    ) -> None:
        self.classifier = Classifier.of(classifier)
        self.images = images
        self._layers = tuple(layers)
        self._logits = logits
        self._hidden: dict[str, Tensor] = {}

    @property
    def logits(self) -> Tensor:
        """Return the classifier's logits [N, classes]."""
        if self._logits is None:
            self._observe(())
        assert self._logits is not None
        return self._logits

    @property
    def features(self) -> Tensor:
        """Return the last hidden layer, pooled to [N, width], or the logits if the model shows none."""
        names = find_layers(self.classifier, self.images, 1)
        if not names:
            return self.logits
        return pooled(self.hidden(names)[0], layouts(self.classifier, self.images, names)[0])

    def hidden(self, layers: Sequence[str]) -> list[Tensor]:
        """Return the outputs [N, ...] of the named layers."""
        if not self._hidden.keys() >= set(layers):
            self._observe(layers)
        return [self._hidden[name] for name in layers]

    def _observe(self, layers: Sequence[str]) -> None:
        self._layers = tuple(dict.fromkeys([*self._layers, *layers]))
        if self._layers:
            self._logits, self._hidden = self.classifier.with_hidden(self.images, self._layers)
        else:
            self._logits = self.classifier(self.images)
