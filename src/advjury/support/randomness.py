"""These random numbers belong to an image, and not to its batch, rank or device."""

import hashlib
import math
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from advjury.support.native_numbers import native

# SplitMix64's constants (Steele, Lea and Flood, 2014), as signed integers.
_GAMMA = 0x9E3779B97F4A7C15 - 2**64
_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64), (31, 1))
_BITS = 24  # what a float32 holds exactly


def derive_seed(*labels: object) -> int:
    """Return a 63-bit seed that is the same in every process for the same labels."""
    text = repr(tuple(map(native, labels)))
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8]) >> 1


def generators(device: torch.device) -> list[torch.Generator]:
    """Return the global generators of torch that work on `device` draws from."""
    on_cuda = [torch.cuda.default_generators[device.index]] if device.type == "cuda" else []
    return [torch.default_generator, *on_cuda]


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed torch's, NumPy's and Python's global generators for other people's code, for a block."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    accelerators = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(accelerators, device_type=device.type):
        try:
            random.seed(seed)
            np.random.seed(seed % 2**32)
            torch.default_generator.manual_seed(seed)
            for accelerator in accelerators:
                state = torch.Generator(accelerator).manual_seed(seed).get_state()
                torch.get_device_module(accelerator).set_rng_state(state, accelerator)
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


def _mix(state: Tensor) -> Tensor:
    """Apply SplitMix64's output function in place. The mask makes torch's signed shift logical."""
    for shift, multiplier in _ROUNDS:
        state ^= (state >> shift).bitwise_and_((1 << (64 - shift)) - 1)
        if multiplier != 1:
            state *= multiplier
    return state


class Draws:
    """Each image has one counter-based random stream here.

    There is no state: the same object always gives the same numbers, and `fork` gives new ones.
    So no global generator is touched, and dropping or reordering rows changes nothing.
    """

    def __init__(self, keys: Tensor) -> None:
        """Make the streams from int64 `keys` [N], one for each image."""
        self.keys = keys

    @classmethod
    def for_images(cls, x: Tensor, *labels: object) -> "Draws":
        """Return streams that are keyed by the pixels of each image of `x` [N, ...] and by `labels`."""
        pixels = (x.detach().flatten(1).float() * 65535).round().long()
        weights = _mix(torch.arange(1, pixels.shape[1] + 1, device=x.device) * _GAMMA)
        return cls((pixels * weights).sum(1)).fork(*labels)

    def fork(self, *labels: object) -> "Draws":
        """Return independent streams for the same images, as in `draws.fork("step", 3)`."""
        return Draws(_mix(self.keys ^ derive_seed(*labels)))

    def __getitem__(self, rows: Tensor | slice) -> "Draws":
        return Draws(self.keys[rows])

    def uniform(self, *shape: int) -> Tensor:
        """Return float32 numbers [N, *shape] that are uniform on [0, 1)."""
        count = math.prod(shape)
        counters = torch.arange(1, (count + 1) // 2 + 1, device=self.keys.device) * _GAMMA
        halves = _mix(self.keys[:, None] + counters).view(torch.int32)[:, :count]
        return (halves & (2**_BITS - 1)).float().div_(2**_BITS).reshape(len(self.keys), *shape)

    def normal(self, *shape: int) -> Tensor:
        """Return float32 numbers [N, *shape] that are standard normal."""
        # Half a grid step keeps the inverse error function away from -1.
        return self.uniform(*shape).mul_(2).sub_(1 - 2**-_BITS).erfinv_().mul_(math.sqrt(2))

    def signs(self, *shape: int) -> Tensor:
        """Return float32 numbers [N, *shape] that are -1 or 1."""
        return (self.uniform(*shape) < 0.5).float().mul_(2).sub_(1)

    def integers(self, high: int, *shape: int) -> Tensor:
        """Return int64 numbers [N, *shape] that are uniform on 0 ... high - 1."""
        return (self.uniform(*shape) * high).long().clamp_(max=high - 1)
