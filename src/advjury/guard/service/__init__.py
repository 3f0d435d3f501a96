"""This package serves a guard over HTTP, from one process.

An event loop receives uploads, a few threads decode them, and one thread judges them in batches.
"""

from advjury.guard.service.server import serve
from advjury.guard.service.settings import Settings

__all__ = ["Settings", "serve"]
