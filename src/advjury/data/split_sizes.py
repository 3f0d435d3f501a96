"""The sizes of the splits, where the default shares leave too few images for a threshold."""

import math
from collections.abc import Mapping

HELD_OUT = 0.4
SHARES = {"fit": 0.3, "calibration": 0.1, "reference": 0.1}
"""The default shares of the images that are held out. `test` gets the rest."""
_PLENTY = 600  # calibration images, at which a threshold for 5% gives about 3.5 to 7%


def growing_sizes(
    count: int | None, unseen: int, parts: Mapping[str, int], least: float
) -> dict[str, int]:
    """Return sizes by which further images never leave fewer for the threshold.

    Args:
        count: The number of all images, or None if `train` is a source of its own.
        unseen: How many of them the default share holds out.
        parts: The proportions of the splits while `fit` holds `calibration` too.
        least: `train` gives up images while the default `calibration` split would have fewer.
    """
    plenty = max(_PLENTY, math.ceil(2 * least))
    usual = {name: round(unseen * share) for name, share in SHARES.items()}
    if usual["calibration"] >= plenty:
        return {}
    if usual["fit"] >= plenty:
        sizes = usual | {"calibration": plenty}
        return sizes | {"test": unseen - sum(sizes.values())}
    sizes = divided(unseen, parts, without="train")
    if count is not None:
        # Beyond this many, further images go to `train` until it has its default share again.
        shared = min(count, round(least / (HELD_OUT * SHARES["calibration"])))
        larger = divided(shared, parts)
        if sizes["fit"] < min(larger["fit"], plenty):
            sizes = larger | {"train": larger["train"] + count - shared}
    spare = max(0, sizes["fit"] - plenty)
    return sizes | {"fit": sizes["fit"] - spare, "test": sizes["test"] + spare}


def divided(count: int, parts: Mapping[str, int], without: str = "") -> dict[str, int]:
    """Divide `count` images in the proportions of `parts`. `test` gets what rounding leaves."""
    parts = {name: part for name, part in parts.items() if name != without}
    sizes = {name: count * part // sum(parts.values()) for name, part in parts.items()}
    return sizes | {"test": sizes["test"] + count - sum(sizes.values())}


def is_pooled(few: Mapping[str, int]) -> bool:
    """Return whether these sizes give `fit` and `calibration` the same images."""
    return "fit" in few and "calibration" not in few


def note_on_few(few: Mapping[str, int]) -> str:
    """Return the sentences that tell the user of these sizes."""
    titles = {"fit": "fit and calibration (shared)"} if is_pooled(few) else {}
    listed = ", ".join(f"{titles.get(name, name)} {size}" for name, size in few.items() if size)
    caveat = " The figures hold only if the classifier was trained on none of them."
    return f"There are few images, so they are split into {listed}.{caveat * ('train' in few)}"
