"""Cutting work into pieces that suit the device, and into smaller ones when memory runs out."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

# Pixel values in one pass: what keeps a CPU's activations in its cache, and a GPU busy.
_CPU_VALUES = 64 * 3 * 32 * 32
_ACCELERATOR_VALUES = 2048 * 3 * 32 * 32


def pass_size(x: Tensor) -> int:
    """How many images like `x` [N, C, H, W] go through the classifier at once."""
    if x.device.type == "cpu":
        values = _CPU_VALUES * max(1, torch.get_num_threads() // 2)
    else:
        values = _ACCELERATOR_VALUES
    return max(4, values // max(1, math.prod(x.shape[1:])))


class Chunks:
    """Runs a function on at most `size` rows at a time. Running out of memory halves `size`."""

    def __init__(self, size: int) -> None:
        self.size = size

    def map(self, work: Callable[[slice], tuple[Tensor, ...]], count: int) -> tuple[Tensor, ...]:
        """`work`'s results for rows 0 to `count`, joined along the first dimension."""
        parts: list[tuple[Tensor, ...]] = []
        start = 0
        while start < count or not parts:
            left = count - start
            length = math.ceil(left / max(1, math.ceil(left / self.size)))  # no tiny last piece
            try:
                parts.append(work(slice(start, start + length)))
                start += length
            except (RuntimeError, MemoryError) as error:
                if length <= 1 or not out_of_memory(error):
                    raise
                self.size = length // 2
        return parts[0] if len(parts) == 1 else tuple(map(torch.cat, zip(*parts, strict=True)))


def out_of_memory(error: BaseException) -> bool:
    """Whether an allocation failed. Only CUDA's allocator has an error class for that."""
    texts = ("out of memory", "can't allocate memory", "not enough memory", "ALLOC_FAILED")
    known = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return known or any(text in str(error) for text in texts)
