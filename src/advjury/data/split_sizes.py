"""The sizes of the splits, where the default shares leave too few images for a threshold."""

import math
from collections.abc import Mapping, Set
from typing import NamedTuple

HELD_OUT = 0.4
SHARES = {"fit": 0.3, "calibration": 0.1, "reference": 0.1}
"""The default shares of the images that are held out. `test` gets the rest."""
_PARTS_OF_FEW = {"train": 5, "reference": 3, "fit": 10, "test": 5}
_PARTS_WITHOUT_FIT = {"train": 5, "reference": 3, "calibration": 4, "test": 5}
_POOLED_BELOW = 200  # calibration images, at which a threshold for 5% gives about 2.5 to 8.5%
_PLENTY = 600  # calibration images, at which a threshold for 5% gives about 3.5 to 7%


class SplitNeeds(NamedTuple):
    """How a run wants a small data set to be split, where the user has set no size."""

    # `train` gives up images if `calibration` has fewer. With 0, no split grows beyond its share.
    min_calibration_images: float = 0
    unneeded: Set[str] = frozenset()  # these splits get none of few images
    may_pool: bool = False  # few images then serve for `fit` and for `calibration`, in turn
    train_is_unseen: bool = False  # the classifier cannot have learnt from `train`


NO_NEEDS = SplitNeeds()


def sizes_for_few(count: int | None, unseen: int, needs: SplitNeeds) -> dict[str, int]:
    """Return each split's size, or nothing if the default shares leave enough for a threshold.

    Without a size for `calibration`, `fit` holds that split too. `train` has a size only where it
    is not the usual one.

    Args:
        count: The number of all images, or None if `train` is a source of its own.
        unseen: How many of them are held out.
    """
    if not needs.may_pool:
        return {}
    fits, least = "fit" not in needs.unneeded, needs.min_calibration_images
    shares = _PARTS_OF_FEW if fits else _PARTS_WITHOUT_FIT
    parts = {name: part * (name not in needs.unneeded) for name, part in shares.items()}
    calibration = round(unseen * SHARES["calibration"])
    if fits and least:
        # A less steady threshold is better than results on images that the classifier has seen.
        takes_from_train = needs.train_is_unseen or calibration < least
        return _growing_sizes(count if takes_from_train else None, unseen, parts, least)
    if calibration >= _POOLED_BELOW or (not fits and calibration >= least):
        return {}
    if count is None or calibration >= least:
        return _divided(unseen, parts, without="train")
    return _divided(count, parts)


def _growing_sizes(
    count: int | None, unseen: int, parts: Mapping[str, int], least: float
) -> dict[str, int]:
    """Return sizes by which further images never leave fewer for the threshold.

    Args:
        count: The number of all images, or None if `train` must stay as it is.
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
    sizes = _divided(unseen, parts, without="train")
    if count is not None:
        # Beyond this many, further images go to `train` until it has its default share again.
        shared = min(count, round(least / (HELD_OUT * SHARES["calibration"])))
        larger = _divided(shared, parts)
        if sizes["fit"] < min(larger["fit"], plenty):
            sizes = larger | {"train": larger["train"] + count - shared}
    spare = max(0, sizes["fit"] - plenty)
    return sizes | {"fit": sizes["fit"] - spare, "test": sizes["test"] + spare}


def _divided(count: int, parts: Mapping[str, int], without: str = "") -> dict[str, int]:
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
