"""These are the errors that a user can act on. Each message names the cause and the remedy."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

_MOST_PROBLEMS = 12


class InputError(ValueError):
    """Settings, data or files are bad. The command line prints this without a traceback.

    Each of its `args` is one problem.
    """

    def __str__(self) -> str:
        if len(self.args) < 2:
            return super().__str__()
        listed = [f"- {problem}" for problem in self.args[:_MOST_PROBLEMS]]
        listed += ["- ..."] * (len(self.args) > _MOST_PROBLEMS)
        return "\n".join([f"There are {len(self.args):,} problems.", *listed])

    def within(self, where: str) -> "InputError":
        """Return the same problems, each preceded by the place `where`."""
        return InputError(
            *(f"In {where}: {problem}" if where else problem for problem in self.args)
        )


class Problems:
    """This collects the errors of independent checks, to report them together."""

    def __init__(self) -> None:
        self.found: list[InputError] = []

    @contextmanager
    def noted(self) -> Iterator[None]:
        """Keep an `InputError` that the block raises until `report` is called."""
        try:
            yield
        except InputError as error:
            self.found.append(error)

    def report(self) -> None:
        """Raise the collected errors as one, if there are any."""
        if len(self.found) == 1:
            raise self.found[0]
        if self.found:
            raise InputError(*dict.fromkeys(text for error in self.found for text in error.args))


class NotFittedError(InputError):
    """A detector was used before it was fitted."""


class DamagedFileError(InputError):
    """A stored file is cut short or corrupt."""


class ImageTooLargeError(InputError):
    """An image file has more pixels than may be decoded."""


class LabelError(InputError):
    """Labels do not suit the classifier. A caller with other remedies can reuse the `finding`."""

    def __init__(self, finding: str, remedy: str = "") -> None:
        super().__init__(f"{finding}. {remedy}" if remedy else finding)
        self.finding = finding


class StorageError(OSError):
    """A file could not be written. What was stored before is still whole."""


class SharedError(Exception):
    """On the other ranks, this is the cause of an error that rank zero reports."""


class NonFiniteScoreError(InputError):
    """A user's detector gave NaN or infinity for some image."""


class DataWarning(UserWarning):
    """Something about the images may make the figures mean less than they seem to."""


@contextmanager
def relying_on(files: str, remedy: str) -> Iterator[None]:
    """Run a block that uses the entries of stored `files`, and blame those if one is missing or odd."""
    try:
        yield
    except InputError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        cause = f"{type(error).__name__}: {first_line(error)}"
        raise DamagedFileError(f"{files} is damaged or was edited ({cause}). {remedy}.") from error


def unknown(kind: str, name: object, known: Iterable[str]) -> InputError:
    """Return the error for a name that is not one of `known`, suggesting the nearest."""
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
    """Return the first line of another library's error, short enough to quote."""
    return (str(error).strip() or type(error).__name__).partition("\n")[0][:200]
