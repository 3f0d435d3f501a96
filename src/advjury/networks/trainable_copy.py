"""A replica is a classifier as a plain module, which can be trained."""

import copy

from torch import Tensor, nn

from advjury.errors import InputError
from advjury.networks.classifier import Classifier
from advjury.networks.loading.models import ModelSpec
from advjury.networks.loading.outputs import heads
from advjury.networks.model_checks import copied
from advjury.networks.model_copies import Borrowed


class Replica(nn.Module):
    """A replica is a float32 copy of `classifier` that maps pixels in [0, 1] to logits.

    Args:
        shape: The images' shape (C, H, W).
        spec: How to make it again, unless it is a copy of the classifier under attack.
    """

    def __init__(
        self, classifier: Classifier, shape: tuple[int, ...], spec: ModelSpec | None = None
    ) -> None:
        super().__init__()
        model = None if isinstance(classifier.model, Borrowed) else copied(classifier.model)
        if model is None:
            raise InputError(
                "The model is a function or cannot be copied, so it cannot be the witness (a "
                "second, adversarially trained classifier). Name another network as "
                "`witness.model` or `witness.architecture`."
            )
        self.model, self.normalize = model.float(), copy.deepcopy(classifier.normalize)
        self.shape, self.spec = shape, spec
        blank = classifier.normalize.mean.new_zeros(1, *shape)
        self._habits, self._classes = classifier.check(blank), classifier.count_classes(blank)

    def forward(self, x: Tensor) -> Tensor:
        """Return the logits [N, classes] of images [N, C, H, W]."""
        return self._habits.run(lambda z: heads(self.model(z), self._classes)[0], self.normalize(x))
