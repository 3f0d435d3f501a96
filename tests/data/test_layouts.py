"""The folder layouts of well-known data sets."""

import itertools
import warnings

import numpy as np
import pytest
import torch
from PIL import Image

from advjury.datamodules import Data
from advjury.errors import DataWarning, InputError
from advjury.support.side_files import find_photos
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


def scene(path, seed, side=24, drawn=False):
    blobs = Image.fromarray(np.random.default_rng(seed).integers(256, size=(3, 3), dtype=np.uint8))
    image = blobs.resize((side, side), Image.Resampling.BICUBIC)
    path.parent.mkdir(parents=True, exist_ok=True)
    (image.point(lambda level: 255 * (level > 127)) if drawn else image).save(path)


def found(root):
    store = Data(root).sources.unseen
    return [file.relative_to(root).as_posix() for file in store.files], store.names


SIDE_FILES = {  # a photo's place in its class's folder, another file's, and how that is made
    "thumbnails": ("{}.png", "Thumbnails/{}.png", {"side": 8}),
    "masks beside images": ("images/{}.png", "lung_masks/{}.png", {"drawn": True}),
    "beside other folders": ("day1/{}.png", "ground truth/{}.png", {"drawn": True}),
    "further down": ("day1/{}.png", "day1/thumbs_128/{}.png", {"side": 8}),
    "small ones under any name": ("{}.png", "klein/{}.png", {"side": 8}),
    "drawn ones under any name": ("images/{}.png", "lungs/{}.png", {"drawn": True}),
    "companions": ("{}.png", "{}_mask.png", {"drawn": True}),
    "small companions": ("{}.png", "thumb_{}.png", {"side": 8}),
    "a notebook's": ("{}.png", ".ipynb_checkpoints/{}-checkpoint.png", {}),
    "a drive's": ("{}.png", "#recycle/{}.png", {}),
    "Windows'": ("{}.png", "$RECYCLE.BIN/{}.png", {}),
}


@pytest.mark.parametrize("kind", SIDE_FILES)
@pytest.mark.parametrize("classes", [["mask", "thumbs"], [""]])
def test_side_files_are_not_photos(kind, classes, tmp_path):
    (photo, other, made), photos = SIDE_FILES[kind], []
    if classes == [""] and kind == "beside other folders":
        classes = ["ant", "bee"]  # at the top, these two folders could be classes
    for seed, (name, row) in enumerate(itertools.product(classes, range(4))):
        scene(tmp_path / name / photo.format(row), seed)
        scene(tmp_path / name / other.format(row), seed, **made)
        photos.append(f"{name}/{photo.format(row)}".lstrip("/"))
    files, names = found(tmp_path)
    assert files == photos and (classes == [""] or sorted(set(names)) == classes)
    if other[0] not in ".#$":
        assert Data(tmp_path).sources.notes[0].startswith(f"{len(photos)} of the files")
        assert len(find_photos([tmp_path], [])[0]) == len(photos) or kind == "beside other folders"


def test_a_stray_picture_makes_no_class_a_side_folder(tmp_path):
    for name, row in itertools.product(("original", "retouched"), range(4)):
        scene(tmp_path / name / f"{row}.png", row)
    scene(tmp_path / "cover.png", 9)
    assert found(tmp_path)[1] == ["original"] * 4 + ["retouched"] * 4


def test_folders_of_more_photos_are_kept(tmp_path):
    places = ["ant", "ant/more", "ant/with_mask", "bee/images", "bee/extra", "cat/masks"]
    for seed, (place, row) in enumerate(itertools.product(places, range(4))):
        scene(tmp_path / place / f"{row}.png", seed)
    assert len(found(tmp_path)[0]) == 24
    for place in ("masks/ant", "masks/bee", "thumbnails", "lost+found"):
        scene(tmp_path / place / "0.png", 0)
    assert set(found(tmp_path)[1]) == {"ant", "bee", "cat"}


@pytest.mark.parametrize(
    ("head", "line", "place"),
    [
        ("id,breed\n", "{row},{name}\n", ""),
        ("\ufeffWidth;File;Label\r\n", "6;train\\{row}.png;{label}\r\n", "images"),
        ("", "{row}.png {label}\n", ""),
        ("Our photos\n\nid,width,class\n", "{row},6,{label}.0\n", ""),
    ],
)
def test_labels_are_read_from_a_table(head, line, place, tmp_path):
    labels = [0, 2, 10, 2] if "{label}" in line else [0, 1, 2, 1]
    lines = [line.format(row=f"p{n}", label=k, name="abc"[k % 3]) for n, k in enumerate(labels)]
    for row in range(4):
        picture(tmp_path / place / f"p{row}.png", row)
    (tmp_path / "labels.csv").write_text(head + "".join(lines[::-1]), encoding="utf-8")
    assert Data(tmp_path).sources.unseen.known_labels.tolist() == labels
    (tmp_path / "labels.csv").write_text(head + "".join(lines[1:]), encoding="utf-8")
    with pytest.raises(InputError, match=r"does not list 'p0\.png'"):
        found(tmp_path)
