"""Harmless changes are everyday changes to an image, which a guard should not take for attacks."""

import io
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from PIL import Image, ImageFilter
from torch import Tensor

from advjury.attacks import Attack, Problem
from advjury.attacks.rounding import is_8_bit
from advjury.errors import require, unknown
from advjury.support.code_hash import identify
from advjury.support.image_files import Preprocessing
from advjury.support.imports import import_object
from advjury.support.limits import check_pixels
from advjury.support.randomness import Draws
from advjury.support.settings import build, plain
from advjury.support.side_files import find_photos
from advjury.support.storage import file_hash, fingerprint
from advjury.support.torch_modes import check_images
from advjury.tables import FOLDS

_LARGEST = {"noise": 1, "jpeg": 100, "brightness": 1, "blur": 20, "sharpen": 10, "resize": 1}
_FEWEST_EXAMPLES = 25


@dataclass(frozen=True, kw_only=True)
class _Harmless(Attack):
    """A harmless change is an `Attack`, so that it reaches a feature table as one."""

    family: ClassVar[str] = "harmless"
    seeks_boundary: ClassVar[bool] = False
    needs_float32: ClassVar[bool] = True

    def changed(self, x: Tensor, ids: Tensor) -> Tensor:
        """Return the images `x` [N, C, H, W], whose places in the data set are `ids` [N], changed."""
        raise NotImplementedError

    def apply(self, x: Tensor, ids: Tensor | None = None) -> Tensor:
        """Return the changed images in [0, 1], which have 8 bits if those of `x` do."""
        ids = torch.arange(len(x), device=x.device) if ids is None else ids
        changed = self.changed(x, ids).clamp(0, 1)
        return (255 * changed).round() / 255 if is_8_bit(x) else changed

    def search(self, problem: Problem) -> Tensor:
        return self.changed(problem.x, problem.ids)


@dataclass(frozen=True, kw_only=True)
class Change(_Harmless):
    """This is one of the changes that `Harmless` describes."""

    kind: str
    amount: float

    @property
    def label(self) -> str:
        amount = self.amount
        return {
            "noise": f"Gaussian noise, σ = {255 * amount:.3g}/255",
            "jpeg": f"JPEG, quality {amount:g}",
            "brightness": f"{abs(amount - 1):.0%} {'darker' if amount < 1 else 'brighter'}",
            "blur": f"Blur, σ = {amount:g} px",
            "sharpen": f"Sharpened by {amount:.0%}",
            "resize": f"Resized to {amount:.0%} and back",
        }[self.kind]

    def changed(self, x: Tensor, ids: Tensor) -> Tensor:
        if self.kind == "noise":
            return x + self.amount * Draws.for_images(x, "harmless").normal(*x.shape[1:])
        return self.amount * x if self.kind == "brightness" else edit_pictures(x, self._edited)

    def _edited(self, picture: Image.Image) -> Image.Image:
        if self.kind == "blur":
            return picture.filter(ImageFilter.GaussianBlur(self.amount))
        if self.kind == "sharpen":
            return picture.filter(ImageFilter.UnsharpMask(1, round(100 * self.amount), 0))
        if self.kind == "resize":
            width, height = (max(1, round(self.amount * side)) for side in picture.size)
            return picture.resize((width, height)).resize(picture.size)
        file = io.BytesIO()
        picture.save(file, "JPEG", quality=round(self.amount))
        return Image.open(file)


@dataclass(frozen=True, kw_only=True)
class _UsersChange(_Harmless):
    """This change is a user's function from images [N, C, H, W] in [0, 1] to images like them."""

    _function: Callable[[Tensor], Tensor]

    @property
    def inputs(self) -> dict[str, Any]:
        return {"code": identify(self._function)}

    def changed(self, x: Tensor, ids: Tensor) -> Tensor:
        changed = self._function(x.clone())
        alike = isinstance(changed, Tensor) and changed.shape == x.shape
        require(
            alike,
            f"A function under `harmless` must return a tensor {list(x.shape)}, the shape of its "
            "input.",
        )
        check_images(changed.clamp(0, 1) if changed.is_floating_point() else changed)
        return changed.to(x)


@dataclass(frozen=True, kw_only=True)
class _Examples(_Harmless):
    """This change puts one of a user's example files in the place of each image."""

    _files: tuple[Path, ...]
    _preprocessing: Preprocessing

    @property
    def inputs(self) -> dict[str, Any]:
        return {"files": fingerprint([file_hash(file) for file in self._files])}

    def changed(self, x: Tensor, ids: Tensor) -> Tensor:
        # With a multiple of the folds, an example always stands in for images of one fold.
        count = len(self._files) - len(self._files) % FOLDS
        files = (self._files[place] for place in (ids % count).tolist())
        return torch.stack([self._preprocessing.read(file) for file in files]).to(x)


@dataclass(frozen=True)
class Harmless:
    """Harmless changes are everyday edits to clean images, which the guard should accept.

    Detectors learn that the edited images are clean, and the threshold allows for them.

    Args:
        noise: The standard deviation of Gaussian noise.
        jpeg: The quality of compression.
        brightness: The share by which images are made darker, and brighter.
        blur: The standard deviation of a Gaussian blur, in pixels.
        sharpen: The strength of an unsharp mask.
        resize: The share of their sides that images are shrunk to, before they are enlarged again.
        added: A user's changes by name: each a function, or the files of a folder of examples.
    """

    noise: float | None = None
    jpeg: int | None = None
    brightness: float | None = None
    blur: float | None = None
    sharpen: float | None = None
    resize: float | None = None
    added: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name, amount in self.amounts.items():
            most = _LARGEST[name]
            require(0 < amount <= most, f"{name} must be above 0 and at most {most}, not {amount}.")
        check_pixels("noise", self.noise or 0)

    @property
    def amounts(self) -> dict[str, float]:
        """Return the amount of each bundled change that is in use."""
        return {name: getattr(self, name) for name in _LARGEST if getattr(self, name) is not None}

    @property
    def changes(self) -> dict[str, Change]:
        """Return the bundled changes by their labels."""
        changes = [
            Change(kind=kind, amount=value)
            for kind, amount in self.amounts.items()
            for value in ((1 - amount, 1 + amount) if kind == "brightness" else (amount,))
        ]
        return {change.label: change for change in changes}

    def all_changes(self, preprocessing: Preprocessing, splits: set[str]) -> dict[str, _Harmless]:
        """Return the bundled changes and then the user's, for images that serve these `splits`.

        Of every five examples, two are for `fit`, two for `calibration` and one for `test`.
        """
        turns = ("fit", "calibration", "fit", "calibration", "test")
        changes: dict[str, _Harmless] = {**self.changes}
        for name, given in self.added.items():
            if callable(given):
                changes[name] = _UsersChange(_function=given)
            else:
                files = (file for n, file in enumerate(given) if turns[n % len(turns)] in splits)
                changes[name] = _Examples(_files=tuple(files), _preprocessing=preprocessing)
        return changes

    def describe(self) -> dict[str, Any]:
        """Return the settings as plain values."""
        added = {
            n: plain(v) if callable(v) else f"{len(v)} examples" for n, v in self.added.items()
        }
        return self.amounts | added


USUAL = Harmless(2 / 255, 75, 0.2)
"""A guard's false alarms are always counted on these changes."""
FOR_PHOTOS = Harmless(**USUAL.amounts, blur=1.0, sharpen=1.0, resize=0.5)  # type: ignore[arg-type]
"""Photos get all these by default, and a change that is named without an amount gets this one."""


def read_harmless(section: Any, are_photos: bool = False) -> Harmless:
    """Return the settings from a name, a list of names, or a mapping from names to amounts.

    A name of the user's own maps to a function, its import path, or a folder of examples.
    """
    if section is False:
        return Harmless()
    section = [section] if isinstance(section, str) else section or {}
    given = dict.fromkeys(map(str, section)) if isinstance(section, list) else section
    require(
        isinstance(given, Mapping), f"harmless must list changes such as noise, not {section!r}."
    )
    amounts, added = dict[str, Any](FOR_PHOTOS.amounts if are_photos else {}), {}
    for name, value in given.items():
        if value is False:
            if name not in _LARGEST and (close := get_close_matches(name, _LARGEST, 1, 0.7)):
                raise unknown("harmless change", name, close)  # any other may be a base's own
            amounts.pop(name, None)
        elif name in _LARGEST:
            amounts[name] = FOR_PHOTOS.amounts[name] if value is None or value is True else value
        elif callable(value) or (isinstance(value, str | os.PathLike) and _is_path(value)):
            added[str(name)] = _users_change(name, value)
        else:
            raise unknown("harmless change", name, _LARGEST)
    return build(Harmless, amounts, "harmless", added=added)


def _is_path(value: Any) -> bool:
    """Tell a folder or an import path from an amount, such as 2/255, under a mistyped name."""
    return Path(value).expanduser().exists() or any(map(str.isalpha, str(value)))


def _users_change(name: str, value: Any) -> Any:
    if callable(value) or not (folder := Path(value).expanduser()).is_dir():
        is_code = callable(value) or {".", ":"} & set(Path(value).name)
        require(is_code, f"harmless.{name}: there is no folder '{value}'. Check the path.")
        function = value if callable(value) else import_object(str(value))
        require(callable(function), f"harmless.{name} must be a function or a folder of examples.")
        return function
    files, _ = find_photos([folder], [])
    require(
        len(files) >= _FEWEST_EXAMPLES,
        f"harmless.{name} has {len(files)} examples. Put {_FEWEST_EXAMPLES} or more images in its "
        "folder.",
    )
    return tuple(files)


def edit_pictures(x: Tensor, edit: Callable[[Image.Image], Image.Image]) -> Tensor:
    """Return images [N, C, H, W] after an edit: colour ones whole, others channel by channel."""
    pixels = (x * 255).round().to("cpu", torch.uint8)
    colour = x.shape[1] == 3
    pictures = (pixels.permute(0, 2, 3, 1) if colour else pixels.flatten(0, 1)).numpy()
    edited = np.stack([np.asarray(edit(Image.fromarray(picture))) for picture in pictures])
    stacked = torch.from_numpy(edited).to(x.device) / 255
    return stacked.permute(0, 3, 1, 2).contiguous() if colour else stacked.reshape(x.shape)
