"""These limits bound the settings. Beyond them, a run would exhaust its memory or never end."""

import math
from collections.abc import Mapping
from typing import Any

from advjury.errors import require

_BY_LIMIT = {
    12: "levels",
    64: "depth bits median_size nlm_window nlm_patch",
    1000: "loops rounds draws eot kernel num_workers shifts",
    2048: "size channels shift",
    4096: "width",
    10**4: "restarts samples angles devices num_nodes",
    10**6: "steps further_steps kernel_steps epochs probes max_probes batch_size eval_batch_size "
    "classes eps",
    10**8: "queries",
    2**64 - 1: "seed",
}
LIMITS = {name: most for most, names in _BY_LIMIT.items() for name in names.split()}
_ANY_OTHER = 10**15


def check_limits(settings: Mapping[str, Any], prefix: str = "") -> None:
    """Refuse numbers among `settings`, and in their lists, that are too large for their names."""
    for name, given in settings.items():
        for value in given if isinstance(given, list | tuple) else [given]:
            if isinstance(value, int | float) and (name in LIMITS or value != math.inf):
                check_limit(prefix + name, abs(value), LIMITS.get(name, _ANY_OTHER))


def check_pixels(name: str, size: float) -> None:
    """Refuse a `size` of 1 or more, which must be in levels of 255 and not a share of 1."""
    require(
        size < 1,
        f"{name}={size:g} is too large for pixels in [0, 1]. If the value is in levels of 255, "
        f"write {size:g}/255.",
    )


def check_limit(what: str, value: float, most: int) -> None:
    """Refuse a `value` above `most`."""
    shown = f"{value:,}" if value < _ANY_OTHER else "huge"
    require(not value > most, f"{what} is {shown}, and the limit is {most:,}. Lower it.")
