"""A user's transform, with random draws that follow from a batch's seed alone."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from advjury.data.stores import Images
from advjury.errors import require
from advjury.support.code_hash import reachable
from advjury.support.randomness import derive_seed, seeded
from advjury.support.torch_modes import check_images

_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)
_TRIED_CALLS = 16


class SeededTransform:
    """Applies `transform` to each image of a batch, and seeds the generators that it holds too."""

    def __init__(self, transform: Callable[[Tensor], Tensor]) -> None:
        self.transform = transform
        self._follows_seeds: bool | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.transform,)  # a spawned worker has its own global variables

    def __call__(self, x: Tensor, seed: int) -> Tensor:
        """Return the transformed images [N, C, H, W]."""
        with seeded_with(self._generators, seed, x.device):
            changed = [self.transform(image) for image in x]
        require(
            all(isinstance(image, Tensor) and image.shape == x.shape[1:] for image in changed),
            f"transform must return a tensor {list(x.shape[1:])}, the shape of its input. To "
            "resize images, set `data.size`.",
        )
        check_images(x := torch.stack(changed))
        return x

    def follows_seeds(self, images: Images) -> bool:
        """Return whether the same seed gives the same result, or other state of its own plays a part."""
        if self._follows_seeds is None:
            x = images[:1].floats.expand(_TRIED_CALLS, -1, -1, -1)
            with seeded(0, x.device):
                self.transform(x[0].clone())  # it may make its generator at the first call
            self._follows_seeds = self(x.clone(), 0).equal(self(x.clone(), 0))
        return self._follows_seeds

    @cached_property
    def _generators(self) -> list[Any]:
        return generators_of(self.transform)


def generators_of(thing: Any) -> list[Any]:
    """Return the random generators that a user's object holds or names, without the global ones."""
    shared = [torch.default_generator, random._inst, np.random.mtrand._rand]  # `seeded` has these
    found = (part for part in reachable(thing, shared) if isinstance(part, _GENERATORS))
    return [generator for generator in found if not isinstance(generator, random.SystemRandom)]


@contextmanager
def seeded_with(generators: Sequence[Any], seed: int, device: torch.device) -> Iterator[None]:
    """Seed the global generators and these `generators` for a block."""
    with seeded(seed, device), ExitStack() as stack:
        for number, generator in enumerate(generators):
            stack.enter_context(_reseeded(generator, derive_seed(seed, number)))
        yield


@contextmanager
def _reseeded(generator: Any, seed: int) -> Iterator[None]:
    """Seed a generator for a block. Its own state comes back, since it is part of a stage's key."""
    with ExitStack() as stack:
        if isinstance(generator, torch.Generator):
            stack.callback(generator.set_state, generator.get_state())
            generator.manual_seed(seed)
        elif isinstance(generator, random.Random):
            stack.callback(generator.setstate, generator.getstate())
            generator.seed(seed)
        elif isinstance(generator, np.random.RandomState):
            stack.callback(generator.set_state, generator.get_state(legacy=False))
            bits = type(generator._bit_generator)(seed)
            generator.set_state({**bits.state, "has_gauss": 0, "gauss": 0.0})
        else:
            bits = generator.bit_generator
            stack.callback(setattr, bits, "state", bits.state)
            bits.state = type(bits)(seed).state
        yield
