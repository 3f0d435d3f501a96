"""This module reads adversarial images that were made elsewhere, as an arm of a suite."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Self

from torch import Tensor

from advjury.attacks import norms
from advjury.attacks.base import Attack
from advjury.attacks.engine.problem import Problem
from advjury.errors import require
from advjury.support.image_files import Preprocessing
from advjury.support.image_sets import (
    ArraySet,
    FileSet,
    numbers_in,
    open_images,
    repeated,
    sources_by_name,
)
from advjury.support.pair_check import PairCheck


class _Stored:
    """This holds the opened images, which all copies of an attack share."""

    def __init__(self, path: Path) -> None:
        self.path, self.images = path, open_images(path, attacked=True)
        self.digest = self.images.digest()
        self._checks: dict[tuple[int, ...], PairCheck] = {}

    def pair_check(self, shaping: Preprocessing) -> PairCheck:
        if shaping.shape not in self._checks:
            self._checks[shaping.shape] = PairCheck(self.images.batches(shaping), self.images.count)
        return self._checks[shaping.shape]


@dataclass(frozen=True, kw_only=True)
class FromFile(Attack):
    """This attack returns images that were attacked elsewhere, each for its source.

    The attack cache recognises the images by their hash.

    Args:
        path: A folder of image files, or a `.npy`, `.npz` or `.pt` file, as `open_images` reads
            them. Row i is the attack on image i of the data, unless the file has `ids`. Files have
            the names of their sources or, if the data are no folder, their rows as names.
        norm, eps: If given, the budget. An image well beyond it is an error, since it most likely
            belongs to another source.
        check_pairs: Refuse images whose pixels show that they were made from other sources.
    """

    family: ClassVar[str] = "file"
    takes_mask: ClassVar[bool] = False
    needs_float32: ClassVar[bool] = True

    path: Path
    norm: str | None = None
    eps: float | None = None
    check_pairs: bool = True
    _stored: Any = field(default=None, compare=False, repr=False)
    _rows: Any = field(default=None, compare=False, repr=False)  # by source id
    _shaping: Preprocessing | None = field(default=None, compare=False, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.eps is None or self.norm, "eps needs a norm. Add `norm: inf`, 2 or 1.")
        object.__setattr__(self, "path", Path(self.path).expanduser())
        if self._stored is None or self._stored.path != self.path:
            object.__setattr__(self, "_stored", _Stored(self.path))
            object.__setattr__(self, "_rows", None)

    def for_sources(self, shaping: Preprocessing, files: Sequence[Path] = ()) -> Self:
        """Return this attack for data that are read with `shaping`, from these `files` if any."""
        return replace(self, _shaping=shaping, _rows=self._rows_by_source(files))

    @property
    def knows_sources(self) -> bool:
        """Return whether this attack came from `for_sources`."""
        return self._shaping is not None

    @property
    def effort(self) -> str:
        return self.path.name

    def describe(self) -> dict[str, Any]:
        """Return the settings, with the images' hash in place of their path, which decides nothing."""
        settings = super().describe()
        del settings["path"]
        return settings | {"sha256": self._stored.digest}

    def search(self, problem: Problem) -> Tensor:
        if self._rows is None:
            object.__setattr__(self, "_rows", self._rows_by_source(()))
        x, ids, stored = problem.x, problem.ids.tolist(), self._stored.images
        missing = [source for source in ids if source not in self._rows]
        require(
            not missing,
            f"'{self.path}' has no image for the source ids {missing[:5]}. Every image that is "
            "evaluated needs an attacked one; store the clean image where an attack failed.",
        )
        if isinstance(stored, ArraySet):
            require(
                stored.has_shape(x.shape[1:]),
                f"'{self.path}' holds images of shape {list(stored.shape)}, but the data's are "
                f"{list(x.shape[1:])}. Check that the attacks were made on this data set.",
            )
        rows = [self._rows[source] for source in ids]
        shaping = self._shaping or Preprocessing(x.shape[1], x.shape[2], x.shape[3])
        images = stored.read(rows, shaping).to(x)
        self._check_budget(images - x)
        if self.check_pairs:
            objection = self._stored.pair_check(shaping).objection(x, rows, stored.row_name)
            require(
                not objection,
                f"The images of '{self.path}' are paired wrongly: {objection}. Keep the data's order "
                "and names, or store `ids`. If the pairs are right, set `check_pairs: false`.",
            )
        return images

    def _rows_by_source(self, files: Sequence[Path]) -> dict[int, int]:
        stored = self._stored.images
        if not isinstance(stored, FileSet):
            return {source: row for row, source in enumerate(stored.ids or range(stored.count))}
        clean = [file.as_posix() for file in files]
        sources = sources_by_name(stored.names, clean) if clean else numbers_in(stored.names)
        require(
            not (twins := repeated(sources)),
            f"In '{self.path}', {' and '.join(map(stored.row_name, twins[:2]))} have the same "
            "source image. Set `path` to the folder of one attack.",
        )
        rows = {source: row for row, source in enumerate(sources) if source is not None}
        example = (
            "file the name of its clean image"
            if clean
            else "file the row of its clean image as its name, such as 17.png"
        )
        require(rows, f"No file in '{self.path}' pairs with the data. Give each {example}.")
        return rows

    def _check_budget(self, changes: Tensor) -> None:
        if self.norm and self.eps is not None:
            largest = float(norms.size(changes, self.norm).max())
            rounding = 0.5 / 255 * changes[0].numel() ** (1 / float(self.norm))  # to 8 bits
            require(
                largest <= 1.001 * (self.eps + rounding),
                f"'{self.path}' has an image at an L{self.norm} distance of {largest:.4g} from its "
                f"clean image, beyond eps={self.eps:g}. Check `eps`, and the file names or `ids` "
                "that pair the images.",
            )
