"""Stopping a piece of work at each of its changes to the file system in turn, as a kill would."""

import itertools
import os

import pytest

_STEPS = ("fsync", "replace", "rename", "unlink", "rmdir", "mkdir")


class Killed(BaseException):
    pass


def killed_at(step, work):
    """Return whether `work` got to this step. From there on, even its cleaning up has no effect."""
    calls = itertools.count()

    def mortal(function):
        def call(*args, **kwargs):
            if next(calls) >= step:
                raise Killed
            return function(*args, **kwargs)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in _STEPS:
            patch.setattr(os, name, mortal(getattr(os, name) if name != "fsync" else int))
        try:
            work()
        except Killed:
            return True
    return False


def after_each_kill(root, prepare, work):
    """Yield a folder for each step of `work(folder)`, as a kill at that step leaves it."""
    for step in itertools.count():
        prepare(folder := root / str(step))
        if not killed_at(step, lambda: work(folder)):
            return
        yield folder


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}
