"""How many images each split gets, for every number of images."""

from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch

from advjury.data.load_data import SPLITS, _sizes_for_few, load_data
from advjury.data.split_sizes import SplitNeeds
from advjury.datamodules import Data

OWN_MODEL, PUBLISHED, TRAINED_HERE = 19, 50, 0  # the fewest calibration images of each
FOR_PHOTOS = frozenset({"reference"})


def sizes_of(count, least, **settings):
    """The sizes of train, fit, calibration, reference and test, and whether two are pooled."""
    data = Data(torch.rand(count, 1, 4, 4), **settings)
    needs = SplitNeeds(least, FOR_PHOTOS, may_pool=True, train_is_unseen=least == PUBLISHED)
    splits = load_data(data, data.sources, needs=needs)
    images = splits.images
    ids = torch.cat([images[name].ids for name in SPLITS if name != "fit" or not splits.pooled])
    assert sorted(ids.tolist()) == list(range(count))
    return [len(images[name]) for name in SPLITS], splits.pooled


@pytest.mark.parametrize("least", [OWN_MODEL, PUBLISHED, 999])
@pytest.mark.parametrize("unneeded", [set(), {"reference"}, {"reference", "train"}])
@pytest.mark.parametrize("train_source", [None, "other images"])
def test_more_images_never_leave_fewer_for_fitting_or_for_the_threshold(
    least, unneeded, train_source
):
    data, needs = Data(), SplitNeeds(least, unneeded, may_pool=True, train_is_unseen=True)

    def used(count):
        sources = SimpleNamespace(unseen=SimpleNamespace(count=count), train=train_source)
        unseen = count if train_source else round(0.4 * count)
        few = _sizes_for_few(data, sources, needs)
        if not few:
            return round(0.3 * unseen), round(0.1 * unseen)
        assert sum(few.values()) == (count if "train" in few else unseen)
        assert few["test"] >= unseen // 4
        return few["fit"], few.get("calibration", few["fit"])

    counts = [*range(20, 1300), *range(1300, 60_000, 47)]
    for count, (fewer, more) in zip(counts[1:], pairwise(map(used, counts)), strict=True):
        assert more[0] >= fewer[0] and more[1] >= fewer[1], count


@pytest.mark.parametrize(
    ("count", "least", "settings", "sizes", "pooled"),
    [
        (200, OWN_MODEL, {}, [50, 100, 100, 0, 50], True),
        (400, PUBLISHED, {}, [100, 200, 200, 0, 100], True),
        # A user's model may have learnt from the default `train`, which stays whole where it can.
        (470, OWN_MODEL, {}, [282, 125, 125, 0, 63], True),
        (800, OWN_MODEL, {}, [480, 213, 213, 0, 107], True),
        (1000, OWN_MODEL, {}, [600, 266, 266, 0, 134], True),
        (1300, PUBLISHED, {}, [362, 600, 600, 0, 338], True),
        (5000, OWN_MODEL, {}, [3000, 600, 600, 200, 600], False),
        (15_000, OWN_MODEL, {}, [9000, 1800, 600, 600, 3000], False),
        (200, TRAINED_HERE, {}, [120, 53, 53, 0, 27], True),
        (4500, TRAINED_HERE, {}, [2700, 1200, 1200, 0, 600], True),
        (5000, TRAINED_HERE, {}, [3000, 600, 200, 200, 1000], False),
        (470, OWN_MODEL, {"held_out": 0.5}, [235, 156, 156, 0, 79], True),
        (5000, OWN_MODEL, {"held_out": 0.5}, [2500, 750, 250, 250, 1250], False),
        (5000, OWN_MODEL, {"fit": 100}, [3000, 100, 200, 200, 1500], False),
    ],
)
def test_the_sizes_of_the_splits(count, least, settings, sizes, pooled):
    assert sizes_of(count, least, **settings) == (sizes, pooled)
