"""This module changes several files of a folder at once, so that a kill leaves all old or all new.

The new files are written into a hidden folder. Renaming that one commits the change, and its files
are then moved to their places. Until all have arrived, readers find them through `current`, and
the next writer moves the rest.
"""

import fcntl
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from advjury.support.storage import PARTIAL_SUFFIX, inside, write_bytes, writing

_DRAFT, _COMMITTED = f".change{PARTIAL_SUFFIX}", ".change.advjury-committed"
_REMOVED = ".advjury-removed"  # an empty file with this ending stands for a removal


@contextmanager
def changing(folder: Path, removing: Iterable[str] = ()) -> Iterator[Path]:
    """Yield an empty folder, whose files replace those of `folder` if the block ends without error.

    Args:
        removing: These files go in the same change, unless the block writes them.
    """
    draft = folder / _DRAFT
    with _exclusive(folder):
        with writing(folder):
            _settle(folder)
            draft.mkdir()
        try:
            yield draft
            for name in removing:
                if not (draft / name).exists():
                    write_bytes(draft / f"{name}{_REMOVED}", b"")
            with writing(folder):
                for _, target in _moves(draft, folder):  # what fails after the commit would stay
                    _check_place(target)
                draft.rename(folder / _COMMITTED)
        finally:
            with writing(folder):
                _settle(folder)


def current(folder: Path, name: str) -> Path:
    """Return where the latest version of a folder's file is. If it was removed, nothing is there."""
    waiting = folder / _COMMITTED / name
    changed = waiting.exists() or Path(f"{waiting}{_REMOVED}").exists()
    return inside(folder, f"{_COMMITTED}/{name}") if changed else folder / name


def is_unsettled(folder: Path) -> bool:
    """Return whether a kill left a write to `folder` unfinished."""
    return any(p.name == _COMMITTED or p.name.endswith(PARTIAL_SUFFIX) for p in folder.iterdir())


def settle(folder: Path) -> None:
    """Finish a change that was committed before a kill, and drop one that was not."""
    with _exclusive(folder), writing(folder):
        _settle(folder)


def names_in(folder: Path) -> set[str]:
    """Return the names of a folder's entries, without what a kill left and as if it were settled."""
    homes = [home for home in (folder, folder / _COMMITTED) if home.is_dir()]
    names = {path.name for home in homes for path in home.iterdir()} - {_COMMITTED}
    names = {name for name in names if not name.endswith((PARTIAL_SUFFIX, _REMOVED))}
    return {name for name in names if os.path.lexists(current(folder, name))}


@contextmanager
def _exclusive(folder: Path) -> Iterator[None]:
    """Wait for other writers. The lock is on the folder itself, so that it leaves no file."""
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # a forked worker would hold it on
        os.close(descriptor)


def _settle(folder: Path) -> None:
    committed = inside(folder, _COMMITTED)
    for source, target in _moves(committed, folder):
        if source.name.endswith(_REMOVED):
            target.unlink(missing_ok=True)
        else:
            target.parent.mkdir(parents=True, exist_ok=True)
            source.replace(target)
    for leftover in (committed, *folder.glob(f".*{PARTIAL_SUFFIX}")):
        discard(leftover)


def discard(path: Path) -> None:
    """Remove a file, a link or a whole folder, if it is there."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _moves(change: Path, folder: Path) -> list[tuple[Path, Path]]:
    """Return each file of a `change` with its place in `folder`."""
    moves = []
    for source in sorted(p for p in change.rglob("*") if p.is_file() and not p.is_symlink()):
        home = inside(folder, source.parent.relative_to(change))
        moves.append((source, home / source.name.removesuffix(_REMOVED)))
    return moves


def _check_place(target: Path) -> None:
    if target.is_dir():
        raise IsADirectoryError(f"'{target}' is a folder")
    target.parent.mkdir(parents=True, exist_ok=True)
