"""A command writes over its own earlier outputs, and over another file only with `--force`.

It knows its outputs by their hashes, which it lists in the user's state folder. So no format needs
room for a mark, and an output that was edited since counts as the user's file.
"""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path

import platformdirs

from advjury.errors import require
from advjury.support.folder_changes import changing, discard
from advjury.support.storage import (
    PARTIAL_SUFFIX,
    content_hash,
    file_hash,
    inside,
    write_bytes,
    writing,
)


class Outputs:
    """This writes the files that a user told `command` to write.

    Args:
        force: Replace other files too.
        inputs: The command reads these files, and never replaces them.
        expected: These places are the command's by their name, as a run's `report.html` is.
    """

    def __init__(
        self,
        command: str,
        force: bool = False,
        inputs: Iterable[Path | str] = (),
        expected: Iterable[Path] = (),
    ) -> None:
        self.command, self.force = command, force
        self._inputs = set(map(os.path.realpath, inputs))
        self._expected = set(map(_place, expected))
        self._leftovers: dict[Path, list[Path]] = {}
        self._list = platformdirs.user_state_path("advjury") / f"{command}-outputs.txt"

    def check(self, paths: Iterable[Path]) -> None:
        """Refuse paths that may not be written. Call this before slow work; writing checks again."""
        taken = set()
        for path in paths:
            place = _place(path)
            require(place not in taken, f"Two outputs have the same path, '{path}'. Rename one.")
            taken.add(place)
            if not os.path.lexists(path):
                continue
            require(
                os.path.realpath(path) not in self._inputs,
                f"The output would overwrite '{path}', which the command reads. Choose another "
                "name.",
            )
            require(
                path.is_file() or not path.exists(),
                f"'{path}' is a folder or a device. Name a file.",
            )
            require(
                self.force or place in self._expected or self._is_replaceable(path),
                f"'{path}' exists and would be overwritten, but is not an unchanged output of "
                f"`advjury {self.command}`. Choose another name, or add --force.",
            )

    def write(self, files: Mapping[Path, bytes]) -> None:
        """Write files that each stand alone, once all of them may be written."""
        self.check(files)
        self._note(map(content_hash, files.values()))
        for path, content in files.items():
            with writing(path):
                self._discard_leftovers(path)
            write_bytes(path, content)

    @contextmanager
    def folder(self, folder: Path) -> Iterator[Path]:
        """Yield an empty folder for files that belong together. They enter `folder` all or none."""
        require(folder.is_dir() or not folder.exists(), f"'{folder}' is a file. Name a folder.")
        with changing(folder) as draft:
            yield draft
            files = [path for path in draft.rglob("*") if path.is_file()]
            self.check(inside(folder, path.parent.relative_to(draft)) / path.name for path in files)
            self._note(map(file_hash, files))

    def _discard_leftovers(self, path: Path) -> None:
        """Remove what a kill has left of `path`. A folder is listed once, since it may get thousands."""
        if path.parent not in self._leftovers:
            self._leftovers[path.parent] = list(path.parent.glob(f".*{PARTIAL_SUFFIX}"))
        for leftover in self._leftovers[path.parent]:
            if leftover.name.startswith(f".{path.name}.") and os.path.lexists(leftover):
                discard(leftover)

    def _is_replaceable(self, path: Path) -> bool:
        with suppress(OSError):
            return path.stat().st_size == 0 or file_hash(path) in self._written  # as from mktemp
        return False

    @cached_property
    def _written(self) -> set[str]:
        with suppress(OSError):
            return set(self._list.read_text("ascii", "ignore").split())
        return set()

    def _note(self, hashes: Iterable[str]) -> None:
        """List outputs before they get their names, so that a kill cannot block the retry."""
        new = set(hashes) - self._written
        self._written |= new
        with suppress(OSError):  # without a home to write in, the next call needs --force
            self._list.parent.mkdir(parents=True, exist_ok=True)
            with self._list.open("a", encoding="ascii") as file:
                file.writelines(f"\n{digest}" for digest in new)


def _place(path: Path) -> Path:
    """Return the entry that a write to `path` replaces, which may be a link."""
    return Path(os.path.realpath(path.parent), path.name)
