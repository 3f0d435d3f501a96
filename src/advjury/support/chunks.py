"""This module cuts work into pieces that suit the device, and smaller ones when memory runs out."""

import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from advjury.support.torch_modes import is_traced

# Pixel values in one pass: what keeps a CPU's activations in its cache, and a GPU busy.
_CPU_VALUES = 64 * 3 * 32 * 32
_ACCELERATOR_VALUES = 2048 * 3 * 32 * 32
# Networks for large images shrink them at once, and so need more pixels to be busy.
_LARGE_IMAGES, _LARGE_VALUES = 256, 256 * 3 * 224 * 224


def pass_size(x: Tensor, footprint: int = 0) -> int:
    """Return how many images like `x` [N, C, H, W] go through the classifier at once.

    On a GPU, where each takes `footprint` bytes, they get at most half of the free memory. The
    size is a power of two, so that a little more or less of it leaves the results as they are.
    """
    values = max(1, math.prod(x.shape[1:]))
    if x.device.type == "cpu":
        # Each pass also rearranges the weights, which fewer than 8 images do not repay.
        return max(8, _CPU_VALUES * max(1, torch.get_num_threads() // 2) // values)
    size = max(4, _ACCELERATOR_VALUES // values, min(_LARGE_IMAGES, _LARGE_VALUES // values))
    if footprint:
        size = min(size, max(1, free_memory(x.device) // 2 // footprint))
    return 1 << (size.bit_length() - 1)


def free_memory(device: torch.device) -> int:
    """Return the bytes that new tensors can take on a GPU."""
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


class Evictable(dict[Any, Any]):
    """This cache holds what can be made again. All such caches are emptied when memory runs out."""

    def __init__(self) -> None:
        _CACHES[id(self)] = self


_CACHES: weakref.WeakValueDictionary[int, Evictable] = weakref.WeakValueDictionary()


def evict() -> bool:
    """Empty every `Evictable`, and return whether any held something."""
    filled = [cache for cache in _CACHES.values() if cache]
    for cache in filled:
        cache.clear()
    return bool(filled)


class Chunks:
    """This runs a function on at most `size` rows at a time. Running out of memory halves `size`."""

    def __init__(self, size: int) -> None:
        self.size = size

    def map(self, work: Callable[[slice], tuple[Tensor, ...]], count: int) -> tuple[Tensor, ...]:
        """Return `work`'s results for rows 0 to `count`, joined along the first dimension."""
        parts: list[tuple[Tensor, ...]] = []
        start = 0
        while start < count or not parts:
            left = count - start
            length = math.ceil(left / max(1, math.ceil(left / self.size)))  # no tiny last piece
            try:
                parts.append(work(slice(start, start + length)))
                start += length
            except (RuntimeError, MemoryError) as error:
                if not out_of_memory(error) or (not evict() and length <= 1):
                    raise
                self.size = max(1, length // 2)
        return parts[0] if len(parts) == 1 else tuple(map(torch.cat, zip(*parts, strict=True)))

    def named(self, read: Callable[[Tensor], Mapping[str, Tensor]], x: Tensor) -> dict[str, Tensor]:
        """Return `read(x)`, for a function that gives one row of each result for each row of `x`."""
        names: list[str] = []

        def work(rows: slice) -> tuple[Tensor, ...]:
            results = read(x[rows])
            names[:] = results
            return tuple(results.values())

        columns = self.map(work, len(x))
        return dict(zip(names, columns, strict=True))


def by_version(
    read: Callable[[Tensor], Mapping[str, Tensor]], *versions: Tensor, size: int | None = None
) -> dict[str, Tensor]:
    """Return `read`'s results [N, all V, ...] on `versions` [N, V, C, H, W], in shared passes.

    A pass takes `size` images, and on a CPU up to four times that if there are N.
    """
    images = torch.cat([version.transpose(0, 1) for version in versions])
    flat = images.flatten(0, 1)
    size = size or pass_size(flat)
    size = max(size, min(images.shape[1], 4 * size) * flat.is_cpu)
    results = Chunks(size).named(read, flat)
    return {name: v.unflatten(0, images.shape[:2]).transpose(0, 1) for name, v in results.items()}


def pieces(x: Tensor, size: int, dim: int = 0) -> Sequence[Tensor]:
    """Return `x.split`, or `x` whole in an export, whose batch may have any size."""
    return [x] if is_traced(x) else x.split(size, dim)


def out_of_memory(error: BaseException) -> bool:
    """Return whether an allocation failed. Only CUDA's allocator has an error class for that."""
    texts = ("out of memory", "can't allocate memory", "not enough memory", "ALLOC_FAILED")
    known = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return known or any(text in str(error) for text in texts)
