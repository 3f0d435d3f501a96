"""Downloads into the data folder. One that fails says what to do, and leaves no partial file."""

import hashlib
import os
import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import numpy as np
import torch
from filelock import FileLock

from advjury.data.arrays import ArrayStore
from advjury.data.stores import Store
from advjury.errors import InputError, require
from advjury.support.storage import writing

TORCHVISION = {"mnist": "MNIST", "cifar10": "CIFAR10", "cifar100": "CIFAR100", "svhn": "SVHN"}
"""The data sets that are known by name, and their classes in `torchvision.datasets`."""

_ARCHIVES = {
    "mnist": "MNIST/raw/*.gz",
    "cifar10": "cifar-10-python.tar.gz",
    "cifar100": "cifar-100-python.tar.gz",
    "svhn": "t*_32x32.mat",
}
_FAILURES = (RuntimeError, OSError, ValueError, HTTPException)
_TIMEOUT_SECONDS = 30


def is_address(name: str) -> bool:
    """Return whether `name` is a web address rather than a path."""
    return name.lower().startswith(("https://", "http://"))


def download_checkpoint(address: str, data_dir: Path) -> Path:
    """Return the file of `https://HOST/.../NAME#sha256=HEX`, which is kept as `data_dir/NAME`.

    If another file has that name, this one's name starts with the first digits of its checksum.
    """
    url, _, fragment = address.partition("#")
    checksum = re.fullmatch(r"sha256=([0-9a-f]{64})", fragment.lower())
    if checksum is None:
        raise InputError(
            f"The address '{url}' needs the file's checksum, so that every run gets the same "
            "weights. Add `#sha256=` and the 64 digits that `sha256sum FILE` prints."
        )
    name = Path(urlsplit(url).path).name
    require(name.strip("."), f"The address '{url}' must end with the name of a file.")
    path = data_dir / name
    if _has_checksum(path, checksum[1]):
        return path
    if path.exists():  # many are called `model.safetensors`
        path = data_dir / f"{checksum[1][:8]}-{name}"
    if not path.exists():
        try:
            with _downloading(data_dir, name):
                if not path.exists():  # another process may have held the lock
                    torch.hub.download_url_to_file(url, str(path), checksum[1], progress=False)
        except _FAILURES as error:
            wrong = "invalid hash" in str(error)
            cause = "the file that arrived has another checksum" if wrong else _cause(error)
            raise InputError(
                f"'{url}' could not be downloaded ({cause}). Check the network and the address, "
                f"or save the file as '{path}' yourself."
            ) from None
    require(
        _has_checksum(path, checksum[1]),
        f"'{path}' is not the file at '{url}': its checksum differs. Move it away, and the right "
        "one will be downloaded.",
    )
    return path


def torchvision_images(name: str, data_dir: Path, train: bool) -> Store:
    """Return the training or test images of a `TORCHVISION` data set, and download missing ones."""
    from torchvision import datasets  # slow to import

    def read(download: bool) -> Store:
        part: Any = {"split": "train" if train else "test"} if name == "svhn" else {"train": train}
        found = getattr(datasets, TORCHVISION[name])(str(data_dir), download=download, **part)
        labels = found.labels if name == "svhn" else found.targets
        return ArrayStore(np.asarray(found.data), np.asarray(labels))

    try:
        try:
            return read(download=False)
        except _FAILURES:  # missing, or half way through another process's download
            with _downloading(data_dir, name), _removed_on_failure(data_dir, _ARCHIVES[name]):
                return read(download=True)
    except _FAILURES as error:
        raise InputError(
            f"{TORCHVISION[name]} is not in '{data_dir}' and could not be downloaded "
            f"({_cause(error)}). Check the network, or point --data-dir at a folder that has "
            f"torchvision's files, or class folders in '{name}/train' and '{name}/test'."
        ) from None


@contextmanager
def _downloading(data_dir: Path, name: str) -> Iterator[None]:
    """Make other processes wait for this download, and give up on a server that goes silent."""
    with writing(data_dir):
        data_dir.mkdir(parents=True, exist_ok=True)
    lock = FileLock(data_dir / f".{name}.lock") if os.access(data_dir, os.W_OK) else nullcontext()
    timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(_TIMEOUT_SECONDS)
    try:
        with lock:
            yield
    finally:
        socket.setdefaulttimeout(timeout)


@contextmanager
def _removed_on_failure(data_dir: Path, pattern: str) -> Iterator[None]:
    """Remove the archives that a failed block began. torchvision writes them under their names."""
    earlier = set(data_dir.glob(pattern))
    try:
        yield
    except BaseException:
        for path in set(data_dir.glob(pattern)) - earlier:
            path.unlink()
        raise


def _has_checksum(path: Path, checksum: str) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest() == checksum


def _cause(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[-1][:120]
