"""What it takes to record a CUDA graph that may outlive a Trainer."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

import torch

captures = 0
"""How many blocks have run. Each frees any cuBLAS workspace that lies outside a graph's memory."""


@contextmanager
def uncollected() -> Iterator[None]:
    """Pause the garbage collector. A dead graph that it met during a capture would invalidate that."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


@contextmanager
def capturing() -> Iterator[None]:
    """Make a graph take cuBLAS's workspace from its own memory.

    Every Trainer frees the usual workspaces, into which the graph would go on writing.
    """
    global captures
    captures += 1
    torch._C._cuda_clearCublasWorkspaces()
    try:
        with uncollected():
            yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()
