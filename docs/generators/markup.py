"""Markdown for plain text, tables and pages."""

import html
import re
from collections.abc import Iterable, Sequence


def prose(text: str) -> str:
    """Return Markdown that shows `text` as it is written, with its `code` and links to the manual."""
    pieces = re.split(r"(`[^`]+`|\bdocs/[\w/-]+\.md)", text)
    for place, piece in enumerate(pieces):
        if place % 2 == 0:
            pieces[place] = re.sub(r"[\\*_\[\]|]", r"\\\g<0>", html.escape(piece, quote=False))
        elif piece.startswith("docs/"):
            pieces[place] = f"[{piece}](../{piece.removeprefix('docs/')})"
    return "".join(pieces)


def names(items: Iterable[object]) -> str:
    """Return the items as code, with commas between them."""
    return ", ".join(f"`{item}`" for item in items)


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return a table of these Markdown cells, or nothing if there are no rows."""
    body = [[" ".join(cell.split()) for cell in row] for row in rows]
    lines = [header, ["---"] * len(header), *body] if body else []
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def joined(blocks: Iterable[str]) -> str:
    """Return the blocks that are not empty, with a blank line between them."""
    return "\n\n".join(filter(None, blocks))
