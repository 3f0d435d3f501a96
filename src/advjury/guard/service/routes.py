"""This module has the service's routes, and decides what a client may learn."""

import asyncio
from typing import Any

from fastapi import Depends, FastAPI, HTTPException, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.types import ASGIApp
from torch import Tensor

from advjury.guard.guard import Guard
from advjury.guard.service import openapi
from advjury.guard.service.front import Front, key_check
from advjury.guard.service.judge import Judge, Ruling, Source
from advjury.guard.service.monitoring import Monitor
from advjury.guard.service.settings import Settings
from advjury.guard.service.uploads import File, Uploads, abandoned, is_form
from advjury.guard.service.workers import Workers


class Service:
    """A service joins the uploads, the judge and the monitor of one guard."""

    def __init__(self, guard: Guard, guard_id: str, settings: Settings, decoders: Workers) -> None:
        self.guard, self.guard_id, self.settings = guard, guard_id, settings
        self.monitor = Monitor(guard, guard_id)
        self.uploads = Uploads(guard.preprocessing, settings, decoders)
        self.judge = Judge(guard, settings.batch_size, self.monitor.record)
        self.monitor.queued.set_function(lambda: self.uploads.images.used)
        self.monitor.healthy.set_function(lambda: self.fault() is None)

    def app(self) -> ASGIApp:
        """Return the ASGI application. Its OpenAPI page needs no key, which a browser cannot send.

        That page loads Swagger UI from a CDN.
        """
        key = self.settings.api_key
        app = FastAPI(
            title="advjury",
            summary="A classifier behind a guard, which rejects images that look adversarial.",
            redoc_url=None,
            dependencies=[Depends(key_check(key))] if key else [],
        )
        app.post("/predict", **openapi.PREDICT)(self.predict)
        app.get(
            "/health",
            responses={
                503: {"description": "The guard or the image decoder has failed or is stuck."}
            },
        )(self.health)
        app.head("/health", include_in_schema=False)(self.health)  # as some load balancers ask
        app.get("/metrics", response_class=Response)(self.metrics)
        return Front(app, self.monitor)

    def busiest(self) -> Workers:
        """Return the workers that have been at one job for the longest time."""
        return max(self.judge.worker, self.uploads.decoders, key=Workers.longest_job)

    def fault(self) -> str | None:
        """Return what is wrong with the service, if anything, in words that a client may read."""
        if self.judge.failed:
            return "The guard or its log has failed."
        if (workers := self.busiest()).longest_job() > self.settings.timeout:
            return f"The {workers.name} is stuck."
        return None

    async def health(self) -> Response:
        """Say whether the service works, and which guard it runs."""
        if fault := self.fault():
            return JSONResponse({"status": "failing", "guard": self.guard_id, "detail": fault}, 503)
        return JSONResponse({"status": "ok", "guard": self.guard_id})

    async def metrics(self) -> Response:
        """Return the metrics, in Prometheus's text format."""
        return Response(generate_latest(self.monitor.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def predict(self, request: Request) -> Response:
        """Judge the image file that is the body, or each file of a form."""
        if fault := self.fault():
            raise HTTPException(503, f"{fault} Try again later.")
        deadline = asyncio.get_running_loop().time() + self.settings.timeout
        try:
            with self.uploads.images.share() as hold_images:
                files = await self.uploads.files(request, deadline, hold_images)
                async with asyncio.timeout_at(deadline):
                    outcomes = await self._outcomes(request, files)
        except TimeoutError:
            raise HTTPException(
                504, f"There was no verdict within {self.settings.timeout:g} s. Try again later."
            ) from None
        if is_form(request):
            return JSONResponse(list(map(self._row, files, outcomes)))
        if isinstance(outcome := outcomes[0], HTTPException):
            # A new error, since the one in `files` would hold them in a cycle with its traceback.
            raise HTTPException(outcome.status_code, outcome.detail)
        return JSONResponse(self._answer(outcome))

    async def _outcomes(self, request: Request, files: list[File]) -> list[Ruling | HTTPException]:
        """Return each file's ruling or error. If the client leaves, its images leave the queue."""
        client = request.client.host if request.client else None
        images = [
            (file.outcome, Source(request.state.request_id, row, client))
            for row, file in enumerate(files)
            if isinstance(file.outcome, Tensor)
        ]
        judged = asyncio.ensure_future(self.judge.rulings(images))
        left = asyncio.ensure_future(request.receive())
        try:
            await asyncio.wait([judged, left], return_when=asyncio.FIRST_COMPLETED)
            if not judged.done():
                raise abandoned()
        finally:
            judged.cancel()
            left.cancel()
        rulings = iter(judged.result())
        return [
            file.outcome if isinstance(file.outcome, HTTPException) else next(rulings)
            for file in files
        ]

    def _row(self, file: File, outcome: Ruling | HTTPException) -> dict[str, Any]:
        if isinstance(outcome, Ruling):
            return {"file": file.name} | self._answer(outcome)
        self.monitor.count_error(outcome.status_code)
        error = {"error": outcome.detail, "status": outcome.status_code}
        return {"file": file.name, **error, "rejected": True}

    def _answer(self, ruling: Ruling) -> dict[str, Any]:
        answer: dict[str, Any] = {}
        if not (self.settings.hide_score and ruling.rejected):
            answer |= {"label": ruling.label, "class": self.guard.class_names.get(ruling.label)}
        if not self.settings.hide_score:
            answer |= {"confidence": ruling.confidence, "score": ruling.score}
        return answer | {"rejected": ruling.rejected}
