"""The folder layouts of well-known data sets."""

import itertools
import warnings

import pytest
import torch
from PIL import Image

from advjury.datamodules import Data
from advjury.errors import DataWarning, InputError
from tests.image_folders import WHOLE, picture

LAYOUTS = {  # where the training and the unseen images of a class are; whether those are labelled
    "Imagenette's archive": ("imagenette2/train/{}", "imagenette2/val/{}", True),
    "Fruits-360": ("Training/{}", "Test/{}", True),
    "Intel's scenes": ("seg_train/seg_train/{}", "seg_test/seg_test/{}", True),
    "cats and dogs": ("dataset/training_set/{}", "dataset/test_set/{}", True),
    "Tiny ImageNet": ("train/{}/images", "val/images", True),
    "ImageNet's archive": ("ILSVRC/Data/CLS-LOC/train/{}", "ILSVRC/Data/CLS-LOC/val", False),
    "a contest": ("train/{}", "test/unknown", False),
    "CUB": (None, "images/{}", True),
    "Caltech-101": (None, "101_ObjectCategories/{}", True),
    "Oxford's pets": (None, "images", False),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_well_known_layouts(layout, tmp_path):
    (*places, labelled), names, lines = LAYOUTS[layout], ["ant", "bullet_train", "test_tube"], []
    for part, label, row in itertools.product(range(2), range(3), range(4)):
        if places[part]:
            file = tmp_path / places[part].format(names[label]) / f"{label}{row}.png"
            file.parent.mkdir(parents=True, exist_ok=True)
            Image.new("L", (6, 6), 100 * part + label).save(file)
            lines.append(f"{file.name}\t{names[label]}\t0\t0\t5\t5\n")
    if layout == "Tiny ImageNet":
        (tmp_path / "val/val_annotations.txt").write_text("".join(lines))
    if layout == "Oxford's pets":
        picture(tmp_path / "annotations/trimaps/00.png", 0)
    with warnings.catch_warnings(action="error"):
        data = Data(tmp_path, **WHOLE | {"held_out": 12})
        for split, level in [("test", 100), ("train", 0)][: 2 if places[0] else 1]:
            images = data[split]
            truth = (images.floats[:, 0, 0, 0] * 255).round().long() - level
            assert sorted(truth.tolist()) == [0] * 4 + [1] * 4 + [2] * 4
            known = images.store.known_labels is not None
            assert known == (labelled or split == "train")
            assert not known or torch.equal(images.labels, truth)


@pytest.mark.parametrize(
    ("files", "said"),
    [
        (["cifar-10-batches-py/data_batch_1"], "source: cifar10"),
        (["MNIST/raw/t10k-images-idx3-ubyte"], "source: mnist"),
        (["part-0.parquet"], "part-0.parquet"),
        (["0.png", "1.png", "labels.csv"], "labels.csv' are not read"),
        (["pets/a/0.png", "pets/b/1.png"], "set the source to .*pets"),
    ],
)
def test_other_layouts_are_explained(files, said, tmp_path):
    for number, name in enumerate(files):
        picture(tmp_path / f"{name}.png", number)
        (tmp_path / f"{name}.png").rename(tmp_path / name)
    with (
        warnings.catch_warnings(action="error"),
        pytest.raises((InputError, DataWarning), match=said),
    ):
        Data(tmp_path, **WHOLE)["test"]
