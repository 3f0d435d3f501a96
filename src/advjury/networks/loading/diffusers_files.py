"""This module reads diffusion models of Hugging Face's `diffusers`. It runs no code and no pickle."""

import importlib
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from advjury.errors import InputError, first_line, require

_SCHEDULER_FILE = "scheduler_config.json"


def download(name: str) -> tuple[nn.Module, Tensor]:
    """Return the U-Net of a repository or folder, and its scheduler's β [steps].

    A pipeline has the two in the folders `unet` and `scheduler`, and older models side by side.
    """
    library = _diffusers()
    with _reading(name):
        folder = _configs(name)
        part = "unet" if (folder / "unet").is_dir() else ""
        settings = library.UNet2DModel.load_config(folder / part)
    scheduler = folder / ("scheduler" if (folder / "scheduler").is_dir() else "") / _SCHEDULER_FILE
    require(
        scheduler.is_file(),
        f"'{name}' has no {_SCHEDULER_FILE}, which gives its noise levels. Save its scheduler there.",
    )
    with _reading(name):
        schedule = library.DDPMScheduler.load_config(scheduler)
    is_latent = any((folder / coder).is_dir() for coder in ("vae", "vqvae"))
    require(
        _is_plain_ddpm(settings, schedule) and not is_latent,
        f"'{name}' is no unconditional DDPM that predicts the noise in pixels. Name one, such as "
        "google/ddpm-cifar10-32.",
    )
    with _reading(name):
        betas = library.DDPMScheduler.from_config(schedule).betas
        unet, report = library.UNet2DModel.from_pretrained(
            folder if Path(name).expanduser().is_dir() else name,
            subfolder=part,
            use_safetensors=True,
            low_cpu_mem_usage=False,
            output_loading_info=True,
        )
    require(
        not report["missing_keys"],
        f"'{name}' lacks {len(report['missing_keys'])} of its network's weights, which would be "
        "random. Save the whole trained model with `save_pretrained`.",
    )
    return unet, betas


def settings_of(unet: Any) -> dict[str, Any]:
    """Return the settings that `untrained` takes, without the place that the U-Net came from."""
    return {key: value for key, value in unet.config.items() if not key.startswith("_")}


def untrained(settings: Mapping[str, Any]) -> nn.Module:
    """Return a U-Net with these `settings` and random weights. Nothing is downloaded."""
    return _diffusers().UNet2DModel.from_config(dict(settings))


def _configs(name: str) -> Path:
    """Return a folder with the model's JSON files, so that a wrong model's weights stay on the hub."""
    if (folder := Path(name).expanduser()).is_dir():
        return folder
    from huggingface_hub import snapshot_download  # which comes with diffusers

    return Path(snapshot_download(name, allow_patterns="*.json"))


def _is_plain_ddpm(unet: Mapping[str, Any], scheduler: Mapping[str, Any]) -> bool:
    return (
        unet.get("_class_name") == "UNet2DModel"
        and unet.get("time_embedding_type", "positional") == "positional"
        and not any(map(unet.get, ("class_embed_type", "num_class_embeds", "center_input_sample")))
        and "beta_schedule" in scheduler
        and scheduler.get("prediction_type", "epsilon") == "epsilon"
    )


def _diffusers() -> Any:
    try:
        return importlib.import_module("diffusers")
    except ImportError:
        raise InputError(
            "A pretrained diffusion model needs diffusers. Run `pip install diffusers`."
        ) from None


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="huggingface_hub")  # of diffusers' own calls
            yield
    except Exception as error:  # the hub's client has errors of its own
        remedy = (
            "That folder needs a config.json and weights as safetensors."
            if Path(name).expanduser().is_dir()
            else "Check the name and the network, or name a folder that holds it."
        )
        raise InputError(
            f"The diffusion model '{name}' could not be loaded ({first_line(error)}). {remedy}"
        ) from None
