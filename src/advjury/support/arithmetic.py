"""CUDA's process-wide settings for TF32 and cuDNN, held for a block and then put back."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch.backends import cuda, cudnn, mkldnn


class _Mode(NamedTuple):
    tf32: bool | None
    cudnn: bool


class _Matmul:
    """torch's older setting, which has three levels, as an attribute."""

    precision = property(
        lambda _: torch.get_float32_matmul_precision(),
        lambda _, level: torch.set_float32_matmul_precision(level),
    )


_lock = threading.Lock()
_modes: dict[int, _Mode] = {}
_saved: list[tuple[Any, str, Any]] = []


@contextmanager
def arithmetic(device: torch.device, tf32: bool | None, cudnn: bool = True) -> Iterator[None]:
    """Repeatable kernels on a CUDA `device`. Of several threads, the strictest decides.

    Args:
        tf32: Whether float32 products may be rounded to 10 bits. None leaves that as it is.
        cudnn: False turns cuDNN off.
    """
    outer = _modes.get(threading.get_ident())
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
    """Whether this thread is inside a block that asked for TF32."""
    return _modes.get(threading.get_ident(), _Mode(None, True)).tf32 is True


def _enter(mode: _Mode | None) -> None:
    with _lock:
        if not _modes:
            _saved[:] = _settings()
        _modes.pop(threading.get_ident(), None)
        if mode is not None:
            _modes[threading.get_ident()] = mode
        asked = [own.tf32 for own in _modes.values() if own.tf32 is not None]
        if asked:
            cudnn.allow_tf32 = cuda.matmul.allow_tf32 = all(asked)
        for owner, name, value in _saved:
            if not asked or name == "enabled":
                setattr(owner, name, value)
        if _modes:
            cudnn.deterministic, cudnn.benchmark = True, False
            cudnn.enabled = cudnn.enabled and all(own.cudnn for own in _modes.values())


def _settings() -> Iterator[tuple[Any, str, Any]]:
    """The older names come first, since setting one overwrites the newer ones."""
    places: list[tuple[Any, str]] = [(_Matmul(), "precision")]
    places += [(cudnn, name) for name in ("allow_tf32", "enabled", "deterministic", "benchmark")]
    operations = ((cuda, "matmul"), (cudnn, "conv"), (cudnn, "rnn"), (mkldnn, "matmul"))
    places += [(getattr(*operation, None), "fp32_precision") for operation in operations]
    for owner, name in places:
        # Before torch 2.9 the newer names are missing. Once one is set, an older one may not be read.
        with suppress(AttributeError, AssertionError, RuntimeError):
            yield owner, name, getattr(owner, name)
