"""Copies of an image stay in one split, and a Dataset is known by the items in use."""

import itertools
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import Dataset

import advjury
from advjury.data import folders, torch_datasets
from advjury.data.load_data import SPLITS, load_data
from advjury.data.split_sizes import SplitNeeds
from advjury.datamodules import Data, ImageDataModule
from advjury.errors import DataWarning, InputError
from tests.helpers import load_both
from tests.image_folders import picture

PIXELS = np.random.default_rng(0).integers(256, size=(300, 6, 6), dtype=np.uint8)
TESTS_ONLY = {"fit": 0, "calibration": 0, "reference": 0}


class Rows(Dataset):
    def __init__(self, pixels):
        self.pixels, self.targets, self.read = pixels, [0] * len(pixels), set()
        self.relabelled = {}

    def __len__(self):
        return len(self.pixels)

    def __getitem__(self, row):
        self.read.add(row)
        return self.pixels[row], self.relabelled.get(row, 0)


@pytest.fixture
def as_if_large(monkeypatch):
    monkeypatch.setattr(folders, "_DECODED_BYTES", 0)
    monkeypatch.setattr(torch_datasets, "_FEW_ITEMS", 0)


def contents(images):
    return [image.tobytes() for image in (images.floats * 255).round().byte().numpy()]


def source_of(kind, pixels, root):
    if kind == "npy":
        np.save(root / "x.npy", pixels)
        return root / "x.npy"
    for row, image in enumerate(pixels if kind == "folder" else ()):
        Image.fromarray(image).save(root / f"{row:03}.bmp")
    return {"uint8": pixels, "floats": pixels / 255, "folder": root, "Dataset": Rows(pixels)}[kind]


@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize("kind", ["uint8", "floats", "npy", "folder", "Dataset"])
def test_no_image_is_in_two_splits_and_none_is_lost(kind, large, tmp_path, request):
    if large:
        request.getfixturevalue("as_if_large")
    splits = Data(source_of(kind, PIXELS[np.arange(300) % 200], tmp_path)).splits
    held = [contents(splits[name]) for name in SPLITS]
    assert all(set(one).isdisjoint(other) for one, other in itertools.combinations(held, 2))
    assert len(set().union(*held)) == 200
    assert splits.copies_note[0].startswith(f"{300 - sum(map(len, held))} images are copies")


@pytest.mark.parametrize("kind", ["uint8", "floats", "folder", "Dataset"])
def test_images_that_differ_in_one_pixel_keep_their_splits(kind, tmp_path, as_if_large):
    pixels = np.zeros((200, 80, 80), np.uint8)
    pixels[:, 0, 0] = np.arange(200)
    source = pixels / 65535 if kind == "floats" else source_of(kind, pixels, tmp_path)
    splits = Data(source).splits.compared(dict.fromkeys(SPLITS))
    order = torch.randperm(200, generator=torch.Generator().manual_seed(0))
    assert torch.equal(splits["train"].ids, order[80:]) and not splits.copies_note
    assert torch.equal(splits["test"].ids, order[40:80].flip(0))


def test_many_copies_starve_no_split_unless_the_classifier_has_seen_them():
    data = Data(PIXELS[np.arange(1500) % 300, None])
    assert len(set(contents(data["test"]))) > 40  # a fifth of the 300, as without copies
    model, _ = load_both(data, model=nn.Flatten(), outputs="logits")
    splits = load_data(data, data.sources, replace(model, trained_by_advjury=True))
    assert len(splits["train"]) == 900 and len(splits.images["test"]) < 20


def test_images_that_take_turns_are_all_different():
    data = Data(PIXELS[np.arange(300) % 100])
    splits = load_data(data, data.sources, needs=SplitNeeds(may_pool=True))
    assert splits.pooled and len(set(contents(splits["fit"]))) == len(splits["fit"])


@pytest.mark.parametrize("kind", ["files", "saved again", "arrays and files"])
def test_training_images_leave_the_test_split(kind, tmp_path, as_if_large):
    for row in range(60):  # the last seven training images are unseen ones too
        picture(tmp_path / "train" / f"{row}.png", row if row < 53 else row + 47)
        picture(tmp_path / "test" / f"other{row}.png", 100 + row)
    train = tmp_path / "train"
    for file in list(train.iterdir()) if kind == "saved again" else ():
        Image.open(file).convert("RGB").save(file.with_suffix(".bmp"))
        file.unlink()
    if kind == "arrays and files":
        train = np.stack([Image.open(file) for file in train.iterdir()])
    splits = Data(tmp_path / "test", train, **TESTS_ONLY).splits
    splits = splits if kind == "files" else splits.compared({"test": None})
    assert (len(splits["train"]), len(splits["test"])) == (60, 53)
    assert splits.copies_note[0].endswith("7 of `test`.")


def test_a_split_of_nothing_but_copies_is_explained(tmp_path):
    for row in range(5):
        picture(tmp_path / "train" / f"{row}.png", row)
    shutil.copytree(tmp_path / "train", tmp_path / "test")
    with pytest.raises(InputError, match=r"no images\. 5 images are copies"):
        Data(tmp_path, **TESTS_ONLY)["test"]


def test_runs_and_datamodules_count_the_copies(tmp_path, capsys, as_if_large):
    source = Rows(PIXELS[np.arange(300) % 250])
    with pytest.warns(DataWarning, match=r"^\d+ images are copies"):
        ImageDataModule(Data(source)).test_dataloader()
    groups = {"linf": {"attack": "fgsm", "eps": 0.01}}
    experiment = {"detectors": False, "suites": {"worst": {"groups": groups}}}
    classifier = {"model": nn.Flatten(), "outputs": "logits", "min_accuracy": 0}
    data = {"source": Rows(PIXELS[:100]), "train_source": Rows(PIXELS[90:]), **TESTS_ONLY}
    data |= {"calibration": 10, "shuffle": False}
    (row, *_) = advjury.run(experiment, classifier=classifier, data=data, out=tmp_path)
    assert "10 images are copies" in capsys.readouterr().out and row["images"] == 80


@pytest.mark.parametrize("workers", [0, 2])
def test_a_dataset_is_known_by_every_item_in_use_and_no_other(workers, as_if_large, monkeypatch):
    monkeypatch.setattr(torch_datasets, "_ITEMS_FOR_A_WORKER", 10)

    def tested(dataset):
        data = Data(dataset, num_workers=workers)
        return load_data(data, data.sources, used={})["test"][:40]

    before = (images := tested(dataset := Rows(PIXELS))).fingerprint()
    assert len(dataset.read) <= 64 + 40 * (not workers)
    used = max(set(images.ids.tolist()) - {step * 300 // 64 for step in range(64)})
    for row in (used, min(set(range(300)) - set(images.ids.tolist()))):
        (changed := PIXELS.copy())[row, 0, 0] ^= 1
        assert (tested(Rows(changed)).fingerprint() != before) == (row == used)
    (dataset := Rows(PIXELS)).relabelled[used] = 1  # its `targets` still say 0
    images = tested(dataset)
    assert images.fingerprint() != before and images.labels.sum() == 1
