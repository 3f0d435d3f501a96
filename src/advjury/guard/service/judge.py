"""This module gathers the images of all requests into batches for the guard."""

import asyncio
import itertools
import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from fastapi import HTTPException
from torch import Tensor

from advjury.guard.guard import Guard, Verdict
from advjury.guard.service.workers import Workers

_LOG = logging.getLogger(__name__)


class Source(NamedTuple):
    """An image came in this request, at this place among its files, from this address."""

    request_id: str
    row: int
    client: str | None


@dataclass(frozen=True)
class Ruling:
    """This is one image's row of a `Verdict`. JSON has no infinity, so such a score is None."""

    source: Source
    label: int
    confidence: float
    score: float | None
    rejected: bool
    objected: list[str]


class Judge:
    """The judge takes the waiting images in order, as soon as the last batch is done.

    Args:
        record: Gets each batch's rulings, on the guard's thread and before any is answered.
    """

    def __init__(
        self, guard: Guard, batch_size: int, record: Callable[[list[Ruling]], None]
    ) -> None:
        self.guard, self.batch_size, self.record = guard, batch_size, record
        self.worker = Workers("guard", 1)
        self.failed = False
        self._waiting: dict[asyncio.Future[Ruling | HTTPException], tuple[Tensor, Source]] = {}
        self._arrived = asyncio.Event()

    def try_guard(self) -> None:
        """Judge a blank image, which raises an error if the guard is broken."""
        self.guard(torch.zeros(1, *self.guard.shape, device="cpu"))

    async def rulings(
        self, images: Sequence[tuple[Tensor, Source]]
    ) -> list[Ruling | HTTPException]:
        """Return a ruling or an error for each image [C, H, W]. Cancelling withdraws the images."""
        if self.failed:
            raise _out_of_order()
        places = {asyncio.get_running_loop().create_future(): image for image in images}
        self._waiting |= places
        self._arrived.set()
        try:
            return [await place for place in places]
        finally:
            for place in places:
                self._waiting.pop(place, None)

    async def run(self) -> None:
        """Judge batches until the guard or `record` breaks, and raise that error."""
        try:
            while await self._arrived.wait():
                self._arrived.clear()
                while batch := dict(itertools.islice(self._waiting.items(), self.batch_size)):
                    outcomes = await self.worker.run(self._judged, list(batch.values()))
                    for place, outcome in zip(batch, outcomes, strict=True):
                        self._answer(place, outcome)
        finally:
            self.failed = True
            for place in list(self._waiting):
                self._answer(place, _out_of_order())

    def _answer(
        self, place: asyncio.Future[Ruling | HTTPException], outcome: Ruling | HTTPException
    ) -> None:
        self._waiting.pop(place, None)
        if not place.cancelled():
            place.set_result(outcome)

    def _judged(self, batch: list[tuple[Tensor, Source]]) -> list[Ruling | HTTPException]:
        """Return the batch's outcomes. An image that makes a sound guard fail spoils no other."""
        images, sources = zip(*batch, strict=True)
        try:
            rulings = _rulings(self.guard(torch.stack(images)), sources)
        except Exception:  # a user's model or detector can raise anything
            self.try_guard()
            if len(batch) > 1:
                return [outcome for image in batch for outcome in self._judged([image])]
            _LOG.exception("The guard failed on an image of request %s.", sources[0].request_id)
            # The error's text could hold a score.
            return [
                HTTPException(500, "The guard failed on this image. The service's log says why.")
            ]
        self.record(rulings)
        return [*rulings]


def _rulings(verdict: Verdict, sources: Sequence[Source]) -> list[Ruling]:
    objected = {name: flags.tolist() for name, flags in verdict.objected.items()}
    columns = verdict.label, verdict.confidence, verdict.score, verdict.rejected
    rows = zip(sources, *(column.tolist() for column in columns), strict=True)
    return [
        Ruling(
            source,
            label,
            confidence,
            score if math.isfinite(score) else None,
            rejected,
            [name for name, flags in objected.items() if flags[row]],
        )
        for row, (source, label, confidence, score, rejected) in enumerate(rows)
    ]


def _out_of_order() -> HTTPException:
    return HTTPException(503, "The guard has failed. Try again once the service has restarted.")
