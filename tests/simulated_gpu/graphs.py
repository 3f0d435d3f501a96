"""CUDA graphs, and the two states in which the host may not wait for the card.

A capture notes each kernel with the blocks that it touched, and leaves no result behind. A replay
runs those kernels on the same blocks, and none of the Python around them. A capture concerns its own
thread only, as in the mode `thread_local`, and graphs that share a pool never overwrite each other.
"""

import itertools
import threading
import weakref
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from tests.simulated_gpu import kernels, memory

counts = Counter()
_pools = itertools.count(1)


class _Thread(threading.local):
    graph = None


_thread = _Thread()


class SyncDebug:
    """The process-wide setting of `torch.cuda.set_sync_debug_mode`. Only "error" has an effect."""

    mode = 0

    @classmethod
    def set(cls, mode):
        cls.mode = ("default", "warn", "error").index(mode) if isinstance(mode, str) else mode


def capturing():
    """The graph that this thread is capturing, or None."""
    return _thread.graph


def refuse_in_capture(action):
    if _thread.graph is not None:
        _thread.graph.invalidated = True
        raise RuntimeError(
            f"CUDA error: operation not permitted when stream is capturing: {action}"
        )


def wait(action):
    refuse_in_capture(action)
    if SyncDebug.mode == 2:
        raise RuntimeError(f"called a synchronizing CUDA operation: {action}")


def new_pool():
    return 0, next(_pools)


@contextmanager
def below_torch():
    """Keep the caller's autocast, default device and dispatch modes away from the host's kernels."""
    with (
        torch._C._DisableAutocast(),
        torch._C.DisableTorchFunction(),
        torch._C._DisableTorchDispatch(),
    ):
        yield


class _Address:
    """Where a block lay at the capture. Like a pointer, it does not keep the block alive."""

    def __init__(self, block):
        self.block = weakref.ref(block)


@dataclass(slots=True)
class _Operand:
    address: _Address
    layout: tuple


class Graph:
    """Takes the place of `torch.cuda.CUDAGraph`."""

    def __init__(self, keep_graph=False):
        self.reset()

    def reset(self):
        self.invalidated, self._complete = False, False
        self._calls = []
        self._addresses = weakref.WeakKeyDictionary()
        self._contents = weakref.WeakKeyDictionary()  # of older blocks, before the capture
        self._borrowed = []  # from other graphs, whose pools outlive their tensors

    def pool(self):
        return self._pool

    @contextmanager
    def capture(self, pool=None, stream=None, capture_error_mode="global", **options):
        """Takes the place of `torch.cuda.graph`."""
        refuse_in_capture("another capture")
        if self._complete:
            raise RuntimeError("This CUDAGraph instance already owns a captured graph.")
        counts["captures"] += 1
        self._pool, state = pool or new_pool(), kernels.generator.get_state()
        _thread.graph = self
        try:
            with torch.autograd.set_multithreading_enabled(False):
                yield
        finally:
            _thread.graph = None
            kernels.generator.set_state(state)
            self._take_back()
        if self.invalidated:
            raise RuntimeError(
                "CUDA error: operation failed due to a previous error during capture"
            )
        self._complete = True

    def note_inputs(self, args, options):
        """The arguments of a kernel that is about to run, as the graph keeps them."""
        return kernels.each(self._kept, args), {
            name: kernels.each(self._kept, value) for name, value in options.items()
        }

    def note_call(self, operation, inputs, results):
        """Add a kernel. Those of its `results` that lie in unknown blocks are the graph's own."""
        made = {}
        for position, tensor in enumerate(kernels.tensors_in([results])):
            block = memory.block_of(tensor)
            if block not in self._addresses:
                block.pooled = True
                made[position] = self._addresses[block] = _Address(block)
        self._calls.append((operation, *inputs, made))

    def replay(self):
        if not self._complete:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture.")
        counts["replays"] += 1
        scratch = {}  # the graph's own blocks that no tensor refers to any more

        def resolve(value):
            if not isinstance(value, _Operand):
                return value
            block = value.address.block()
            if block is None and value.address not in scratch:
                # A card would read other data in silence, so no fallback may catch this.
                raise FreedMemoryRead(f"A graph replays {operation} on a tensor that was freed.")
            return memory.host_tensor(
                block.host if block else scratch[value.address], *value.layout
            )

        with below_torch(), torch.no_grad():
            for operation, args, options, made in self._calls:
                options = {name: kernels.each(resolve, value) for name, value in options.items()}
                results = kernels.compute(operation, kernels.each(resolve, args), options)
                tensors = kernels.tensors_in([results])
                for position, address in made.items():
                    host, block = tensors[position].untyped_storage(), address.block()
                    if block is None:
                        scratch[address] = host
                    elif "empty" not in operation.name():
                        block.host.copy_(host)

    def _kept(self, value):
        if isinstance(value, torch.device):
            return memory.HOST
        if not isinstance(value, torch.Tensor):
            return value
        if not value.is_cuda:
            return value.detach().clone()  # a number, which is now part of the kernel
        block = memory.block_of(value)
        if block not in self._addresses:
            self._addresses[block], self._contents[block] = _Address(block), block.host.clone()
            if block.pooled or not block.size:
                self._borrowed.append(block)
        return _Operand(self._addresses[block], memory.layout_of(value))

    def _take_back(self):
        """Undo the kernels, which ran only to give their results' shapes."""
        with below_torch():
            for block in list(self._addresses):
                if block in self._contents:
                    block.host.copy_(self._contents.pop(block))
                else:
                    block.host.fill_(255)  # NaN, or -1
        self._addresses.clear()


class FreedMemoryRead(BaseException):
    """A replay has used a tensor that no longer exists."""
