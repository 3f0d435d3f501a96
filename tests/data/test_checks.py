"""The checks for classes in the wrong order."""

import itertools

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from advjury.data.checks import check_accuracy, check_order
from advjury.data.load_model import ModelConfig
from advjury.datamodules import Data
from advjury.errors import InputError
from tests.helpers import load_both
from tests.image_folders import WHOLE


def test_folders_in_another_order_than_the_models_are_refused(tmp_path):
    """Sorted, `10` and `11` come before `2`. Two classes of twelve are enough to pass for accuracy."""
    for label, row in itertools.product(range(12), range(8)):
        (tmp_path / str(label)).mkdir(exist_ok=True)
        Image.fromarray(np.uint8(np.arange(12) == label)[None] * (200 + row)).save(
            tmp_path / f"{label}/{row}.png"
        )
    settings = {"model": nn.Flatten(), "outputs": "logits"}

    def accuracy(data):
        model, splits = load_both(data, **settings)
        return check_accuracy(ModelConfig(**settings), model.classifier, splits)

    sizes = WHOLE | {"held_out": 96, "calibration": 95}
    names = [*map(str, range(10)), "11", "10"]
    with pytest.raises(
        InputError, match=r"for 10 \(11\) it predicts 11; for 11 \(10\) it predicts 10"
    ):
        accuracy(Data(tmp_path, class_names=names, **sizes))
    data = Data(tmp_path, class_names=list(map(str, range(12))), **sizes)
    assert accuracy(data) == 1
    confused = torch.arange(12).repeat(8)
    check_order(confused, confused.clamp(max=8), {})  # a weak classifier is no wrong order


class Knowing(nn.Module):
    """Reads the class from an image's first pixel, and is wrong where its second is dark."""

    def __init__(self, classes, mistakes=0.0):
        super().__init__()
        self.classes, self.mistakes = classes, mistakes

    def forward(self, x):
        truth, luck, other = x.flatten(1)[:, :3].T * 255
        said = torch.where(luck < 255 * self.mistakes, other % self.classes, truth)
        return -(said[:, None] - torch.arange(self.classes)).abs()


def checked(truth, labels, model, **settings):
    pixels = np.random.default_rng(0).integers(256, size=(len(truth), 3, 3), dtype=np.uint8)
    pixels[:, 0, 0] = truth
    settings |= {"model": model, "outputs": "logits"}
    loaded, splits = load_both(Data((pixels, labels), calibration=0.5), **settings)
    return check_accuracy(ModelConfig(**settings), loaded.classifier, splits)


@pytest.mark.parametrize("mistakes", [0, 0.3])
@pytest.mark.parametrize(("classes", "missing", "each"), [(10, 8, 8), (100, 98, 10), (200, 150, 2)])
def test_a_missing_class_stops_the_run_if_it_shifts_any_other(classes, missing, each, mistakes):
    model, every = Knowing(classes, mistakes), np.arange(classes).repeat(each)
    truth = every[every != missing]
    for least in (None, 0.1):
        with pytest.raises(InputError, match=r"not in the classifier's order.*class_names"):
            checked(truth, truth - (truth > missing), model, min_accuracy=least)
    checked(truth, truth - (truth > missing), model, min_accuracy=0)
    for right in (truth, every[every < missing]):
        assert checked(right, right, model) > 0.5


def test_a_stretch_of_small_classes_that_is_shifted():
    truth = np.arange(200).repeat(6)
    labels = np.where(truth == 100, 140, truth - ((truth > 100) & (truth <= 140)))
    with pytest.raises(InputError, match=r"from label 10\d on, its predictions are off by \+1"):
        checked(truth, labels, Knowing(200, 0.1))
