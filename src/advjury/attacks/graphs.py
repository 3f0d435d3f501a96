"""Steps as CUDA graphs, compiled where that pays, and used only if a probe finds them sound."""

import functools
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from advjury.attacks.problem import Aim
from advjury.attacks.steps import Reading, State, Step, conclude, proposed, take, turns
from advjury.errors import first_line
from advjury.networks.precision import FallbackWarning, Searcher, disagreement
from advjury.support.capturing import capturing
from advjury.support.chunks import out_of_memory

_WORTH_RECORDING, _WORTH_COMPILING = 5, 50  # planned steps
_MOST_RECORDINGS = 96  # each keeps a copy of its state
_WARM_UPS = 3
_FEWEST_ROWS = 64
_FORMS = ("compiled", "recorded", "eager")

_lock = threading.RLock()  # a graph has one set of buffers


def replayed(
    step: Step, searcher: Searcher, aim: Aim, state: State, times: int | Tensor, planned: int
) -> State | None:
    """The entries that change in these steps, or None where no graph takes them.

    Which form runs follows from the settings alone, never from what has run before, since the forms
    round differently.
    """
    x = state["x"]
    if searcher.network is None or planned < _WORTH_RECORDING or not _records(x.device):
        return None
    state = state | next(turns(times))
    state |= {f"column {n}": column for n, column in enumerate(aim.columns)}
    large = len(x) >= searcher.needs.size // 8
    asked = searcher.compile and (large or step.rows == "all")
    compile = asked or (searcher.long and large and planned >= _WORTH_COMPILING)
    size = _padded(len(x), step, compile)
    with _lock:
        recording = _recording(step, searcher, aim.function, state, size, compile)
        return None if recording is None else recording.run(state, times)


def _padded(count: int, step: Step, compile: bool) -> int:
    """Each size is recorded and compiled anew, so numbers of rows that vary are rounded up."""
    if step.rows == "all":
        return count
    power = max(_FEWEST_ROWS, 1 << (count - 1).bit_length())
    coarse = compile or step.rows == "fewer" or power == _FEWEST_ROWS
    return power if coarse else count + -count % (power // 8)


def _recording(
    step: Step,
    searcher: Searcher,
    loss: Callable[..., Tensor],
    state: State,
    size: int,
    compile: bool,
) -> "_Recording | None":
    kept = searcher.recordings
    shapes = tuple((name, tensor.shape[1:], tensor.dtype) for name, tensor in state.items())
    cause, recording = "", None
    form = max(kept.get(type(step), 0), 0 if compile else 1)
    while _FORMS[form] != "eager":
        key = step, loss, size, shapes, form
        try:
            others = [own for own in kept.values() if isinstance(own, _Recording)]
            recording = kept.pop(key, None) or _Recording(
                step, searcher, loss, state, size, _FORMS[form] == "compiled", others[:1]
            )
        except Exception as error:  # compilers and users' models raise errors of many kinds
            if out_of_memory(error):
                raise
            cause, form = first_line(error), form + 1
            kept[type(step)] = form  # the best that works for its kind
            continue
        kept[key] = recording  # last, as the one most recently used
        if len(kept) > _MOST_RECORDINGS:
            del kept[next(key for key in kept if isinstance(key, tuple))]
        break
    if cause and not kept.get("warned"):
        kept["warned"] = True
        lost = "uncompiled" if recording else "without CUDA graphs"
        warnings.warn(f"Attacks run {lost}, and so slower: {cause}", FallbackWarning, stacklevel=2)
    return recording


class _Recording:
    """One step on `size` rows. Its graph reads the buffers, and writes its changes back to them."""

    graph: torch.cuda.CUDAGraph

    def __init__(
        self,
        step: Step,
        searcher: Searcher,
        loss: Callable[..., Tensor],
        state: State,
        size: int,
        compile: bool,
        others: Sequence["_Recording"],
    ) -> None:
        self.buffers = buffers = {n: t.new_empty(size, *t.shape[1:]) for n, t in state.items()}
        columns = [buffer for name, buffer in buffers.items() if name.startswith("column ")]
        own = {name: buffer for name, buffer in buffers.items() if not name.startswith("column ")}

        def whole(wrap: Callable[[Any], Any]) -> tuple[State, Reading]:
            measure = functools.partial(wrap(_measure), searcher.network, loss, columns)
            return take(step, own, measure, searcher, wrap)

        self._load(state)
        expected = whole(_as_it_is)[1]
        readings: list[Reading] = []
        self.changed: list[str] = []

        def work() -> None:
            changes, reading = whole(_compiled if compile else _as_it_is)
            self.changed[:] = changes
            # An entry may be another's buffer, which is about to be overwritten.
            held = {buffer.data_ptr() for buffer in buffers.values()}
            fresh = [t.clone() if t.data_ptr() in held else t for t in changes.values()]
            readings[:] = [reading]
            for name, tensor in zip(changes, fresh, strict=True):
                buffers[name].copy_(tensor)

        with torch._dynamo.config.patch(cache_size_limit=128) if compile else nullcontext():
            self.graph = _capture(work, state["x"].device, [other.graph for other in others])
        self._load(state)
        before = {name: buffer.clone() for name, buffer in own.items()}
        self.graph.replay()
        found = readings.pop()._replace(point=proposed(step, before))
        if not step.differentiates:
            found = found._replace(gradient=expected.gradient)
        flaw = disagreement((found.logits, found.gradient), (expected.logits, expected.gradient))
        # The same pass for both, since its rounding may tip a step's choices.
        right = conclude(step, before, found, searcher.scale, searcher.clearance)
        if flaw or not all(_alike(buffers[name], tensor) for name, tensor in right.items()):
            raise ArithmeticError(f"beside the eager step, {flaw or 'its result differs'}")

    def run(self, state: State, times: int | Tensor) -> State:
        count = len(state["x"])
        self._load(state)
        for now in turns(times):
            for name, values in now.items():
                self.buffers[name][:count] = values
            self.graph.replay()
        return {name: self.buffers[name][:count].clone() for name in self.changed}

    def _load(self, state: State) -> None:
        for name, tensor in state.items():
            buffer = self.buffers[name]
            buffer[: len(tensor)] = tensor
            if len(tensor) < len(buffer):
                buffer[len(tensor) :] = tensor[0]


def _measure(
    network: Callable[[Tensor], Tensor],
    loss: Callable[..., Tensor],
    columns: Sequence[Tensor],
    images: Tensor,
) -> tuple[Tensor, Tensor]:
    logits = network(images)
    return loss(logits, *columns), logits.detach()


def _alike(found: Tensor, expected: Tensor) -> bool:
    """Equal up to rounding, but for the few values at which a comparison tips."""
    close = torch.isclose(found.double(), expected.double(), 1e-3, 1e-5, equal_nan=True)
    return bool(close.double().mean() >= 0.98)


def _as_it_is(function: Any) -> Any:
    return function


@functools.cache
def _compiled(function: Any) -> Any:
    # Otherwise the compiler times its kernels, and the fastest decides the order of a sum.
    repeatable = {name: True for name in torch._inductor.list_options() if name == "deterministic"}
    return torch.compile(function, fullgraph=True, dynamic=False, options=dict(repeatable))


def _records(device: torch.device) -> bool:
    return device.type == "cuda"


def _capture(work: Callable[[], None], device: torch.device, others: Sequence[Any]) -> Any:
    """`work` as a graph. It shares its scratch memory with `others`, as none run at once."""
    stream = _side_stream(device)
    with torch.cuda.device(device):
        stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(stream):
                for _ in range(_WARM_UPS - 1):
                    work()
                with _refusing_to_wait():  # a wait inside a capture would break the stream
                    work()
        finally:
            torch.cuda.current_stream().wait_stream(stream)
        graph, pool = torch.cuda.CUDAGraph(), others[0].pool() if others else None
        # After a failed capture, torch's own block would leave this thread on the side stream.
        recording = torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local")
        with capturing(), torch.cuda.stream(stream), recording:
            work()
    return graph


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)  # one, since cached memory belongs to a stream


@contextmanager
def _refusing_to_wait() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)
