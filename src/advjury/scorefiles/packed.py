"""A long column of short texts, in a fraction of the memory that a list of strings would take."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain

ROWS = 1_000  # few enough for a block to stay in the processor's cache


@dataclass
class Packed:
    """Blocks of `ROWS` texts joined by NUL. Only the last may be shorter."""

    blocks: list[str] = field(default_factory=list)

    def add(self, block: Iterable[str]) -> None:
        self.blocks.append("\0".join(block))

    def unpacked(self) -> Iterator[list[str]]:
        """The texts, a block at a time."""
        return (block.split("\0") for block in self.blocks)

    def mapped(self, change: Callable[[str], str]) -> "Packed":
        return Packed(["\0".join(map(change, block)) for block in self.unpacked()])

    def holds(self, character: str) -> bool:
        return any(character in block for block in self.blocks)

    def __iter__(self) -> Iterator[str]:
        return chain.from_iterable(self.unpacked())

    def __getitem__(self, row: int) -> str:
        return self.blocks[row // ROWS].split("\0")[row % ROWS]
