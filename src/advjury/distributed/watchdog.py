"""This module ends every rank when one fails. NCCL would leave them waiting for it.

A thread in each rank polls the store that torch uses for its rendezvous, so it does not matter
what the main thread waits in.
"""

import atexit
import itertools
import os
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

from torch.distributed import DistError, PrefixStore, TCPStore

from advjury.distributed.signals import Interrupted
from advjury.errors import InputError, SharedError, StorageError

GRACE = 20.0
"""A rank has this many seconds to end by itself once one has failed."""
SILENCE = 30
"""A rank counts as killed after this many seconds without a heartbeat."""
STARTUP = 1800
"""A rank has this many seconds to load its data and join."""

_runs = itertools.count()


class Lifeline:
    """A lifeline is one rank's link to the others, for one run. Making it waits for rank zero."""

    current: "Lifeline | None" = None
    used = False

    def __init__(self, address: str, port: int, rank: int, size: int, wait: float = STARTUP):
        host = rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
        store = TCPStore(address, port, None, host, timedelta(seconds=wait), multi_tenant=True)
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)
        self.store = PrefixStore(f"advjury/{attempt}/{next(_runs)}", store)
        self.rank, self.size, self.held = rank, size, False
        self._cause = ""
        self._left = threading.Event()
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._watcher.start()
        Lifeline.current, Lifeline.used = self, True

    def announce(self, error: BaseException) -> None:
        """Tell the others of `error`, unless they have raised it too."""
        if _started_here(error):
            short = isinstance(error, InputError | StorageError)
            text = str(error) if short else "".join(traceback.format_exception(error))
            with suppress(DistError):  # the first failure is the cause of the later ones
                self.store.compare_set("failure", "", f"rank {self.rank} failed:\n{text.strip()}")

    def leave(self, error: BaseException | None, wait: float = 2) -> None:
        """End the run. Rank zero waits up to `wait` seconds for the others to hear of it."""
        failed = error is not None and _started_here(error)
        if error is not None and failed:
            self.announce(error)
            _bound_exit()
        with suppress(DistError):
            if self.rank == 0:
                self.store.set("over", "yes")
                end = time.monotonic() + wait
                while self.store.add("told", 0) < self.size - 1 and time.monotonic() < end:
                    time.sleep(0.05)
            else:
                # A launcher may kill rank zero when another exits, so let it finish writing.
                while not failed and not self.store.check(["over"]):
                    time.sleep(0.05)
                self.store.add("told", 1)
        self._left.set()
        self._watcher.join(GRACE)
        Lifeline.current = None
        if isinstance(error, RuntimeError) and not self._cause.startswith(f"rank {self.rank} "):
            self._explain()  # torch's own error says only that a connection broke

    def _explain(self) -> None:
        lines = self._cause.splitlines()
        # Rank zero shows the traceback, in case the rank that failed is stuck.
        if self.rank and len(lines) > 2:
            lines = [lines[0], lines[-1]]
        if lines:
            text = f"error: rank {self.rank} stops because " + "\n".join([*lines, ""])
            os.write(2, text.encode())  # a stuck main thread may hold the lock of `print`

    def _watch(self) -> None:
        try:
            self._listen()
        except DistError:
            self._cause = self._cause or "rank 0 has ended."
        if not self._left.wait(GRACE):
            try:
                self._explain()
            finally:
                os._exit(1)

    def _listen(self) -> None:
        """Send heartbeats and listen to the next rank's, until a rank fails. Rank zero has the store."""
        heard = silent = 0
        while not self.store.check(["failure"]):
            self.store.add(f"beats/{self.rank}", 1)
            if self.rank + 1 < self.size:
                before, heard = heard, self.store.add(f"beats/{self.rank + 1}", 0)
                # Counted, not timed, so that a job may be suspended.
                silent = silent + 1 if heard == before else 0
                if silent > (SILENCE if heard else STARTUP):
                    text = f"rank {self.rank + 1} does not answer. It may have run out of memory."
                    self.store.compare_set("failure", "", text)
            if self._left.wait(1):
                return
        self._cause = self.store.get("failure").decode()
        self.store.add("told", min(self.rank, 1))


@contextmanager
def held() -> Iterator[None]:
    """Keep the current lifeline, if any, until the outermost of these blocks ends."""
    lifeline, failure = Lifeline.current, None
    if lifeline is None or lifeline.held:
        yield
        return
    lifeline.held = True
    try:
        yield
    except BaseException as error:
        failure = error
        raise
    finally:
        lifeline.leave(failure)


def _started_here(error: BaseException) -> bool:
    return not isinstance(error, Interrupted) and not isinstance(error.__cause__, SharedError)


def _bound_exit() -> None:
    """Exit by force after a while, since Lightning's shutdown of NCCL waits for the other ranks."""
    exiting = threading.Event()

    def watch() -> None:
        exiting.wait()
        time.sleep(GRACE)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()  # none can be started at exit
    atexit.register(exiting.set)
