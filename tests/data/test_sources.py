import itertools
import json
import struct
import sys
import zlib

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset

from advjury.data import folders
from advjury.data.load_data import load_data
from advjury.datamodules import Data
from advjury.errors import InputError
from advjury.support.image_files import Preprocessing, find_images
from tests.helpers import load_both

WHOLE = {"held_out": 12, "fit": 0, "calibration": 0, "reference": 0}
PIXELS = np.random.default_rng(0).integers(256, size=(12, 6, 8, 3), dtype=np.uint8)
FLOATS = torch.from_numpy(PIXELS).permute(0, 3, 1, 2) / 255
LABELS = np.arange(12) % 3
COIN = itertools.cycle([0] * 13 + [1])  # the first item is the same at its second reading


def write_folder(root, names=("ant", "bee", "cat"), images=PIXELS):
    for row, pixels in enumerate(images):
        (root / names[LABELS[row]]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(root / names[LABELS[row]] / f"{row}.PNG")
    return root


def assert_holds_everything(images, labels=LABELS):
    batch = images.batch(slice(None))
    rows = (batch.images[:, None] - FLOATS).abs().flatten(2).amax(2).min(1)
    assert rows.values.max() < 1e-6 and sorted(rows.indices.tolist()) == list(range(12))
    assert batch.labels.tolist() == labels[rows.indices].tolist() == images.labels.tolist()


class Items(Dataset):
    def __init__(self, make=lambda row: (FLOATS[row], LABELS[row]), count=12):
        self.make, self.count, self.reads = make, count, 0

    def __len__(self):
        return self.count

    def __getitem__(self, row):
        self.reads += 1
        return self.make(row % 12)


@pytest.mark.parametrize("kind", ["grey", "rgba", "palette", "16-bit", "exif"])
def test_kinds_of_file(kind, tmp_path):
    image, expected, options = Image.fromarray(PIXELS[0]), FLOATS[0], {}
    if kind == "grey":
        image, expected = image.getchannel("G"), expected[1].expand(3, -1, -1)
    elif kind == "rgba":
        image.putalpha(200)
    elif kind == "palette":
        image, options = image.quantize(256), {"transparency": bytes([0, 128])}
    elif kind == "16-bit":
        values = np.arange(48, dtype=np.uint16).reshape(6, 8) * 1300
        image, expected = Image.fromarray(values), torch.tensor(values / 65535).float()
    else:
        image, options = image.transpose(Image.Transpose.ROTATE_90), {"exif": Image.Exif()}
        options["exif"][274] = 6
    image.save(tmp_path / "a.png", **options)
    found = Preprocessing(3, 6, 8, crop=0.5).read(tmp_path / "a.png")
    torch.testing.assert_close(found, expected.expand(3, 6, 8))
    assert Data(tmp_path).sources.preprocessing({}).shape[1:] == (6, 8)


def test_crop_and_stretch():
    thirds = torch.tensor([0.0, 0.5, 1.0]).repeat_interleave(10).expand(1, 10, 30)
    assert (Preprocessing(1, 5, 5, interpolation="nearest").convert(thirds) == 0.5).all()
    stretched = Preprocessing(3, 2, 3, "stretch", interpolation="nearest").convert(thirds)
    assert torch.equal(stretched, torch.tensor([0.0, 0.5, 1.0]).expand(3, 2, 3))


@pytest.mark.parametrize("side", [11_000, 60_000])
def test_the_pixel_limit_needs_only_the_header(side, tmp_path):
    Image.new("L", (1, 1)).save(path := tmp_path / "a.png")
    content = path.read_bytes()
    header = b"IHDR" + struct.pack(">2I", side, side) + content[24:29]
    path.write_bytes(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])
    with pytest.raises(InputError, match=r"a\.png.*120,000,000 pixels"):
        Preprocessing(3, 8, 8).read(path)


def test_class_folders_among_strays(tmp_path):
    root = write_folder(tmp_path / "set")
    (root / "aaa-notes").mkdir()
    (root / "ant/loop").symlink_to(root)
    for stray in ("ant/Thumbs.db", "ant/._0.PNG", "aaa-notes/a.txt"):
        (root / stray).write_text("not an image")
    Image.new("L", (5, 5)).save(root / "overview.png")
    assert len(find_images([root, root / "overview.png"])) == 13
    assert_holds_everything(Data("set", data_dir=str(tmp_path), **WHOLE)["test"])
    with pytest.raises(InputError, match=r"no file or folder '.*gone'"):
        find_images([root, tmp_path / "gone"])


def test_class_order(tmp_path):
    root = write_folder(tmp_path / "set")
    (tmp_path / "names.txt").write_text("cat\r\ndog\r\nant\r\nbee\r\n", encoding="utf-8-sig")
    orders = (["cat", "dog", "ant", "bee"], {"ant": 2, "bee": 3, "cat": 0}, "names.txt")
    for order in orders:
        data = Data(root, data_dir=str(tmp_path), class_names=order, **WHOLE)
        assert_holds_everything(data["test"], np.array([2, 3, 0])[LABELS])
    data = Data(root, class_names=["cat", "seal", "ant", "bee", "seal"], **WHOLE)
    assert_holds_everything(data["test"], np.array([2, 3, 0])[LABELS])
    with pytest.raises(InputError, match="lists the folders bee twice"):
        Data(root, class_names=["ant", "bee", "bee", "cat"])["test"]
    with pytest.raises(InputError, match="lacks the folders bee, cat"):
        Data(root, class_names=["ant"])["test"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_class_names_as_editors_save_them(tmp_path, encoding):
    root = write_folder(tmp_path / "set", ("ant", "bée", "cat"))
    (tmp_path / "names.txt").write_text("cat\n\n bée \nant\n", encoding=encoding)
    data = Data(root, class_names=str(tmp_path / "names.txt"), **WHOLE)
    assert data.sources.folder_names == {0: "cat", 1: "bée", 2: "ant"}


def test_split_folders_share_one_class_order(tmp_path):
    write_folder(tmp_path / "train", images=~PIXELS)
    write_folder(tmp_path / "val", ("bee", "cat", "cat"))
    data = Data(tmp_path, **WHOLE)
    assert sorted(data["train"].labels.tolist()) == sorted(LABELS)
    assert_holds_everything(data["test"], np.array([1, 2, 2])[LABELS])


def test_mixed_sizes(tmp_path):
    for row in range(12):
        Image.new("L" if row % 2 else "RGB", (20 + row, 40), "white").save(tmp_path / f"{row}.jpg")
    assert Data(tmp_path).sources.preprocessing({}).shape == (3, 25, 25)
    pixels = Data(tmp_path, size=[4, 7], channels=1, **WHOLE)["test"].pixels
    assert torch.equal(pixels, torch.ones(12, 1, 4, 7))


def test_folders_are_read_lazily_and_bad_files_named(tmp_path, monkeypatch):
    root = write_folder(tmp_path)
    before = Data(root, **WHOLE)["test"].fingerprint()
    assert before == Data(root, **WHOLE)["test"].fingerprint()
    assert before != Data(root, size=4, **WHOLE)["test"].fingerprint()
    (root / "bee/4.PNG").write_bytes((root / "bee/4.PNG").read_bytes()[:80])
    with pytest.raises(InputError, match=r"Cannot read '.*4\.PNG'"):
        Data(root, **WHOLE)["test"]
    monkeypatch.setattr(folders, "_DECODED_BYTES", 0)  # as for a large folder
    images = Data(root, **WHOLE)["test"]
    assert images.fingerprint() != before
    with pytest.raises(InputError, match=r"Cannot read '.*4\.PNG'"):
        images.batch(slice(None))


@pytest.mark.parametrize(
    "source",
    [
        (PIXELS, LABELS),
        (FLOATS, torch.eye(3)[LABELS]),
        {"X_test": PIXELS, "y_test": LABELS, "x_train": ~PIXELS[:3], "y_train": LABELS[:3]},
        DataLoader(TensorDataset(FLOATS, torch.from_numpy(LABELS))),
        Items(),
        Items(lambda row: (Image.fromarray(PIXELS[row]), torch.tensor(LABELS[row]), "name")),
        Items(lambda row: {"image": PIXELS[row], "label": int(LABELS[row])}),
        f"{__name__}.Items",
    ],
)
def test_sources_in_python(source, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    data = Data(source, **WHOLE)
    assert_holds_everything(data["test"])
    assert data.splits.classes == 3 and len(json.dumps(data.describe())) < 600


def test_npy_files_are_mapped(tmp_path):
    np.save(tmp_path / "x_test.npy", PIXELS)
    np.save(tmp_path / "y_test.npy", LABELS)
    np.save(tmp_path / "other.npy", LABELS[::-1])
    place = {"data_dir": str(tmp_path), **WHOLE}
    assert_holds_everything(Data(["x_test.npy", "other.npy"], **place)["test"], LABELS[::-1])
    images = Data("x_test.npy", **place)["test"]
    assert_holds_everything(images)
    np.load(tmp_path / "x_test.npy", mmap_mode="r+")[:] = 7
    assert (images.pixels == 7).all()


def test_a_large_dataset_starts_without_a_full_read():
    dataset = Items(count=100_000)
    data = Data(dataset)
    images = load_data(data, data.sources, used={})["test"][:20]
    before, batch = images.fingerprint(), images.batch(slice(20))
    assert batch.labels.tolist() == LABELS[batch.ids % 12].tolist()
    assert images.fingerprint() == before
    dataset.targets = np.resize(LABELS, 100_000)
    data = Data(Subset(dataset, range(5, 90_000)))
    assert load_data(data, data.sources, used={}).classes == 3 and dataset.reads < 250


def test_unlabelled_images_take_the_predictions(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(144, 50))
    given = Data(write_folder(tmp_path, ("", "", "")), **WHOLE)
    with pytest.raises(InputError, match="no labels"):
        given["test"].batch(slice(2))
    _, data = load_both(given, model=model)
    assert_holds_everything(data["test"], model(FLOATS).argmax(1).numpy())
    before = data["test"].fingerprint()
    _, data = load_both(given, model=model, mean=[0.5])
    assert_holds_everything(data["test"], model(FLOATS - 0.5).argmax(1).numpy())
    assert data.classes == 50 and data["test"].fingerprint() != before


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ((FLOATS * 4 - 2, LABELS), r"from -2 to 2.*standardised.*`mean` and `std`"),
        (Items(lambda row: (FLOATS[row] * 4 - 2, 0)), r"item 0.*from -2 to 1.9.*standardised"),
        (PIXELS.astype(float), "divide by 255"),
        (PIXELS // 128, "integers 0 and 1"),
        (FLOATS / 0, "NaN"),
        ({"images": PIXELS, "kinds": LABELS}, "If `kinds` holds labels"),
        (Items(lambda row: (FLOATS[row], "cat")), "class indices"),
        (Items(lambda row: np.random.default_rng().random((6, 8))), "random transforms"),
        (
            Items(lambda row: FLOATS[row].flip(2) if next(COIN) else FLOATS[row]),
            "random transforms",
        ),
        (3, "must be a folder"),
    ],
)
def test_bad_sources_are_explained(source, message):
    with pytest.raises(InputError, match=message):
        Data(source, **WHOLE)["test"]
