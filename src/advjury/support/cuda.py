"""This module holds torch's process-wide settings for float32 and cuDNN for a block."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.backends import cuda, cudnn

# From torch 2.9 on, each operation has a precision, or inherits its backend's or the generic one.
_PER_OPERATION = hasattr(torch._C, "_get_fp32_precision_getter")
_OPERATIONS = ("matmul", "conv", "rnn") if _PER_OPERATION else ()


class _Mode(NamedTuple):
    tf32: bool | None
    cudnn: bool


_lock = threading.Lock()
_cuda_modes: dict[int, _Mode] = {}  # by thread
_cuda_before: dict[str, Any] = {}
_undo_tf32: list[Callable[[], None]] = []
_cpu_blocks: list[int] = []  # the thread of each
_cpu_before: dict[str, str] = {}


@contextmanager
def arithmetic(device: torch.device, tf32: bool | None, cudnn: bool = True) -> Iterator[None]:
    """Run a block with repeatable kernels in the given precision. The strictest thread decides.

    Args:
        tf32: Whether float32 products on a GPU may be rounded to 10 bits. On a CPU they are never
            rounded. None leaves torch's settings for both as they are.
        cudnn: False turns cuDNN off.
    """
    if device.type == "cpu" and tf32 is not None:
        with _unrounded_on_cpu():
            yield
        return
    outer = _cuda_modes.get(threading.get_ident())
    mode = _Mode(tf32, cudnn and (outer is None or outer.cudnn))
    if device.type != "cuda" or mode == outer:
        yield
        return
    _enter(mode)
    try:
        yield
    finally:
        _enter(outer)


def in_tf32() -> bool:
    """Return whether this thread is inside a block that asked for TF32 on a GPU."""
    return _cuda_modes.get(threading.get_ident(), _Mode(None, True)).tf32 is True


def has_bfloat16_instructions() -> bool:
    """Return whether this CPU multiplies bfloat16 in hardware, and oneDNN may use that."""
    native = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    limit = os.environ.get("ONEDNN_MAX_CPU_ISA", "ALL").upper()
    allowed = any(name in limit for name in ("ALL", "DEFAULT", "F16", "FP16", "AMX", "AVX10"))
    return (
        native
        and allowed
        and torch.backends.mkldnn.is_available()
        and bool(torch.backends.mkldnn.enabled)
    )


def _enter(mode: _Mode | None) -> None:
    with _lock:
        if not _cuda_modes:
            _cuda_before.update(
                {name: getattr(cudnn, name) for name in ("enabled", "deterministic", "benchmark")}
            )
        _cuda_modes.pop(threading.get_ident(), None)
        if mode is not None:
            _cuda_modes[threading.get_ident()] = mode
        modes = _cuda_modes.values()
        if asked := [mode.tf32 for mode in modes if mode.tf32 is not None]:
            _undo_tf32[:] = _undo_tf32 or _tf32_restorers()
            # The older switches too, since torch refuses to read one that contradicts the newer.
            cudnn.allow_tf32 = cuda.matmul.allow_tf32 = all(asked)
            for operation in _OPERATIONS:
                _set_precision("cuda", operation, "tf32" if all(asked) else "ieee")
        else:
            while _undo_tf32:
                _undo_tf32.pop(0)()
        cudnn.enabled = _cuda_before["enabled"] and all(mode.cudnn for mode in modes)
        cudnn.deterministic = bool(modes) or _cuda_before["deterministic"]
        cudnn.benchmark = not modes and _cuda_before["benchmark"]


def _tf32_restorers() -> list[Callable[[], None]]:
    """Return calls that put TF32's settings back. The older come first, as they overwrite the newer."""
    level = _older_setting(torch.get_float32_matmul_precision, "highest")
    allowed = _older_setting(lambda: cudnn.allow_tf32, True)
    places = [("cuda", operation) for operation in _OPERATIONS]
    places += [("mkldnn", "matmul")] * _PER_OPERATION
    return [
        partial(torch.set_float32_matmul_precision, level),
        partial(setattr, cudnn, "allow_tf32", allowed),
        *(partial(_set_precision, *place, _chosen_precision(*place)) for place in places),
    ]


def _older_setting(read: Callable[[], Any], default: Any) -> Any:
    try:
        return read()
    except RuntimeError:  # the user has chosen with the newer settings instead
        return default


@contextmanager
def _unrounded_on_cpu() -> Iterator[None]:
    """Keep oneDNN from rounding float32, as it does after `set_float32_matmul_precision("medium")`."""
    with _lock:
        for operation in _OPERATIONS:
            if _precision("mkldnn", operation) in ("bf16", "tf32"):
                _cpu_before[operation] = _chosen_precision("mkldnn", operation)
                _set_precision("mkldnn", operation, "ieee")
        _cpu_blocks.append(threading.get_ident())
    try:
        yield
    finally:
        with _lock:
            _cpu_blocks.remove(threading.get_ident())
            while _cpu_before and not _cpu_blocks:
                _set_precision("mkldnn", *_cpu_before.popitem())


def _chosen_precision(backend: str, operation: str) -> str:
    """Return the precision that was set here, or "none" where it is inherited.

    torch reports only the one in effect, so the parent is changed for a moment to see who follows.
    """
    effective = _precision(backend, operation)
    if backend == "generic":
        return effective
    parent = ("generic", "all") if operation == "all" else (backend, "all")
    if effective != _precision(*parent):
        return effective
    parents_choice = _chosen_precision(*parent)
    _set_precision(*parent, "tf32" if effective == "ieee" else "ieee")
    follows = _precision(backend, operation) != effective
    _set_precision(*parent, parents_choice)
    return "none" if follows else effective


def _precision(backend: str, operation: str) -> str:
    return torch._C._get_fp32_precision_getter(backend, operation)


def _set_precision(backend: str, operation: str, precision: str) -> None:
    torch._C._set_fp32_precision_setter(backend, operation, precision)
