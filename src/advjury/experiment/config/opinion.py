"""The `opinion` section: which published network gives the second opinion."""

from dataclasses import dataclass

import torch

from advjury.data.load_data import Splits
from advjury.data.stores import predict
from advjury.errors import require
from advjury.networks import Classifier
from advjury.networks.published_encoder import PublishedEncoder

_IMAGENET = "vit_small_patch16_224.augreg_in21k_ft_in1k", 176
_FEATURES = "vit_small_patch14_dinov2.lvd142m", 168
_COMPARED_IMAGES, _LEAST_AGREEMENT = 16, 0.3


@dataclass(frozen=True)
class OpinionSettings:
    """The detector `opinion` asks a second, published network for the label, which is chosen here.

    Args:
        architecture: A vision transformer of timm, such as `timm/vit_base_patch14_dinov2.lvd142m`.
            By default a ViT-S for ImageNet's classes, and DINOv2's small one for any others.
        size: The side, in pixels, that images are resized to for this network. By default 176 if
            the network has the classifier's ImageNet classes, and otherwise 168.
        photos_only: Leave the opinion out for images of up to 128×128 pixels.
    """

    architecture: str | None = None
    size: int | None = None
    photos_only: bool = False

    def __post_init__(self) -> None:
        valid = self.size is None or 16 <= self.size <= 1024
        require(valid, f"size must lie between 16 and 1024 pixels, not {self.size}.")

    def download(self, classifier: Classifier, splits: Splits) -> PublishedEncoder:
        """Return the network. It keeps its own classes only if they are the classifier's."""

        def encoder(name: str, side: int, classes: int | None) -> PublishedEncoder:
            name = (self.architecture or name).removeprefix("timm/").removeprefix("timm:")
            with torch.random.fork_rng([]):
                # Bilinear enlarging leaves a grid, which cost DINOv2 five points on CIFAR-10.
                return PublishedEncoder(
                    name,
                    self.size or side,
                    splits.shape,
                    classes,
                    pretrained=True,
                    enlarging="bicubic",
                )

        if splits.classes == 1000 and (network := encoder(*_IMAGENET, None)).classes == 1000:
            x = splits["calibration"].batch(slice(_COMPARED_IMAGES)).images
            agreeing = predict(Classifier(network), x) == predict(classifier, x)
            if agreeing.double().mean() >= _LEAST_AGREEMENT:
                return network
        return encoder(*_FEATURES, 0)
