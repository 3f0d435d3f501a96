"""This module works with however many processes there are. With one, it does nothing."""

import functools
import itertools
import json
import uuid
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from advjury.errors import InputError, SharedError, StorageError

T = TypeVar("T")

PATIENCE = timedelta(hours=4)
"""The other ranks wait while rank zero fits heads, which can outlast torch's default."""


def world_size() -> int:
    """Return how many processes take part."""
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    """Return this process's number. Only number zero writes."""
    return dist.get_rank() if world_size() > 1 else 0


def gather(value: T) -> list[T]:
    """Return every rank's `value`, on every rank. Tensors in it must be on the CPU."""
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size()
    with torch.inference_mode(False):
        dist.all_gather_object(values, value)
    return values


def largest(*numbers: int) -> list[int]:
    """Return each number's maximum over the ranks. The hosts agree on it without waiting for a GPU."""
    if world_size() == 1:
        return list(numbers)
    if "gloo" not in dist.get_backend():
        return _board(dist.group.WORLD).largest(numbers)
    with torch.inference_mode(False):  # unlike the store, gloo notices a dead rank at once
        values = torch.tensor(numbers, dtype=torch.long, device="cpu")
        dist.all_reduce(values, dist.ReduceOp.MAX)
    return values.tolist()


class _Board:
    """A board passes the ranks' numbers through the store that they met in.

    A gloo group beside NCCL's would need a second route between the nodes.
    """

    def __init__(self) -> None:
        # torchrun's store outlives a restart, with the keys of the earlier attempt.
        prefix = f"advjury/{gather(uuid.uuid4().hex)[0]}"
        self._store = dist.PrefixStore(prefix, dist.distributed_c10d._get_default_store())
        self._turns = itertools.count()

    def largest(self, numbers: Sequence[int]) -> list[int]:
        turn = next(self._turns)
        keys = [f"{turn}/{other}" for other in range(world_size())]
        self._store.set(keys[rank()], json.dumps(list(map(int, numbers))))
        self._store.wait(keys, PATIENCE)
        posted = [json.loads(text) for text in self._store.multi_get(keys)]
        self._store.delete_key(f"{turn - 1}/{rank()}")  # every rank has read it by now
        return [max(column) for column in zip(*posted, strict=True)]


@functools.lru_cache(maxsize=1)
def _board(world: Any) -> _Board:
    return _Board()


def on_root(work: Callable[[], T]) -> T:
    """Do `work` on rank zero and give all ranks its result, or its error, so that none waits."""
    if world_size() == 1:
        return work()
    result: Any = None
    if rank() == 0:
        try:
            result = work()
        except (InputError, StorageError) as error:
            result = error
    result = gather(result)[0]
    if isinstance(result, InputError | StorageError):
        raise result from (SharedError() if rank() else None)
    return result


class Rows:
    """This collects per-image tensors, batch by batch, on each rank."""

    def __init__(self) -> None:
        self._parts: list[dict[str, Tensor]] = []

    def add(self, ids: Tensor, columns: dict[str, Tensor]) -> None:
        """Keep `columns` [N, ...] for the images `ids` [N]."""
        part = {**columns, "ids": ids}
        self._parts.append({name: column.detach().cpu() for name, column in part.items()})

    def join(self) -> dict[str, Tensor]:
        """Return all ranks' rows, once for each id and in order of ids. Every rank must call this.

        The result is empty if no rank has any.
        """
        parts = [part for parts in gather(self._parts) for part in parts]
        if not parts:
            return {}
        ids, order = torch.cat([part["ids"] for part in parts]).sort(stable=True)
        first = torch.ones_like(ids, dtype=torch.bool)
        first[1:] = ids[1:] != ids[:-1]
        return {name: torch.cat([part[name] for part in parts])[order[first]] for name in parts[0]}


class GroupedRows(dict[str, Rows]):
    """This keeps `Rows` for each attack group. A rank need not have seen every group."""

    def __missing__(self, group: str) -> Rows:
        self[group] = Rows()
        return self[group]

    def join(self) -> dict[str, dict[str, Tensor]]:
        """Return each group's joined rows. Every rank must call this."""
        groups = sorted({group for groups in gather(list(self)) for group in groups})
        return {group: self[group].join() for group in groups}
