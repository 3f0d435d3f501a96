"""This module keeps a long column of short texts in far less memory than a list of strings takes."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain

ROWS = 1_000  # few enough for a block to stay in the processor's cache


@dataclass
class Packed:
    """The column is held in blocks of `ROWS` texts, joined by NUL. Only the last may be shorter."""

    blocks: list[str] = field(default_factory=list)

    def add(self, block: Iterable[str]) -> None:
        self.blocks.append("\0".join(block))

    def unpacked(self) -> Iterator[list[str]]:
        """Yield the texts, a block at a time."""
        return (block.split("\0") for block in self.blocks)

    def mapped(self, change: Callable[[str], str]) -> "Packed":
        return Packed(["\0".join(map(change, block)) for block in self.unpacked()])

    def holds(self, character: str) -> bool:
        return any(character in block for block in self.blocks)

    def __iter__(self) -> Iterator[str]:
        return chain.from_iterable(self.unpacked())

    def __getitem__(self, row: int) -> str:
        return self.blocks[row // ROWS].split("\0")[row % ROWS]
