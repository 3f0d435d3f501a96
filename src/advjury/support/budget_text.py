"""This module writes L∞ budgets as people say them, in levels of an 8-bit image."""

import re


def levels_text(radius: float) -> str:
    """Return `8/255` for a radius that is so many levels to four digits, and otherwise the decimal.

    A radius of 0.2 is 51 levels too, but nobody calls it that.
    """
    levels, decimal = round(255 * radius), f"{radius:.4g}"
    return f"{levels}/255" if levels % 51 and f"{levels / 255:.4g}" == decimal else decimal


def in_levels(text: str) -> str:
    """Return `text` with `Linf 8/255` for `Linf 0.03137`, which stored tables and stages' keys hold."""
    return re.sub(r"(?<=Linf )0\.\d+", lambda match: levels_text(float(match[0])), text)
