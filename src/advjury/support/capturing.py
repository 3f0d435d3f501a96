"""What it takes to record a CUDA graph that may outlive a Trainer."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def capturing() -> Iterator[None]:
    """Make a graph take cuBLAS's workspace from its own memory, and pause the garbage collector.

    Every Trainer frees the usual workspaces, into which the graph would go on writing. A dead graph
    that the collector met during the capture would invalidate it.
    """
    collecting = gc.isenabled()
    gc.disable()
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()
        if collecting:
            gc.enable()
