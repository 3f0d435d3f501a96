"""This module turns a request's body into images, within limits on time and memory.

A form is parsed as it arrives, so it never reaches the disk and is never in memory whole.
"""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from fastapi import HTTPException, Request
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header
from torch import Tensor

from advjury.errors import ImageTooLargeError, InputError
from advjury.guard.service.settings import Settings
from advjury.guard.service.workers import Workers
from advjury.support.image_files import Preprocessing, open_image

MOST_PIXELS = 50_000_000
STALL_SECONDS = 10.0
"""A client that is silent for this long is dropped."""
_BUFFERED_BYTES = 500_000_000  # of all uploads together
_MOST_FIELDS = 1000  # a form's parts that are no files


class Room:
    """All requests together may hold this much of something. One that needs more gets 503."""

    def __init__(self, size: int) -> None:
        self.size, self.used = size, 0

    def require(self, amount: int) -> None:
        """Refuse the request unless this `amount` is free."""
        if self.used + amount > self.size:
            raise HTTPException(503, "The queue is full. Try again soon.", {"Retry-After": "1"})

    @contextmanager
    def share(self) -> Iterator[Callable[[int], None]]:
        """Yield a function that sets how much a request holds. The block's end frees all of that."""
        held = 0

        def hold(amount: int) -> None:
            nonlocal held
            self.require(amount - held)
            self.used, held = self.used + amount - held, amount

        try:
            yield hold
        finally:
            hold(0)


@dataclass(eq=False)
class File:
    """This is an uploaded file. Its `content` is dropped once it has an `outcome`."""

    name: str
    content: bytearray = field(default_factory=bytearray)
    outcome: Tensor | HTTPException | None = None
    """This is the image [C, H, W], or why there is none."""

    def extend(self, data: bytes, most_bytes: int) -> None:
        """Add to the content, unless that makes it larger than `most_bytes`."""
        if self.outcome is None and len(self.content) + len(data) <= most_bytes:
            self.content += data
        else:
            self.content, self.outcome = bytearray(), _too_large(most_bytes)

    def decode(self, preprocessing: Preprocessing) -> None:
        """Set the outcome from the content."""
        content, self.content = self.content, bytearray()
        if self.outcome is None:
            try:
                with open_image(bytes(content), MOST_PIXELS) as image:
                    self.outcome = preprocessing.read(image)
            except InputError as error:
                status = 413 if isinstance(error, ImageTooLargeError) else 400
                self.outcome = HTTPException(status, str(error))


class _RawBody:
    """This body is one file."""

    def __init__(self, request: Request, most_bytes: int) -> None:
        if int(request.headers.get("content-length", 0)) > most_bytes:
            raise _too_large(most_bytes)
        self.current, self.most_bytes = File(""), most_bytes

    def feed(self, data: bytes, last: bool) -> list[File]:
        """Take the next bytes of the body, and return the files that they complete."""
        self.current.extend(data, self.most_bytes)
        if self.current.outcome is not None:
            raise _too_large(self.most_bytes)
        return [self.current] if last else []


class _Form:
    """This body is multipart. Its files may be in any fields, and other fields are passed over."""

    def __init__(self, request: Request, most_bytes: int) -> None:
        boundary = parse_options_header(request.headers["content-type"])[1].get(b"boundary")
        if not boundary:
            raise FormParserError
        # Callbacks into this object would be a cycle, which keeps an abandoned file in memory.
        self._parts = parts = _Parts(most_bytes)
        self._parser = MultipartParser(
            boundary,
            {
                "on_header_field": parts.extend_header_name,
                "on_header_value": parts.extend_header_value,
                "on_header_end": parts.end_header,
                "on_headers_finished": parts.start,
                "on_part_data": parts.extend,
                "on_part_end": parts.end,
                "on_end": parts.end_form,
            },
        )

    @property
    def current(self) -> File | None:
        """Return the file that is still arriving, if any."""
        return self._parts.current

    def feed(self, data: bytes, last: bool) -> list[File]:
        """Take the next bytes of the body, and return the files that they complete."""
        self._parser.write(data)
        if last and not self._parts.ended:
            raise FormParserError
        complete, self._parts.complete = self._parts.complete, []
        return complete


class _Parts:
    """This gathers files from the events of a multipart parser."""

    def __init__(self, most_bytes: int) -> None:
        self.most_bytes, self.ended = most_bytes, False
        self.current: File | None = None
        self.complete: list[File] = []
        self._headers: dict[bytes, bytes] = {}
        self._header_name, self._header_value, self._fields = b"", b"", 0

    def extend_header_name(self, data: bytes, start: int, end: int) -> None:
        self._header_name += data[start:end]

    def extend_header_value(self, data: bytes, start: int, end: int) -> None:
        self._header_value += data[start:end]

    def end_header(self) -> None:
        self._headers[self._header_name.lower()] = self._header_value
        self._header_name = self._header_value = b""

    def start(self) -> None:
        headers, self._headers = self._headers, {}
        name = parse_options_header(headers.get(b"content-disposition"))[1].get(b"filename")
        if name is not None or headers.get(b"content-type", b"").lower().startswith(b"image/"):
            self.current = File((name or b"").decode(errors="replace"))

    def extend(self, data: bytes, start: int, end: int) -> None:
        if self.current:
            self.current.extend(data[start:end], self.most_bytes)

    def end(self) -> None:
        file, self.current = self.current, None
        if file and (file.name or file.content or file.outcome is not None):
            self.complete.append(file)
            return
        self._fields += 1  # a browser also sends a file input that was left empty
        if self._fields > _MOST_FIELDS:
            raise HTTPException(413, f"The form has over {_MOST_FIELDS:,} fields. Send only files.")

    def end_form(self) -> None:
        self.ended = True


def is_form(request: Request) -> bool:
    """Return whether the body is a form. Any other type is a file, whatever the client calls it."""
    return request.headers.get("content-type", "").lower().startswith("multipart/")


class Uploads:
    """This receives and decodes the files of all requests."""

    def __init__(self, preprocessing: Preprocessing, settings: Settings, decoders: Workers) -> None:
        self.preprocessing, self.settings, self.decoders = preprocessing, settings, decoders
        self.images = Room(settings.most_images)
        self._bytes = Room(max(_BUFFERED_BYTES, 2 * settings.most_bytes))

    async def files(
        self, request: Request, deadline: float, hold_images: Callable[[int], None]
    ) -> list[File]:
        """Return the request's files, each with its outcome.

        Args:
            deadline: The body must have arrived at this time of the event loop.
            hold_images: The request's share of `images`. Only a whole file takes a place there, so
                that slow clients cannot fill the queue.
        """
        self.images.require(1)
        files: list[File] = []
        try:
            body = (_Form if is_form(request) else _RawBody)(request, self.settings.most_bytes)
            with self._bytes.share() as hold_bytes:
                last = False
                while not last:
                    data, last = await _next_bytes(request, deadline)
                    complete = body.feed(data, last)
                    files += complete
                    self._check_count(files)
                    hold_images(len(files))
                    hold_bytes(sum(len(file.content) for file in {*complete, body.current} if file))
                    if complete:
                        async with asyncio.timeout_at(deadline):
                            await self.decoders.run(self._decode, complete)
        except FormParserError:
            raise HTTPException(
                400, "The form is malformed or cut short. Send it as `curl -F file=@FILE` does."
            ) from None
        if not files:
            raise HTTPException(
                400, "The form holds no file. Add one, as `curl -F file=@FILE` does."
            )
        return files

    def _check_count(self, files: list[File]) -> None:
        if len(files) > self.images.size:
            raise HTTPException(413, f"A form may hold {self.images.size:,} files. Send fewer.")

    def _decode(self, files: list[File]) -> None:
        for file in files:
            file.decode(self.preprocessing)


async def _next_bytes(request: Request, deadline: float) -> tuple[bytes, bool]:
    """Return the next piece of the body, and whether it is the last."""
    try:
        stall = asyncio.get_running_loop().time() + STALL_SECONDS
        async with asyncio.timeout_at(min(deadline, stall)):
            message = await request.receive()
    except TimeoutError:
        raise HTTPException(
            408, "The upload stalled or was too slow. Send it again.", {"Connection": "close"}
        ) from None
    if message["type"] == "http.disconnect":
        raise abandoned()
    return message.get("body", b""), not message.get("more_body")


def abandoned() -> HTTPException:
    """Return the error that counts a client which left before its answer. The status is nginx's."""
    return HTTPException(499, "The client has left.")


def _too_large(most_bytes: int) -> HTTPException:
    return HTTPException(413, f"The file is larger than {most_bytes / 1e6:g} MB. Scale it down.")
