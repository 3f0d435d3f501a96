"""The checks for images in two splits, and for classes in the wrong order."""

import itertools
import warnings

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from advjury.data.checks import check_accuracy, check_order, check_overlap
from advjury.data.load_data import SPLITS
from advjury.data.load_model import ModelConfig
from advjury.datamodules import Data
from advjury.errors import DataWarning, InputError
from tests.helpers import load_both
from tests.image_folders import WHOLE, picture


@pytest.mark.parametrize("kind", ["arrays", "folders", "saved again"])
def test_images_in_two_splits_are_found_by_content(kind, tmp_path):
    for row in range(60):  # the last seven training images are unseen ones too
        picture(tmp_path / "train" / "ab"[row % 2] / f"{row}.png", row if row < 53 else row + 47)
        picture(tmp_path / "test" / "ab"[row % 2] / f"other{row}.png", 100 + row)
    sources = {name: tmp_path / name for name in ("train", "test")}
    for file in list(sources["train"].rglob("*.png")) if kind == "saved again" else ():
        Image.open(file).save(file.with_suffix(".bmp"))
        file.unlink()
    if kind == "arrays":
        read = {
            name: Data(path, **WHOLE | {"held_out": 60})["test"] for name, path in sources.items()
        }
        sources = {name: (images.pixels, images.labels) for name, images in read.items()}
        sources["train"] = ((sources["train"][0] * 255).round().byte(), sources["train"][1])
    data = Data(sources["test"], sources["train"], fit=0, calibration=0, reference=0)
    with pytest.warns(DataWarning, match="^7 of the 60 `test` images .* in `train`"):
        check_overlap(data.splits, ["train", "test"])
    with warnings.catch_warnings(action="error"):
        check_overlap(Data(sources["test"]).splits, SPLITS)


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
    with pytest.raises(InputError, match=r"for 10 \(11\) it says 11; for 11 \(10\) it says 10"):
        accuracy(Data(tmp_path, class_names=names, **sizes))
    data = Data(tmp_path, class_names=list(map(str, range(12))), **sizes)
    assert accuracy(data) == 1
    confused = torch.arange(12).repeat(8)
    check_order(confused, confused.clamp(max=8), {})  # a weak classifier is no wrong order
