"""This module opens the arrays of .npy, .npz and .pt files, and leaves them on disk."""

import shutil
import struct
import tempfile
import weakref
import zipfile
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy
from torch import Tensor

from advjury.errors import DamagedFileError, InputError
from advjury.support.pixel_arrays import as_array
from advjury.support.storage import read_checkpoint, writing

SUFFIXES = (".npy", ".npz", ".pt", ".pth", ".safetensors")
_ZIP_HEADER = struct.Struct("<26x2H")  # it ends with the lengths of the two fields that follow


class LazyArray:
    """This array is mapped anew for each read, since the pages of a lasting map would pile up."""

    def __init__(self, mapped: Callable[[], Any], shape: tuple[int, ...] | None = None) -> None:
        self._mapped, self.shape = mapped, tuple(shape or mapped().shape)

    def read(self, rows: list[int] | slice = slice(None)) -> np.ndarray:
        """Return a copy of these rows."""
        return np.array(as_array(self._mapped()[rows]))


def open_arrays(path: Path) -> dict[str, LazyArray]:
    """Return a file's arrays of numbers by name. Unnamed ones are `arr_0`, `arr_1` and so on."""
    try:
        if path.suffix.lower() == ".npy":
            return {"arr_0": LazyArray(partial(np.load, path, mmap_mode="r", allow_pickle=False))}
        if path.suffix.lower() == ".npz":
            return _open_npz(path)
        return _open_torch_file(path)
    except PermissionError:
        raise InputError(f"Cannot read '{path}'. Check its permissions.") from None
    except (ValueError, TypeError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error):
        raise DamagedFileError(
            f"'{path}' is damaged, or holds more than numbers. Save plain arrays or tensors, as in "
            "`numpy.savez(path, images=..., labels=...)`."
        ) from None


def held_arrays(content: Any) -> dict[str, LazyArray]:
    """Return what `open_arrays` does, for an array, a tuple or a mapping in memory."""
    return {name: LazyArray(partial(_member, content, name)) for name in _members(content)}


def _members(content: Any) -> dict[str, Any]:
    if not isinstance(content, Mapping):
        parts = content if isinstance(content, tuple | list) else [content]
        content = {f"arr_{place}": part for place, part in enumerate(parts)}
    listed = {  # labels and ids are often lists
        key: np.array(value)
        for key, value in content.items()
        if isinstance(value, list | range) and all(isinstance(item, int) for item in value)
    }
    arrays = {
        key: value for key, value in content.items() if isinstance(value, np.ndarray | Tensor)
    }
    return {str(key): value for key, value in (arrays | listed).items()}


def _member(content: Any, name: str) -> Any:
    return _members(content)[name]


def _open_torch_file(path: Path) -> dict[str, LazyArray]:
    content = read_checkpoint(path, mapped=True)
    if not zipfile.is_zipfile(path):  # which torch cannot map
        return held_arrays(content)
    return {name: LazyArray(partial(_torch_member, path, name)) for name in _members(content)}


def _torch_member(path: Path, name: str) -> Any:
    return _member(read_checkpoint(path, mapped=True, checked=True), name)


def _open_npz(path: Path) -> dict[str, LazyArray]:
    arrays = {}
    with zipfile.ZipFile(path) as archive:
        if archive.testzip():
            raise zipfile.BadZipFile
        for entry in archive.infolist():
            with archive.open(entry) as member:
                first_version = npy.read_magic(member) == (1, 0)
                read = npy.read_array_header_1_0 if first_version else npy.read_array_header_2_0
                shape, fortran, dtype = read(member)
                layout = {"dtype": dtype, "shape": shape, "order": "F" if fortran else "C"}
                if dtype.kind in "buif" and shape and all(shape):
                    mapped = _NpzMember(path, entry, member.tell(), layout)
                    arrays[entry.filename.removesuffix(".npy")] = LazyArray(mapped, shape)
    return arrays


@dataclass
class _NpzMember:
    """This maps one array of an .npz file. A compressed one is first unpacked to a temporary file."""

    archive: Path
    entry: zipfile.ZipInfo
    header_bytes: int
    layout: dict[str, Any]

    def __call__(self) -> np.ndarray:
        file, start = self._place
        return np.memmap(file, mode="r", offset=start + self.header_bytes, **self.layout)

    @cached_property
    def _place(self) -> tuple[Path, int]:
        """Return a file that holds the member's plain bytes, and where they start."""
        if self.entry.compress_type == zipfile.ZIP_STORED:
            with self.archive.open("rb") as file:
                file.seek(self.entry.header_offset)
                lengths = _ZIP_HEADER.unpack(file.read(_ZIP_HEADER.size))
                return self.archive, file.tell() + sum(lengths)
        with writing(Path(tempfile.gettempdir())), zipfile.ZipFile(self.archive) as archive:
            folder = tempfile.mkdtemp(prefix="advjury-")
            weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
            return Path(archive.extract(self.entry, folder)), 0
