"""This module runs the service's process: it listens, watches its parts, and ends it."""

import asyncio
import faulthandler
import os
import signal
import socket
import sys
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

import torch
import uvicorn
from threadpoolctl import ThreadpoolController
from uvicorn.protocols.http.h11_impl import H11Protocol

from advjury.errors import InputError
from advjury.guard.guard import Guard
from advjury.guard.service import uploads
from advjury.guard.service.routes import Service
from advjury.guard.service.settings import Settings
from advjury.guard.service.workers import Workers

GRACE_SECONDS = 30.0
"""A job that has passed the timeout gets this much longer before the service ends."""
FROZEN_SECONDS = 60
"""The process is killed if its event loop stands still for this long."""
NOTICE_SECONDS = 3.0
"""After a failure, `/health` reports it for this long before the service ends."""
_TICK_SECONDS = 0.5
_DECODERS = 4  # bounds the memory that large pictures take


def serve(load: Callable[[], Guard], checksum: str, settings: Settings) -> None:
    """Answer until SIGTERM or Ctrl-C, and finish the requests in hand. It takes over the process.

    Args:
        load: Opens the guard.
        checksum: That of the guard's files. With the false-alarm rate it makes the guard's id.
    """
    openmp = ThreadpoolController().select(user_api="openmp")

    def single_threaded() -> Any:
        # Each thread that calls torch starts a team of its own, which would slow down the guard's.
        torch.get_num_threads()  # a thread's first call would undo the limit
        return openmp.limit(limits=1)

    with single_threaded():
        guard = load()
    guard_id = f"{checksum}@{guard.false_alarm_rate:g}"
    service = Service(guard, guard_id, settings, Workers("decoder", _DECODERS, single_threaded))
    asyncio.run(_run(service))


async def _run(service: Service) -> None:
    settings, judge = service.settings, service.judge
    await judge.worker.run(judge.try_guard)  # the first call examines the model
    config = uvicorn.Config(
        service.app(),
        http=_Connection,
        ws="none",
        lifespan="off",
        log_level="warning",
        access_log=False,
        server_header=False,
    )
    server, listener = uvicorn.Server(config), _listen(settings.host, settings.port)
    for number in (signal.SIGINT, signal.SIGTERM):
        # Uvicorn handles these while it serves, and raises them again after its orderly end.
        signal.signal(number, lambda *_: setattr(server, "should_exit", True))
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    print(f"Serving guard {service.guard_id} at http://{host}:{settings.port}", file=sys.stderr)
    serving, judging = (
        asyncio.create_task(server.serve([listener])),
        asyncio.create_task(judge.run()),
    )
    while not serving.done() or (service.busiest().longest_job() and not server.force_exit):
        _postpone_kill()
        await asyncio.sleep(_TICK_SECONDS)
        await _end_if_broken(service, judging)
    serving.result()
    if server.force_exit:  # a second Ctrl-C waits for no thread
        os._exit(128 + signal.SIGINT)


async def _end_if_broken(service: Service, judging: asyncio.Task[None]) -> None:
    if judging.done():
        traceback.print_exception(judging.exception())
        await asyncio.sleep(NOTICE_SECONDS)
        _end("The guard or its log has failed, as shown above. Start the service again.")
    workers = service.busiest()
    if (seconds := workers.longest_job()) > service.settings.timeout + GRACE_SECONDS:
        faulthandler.dump_traceback()
        _end(
            f"The {workers.name} has been stuck for {seconds:.0f} s, at the place shown above. "
            "If it is only slow, raise --timeout or lower --batch-size."
        )


def _end(message: str) -> NoReturn:
    print(f"error: {message}", file=sys.stderr, flush=True)
    os._exit(1)  # an ordinary exit would wait for a stuck thread


def _postpone_kill() -> None:
    """Restart the timers that end the process without Python's help, as when C code keeps the GIL."""
    faulthandler.dump_traceback_later(FROZEN_SECONDS, exit=True)
    if sys.platform != "win32":
        signal.alarm(FROZEN_SECONDS + 1)  # in case the standard error is blocked too


def _listen(host: str, port: int) -> socket.socket:
    both = ":" in host
    try:
        family = socket.AF_INET6 if both else socket.AF_INET
        listener = socket.create_server((host, port), family=family, dualstack_ipv6=both)
    except (OSError, ValueError) as error:
        reason = os.strerror(code) if (code := getattr(error, "errno", None)) else error
        raise InputError(
            f"Cannot listen on port {port} of {host}: {reason}. Choose another --port or --host."
        ) from None
    # Without this, an answer's body waits 40 ms for the client to acknowledge its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


class _Connection(H11Protocol):
    """This drops a client that does not finish its headers or take its answer. Uvicorn would wait."""

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._timer = self.loop.call_later(uploads.STALL_SECONDS, self._drop_if_stalled)

    def on_response_complete(self) -> None:
        self._restart_timer()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def _restart_timer(self) -> None:
        self._timer.cancel()
        self._timer = self.loop.call_later(uploads.STALL_SECONDS, self._drop_if_stalled)

    def _drop_if_stalled(self) -> None:
        if self.cycle and not self.cycle.response_complete and not self.flow.write_paused:
            self._restart_timer()  # a request in hand has a deadline of its own
        else:
            self.transport.abort()
