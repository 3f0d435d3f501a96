"""Folders and files as people really keep them."""

import io
import itertools
import json
import os
import random
import unicodedata
import warnings

import numpy as np
import pytest
import torch
from PIL import Image, features
from torch import nn

from advjury import Guard
from advjury.data.checks import check_accuracy, check_order, check_overlap
from advjury.data.load_data import SPLITS
from advjury.data.load_model import ModelConfig
from advjury.datamodules import Data
from advjury.errors import DataWarning, InputError
from advjury.networks.loading import hubs
from advjury.support.image_files import Preprocessing
from tests.helpers import command, load_both

WHOLE = {"held_out": 0.99, "fit": 0, "calibration": 0, "reference": 0}


def picture(path, seed):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.default_rng(seed).integers(0, 255, (6, 6), np.uint8)).save(path)


@pytest.mark.parametrize("seed", range(12))
def test_labels_are_the_models_or_something_is_said(seed, tmp_path):
    """The model knows all of `names`. Some of their folders are missing, empty or unreadable."""
    chance, names = random.Random(seed), ["ant", "bee", "cat", "dog", "eel"]
    fates = {name: chance.choice(["whole"] * 6 + ["missing", "empty", "raw"]) for name in names}
    fates |= dict.fromkeys(chance.sample(names, 2), "whole")
    for number, (name, fate) in enumerate(fates.items()):
        if fate != "missing":
            (tmp_path / name).mkdir()
        if fate == "raw":
            (tmp_path / name / "0.cr2").write_bytes(b"raw")
        for row in range(3 * (fate == "whole")):
            picture(tmp_path / name / f"{row}.png", 3 * number + row)
    model = nn.Sequential(nn.Flatten(), nn.Linear(36, 5))
    with warnings.catch_warnings(record=True, action="always", category=DataWarning) as said:
        _, data = load_both(Data(tmp_path, **WHOLE), model=model)
    if "missing" not in fates.values():
        assert all(names[label] == name for label, name in data.sources.folder_names.items())
    text = " ".join(str(warning.message) for warning in said)
    assert ("0.cr2" in text) == ("raw" in fates.values())
    assert ("class_names" in text) == ({*fates.values()} != {"whole"})
    with warnings.catch_warnings(action="ignore"):
        _, data = load_both(Data(tmp_path, class_names=names, **WHOLE), model=model)
    assert all(names[label] == name for label, name in data.sources.folder_names.items())


def test_folder_names_from_a_mac_or_in_another_encoding(tmp_path):
    picture(tmp_path / unicodedata.normalize("NFD", "épée") / "0.png", 0)
    picture(tmp_path / os.fsdecode(b"truck\xe9") / "0.png", 1)
    data = Data(tmp_path, class_names=["truck\\xe9", "épée"], **WHOLE)
    assert json.dumps(data.sources.folder_names, ensure_ascii=False).encode()
    assert data.sources.folder_names == {0: "truck\\xe9", 1: "épée"}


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


@pytest.mark.parametrize("mode", ["center", "squash", "border"])
@pytest.mark.parametrize("size", [(90, 50), (41, 77), (64, 64)])
def test_timms_crop_modes(mode, size, monkeypatch, tmp_path):
    timm = pytest.importorskip("timm")
    config = {
        "input_size": (3, 32, 32),
        "crop_pct": 0.875,
        "crop_mode": mode,
        "interpolation": "bicubic",
    }
    monkeypatch.setattr(hubs, "timm_config", lambda name: timm.models.PretrainedCfg(**config))
    entry = hubs.look_up("timm:any", False)
    coarse = np.random.default_rng(0).integers(0, 255, (6, 6, 3), np.uint8)
    image = Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)
    image.save(tmp_path / "0.png")
    preprocessing = Data(tmp_path).sources.preprocessing(entry.wishes)
    theirs = timm.data.create_transform(**config, normalize=False)(image) / 255
    torch.testing.assert_close(preprocessing.read(image), theirs, atol=2 / 255, rtol=0)


def test_an_upload_is_read_like_its_file(tmp_path):
    picture(path := tmp_path / "a.png", 0)
    read = Preprocessing(1, 6, 6).read
    for upload in (path.read_bytes(), io.BytesIO(path.read_bytes()), Image.open(path)):
        assert torch.equal(read(upload), read(path))
    with pytest.raises(InputError, match=r"^Cannot read the image: .{,80}$"):
        read(b"secret" * 10_000)
    Image.fromarray(np.full((6, 6), 200, np.int32)).save(tmp_path / "wide.tif")
    with pytest.raises(InputError, match="8 or 16 bits"):
        read(tmp_path / "wide.tif")


def test_detect_prints_as_it_goes_and_names_what_it_skips(smoke_run, tmp_path, monkeypatch, capsys):
    for row in range(5):
        picture(tmp_path / f"{row}.{'avif' if row == 0 and features.check('avif') else 'png'}", row)
    (tmp_path / "photo.cr2").write_bytes(b"raw")
    (tmp_path / "labels.txt").write_text("no image")
    assert command("detect", smoke_run, tmp_path, "--format", "json", "--batch-size", "2") == 2
    out, err = capsys.readouterr()
    assert len(json.loads(out)) == 5 and "1 of the files" in err and "photo.cr2" in err

    forward, calls = Guard.forward, []

    def stopping(self, x):
        calls.append(len(x))
        if len(calls) == 3:
            raise KeyboardInterrupt
        return forward(self, x)

    monkeypatch.setattr(Guard, "forward", stopping)
    assert command("detect", smoke_run, tmp_path, "--format", "csv", "--batch-size", "2") == 130
    out, err = capsys.readouterr()
    assert len(out.splitlines()) == 1 + 4 and "after 4 of 5" in err
