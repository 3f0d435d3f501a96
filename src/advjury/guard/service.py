"""This module serves a guard over HTTP, with LitServe.

One process receives and decodes uploads, so a bad one never joins a batch. Another runs the guard.
"""

import asyncio
import math
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Any

import litserve
import numpy as np
import torch
from fastapi import Depends, HTTPException, Request
from starlette.requests import ClientDisconnect

from advjury.errors import ImageTooLargeError, InputError, require
from advjury.guard.guard import Guard
from advjury.support.image_files import Preprocessing, open_image
from advjury.support.malloc import keep_freed_memory

MOST_PIXELS = 50_000_000
_DECODERS = 4  # bounds the memory that large pictures take
_SIGNALS = (signal.SIGINT, signal.SIGTERM)


async def _upload(request: Request) -> Any:
    """Return the body's image [C, H, W] as an array, which crosses processes without a shared file."""
    state = request.app.state
    if request.headers.get("content-type", "").startswith("multipart/"):
        raise HTTPException(
            415, "Send the image file as the body, as `curl --data-binary @FILE` does."
        )
    try:
        content = await request.body()
    except ClientDisconnect:
        raise HTTPException(400, "The upload was cut short.") from None
    async with state.decoders:
        return await asyncio.to_thread(_decoded, content, state.preprocessing)


def _decoded(content: bytes, preprocessing: Preprocessing) -> np.ndarray:
    try:
        with open_image(content, MOST_PIXELS) as image:
            return preprocessing.read(image).numpy()
    except InputError as error:
        status = 413 if isinstance(error, ImageTooLargeError) else 400
        raise HTTPException(status, str(error)) from None


class GuardAPI(litserve.LitAPI):
    """This endpoint judges the uploads that have arrived together, as one batch.

    Args:
        load: Makes the guard, in the process that runs it.
        drained: An event, set once no request is left in hand.
    """

    def __init__(
        self, load: Callable[[], Guard], hide_score: bool, drained: Any, size: int
    ) -> None:
        super().__init__(max_batch_size=max(size, 2), batch_timeout=0.01)
        self.load, self.hide_score, self.drained, self.size = load, hide_score, drained, size

    def setup(self, device: str) -> None:
        for number in _SIGNALS:  # a terminal or a service manager signals every process
            signal.signal(number, lambda *_: self.drained.is_set() and sys.exit())
        keep_freed_memory()
        self.guard = self.load()
        self.guard(torch.zeros(1, *self.guard.shape))  # the first call examines the model

    def decode_request(self, request: Annotated[Any, Depends(_upload)], **kwargs: Any) -> Any:
        return request

    def predict(self, x: np.ndarray, **kwargs: Any) -> list[dict[str, Any]]:
        answers = []
        for verdict in map(self.guard, torch.from_numpy(x).split(self.size)):
            columns = verdict.label, verdict.confidence, verdict.score, verdict.rejected
            rows = zip(*(column.tolist() for column in columns), strict=True)
            for label, confidence, score, rejected in rows:
                answer = {"label": label, "class": self.guard.class_names.get(label)}
                if not self.hide_score:
                    answer["confidence"] = confidence
                    answer["score"] = score if math.isfinite(score) else None  # no inf in JSON
                answers.append(answer | {"rejected": rejected})
        return answers


class _Drained(litserve.Callback):
    def __init__(self, event: Any) -> None:
        self.event = event

    def on_server_end(self, *args: Any, **kwargs: Any) -> None:
        self.event.set()


def serve(
    load: Callable[[], Guard],
    host: str,
    port: int,
    batch_size: int,
    most_bytes: int,
    hide_score: bool,
) -> None:
    """Answer until SIGTERM or Ctrl-C, and finish the requests in hand. It takes over the process."""
    torch.set_num_threads(1)  # a fork could not use this process's pool of threads
    preprocessing, drained = load().preprocessing, multiprocessing.get_context("spawn").Event()
    server = litserve.LitServer(
        GuardAPI(load, hide_score, drained, batch_size),
        accelerator="cpu",  # one worker, which `load` places
        max_payload_size=most_bytes,
        callbacks=[_Drained(drained)],
        disable_openapi_url=True,
    )
    state = server.app.state
    state.preprocessing, state.decoders = preprocessing, asyncio.Semaphore(_DECODERS)
    main_pid, stopped = os.getpid(), list[int]()

    def stop(number: int, frame: Any) -> None:
        # Forked helpers inherit this. LitServe's orderly end follows only a KeyboardInterrupt.
        if os.getpid() == main_pid and not stopped:
            stopped.append(number)
            raise KeyboardInterrupt

    for number in _SIGNALS:
        signal.signal(number, stop)
    try:
        with suppress(KeyboardInterrupt, EOFError, ConnectionError):
            server.run(host, port, generate_client_file=False, access_log=False)
    finally:
        for child in multiprocessing.active_children():
            child.kill()
    require(stopped, "The guard's process has ended, perhaps for lack of memory. Start it again.")
