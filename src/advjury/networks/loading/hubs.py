"""This module asks torchvision, timm and Hugging Face about their models and published weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from advjury.errors import InputError, first_line
from advjury.networks.loading import hugging_face
from advjury.networks.loading.classes import imagenet_names
from advjury.networks.loading.models import import_timm, timm_config, torchvision_weights

_INTERPOLATIONS = ("bilinear", "bicubic", "nearest", "lanczos")


@dataclass(frozen=True)
class Published:
    """This is a registry's entry for one model.

    Args:
        architecture: The model's name, as `ModelSpec` takes it.
        wishes: The preprocessing that the published weights were evaluated with.
        names: The names of those weights' classes.
        config: A Hugging Face model's settings.
    """

    architecture: str
    mean: list[float]
    std: list[float]
    wishes: dict[str, Any]
    names: Sequence[str] = ()
    config: dict[str, Any] | None = None

    def download(self) -> nn.Module:
        """Return the network with its published weights, which the library keeps for the next time."""
        library, _, name = self.architecture.partition(":")
        if self.config is not None:
            return hugging_face.download(name)
        try:
            if library == "timm":
                return import_timm().create_model(name, pretrained=True)
            from torchvision.models import get_model  # slow to import

            weights = torchvision_weights(name)
            return get_model(name.partition(".")[0], weights=weights, progress=False)
        except Exception as error:  # each library's HTTP client has errors of its own
            raise InputError(
                f"The weights of {self.architecture} could not be downloaded "
                f"({first_line(error)}). Check the internet connection, or name a `checkpoint`."
            ) from None


def is_published(architecture: str | None) -> bool:
    """Return whether this names a model of torchvision, timm or Hugging Face."""
    known = (architecture or "").startswith(("torchvision:", "timm:", "timm/"))
    return known or hugging_face.hub_name(architecture) is not None


def look_up(architecture: str, pretrained: bool, normalised: bool = False) -> Published:
    """Return the entry for `torchvision:NAME`, `timm:NAME`, `timm/NAME`, `OWNER/NAME` or `hf:NAME`.

    Args:
        normalised: Whether the user gives the mean or std, so that the entry need not.
    """
    if name := hugging_face.hub_name(architecture):
        settings, mean, std, wishes = hugging_face.describe(name, normalised)
        labels = sorted(settings["id2label"].items(), key=lambda pair: int(pair[0]))
        names = [str(label) for _, label in labels if not str(label).startswith("LABEL_")]
        return Published(hugging_face.PREFIX + name, mean, std, wishes, names, settings)
    if architecture.startswith("torchvision:"):
        name = architecture.removeprefix("torchvision:")
        weights = torchvision_weights(name)
        if pretrained:  # by name, since the default weights can change
            name = f"{name.partition('.')[0]}.{weights.name}"
        preset = weights.transforms()
        side, resized = preset.crop_size[0], preset.resize_size[0]
        wishes = _wishes((3, side, side), side / resized, preset.interpolation.value)
        names = weights.meta["categories"]
        return Published(f"torchvision:{name}", list(preset.mean), list(preset.std), wishes, names)
    name = architecture[len("timm:") :].removeprefix("hf-hub:").removeprefix("timm/")
    config = timm_config(name)
    if pretrained and config.tag:
        name = f"{name.partition('.')[0]}.{config.tag}"
    wishes = _wishes(config.input_size, config.crop_pct, config.interpolation)
    if config.crop_mode in ("squash", "border"):
        fill = {"fill": list(config.mean)} if config.crop_mode == "border" else {}
        wishes |= {"resize": config.crop_mode} | fill
    subset = import_timm().data.infer_imagenet_subset(config.to_dict()) if pretrained else None
    names = imagenet_names(subset) if subset else []
    return Published(f"timm:{name}", list(config.mean), list(config.std), wishes, names)


def _wishes(shape: tuple[int, ...], crop: float, interpolation: str) -> dict[str, Any]:
    return {
        "channels": shape[0],
        "size": list(shape[1:]),
        "crop": crop,
        "interpolation": interpolation if interpolation in _INTERPOLATIONS else "bilinear",
    }
