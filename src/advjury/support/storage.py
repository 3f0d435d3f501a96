"""Stored files are written whole or not at all, carry a format version, and never run code.

A JSON file has the version as `format_version`, and a checkpoint under its key `advjury`. A
safetensors file has it, with a checksum, in the JSON under its metadata key `advjury`.
"""

import argparse
import hashlib
import json
import os
import re
import uuid
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from advjury.errors import DamagedFileError, InputError, StorageError, require

FORMAT_VERSION = 3
PARTIAL_SUFFIX = ".advjury-partial"


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn the system's refusal to write `path` into a message with a remedy."""
    try:
        yield
    except StorageError:
        raise
    except OSError as error:
        raise StorageError(
            f"Cannot write '{path}': {error.strerror or error}. Free some space or make the folder "
            "writable, then run the same command again. Earlier files are unharmed."
        ) from None


def inside(folder: Path, name: str | Path) -> Path:
    """Return `folder / name` for a stored `name`, unless that or a link on its way leads outside."""
    path = folder / name
    stays = "\0" not in str(name) and Path(os.path.realpath(path)).is_relative_to(folder.resolve())
    require(
        stays,
        f"'{path}' leads out of '{folder}', and is not followed. If it is a symbolic link that you "
        "made, replace it with a copy of its target.",
    )
    return path


def write_bytes(path: Path, content: bytes | memoryview) -> None:
    """Write a sibling file, flush it to disk, and only then give it its name."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{PARTIAL_SUFFIX}")
    with writing(path):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            with suppress(OSError):
                partial.unlink()


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    """Store a mapping with the format version."""
    text = json.dumps({"format_version": FORMAT_VERSION, **content}, indent=2, ensure_ascii=False)
    write_bytes(path, f"{text}\n".encode())


def read_json(path: Path, with_version: bool = False) -> dict[str, Any]:
    """Return the mapping that `write_json` stored, on request with its `format_version`."""
    try:
        if path.exists() and not path.is_file():  # reading a pipe would never end
            raise _damaged(path)
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        raise _damaged(path) from None
    checked = without_version(content, path)
    return content if with_version else checked


def write_tensors(path: Path, tensors: Mapping[str, Tensor], about: Mapping[str, Any]) -> None:
    """Store tensors as safetensors, with `about`, the version and a checksum in the header."""
    on_cpu = {
        name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()
    }
    header = {"format_version": FORMAT_VERSION, "checksum": fingerprint(on_cpu, about), **about}
    write_bytes(path, safetensors.torch.save(on_cpu, {"advjury": json.dumps(header)}))


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return the tensors, on the CPU, and the mapping that `write_tensors` stored."""
    if path.is_file():  # safetensors reports a file that may not be read as a missing one
        path.open("rb").close()
    try:
        with safetensors.safe_open(path, "pt") as file:
            about = json.loads(file.metadata()["advjury"])
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, ValueError, KeyError, TypeError):
        raise _damaged(path) from None
    about = without_version(about, path)
    if about.pop("checksum", None) != fingerprint(tensors, about):
        raise _damaged(path)
    return tensors, about


def read_checkpoint(
    path: Path, allow_pickle: bool = False, mapped: bool = False, checked: bool = False
) -> Any:
    """Return the content of a `torch.save` or safetensors file, on the CPU.

    Only tensors and plain values are built, unless `allow_pickle` lets the file run its own code.
    `mapped` tensors stay on disk, where the format allows it. A `checked` file was read before, and
    its checksums are not compared again.
    """
    if not path.is_file():
        raise InputError(f"There is no checkpoint at '{path}'. Check the path, or train it first.")
    try:
        with path.open("rb") as file:
            if file.read(9)[8:] == b"{":  # a safetensors header, after its length
                return safetensors.torch.load_file(path)
        if (zipped := zipfile.is_zipfile(path)) and not checked:
            # torch.load does not compare checksums, and would return flipped bits as weights.
            with zipfile.ZipFile(path) as archive:
                if any(entry.CRC for entry in archive.infolist()) and archive.testzip():
                    raise _damaged(path)
        with torch.serialization.safe_globals(_plain_types()):
            return torch.load(
                path, map_location="cpu", weights_only=not allow_pickle, mmap=mapped and zipped
            )
    except PermissionError:
        raise InputError(f"Cannot read '{path}'. Check its permissions.") from None
    except Exception as error:  # a corrupt pickle or archive can raise nearly anything
        if allow_pickle and isinstance(error, ImportError | AttributeError):
            raise InputError(
                f"'{path}' needs code that is missing: {error}. Make that importable."
            ) from None
        if allow_pickle or not re.search("GLOBAL|TorchScript", str(error)):
            raise _damaged(path, "or is not a checkpoint") from None
        raise InputError(
            f"'{path}' holds Python objects, which could run code when loaded. Save "
            "`model.state_dict()` instead or, for a classifier you trust, set `allow_pickle: true`."
        ) from None


def _plain_types() -> list[Any]:
    """Return the types that training scripts save beside weights: arguments and NumPy's numbers."""
    scalar = np.float64().__reduce__()[0]
    types = [argparse.Namespace, np.dtype, *(type(np.dtype(code)) for code in "?ilqefd")]
    types += [(scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")]
    allowed = torch.serialization.get_safe_globals()  # leaving the block would remove these
    return [entry for entry in types if entry not in allowed]


def without_version(content: Any, path: object) -> dict[str, Any]:
    """Check and drop a stored mapping's format version. Migrations belong here."""
    if not isinstance(content, dict) or not isinstance(content.get("format_version"), int):
        raise _damaged(path, "or was not written by advjury")
    if content["format_version"] > FORMAT_VERSION:
        raise InputError(
            f"'{path}' has format version {content['format_version']}, and this advjury reads up "
            f"to {FORMAT_VERSION}. Upgrade advjury."
        )
    return {key: value for key, value in content.items() if key != "format_version"}


def fingerprint(*values: Any) -> str:
    """Return a hash of tensors and JSON-like values, whatever their device and their keys' order."""

    def describe(value: Any) -> str:
        if not isinstance(value, Tensor):
            raise TypeError(f"cannot fingerprint {type(value).__name__}")
        raw = value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
        return f"{value.dtype}{list(value.shape)}{hashlib.sha256(raw.data).hexdigest()}"

    text = json.dumps(values, sort_keys=True, default=describe)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def content_hash(content: bytes) -> str:
    """Return the `file_hash` of a file with this content."""
    return hashlib.sha256(content).hexdigest()[:16]


def file_hash(path: Path) -> str:
    """Return a hash of a file's bytes."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def safe_name(name: str) -> str:
    """Return a user's name as a file name. One that had to change gets a hash, so that none collide."""
    safe = re.sub(r"[^a-z0-9_.-]+", "_", name.lower()).strip(".")[:80]
    return name if safe == name and name else f"{safe}-{fingerprint(name)[:6]}"


def _damaged(path: object, alternative: str = "") -> DamagedFileError:
    cause = f"'{path}' is damaged {alternative}".rstrip()
    return DamagedFileError(f"{cause}. Restore it from a copy, or make it again.")
