"""This module holds what an operator may choose about the service."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Settings:
    """These are the options of `advjury serve`, which docs/reference/service.md explains."""

    host: str
    """The service listens at this address."""
    port: int
    """The service listens on this port."""
    batch_size: int
    """At most this many images are judged at once."""
    most_bytes: int
    """A file may be this large."""
    most_images: int
    """This many images may wait for their verdicts, and so may be in one form."""
    timeout: float
    """A request has this many seconds from its headers to its answer."""
    hide_score: bool
    """If true, answers leave out the score and the confidence."""
    api_key: str | None = field(repr=False)
    """If there is a key, callers must send it as the header X-API-Key."""
