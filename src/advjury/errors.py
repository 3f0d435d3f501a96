"""Errors that a user can act on. Each message names the cause and the remedy."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """Bad settings, data or files. The command line prints it without a traceback."""


class NotFittedError(InputError):
    """A detector was used before it was fitted."""


class DamagedFileError(InputError):
    """A stored file is cut short or corrupt."""


class StorageError(OSError):
    """A file could not be written. What was stored before is still whole."""


class SharedError(Exception):
    """The cause, on the other ranks, of an error that rank zero has and reports."""


class NonFiniteScoreError(InputError):
    """A user's detector gave NaN or infinity for some image."""


class DataWarning(UserWarning):
    """Something about the images may make the figures mean less than they seem to."""


def unknown(kind: str, name: object, known: Iterable[str]) -> InputError:
    """The error for a name that is not one of `known`, with the nearest as a suggestion."""
    names = list(known)
    close = difflib.get_close_matches(str(name).lower(), names, n=1)
    if close:
        return InputError(f"Unknown {kind} '{name}'. Did you mean '{close[0]}'?")
    return InputError(f"Unknown {kind} '{name}'. Choose from: {', '.join(names) or 'none'}.")


def require(condition: object, message: str) -> None:
    """Raise `InputError(message)` unless `condition` holds."""
    if not condition:
        raise InputError(message)


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote."""
    return (str(error).strip() or type(error).__name__).partition("\n")[0][:200]
