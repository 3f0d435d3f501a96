"""A frozen network from timm, which takes images of any size."""

from collections.abc import Sequence

from torch import Tensor, nn

from advjury.errors import InputError, first_line, require
from advjury.networks.classifier import Normalize
from advjury.networks.loading.models import import_timm, timm_config
from advjury.support.resampling import resized
from advjury.support.storage import fingerprint


class PublishedEncoder(nn.Module):
    """This maps pixels [N, C, H, W] in [0, 1] to the network's logits or, if it has none, features.

    Args:
        name: The name of a vision transformer in timm's registry, with the tag of its weights.
        side: The images are resized to a square of this side. Any but colour ones become grey.
        shape: (C, H, W) of the images.
        classes: 0 drops the network's own classes, and None keeps them.
        pretrained: Download the published weights, which timm keeps for the next time.
        enlarging: The interpolation for images that are smaller than `side`: bilinear or bicubic.
    """

    down: Tensor
    across: Tensor

    def __init__(
        self,
        name: str,
        side: int,
        shape: Sequence[int],
        classes: int | None,
        pretrained: bool,
        enlarging: str = "bilinear",
    ) -> None:
        super().__init__()
        timm = import_timm()
        # timm would take other names for addresses, and a guard's file must not make it open any.
        require(timm.is_model(name), f"timm has no model '{name}'. Check the name.")
        self.name, self.side, self.shape, self.enlarging = name, side, tuple(shape), enlarging
        config = timm_config(name)
        try:
            self.model = timm.create_model(
                name, pretrained=pretrained, img_size=side, num_classes=classes
            )
        except Exception as error:  # the hub's client has errors of its own
            raise InputError(
                f"timm/{name} could not be loaded ({first_line(error)}). Check the name and the "
                "internet connection."
            ) from None
        self.normalize = Normalize(config.mean, config.std)
        down, across = (resized(length, side, enlarging) for length in shape[1:])
        self.register_buffer("down", down, persistent=False)
        self.register_buffer("across", across.T.contiguous(), persistent=False)

    @property
    def classes(self) -> int:
        """Return the number of the network's own classes, which is 0 if it gives features."""
        return int(self.model.num_classes)

    def fingerprint(self) -> str:
        """Return a hash of the weights and of the side that the images are resized to."""
        return fingerprint(self.state_dict(), self.side)

    def forward(self, x: Tensor) -> Tensor:
        x = self.down @ x @ self.across
        colour = x if x.shape[1] == 3 else x.mean(1, keepdim=True).expand(-1, 3, -1, -1)
        return self.model(self.normalize(colour))
