"""This module reads clean or attacked images that were made anywhere, and pairs them by name."""

import os
import re
import unicodedata
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from torch import Tensor

from advjury.errors import InputError, require, unknown
from advjury.support.array_files import SUFFIXES, LazyArray, held_arrays, open_arrays
from advjury.support.image_files import Preprocessing
from advjury.support.pixel_arrays import (
    IMAGE_KEYS,
    LABEL_KEYS,
    ONLY_0_AND_1,
    channels_first,
    class_indices,
    label_names,
    labels_beside,
    naming,
    plain_pixels,
)
from advjury.support.side_files import readable_images
from advjury.support.storage import file_hash, fingerprint

_CLEAN_KEYS = ("x_clean", "clean", "clean_images", "clean_inputs", "x_orig", "x_nat", "x_test")
_ATTACKED_KEYS = ["x_adv", "adv", "adv_x", "adv_images", "adv_inputs", "adv_complete", "advs"]
_ATTACKED_KEYS += ["x_test_adv", "images_adv", "adversarial", "adversarials", "attacked"]
_TRUE_LABEL_KEYS = ("y_true", "true_labels", "y_test", "clean_labels")
_ROLE = "(?:adv|adversarial|attacked|perturbed|clean|orig|original)"
_ROLE_TAG = re.compile(rf"^{_ROLE}(?:[-_. ]|(?=\d))|[-_. ]{_ROLE}$", re.IGNORECASE)
_VALUES_AT_ONCE = 2**20


class ImageSet(ABC):
    """This is a list of images, which are read when they are asked for."""

    name: str
    """This is what the user called the set."""
    count: int
    ids: list[int] | None = None
    """These are the images' rows in the data that they come from, if their file says so."""
    files: list[Path]
    """The set is read from these files."""

    @abstractmethod
    def read(self, rows: Sequence[int], shaping: Preprocessing, rounded: bool = False) -> Tensor:
        """Return images [N, C, H, W] in [0, 1]. `rounded` ones are what an 8-bit file would hold."""

    @abstractmethod
    def row_name(self, row: int) -> str:
        """Return the words for one image in a message."""

    @abstractmethod
    def digest(self) -> str:
        """Return a hash of the stored bytes."""

    def labels(self) -> Tensor | None:
        """Return the labels [count] of an array that is stored with the images, if there is one."""
        return None

    def batches(self, shaping: Preprocessing) -> Iterator[Tensor]:
        """Yield all the images [N, C, H, W], a few megabytes at a time."""
        size = max(torch.get_num_threads(), _VALUES_AT_ONCE // (3 * shaping.height * shaping.width))
        for start in range(0, self.count, size):
            yield self.read(range(start, min(start + size, self.count)), shaping)


class FileSet(ImageSet):
    """These image `files` are known by their `names`, which are their paths below `root`."""

    def __init__(self, name: str, root: Path, files: list[Path]) -> None:
        self.name, self.root, self.files, self.count = name, root, files, len(files)
        self.names = ["/".join(file.parts[len(root.parts) :]) for file in files]

    def read(self, rows: Sequence[int], shaping: Preprocessing, rounded: bool = False) -> Tensor:
        return torch.stack(shaping.read_all([self.files[row] for row in rows]))

    def row_name(self, row: int) -> str:
        return repr(self.names[row])

    def digest(self) -> str:
        with ThreadPoolExecutor() as pool:
            return fingerprint(self.names, list(pool.map(file_hash, self.files)))

    def by_folder(self) -> list["FileSet"]:
        """Return a set for each folder in the root, or none if the root holds images itself."""
        folders: dict[str, list[Path]] = {}
        for file, name in zip(self.files, self.names, strict=True):
            if "/" not in name:
                return []
            folders.setdefault(name.partition("/")[0], []).append(file)
        return [
            FileSet(str(Path(self.name, folder)), self.root / folder, files)
            for folder, files in folders.items()
        ]


class ArraySet(ImageSet):
    """These images are the rows of the one among `arrays` that has a usual name, or else `key`."""

    def __init__(
        self,
        name: str,
        arrays: Mapping[str, LazyArray],
        attacked: bool,
        file: Path | None = None,
        key: str | None = None,
    ) -> None:
        self.name, self._attacked = name, attacked
        self.files = [file] if file else []
        with self._naming():
            self._key = _image_key(arrays, attacked, key)
            self._pixels = arrays[self._key]
            self.count = self._pixels.shape[0]
            require(self.count, "There are no images. Check the array.")
            # Labels and ids that are as long as another array of images belong to that one.
            lengths = {array.shape[:1] for array in arrays.values() if _holds_images(array)}
            foreign = lengths - {(self.count,)}
            self._arrays = {k.lower(): a for k, a in arrays.items() if a.shape[:1] not in foreign}
            self.shape = (first := self._stored([0])).shape[1:]
            if first.dtype == torch.uint8:  # as after a cast of floats
                tops = (self._stored([row]).max() for row in range(self.count))
                require(any(top > 1 for top in tops), ONLY_0_AND_1)
            self.ids = _ids(self._arrays["ids"], self.count) if "ids" in self._arrays else None

    def labels(self) -> Tensor | None:
        for file in self.files:
            if file.suffix.lower() == ".npy" and (beside := labels_beside(file)):
                return read_labels(beside, self.count)
        matching = [] if self._attacked else label_names(self._key.lower())  # y_adv may be targets
        for key in (*matching, *_TRUE_LABEL_KEYS, *LABEL_KEYS):
            # An attack's `targets` are the classes that it aims at.
            if key in self._arrays and not (self._attacked and "target" in key):
                with self._naming():
                    return class_indices(self._arrays[key].read(), self.count)
        return None

    def read(self, rows: Sequence[int], shaping: Preprocessing, rounded: bool = False) -> Tensor:
        with self._naming():
            pixels = self._stored(rows, shaping.shape)
            if pixels.dtype == torch.uint8:
                pixels = pixels / 255
            elif rounded:
                pixels = (255 * pixels).round() / 255
            if pixels.shape[1:] == shaping.shape:
                return pixels
            return torch.stack([shaping.convert(image) for image in pixels])

    def as_stored(self, rows: Sequence[int]) -> Tensor:
        """Return images [N, C, H, W] in [0, 1], at their own size."""
        return self.read(rows, Preprocessing(self.shape[0], self.shape[1], self.shape[2]))

    def has_shape(self, shape: Sequence[int]) -> bool:
        """Return whether the images are (C, H, W) as they are stored, with channels first or last."""
        return self._stored([0], shape).shape[1:] == tuple(shape)

    def row_name(self, row: int) -> str:
        return f"row {row}"

    def digest(self) -> str:
        whole = file_hash(self.files[0])
        return whole if self._key in ("images", "arr_0") else fingerprint(whole, self._key)

    def _stored(self, rows: Sequence[int], expected: Sequence[int] = ()) -> Tensor:
        pixels = self._pixels.read(list(rows))
        if pixels.shape[1:] == tuple(expected):
            return plain_pixels(pixels)
        if pixels.ndim == 4 and (pixels.shape[3], *pixels.shape[1:3]) == tuple(expected):
            return plain_pixels(pixels.transpose(0, 3, 1, 2))
        return plain_pixels(channels_first(pixels))

    def _naming(self) -> AbstractContextManager[None]:
        return naming(self.files[0]) if self.files else nullcontext()


def open_images(
    source: Any, attacked: bool = False, name: str = "images", apart_from: Iterable[Any] = ()
) -> ImageSet:
    """Open image files and folders, one file of arrays, or arrays in memory.

    Args:
        source: `FILE:KEY` names one array of a file. Arrays may be `(images, labels)` or a mapping.
        attacked: Take the array with a name such as `x_adv`, where there are several.
        name: What to call arrays in memory.
        apart_from: Of these sources, those that are folders inside this one are left out.
    """
    given = paths_of(source)
    if not given:
        return ArraySet(name, held_arrays(source), attacked)
    for path in filter(names_arrays, given):
        require(len(given) == 1, f"Give '{path}' alone, and not together with other images.")
        file, key = _file_and_key(path)
        require(file.is_file(), f"There is no file '{file}'. Check the path.")
        return ArraySet(str(path), open_arrays(file), attacked, file, key)
    places = [_absolute(path) for path in given]
    root = Path(os.path.commonpath([path if path.is_dir() else path.parent for path in places]))
    others = [_absolute(path) for other in apart_from for path in paths_of(other)]
    inner = [o for o in others if o.is_dir() and any(path in o.parents for path in places)]
    files = [_absolute(file) for file in readable_images(given)]
    files = [file for file in dict.fromkeys(files) if not any(map(file.is_relative_to, inner))]
    require(files, f"There are no images in '{given[0]}'. Check the path.")
    return FileSet(str(given[0]) if len(given) == 1 else str(root), root, files)


def paths_of(source: Any) -> list[Path]:
    """Return the paths that `source` is or lists, and none for anything else."""
    items = source if isinstance(source, list | tuple) else [source]
    named = all(isinstance(item, str | os.PathLike) for item in items)
    return [Path(item).expanduser() for item in items] if named else []


def names_arrays(path: Path) -> bool:
    """Return whether `path` is a file of arrays, or `FILE:KEY`."""
    return not path.is_dir() and _file_and_key(path)[0].suffix.lower() in SUFFIXES


def read_labels(path: Path, count: int) -> Tensor:
    """Return the labels [count] that are `FILE:KEY`, a file's only array, or one of a usual name."""
    file, key = _file_and_key(path)
    require(file.is_file(), f"There is no file of labels at '{file}'. Check the path.")
    arrays = open_arrays(file)
    with naming(file):
        if key is None:
            usual = [name for name in arrays if name.lower() in (*_TRUE_LABEL_KEYS, *LABEL_KEYS)]
            found = usual or list(arrays)
            held = ", ".join(found) or "no array"
            require(
                len(found) == 1, f"The file holds {held}. Name the array of labels, as in FILE:KEY."
            )
            key = found[0]
        if key not in arrays:
            raise unknown("array", key, arrays)
        return class_indices(arrays[key].read(), count)


def sources_by_name(attacked: Sequence[str], clean: Sequence[str]) -> list[int | None]:
    """Return the place among the `clean` paths of each `attacked` one, or None unless just one fits.

    Paths fit if the shorter is the end of the longer. `a.png`, `a.jpg.png` and `a_adv.png` all fit
    `a.jpg`.
    """
    # A key is a path's last parts, and whether those are all of it. Slashes keep spellings apart.
    places: dict[tuple[tuple[str, ...], bool], int | None] = {}
    depth = 1 + max(name.count("/") for name in attacked)
    for place, name in enumerate(clean):
        *folders, file = _parts(name)
        stem = PurePosixPath(file).stem
        for spelling in (file, f"{stem}/", f"{_untagged(stem)}//"):
            parts = (*folders, spelling)
            for length in range(1, 1 + min(len(parts), depth)):
                key = parts[-length:], length == len(parts)
                places[key] = None if key in places else place

    def source(name: str) -> int | None:
        *folders, file = _parts(name)
        stem = PurePosixPath(file).stem
        spellings = file, stem, f"{stem}/", f"{_untagged(stem)}//"
        paths = [(*folders, spelling) for spelling in spellings]
        keys = [(path, whole) for whole in (True, False) for path in paths]
        keys += [(path[start:], True) for start in range(1, len(folders) + 1) for path in paths]
        return next((places[key] for key in keys if key in places), None)

    return list(map(source, attacked))


def numbers_in(names: Sequence[str]) -> list[int | None]:
    """Return the number that names each file, as 17 is of `0017.png` and `adv_17.png`, or None."""
    stems = (_untagged(PurePosixPath(name).stem) for name in names)
    return [int(stem) if stem.isdecimal() else None for stem in stems]


def repeated(sources: Sequence[Hashable]) -> list[int]:
    """Return the rows that share the first source which is named more than once."""
    counts = Counter(source for source in sources if source is not None)
    shared = [source for source, count in counts.items() if count > 1][:1]
    return [row for row, source in enumerate(sources) if source in shared]


def _untagged(stem: str) -> str:
    return _ROLE_TAG.sub("", stem)


def _holds_images(array: LazyArray) -> bool:
    return len(array.shape) in (3, 4)


def _image_key(arrays: Mapping[str, LazyArray], attacked: bool, key: str | None) -> str:
    images = {name.lower(): name for name, array in arrays.items() if _holds_images(array)}
    if key is not None:
        if key.lower() not in images:
            raise unknown("array of images", key, images.values())
        return images[key.lower()]
    require(
        "arr_1" not in images,
        "The file holds several arrays of images without names. Join them into one, or name them, "
        "as in `numpy.savez(path, images=...)`.",
    )
    found = [name for name in (_ATTACKED_KEYS if attacked else _CLEAN_KEYS) if name in images]
    # Beside an array with an unusual name, `x` may well be the clean images.
    doubtful = attacked and images.keys() - {*_CLEAN_KEYS, *IMAGE_KEYS}
    found += [name for name in (["images"] if doubtful else IMAGE_KEYS) if name in images]
    others = [name for name in images if name not in (_CLEAN_KEYS if attacked else _ATTACKED_KEYS)]
    others = others or list(images) * attacked  # attacks may be saved under their sources' key
    if found or len(others) == 1:
        return images[(found or others)[0]]
    if images:
        listed = ", ".join(images.values())
        require(
            others,
            f"The file holds {listed}, but no clean images. Give the file of the originals, or "
            "name an array as in FILE:KEY.",
        )
        raise InputError(f"The file holds {listed}. Choose one array, as in FILE:KEY.")
    held = ", ".join(f"{name} {list(array.shape)}" for name, array in arrays.items())
    raise InputError(
        f"Images must be an array [N, C, H, W], [N, H, W, C] or [N, H, W], but there is "
        f"{held or 'no array of numbers'}. Stack them, and save them as `images`."
    )


def _ids(array: LazyArray, count: int) -> list[int]:
    ids = array.read()
    valid = ids.shape == (count,) and ids.dtype.kind in "ui" and len(set(ids.tolist())) == count
    require(valid, f"`ids` must be {count} different whole numbers, one for each image.")
    return ids.tolist()


def _file_and_key(path: Path) -> tuple[Path, str | None]:
    file, colon, key = path.name.rpartition(":")
    named = colon and Path(file).suffix.lower() in SUFFIXES and not path.exists()
    return (path.with_name(file), key) if named else (path, None)


def _absolute(path: Path) -> Path:
    """Return `path` without `..`, and with its links as they are, since their names are the user's."""
    return Path(os.path.abspath(path))  # noqa: PTH100


def _parts(name: str) -> list[str]:
    return unicodedata.normalize("NFC", name).split("/")
