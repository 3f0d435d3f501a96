"""This module loads image classifiers of Hugging Face's `transformers`. It runs no code from a hub."""

import importlib
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn

from advjury.errors import InputError, first_line, require
from advjury.networks.classifier import Normalize
from advjury.support.image_files import Preprocessing

PREFIX = "hf:"
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_UNCROPPED_SIDE = 384  # from which ConvNeXt's processor stretches
# These could name code to download, or change with no change to the model.
_UNSTORED = re.compile(
    r"_.*|auto_map|\w+_implementation|quantization_config|transformers_version|dtype"
)


def hub_name(architecture: str | None) -> str | None:
    """Return the repository or folder in `OWNER/NAME` or `hf:NAME`, or else None."""
    text = architecture or ""
    if text.startswith(PREFIX):
        return text.removeprefix(PREFIX)
    return text if re.fullmatch(r"(?!timm/)\w[\w.-]*/[\w.-]+", text) else None


def describe(
    name: str, normalised: bool
) -> tuple[dict[str, Any], list[float], list[float], dict[str, Any]]:
    """Return a model's settings, its mean and std, and its preprocessing.

    A folder needs no image processor if the user has `normalised` the images.
    """
    with _asking(name) as library:
        config = library.AutoConfig.from_pretrained(name, trust_remote_code=False)
    require(
        any("ForImageClassification" in kind for kind in config.architectures or ())
        and config.model_type != "timm_wrapper",
        f"'{name}' is {config.architectures}, not an image classifier of transformers. Name a "
        "`...ForImageClassification` model.",
    )
    settings = _stored(json.loads(config.to_json_string(use_diff=False)))
    channels = getattr(config, "num_channels", 3)
    if Path(name).is_dir() and not any(Path(name, file).is_file() for file in _PROCESSOR_FILES):
        require(
            normalised,
            f"'{name}' has no {_PROCESSOR_FILES[0]}, which says how to prepare images. Save the "
            "image processor there with `save_pretrained`, or set the classifier's `mean` and `std`.",
        )
        size = {"size": config.image_size} if getattr(config, "image_size", None) else {}
        return settings, [0.0] * channels, [1.0] * channels, size | {"channels": channels}
    with _asking(name) as library:
        processor = library.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    steps = processor.to_dict()
    mean, std = (np.broadcast_to(values, channels).tolist() for values in _normalisation(steps))
    wishes = _wishes(steps) | {"channels": channels}
    _compare(name, processor, wishes, Normalize(mean, std))
    return settings, mean, std, wishes


def download(name: str) -> nn.Module:
    """Return the network with its published weights."""
    with _asking(name) as library:
        network, report = library.AutoModelForImageClassification.from_pretrained(
            name, trust_remote_code=False, dtype=torch.float32, output_loading_info=True
        )
    missing = sorted(key for key in report["missing_keys"] if "num_batches_tracked" not in key)
    require(
        not missing,
        f"'{name}' lacks {len(missing)} of its network's weights ({', '.join(missing[:3])}), which "
        "would be random. Save the whole trained model with `save_pretrained`.",
    )
    return network


def untrained(settings: Mapping[str, Any], classes: int) -> nn.Module:
    """Return the network that `describe` gave the `settings` of."""
    library = _transformers()
    require(settings.get("model_type") != "timm_wrapper", "Name a timm model as `timm/NAME`.")
    # The settings may be a stranger's, and those of other models fetch the backbones that they name.
    classifiers = library.models.auto.modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES
    kind = settings.get("model_type")
    require(
        kind in classifiers,
        f"transformers has no image classifier '{kind}'. Run `pip install -U transformers`.",
    )
    config = library.AutoConfig.for_model(**_stored(settings))
    if config.num_labels != classes:
        config.num_labels = classes
    return library.AutoModelForImageClassification.from_config(config, trust_remote_code=False)


def _stored(settings: Mapping[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in settings.items() if not _UNSTORED.fullmatch(key)}
    nested = (key for key in kept if key.endswith("config") and isinstance(kept[key], dict))
    return kept | {key: _stored(kept[key]) for key in nested}


def _normalisation(processor: Mapping[str, Any]) -> tuple[np.ndarray, np.ndarray]:
    """Return the one mean and std, for pixels in [0, 1], that do all of a processor's scaling."""
    rescales = processor.get("do_rescale", True)
    scale = round(255 * processor.get("rescale_factor", 1 / 255) if rescales else 255, 9)
    normalises = processor.get("do_normalize")
    mean, std = (processor["image_mean"], processor["image_std"]) if normalises else (0, 1)
    # EfficientNet's may subtract 1 first, and may divide by the std a second time.
    mean = np.add(mean, bool(rescales and processor.get("rescale_offset")))
    std = np.multiply(std, processor["image_std"] if processor.get("include_top") else 1)
    return mean / scale, std / scale


def _wishes(processor: Mapping[str, Any]) -> dict[str, Any]:
    size, cropped = processor.get("size") or {}, processor.get("do_center_crop")
    short = size.get("shortest_edge")
    kind, share = processor.get("image_processor_type", ""), processor.get("crop_pct")
    if kind.startswith("Levit") and short:
        short = int(256 / 224 * short)
    elif kind.startswith("PoolFormer") and share and size.get("height") == size.get("width"):
        short = int((short or size["height"]) / share)
    resized = [short, short] if short else [size.get("height", 0), size.get("width", 0)]
    resize, sides, crop = "crop" if short else "squash", resized, 1.0
    if cropped:
        sides = [processor["crop_size"][side] for side in ("height", "width")]
        crop = sides[0] / (resized[0] or sides[0])
    elif short and share:
        resize, crop = ("crop", share) if short < _UNCROPPED_SIDE else ("squash", 1)
    method = Image.Resampling(int(processor.get("resample", 2))).name.lower()
    wishes = {"size": sides, "resize": resize, "crop": crop, "interpolation": method}
    # Stored runs of other kinds were made with the nearest centre, which is at most a pixel away.
    is_exact = cropped and (crop > 1 or kind.startswith(("EfficientNet", "Levit", "PoolFormer")))
    return wishes | ({"rounds_down": True} if is_exact else {})


def _compare(name: str, processor: Any, wishes: Mapping[str, Any], normalize: Normalize) -> None:
    """Refuse a processor that does something else to a picture than these `wishes` would."""
    blobs = np.random.default_rng(0).integers(0, 256, (6, 8, 3), dtype=np.uint8)
    picture = Image.fromarray(blobs).resize((640, 480), Image.Resampling.BICUBIC)
    picture = picture.convert("L" if wishes["channels"] == 1 else "RGB")
    expected = (
        processor(picture, return_tensors="pt")["pixel_values"] * normalize.std + normalize.mean
    )
    alike = list(expected.shape[1:]) == [wishes["channels"], *wishes["size"]]
    if alike:
        settings = {key: value for key, value in wishes.items() if key != "size"}
        preprocessing = Preprocessing(height=wishes["size"][0], width=wishes["size"][1], **settings)
        alike = (preprocessing.read(picture) - expected).abs().mean() < 0.02
    require(
        alike,
        f"'{name}' prepares images in a way that advjury does not know. Wrap the model and its "
        "preprocessing in a module that takes pixels in [0, 1], and give that as `model`.",
    )


def _transformers() -> Any:
    try:
        return importlib.import_module("transformers")
    except ImportError:
        raise InputError(
            "Hugging Face models need transformers. Run `pip install transformers`."
        ) from None


@contextmanager
def _asking(name: str) -> Iterator[Any]:
    library = _transformers()
    try:
        yield library
    except Exception as error:  # its HTTP client has errors of its own
        raise InputError(
            f"The Hugging Face model '{name}' could not be loaded ({first_line(error)}). "
            + (
                "Check that folder's files."
                if Path(name).is_dir()
                else "Check the name and the internet connection."
            )
        ) from None
