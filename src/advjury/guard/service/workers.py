"""This module runs slow work beside the event loop, and notices when it does not come back."""

import asyncio
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

Result = TypeVar("Result")


class Workers:
    """These threads know how long they have been at their jobs. Each calls `setup` first."""

    def __init__(self, name: str, count: int, setup: Callable[[], Any] | None = None) -> None:
        self.name = name
        self._pool = ThreadPoolExecutor(count, name, setup)
        self._starts: dict[int, float] = {}

    async def run(self, job: Callable[..., Result], *arguments: Any) -> Result:
        """Return `job(*arguments)`. Cancelling drops a job that has not started."""

        def timed() -> Result:
            self._starts[threading.get_ident()] = time.monotonic()
            try:
                return job(*arguments)
            finally:
                del self._starts[threading.get_ident()]

        return await asyncio.wrap_future(self._pool.submit(timed))

    def longest_job(self) -> float:
        """Return the seconds that the oldest running job has taken, or 0 if none runs."""
        starts = self._starts.copy().values()
        return time.monotonic() - min(starts) if starts else 0
