"""This module has what every request meets before its route: an id, a count and the key's check."""

import asyncio
import re
import secrets
import time
import uuid
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Annotated

from fastapi import HTTPException, Security
from fastapi.security import APIKeyHeader, HTTPAuthorizationCredentials, HTTPBearer
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from advjury.guard.service import uploads
from advjury.guard.service.monitoring import Monitor

_ROUTES = ("/predict", "/health", "/metrics")  # any other path would be a new series
_REQUEST_ID = re.compile(r"[\w.:=-]{1,128}", re.ASCII)


class Front:
    """This middleware gives each request an id, counts it, and sees that a refusal arrives.

    A client's own `X-Request-ID` is kept if it has up to 128 letters, digits and `_.:=-`.
    """

    def __init__(self, app: ASGIApp, monitor: Monitor) -> None:
        self.app, self.monitor = app, monitor

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        given = Headers(scope=scope).get("x-request-id", "")
        request_id = given if _REQUEST_ID.fullmatch(given) else uuid.uuid4().hex
        scope.setdefault("state", {})["request_id"] = request_id
        start, status, uploading = time.monotonic(), 0, True

        async def receiving() -> Message:
            nonlocal uploading
            message = await receive()
            uploading = message.get("more_body", False)
            return message

        async def sending(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                MutableHeaders(scope=message)["X-Request-ID"] = request_id
                route = scope["path"] if scope["path"] in _ROUTES else "other"
                self.monitor.count_request(route, status, time.monotonic() - start)
            elif uploading and status >= 400 and status != 408:
                # Closing on unread bytes resets the connection, and the client misses the answer.
                await send({**message, "more_body": True})
                with suppress(TimeoutError):
                    async with asyncio.timeout(uploads.STALL_SECONDS):
                        while uploading:
                            await receiving()
                message = {"type": "http.response.body"}
            await send(message)

        await self.app(scope, receiving, sending)


def key_check(api_key: str) -> Callable[..., Awaitable[None]]:
    """Return a dependency that wants the key as `X-API-Key`, or as the bearer token of a scraper."""
    expected = api_key.encode(errors="surrogateescape")

    async def check(
        header: Annotated[str | None, Security(APIKeyHeader(name="X-API-Key", auto_error=False))],
        bearer: Annotated[
            HTTPAuthorizationCredentials | None, Security(HTTPBearer(auto_error=False))
        ],
    ) -> None:
        given = header or (bearer.credentials if bearer else "")
        if not secrets.compare_digest(given.encode("latin-1"), expected):
            raise HTTPException(
                401,
                "The API key is missing or wrong. Send it as the header X-API-Key.",
                {"WWW-Authenticate": "Bearer"},
            )

    return check
