"""Settings may come as NumPy's or torch's numbers. Inside, they are Python's."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor


def native(value: Any) -> Any:
    """Return a NumPy scalar, or an array or tensor without dimensions, as a Python value."""
    scalar = isinstance(value, np.generic | np.ndarray | Tensor) and value.ndim == 0
    return value.item() if scalar else value


def all_native(value: Any) -> Any:
    """Return `value` with `native` numbers throughout, and with lists for arrays of one dimension."""
    if isinstance(value, np.ndarray | Tensor) and value.ndim == 1:
        return value.tolist()
    if type(value) in (list, tuple):
        return type(value)(map(all_native, value))
    if isinstance(value, Mapping):
        return {native(key): all_native(item) for key, item in value.items()}
    return native(value)
