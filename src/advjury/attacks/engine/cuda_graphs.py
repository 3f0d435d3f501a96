"""This module repeats a search's step, on a GPU as a CUDA graph that a probe has found sound."""

import functools
import gc
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from advjury.attacks.engine.problem import Aim, Objective, Problem
from advjury.attacks.engine.steps import Reading, State, Step, conclude, proposed, take, turns
from advjury.errors import first_line
from advjury.networks.agreement import (
    FallbackWarning,
    Network,
    Response,
    disagreement,
    same_logits,
)
from advjury.networks.precision import Searcher
from advjury.support.chunks import evict, free_memory, out_of_memory
from advjury.support.output_hash import probes

_WORTH_RECORDING, _WORTH_COMPILING = 5, 50  # planned steps
_MOST_RECORDINGS, _MOST_MEMORY = 96, 1 / 4  # of what would be free without them
_WARM_UPS = 3
_MIN_ROWS = 64
_COMPILING = "compiling"  # among a searcher's failures

_lock = threading.RLock()  # a graph has one set of buffers


def repeat(
    step: Step,
    problem: Problem,
    objective: Objective,
    state: State,
    times: int | Tensor,
    planned: int,
) -> State:
    """Return `state` after some steps. A chunk takes them all at once, and so stays in cache.

    The step also finds the clean images as `x`, their goals as `y`, and any `mask`.

    Args:
        times: A number of steps, or a schedule [N, times, F] whose values each step finds as `now`.
        planned: How often the whole search takes this step, which decides what it is worth.
    """
    if next(turns(times), None) is None:
        return state
    full_state = state | {"x": problem.x, "y": problem.goals, "stalls": torch.zeros_like(problem.y)}
    full_state |= {} if problem.mask is None else {"mask": problem.mask}
    changed: list[str] = []

    def work(rows: slice) -> tuple[Tensor, ...]:
        part = {name: tensor[rows] for name, tensor in full_state.items()}
        schedule = times if isinstance(times, int) else times[rows]

        measure = functools.partial(problem.measure, objective=objective, rows=rows)
        changes = None
        if isinstance(objective, Aim):
            aim = Aim(objective.function, tuple(column[rows] for column in objective.columns))
            changes = replayed(step, problem, aim, part, schedule, planned)
        if changes is None:
            changes = {}
            for now in turns(schedule):
                changes = take(step, part | changes | now, measure, problem.searcher)[0]
        changed[:] = changes
        return tuple(changes.values())

    results = problem.chunks.map(work, len(problem))
    changes = dict(zip(changed, results, strict=True))
    problem.stalls.index_add_(0, problem.places, changes.pop("stalls"))
    return state | changes


def replayed(
    step: Step, problem: Problem, aim: Aim, state: State, times: int | Tensor, planned: int
) -> State | None:
    """Return the entries that change in these steps, or None where no graph takes them.

    Which form runs follows from the settings alone, never from what has run before, since the forms
    round differently.
    """
    x, searcher = state["x"], problem.searcher
    if searcher.network is None or planned < _WORTH_RECORDING or not _records(x.device):
        return None
    state = state | next(turns(times))
    state |= {f"column {n}": column for n, column in enumerate(aim.columns)}
    large = len(x) >= searcher.needs.size // 8
    asked = searcher.compile and (large or step.rows == "all")
    compile = asked or (searcher.long and large and planned >= _WORTH_COMPILING)
    size = min(_padded(len(x), step, compile), problem.chunks.size)
    with _lock:
        recording = _recording(step, searcher, aim.function, state, size, compile)
        return None if recording is None else recording.run(state, times)


def forget_stale(searcher: Searcher, x: Tensor) -> None:
    """Drop the graphs of a model that reads a Python value which has changed since they were made."""
    with _lock:
        for form in (searcher, searcher.exact()) if searcher.rough else (searcher,):
            recording = next(iter(form.recordings.values()), None)
            if recording and not same_logits(_probe_logits(form, x), recording.probe_logits):
                form.recordings.clear()


def _probe_logits(searcher: Searcher, x: Tensor) -> Tensor:
    assert searcher.network is not None
    with searcher.arithmetic(x.device):
        return searcher.network(probes(x.shape[1:], x.device)[:1].to(x.dtype))


def _padded(count: int, step: Step, compile: bool) -> int:
    """Round up a number of rows that varies, since each size is recorded and compiled anew."""
    if step.rows == "all":
        return count
    power = max(_MIN_ROWS, 1 << (count - 1).bit_length())
    coarse = compile or step.rows == "fewer" or power == _MIN_ROWS
    return power if coarse else count + -count % (power // 8)


def _recording(
    step: Step,
    searcher: Searcher,
    loss: Callable[..., Tensor],
    state: State,
    size: int,
    compile: bool,
) -> "_Recording | None":
    """Return the step's graph, recorded now if need be. A failure leads to the next slower form."""
    recordings, failures, kind = searcher.recordings, searcher.failures, (type(step), loss)
    shapes = tuple((name, tensor.shape[1:], tensor.dtype) for name, tensor in state.items())
    while True:
        compile = compile and _COMPILING not in failures
        key = compile, kind, step, size, shapes
        if kind in failures or key in failures:
            return None
        if recording := recordings.pop(key, None):
            return recordings.setdefault(key, recording)  # last, as the one most recently used
        try:
            recordings[key] = recording = _Recording(step, searcher, loss, state, size, compile)
            _trim(recordings, state["x"].device)
            return recording
        except Exception as error:  # compilers and users' models raise errors of many kinds
            if not out_of_memory(error):
                _give_up(_COMPILING if compile else kind, searcher, first_line(error))
            elif not evict():
                failures.add(key)  # the eager step may still fit


def _give_up(failure: Any, searcher: Searcher, cause: str) -> None:
    """Remember that compiling, or one kind of step with one loss, fails, and drop its graphs."""
    compiling = failure == _COMPILING
    if compiling or not searcher.failures - {_COMPILING}:
        lost = "uncompiled" if compiling else "without CUDA graphs"
        warnings.warn(
            f"Attacks run {lost}, which is slower: {cause}", FallbackWarning, stacklevel=2
        )
    searcher.failures.add(failure)
    for key in list(searcher.recordings):
        if key[0] if compiling else key[1] == failure:
            del searcher.recordings[key]


def _trim(recordings: dict[Any, "_Recording"], device: torch.device) -> None:
    """Drop the graphs that were used longest ago, until the rest are few and small enough."""
    sizes = {
        key: sum(t.nbytes for t in graph.buffers.values()) for key, graph in recordings.items()
    }
    allowed = _MOST_MEMORY * (free_memory(device) + sum(sizes.values()))
    for key in list(sizes)[:-1]:
        if len(sizes) > _MOST_RECORDINGS or sum(sizes.values()) > allowed:
            del sizes[key], recordings[key]


class _Recording:
    """A recording is one step on `size` rows. Its graph reads the buffers and writes them back."""

    graph: torch.cuda.CUDAGraph

    def __init__(
        self,
        step: Step,
        searcher: Searcher,
        loss: Callable[..., Tensor],
        state: State,
        size: int,
        compile: bool,
    ) -> None:
        self.buffers = buffers = {n: t.new_empty(size, *t.shape[1:]) for n, t in state.items()}
        columns = [buffer for name, buffer in buffers.items() if name.startswith("column ")]
        entries = {name: t for name, t in buffers.items() if not name.startswith("column ")}
        assert searcher.network is not None
        network, device = searcher.network, state["x"].device

        def take_step(network: Network) -> tuple[State, Reading]:
            return take(
                step, entries, functools.partial(_measure, network, loss, columns), searcher
            )

        self.probe_logits = _probe_logits(searcher, state["x"])
        self._load(state)
        expected = take_step(network)[1]
        fast = functools.partial(_compiled(_call), network) if compile else network
        readings: list[Reading] = []
        self.changed: list[str] = []

        def work() -> None:
            changes, reading = take_step(fast)
            self.changed[:] = changes
            # An entry may be another's buffer, which is about to be overwritten.
            addresses = {buffer.data_ptr() for buffer in buffers.values()}
            fresh = [t.clone() if t.data_ptr() in addresses else t for t in changes.values()]
            readings[:] = [reading]
            for name, tensor in zip(changes, fresh, strict=True):
                buffers[name].copy_(tensor)

        with torch._dynamo.config.patch(cache_size_limit=128) if compile else nullcontext():
            self.graph = _capture(
                work, device, [other.graph for other in searcher.recordings.values()]
            )
        self._load(state)
        before = {name: buffer.clone() for name, buffer in entries.items()}
        self.graph.replay()
        found = readings.pop()._replace(point=proposed(step, before))
        if not step.differentiates:
            found = found._replace(gradient=expected.gradient)
        responses = (Response(reading.logits, reading.gradient) for reading in (found, expected))
        rounding = torch.float16 if searcher.rough else getattr(network, "dtype", torch.float32)
        flaw = disagreement(next(responses), next(responses), rounding)
        # The same pass for both, since its rounding may tip a step's choices.
        expected_state = conclude(step, before, found, searcher.scale, searcher.clearance)
        if flaw or not all(
            _alike(buffers[name], tensor) for name, tensor in expected_state.items()
        ):
            raise ArithmeticError(f"compared with the eager step, {flaw or 'its result differs'}")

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
    network: Network,
    loss: Callable[..., Tensor],
    columns: Sequence[Tensor],
    images: Tensor,
) -> tuple[Tensor, Tensor]:
    logits = network(images)
    return loss(logits, *columns), logits.detach()


def _alike(found: Tensor, expected: Tensor) -> bool:
    """Return whether two tensors agree up to rounding, but for a few values where a test tips."""
    close = torch.isclose(found.double(), expected.double(), 1e-3, 1e-5, equal_nan=True)
    return bool(close.double().mean() >= 0.98)


def _call(network: Network, images: Tensor) -> Tensor:
    return network(images)


@functools.cache
def _compiled(function: Any) -> Any:
    # Otherwise the compiler times its kernels, and the fastest decides the order of a sum.
    repeatable = {name: True for name in torch._inductor.list_options() if name == "deterministic"}
    return torch.compile(function, fullgraph=True, dynamic=False, options=dict(repeatable))


def _records(device: torch.device) -> bool:
    return device.type == "cuda"


def _capture(work: Callable[[], None], device: torch.device, others: Sequence[Any]) -> Any:
    """Return `work` as a graph. It shares scratch memory with `others`, as none run at once."""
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
        with _isolated_capture(), torch.cuda.stream(stream), recording:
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


@contextmanager
def _isolated_capture() -> Iterator[None]:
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
