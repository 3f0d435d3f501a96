"""This module keeps the output folder of `attack`: its PNG files, its table and its progress.

The hidden folder `.advjury` holds the settings and one record for each finished batch, with the
batch's rows of the table and its files' hashes. A batch counts as done while those hashes hold.
"""

import io
import json
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any

import filelock
import torch
from PIL import Image
from torch import Tensor

from advjury.errors import DamagedFileError, InputError, require
from advjury.support.image_sets import ArraySet, FileSet, ImageSet, paths_of, repeated
from advjury.support.outputs import Outputs
from advjury.support.sheets import csv_text
from advjury.support.storage import (
    content_hash,
    file_hash,
    inside,
    read_json,
    write_json,
    writing,
)

Row = dict[str, Any]
TABLE = "attacks.csv"
_RECORDS, _SETTINGS = ".advjury", "settings.json"


def png_names(images: ImageSet) -> list[str]:
    """Return each image's name as a PNG file. `a.jpg` becomes `a.png`, or beside that `a.jpg.png`."""
    if isinstance(images, ArraySet):
        return [f"{number:05d}.png" for number in images.ids or range(images.count)]
    assert isinstance(images, FileSet)
    short = [str(PurePosixPath(name).with_suffix(".png")) for name in images.names]
    counts = Counter(name.casefold() for name in short)  # some file systems ignore case
    names = [
        f"{old}.png" if counts[new.casefold()] > 1 and old != new else new
        for old, new in zip(images.names, short, strict=True)
    ]
    if twins := repeated(names):
        both = " and ".join(map(images.row_name, twins[:2]))
        raise InputError(f"{both} would both be saved as '{names[twins[0]]}'. Rename one.")
    return names


def check_apart(out: Path, source: Any) -> None:
    """Refuse an output folder among the originals, where the outputs would pass for more of them."""
    require(out.is_dir() or not os.path.lexists(out), f"'{out}' is a file. Name a folder as --out.")
    for folder in filter(Path.is_dir, paths_of(source)):
        require(
            not out.resolve().is_relative_to(folder.resolve()),
            f"'{out}' would mix attacked images with the originals in '{folder}'. Name a folder "
            "outside that one as --out.",
        )


class AttackFolder:
    """This is the folder `path`, for attacks with these `settings`.

    Args:
        settings: All that decides the images, under names that a message can use.
        originals: These files are never written to.
        force: Replace other files, and the outputs of other settings.
    """

    def __init__(
        self, path: Path, settings: Mapping[str, Any], originals: Iterable[Path], force: bool
    ) -> None:
        self.path, self._settings, self._force = path, settings, force
        self._records = inside(path, _RECORDS)
        self._outputs = Outputs("attack", force, originals)

    @contextmanager
    def claimed(self, planned: Iterable[str]) -> Iterator[None]:
        """Keep other commands out, and be sure that the `planned` files and the table may be written."""
        known = {name for record in self._all_records() for name in self._whole_files(record)}
        changed = self._changed_settings()
        require(
            not changed or not known or self._force,
            f"'{self.path}' holds the results of an earlier attack, which differs in its "
            f"{' and '.join(changed)}. Name another --out, or add --force to replace them.",
        )
        touched = {*planned, TABLE} | known if changed else {*planned, TABLE} - known
        self._outputs.check(self.path / name for name in sorted(touched))
        lock = filelock.FileLock(self.place("lock"), timeout=0)
        try:
            with writing(self.path):
                self._records.mkdir(parents=True, exist_ok=True)
                with suppress(filelock.Timeout):
                    lock.acquire()
            require(lock.is_locked, f"Another attack is using '{self.path}'. Wait for it to end.")
            if changed:
                self._clear(known)
            yield
        finally:
            lock.release()

    def place(self, name: str) -> Path:
        """Return the path of a file that belongs to these settings, and goes when they do."""
        return inside(self._records, name)

    def recorded(self, group: int, start: int) -> tuple[int, bool]:
        """Return how many images a group's batch from `start` had, if any, and whether it is done."""
        try:
            record = read_json(self._record(group, start))
        except (FileNotFoundError, DamagedFileError):
            return 0, False
        return record["images"], len(self._whole_files(record)) == len(record["hashes"])

    def save(self, group: int, start: int, levels: Tensor, rows: Sequence[Row]) -> None:
        """Store a batch: uint8 `levels` [N, A, C, H, W], and a row with a `file` for each of N × A."""
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:  # the encoder releases the GIL
            contents = list(pool.map(_png, levels.flatten(0, 1).cpu()))
        # The record goes first, so that a kill leaves no file of which nothing is known.
        hashes = list(map(content_hash, contents))
        # As text of its own, JSON can hold names that are no UTF-8.
        record = {"images": len(levels), "rows": json.dumps(rows), "hashes": hashes}
        write_json(self._record(group, start), record)
        paths = [self.path / row["file"] for row in rows]
        self._outputs.write(dict(zip(paths, contents, strict=True)))

    def rows(self, groups: int, images: int) -> Iterator[list[Row]]:
        """Yield the table's rows, a batch at a time."""
        for group in range(groups):
            start = 0
            while start < images:
                record = read_json(self._record(group, start))
                start += record["images"]
                yield json.loads(record["rows"])

    def write_table(self, batches: Iterable[list[Row]]) -> None:
        """Write `attacks.csv`."""
        parts = (csv_text(rows, place == 0).encode() for place, rows in enumerate(batches))
        self._outputs.write({self.path / TABLE: b"".join(parts)})

    def _changed_settings(self) -> list[str]:
        try:
            earlier = read_json(self.place(_SETTINGS))
        except (FileNotFoundError, DamagedFileError):
            earlier = {}
        return [name for name, value in self._settings.items() if earlier.get(name) != value]

    def _clear(self, files: Iterable[str]) -> None:
        """Remove the earlier outputs, then their records, and only then take on the new settings."""
        with writing(self.path):
            for name in (TABLE, *files):
                path = inside(self.path, name)
                path.unlink(missing_ok=True)
                for folder in path.relative_to(self.path).parents[:-1]:
                    with suppress(OSError):
                        (self.path / folder).rmdir()
            for pattern in ("batch-*.json", "*.safetensors"):
                for path in list(self._records.glob(pattern)):
                    path.unlink()
        write_json(self.place(_SETTINGS), self._settings)

    def _record(self, group: int, start: int) -> Path:
        return self.place(f"batch-{group}-{start}.json")

    def _all_records(self) -> Iterator[dict[str, Any]]:
        for path in self._records.glob("batch-*.json"):
            with suppress(DamagedFileError):
                yield read_json(path)

    def _whole_files(self, record: Mapping[str, Any]) -> list[str]:
        """Return the files of a record that are as they were written."""
        whole = []
        for row, digest in zip(json.loads(record["rows"]), record["hashes"], strict=True):
            with suppress(OSError):
                if file_hash(inside(self.path, row["file"])) == digest:
                    whole.append(row["file"])
        return whole


def _png(levels: Tensor) -> bytes:
    """Return uint8 `levels` [C, H, W] as a PNG file's content."""
    picture = Image.fromarray(levels.permute(1, 2, 0).squeeze(2).numpy())
    picture.save(content := io.BytesIO(), "PNG", compress_level=1)  # noise hardly compresses
    return content.getvalue()
