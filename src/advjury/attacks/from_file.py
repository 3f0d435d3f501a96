"""This module reads adversarial images from a file, as an arm of a suite."""

import functools
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from advjury.attacks import norms
from advjury.attacks.base import Attack
from advjury.attacks.engine.problem import Problem
from advjury.errors import DamagedFileError, InputError, require
from advjury.support.storage import file_hash, read_checkpoint
from advjury.support.torch_modes import check_images


class _Contents(NamedTuple):
    images: Tensor
    rows: dict[int, int]
    """This maps a source id to its row of `images`."""
    digest: str


@dataclass(frozen=True, kw_only=True)
class FromFile(Attack):
    """This attack returns images that were attacked elsewhere, matched to their sources by id.

    Args:
        path: A `.npz` or `.pt` file with `images` and optionally `ids`, or a `.npy` or `.pt` file
            with the images alone. They are uint8 or floats in [0, 1], as [N, C, H, W],
            [N, H, W, C] or [N, H, W]. An id is the source image's row in its data file; without
            `ids`, row i is the attack on image i.
        norm, eps: If given, the budget. An image well beyond it is an error, since it most likely
            belongs to another source.
    """

    family: ClassVar[str] = "file"
    takes_mask: ClassVar[bool] = False
    needs_float32: ClassVar[bool] = True

    path: Path
    norm: str | None = None
    eps: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.eps is None or self.norm, "eps needs a norm. Add `norm: inf`, 2 or 1.")
        path = Path(self.path).expanduser()
        require(path.is_file(), f"There is no file of images at '{path}'. Check the path.")
        status = path.stat()
        object.__setattr__(self, "path", path)
        object.__setattr__(
            self, "_contents", _read(path.resolve(), status.st_mtime_ns, status.st_size)
        )

    @property
    def effort(self) -> str:
        return self.path.name

    def describe(self) -> dict[str, Any]:
        """Return the settings, with the file's hash in place of its path, which decides nothing."""
        settings = super().describe()
        del settings["path"]
        return settings | {"sha256": vars(self)["_contents"].digest}

    def search(self, problem: Problem) -> Tensor:
        stored: _Contents = vars(self)["_contents"]
        x, ids = problem.x, problem.ids.tolist()
        missing = [source for source in ids if source not in stored.rows]
        require(
            not missing,
            f"'{self.path}' has no image for the source ids {missing[:5]}. It must cover every "
            "image that is evaluated; store the clean image where an attack failed.",
        )
        images = torch.stack([stored.images[stored.rows[source]] for source in ids])
        if images.shape[1:] != x.shape[1:]:
            images = images[:, None] if images.ndim == 3 else images.movedim(3, 1)
        require(
            images.shape == x.shape,
            f"'{self.path}' holds images of shape {list(stored.images.shape[1:])}, but the data's "
            f"are {list(x.shape[1:])}. Check that it was made from this data set.",
        )
        images = images.to(x).contiguous() / (255 if images.dtype == torch.uint8 else 1)
        if self.norm and self.eps is not None:
            largest = float(norms.size(images - x, self.norm).max())
            rounding = 0.5 / 255 * x[0].numel() ** (1 / float(self.norm))  # to 8 bits
            require(
                largest <= 1.001 * (self.eps + rounding),
                f"'{self.path}' has an image {largest:.4g} from its source in L{self.norm}, beyond "
                f"eps={self.eps:g}. Check its ids and the budget.",
            )
        return images


@functools.lru_cache(maxsize=4)  # seeding a group builds its arms again
def _read(path: Path, modified: int, size: int) -> _Contents:
    content = _load(path)
    arrays = content if isinstance(content, Mapping) else {"images": content}
    images = arrays.get("images")
    if not isinstance(images, Tensor) or images.ndim not in (3, 4):
        raise InputError(
            f"'{path}' must hold `images` of shape [N, C, H, W]. Save them by that name."
        )
    if images.dtype != torch.uint8:
        try:
            check_images(images if images.ndim == 4 else images[:, None])
        except InputError as error:
            raise InputError(f"In '{path}': {error}") from None
    ids = torch.as_tensor(arrays.get("ids", range(len(images))), device="cpu")
    valid = ids.shape == images.shape[:1] and not ids.is_floating_point()
    rows = {source: row for row, source in enumerate(ids.tolist() if valid else ())}
    require(
        len(rows) == len(images),
        f"In '{path}', `ids` must be {len(images)} different whole numbers, one for each image.",
    )
    return _Contents(images.detach(), rows, file_hash(path))


def _load(path: Path) -> Any:
    if path.suffix.lower() not in (".npz", ".npy"):
        return read_checkpoint(path)
    try:
        with path.open("rb") as file:
            content = np.load(file, allow_pickle=False)
            if isinstance(content, np.ndarray):
                return torch.from_numpy(content)
            return {key: torch.from_numpy(content[key]) for key in {"images", "ids"} & {*content}}
    except (ValueError, TypeError, OSError, EOFError, zipfile.BadZipFile, zlib.error):
        raise DamagedFileError(
            f"'{path}' is damaged, unreadable or holds more than numbers. Save it again with "
            "`numpy.savez(path, images=..., ids=...)`."
        ) from None
