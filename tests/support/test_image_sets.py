"""The one reader of images that were made elsewhere, and the check of their pairs."""

import gc
import pickle
import tempfile

import numpy as np
import pytest
import safetensors.torch
import torch
from torchvision.transforms.functional import affine

from advjury.data.sources import read_source
from advjury.errors import InputError
from advjury.support.image_files import Preprocessing
from advjury.support.image_sets import open_images, sources_by_name
from advjury.support.pair_check import PairCheck
from advjury.support.storage import file_hash

PIXELS = np.random.default_rng(0).integers(256, size=(5, 4, 6, 3), dtype=np.uint8)
X, Y = torch.from_numpy(PIXELS).permute(0, 3, 1, 2) / 255, torch.arange(5) % 3
SAVERS = {
    "x_adv.npy": lambda p: (np.save(p, PIXELS), np.save(p.with_name("y_adv.npy"), Y)),
    "plain.npz": lambda p: np.savez(p, np.asfortranarray(X.double()), Y),
    "packed.npz": lambda p: np.savez_compressed(p, x=1 - X, X_adv=PIXELS, y=Y, eps=0.1, by="me"),
    "unusual.npz": lambda p: np.savez(
        p, clean=1 - X, pgd=PIXELS.astype(">i4"), labels=np.eye(3)[Y]
    ),
    "extras.npz": lambda p: np.savez(p, delta=0 * X, images=X, label=Y[:, None]),
    "several.npz:cw": lambda p: np.savez(p, pgd=1 - X, cw=X, y_true=Y, targets=Y + 1),
    "peer.pt": lambda p: torch.save({"adv_inputs": X, "clean_inputs": 1 - X, "labels": Y}, p),
    "pair.pth": lambda p: torch.save((X.clone().requires_grad_(), Y.tolist()), p),
    "old.pt": lambda p: torch.save([X, Y], p, _use_new_zipfile_serialization=False),
    "a.safetensors": lambda p: safetensors.torch.save_file({"adv": X.contiguous(), "y": Y}, p),
}


@pytest.mark.parametrize("name", SAVERS)
def test_arrays_as_people_save_them(name, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    SAVERS[name](tmp_path / name.partition(":")[0])
    images = open_images(tmp_path / name, attacked=True)
    for each in (images, pickle.loads(pickle.dumps(images))):
        torch.testing.assert_close(each.read([4, 0], Preprocessing(3, 4, 6)), X[[4, 0]])
    assert images.labels().tolist() == Y.tolist()
    del images, each
    gc.collect(0)
    assert not list(tmp_path.glob("advjury-*"))


def test_files_that_cannot_be_read_say_why(tmp_path):
    np.savez(tmp_path / "two.npz", x=X, pgd=X, cw=X)
    np.savez(tmp_path / "ids.npz", images=X, ids=[0] * 5)
    np.save(tmp_path / "objects.npy", np.array([{}]))
    torch.save([X, X], tmp_path / "batches.pt")
    content = bytearray((tmp_path / "two.npz").read_bytes())
    content[400] ^= 1
    (tmp_path / "flipped.npz").write_bytes(content)
    (tmp_path / "text.pt").write_text("no tensors")
    faults = {
        "two.npz": "x, pgd, cw. Choose one",
        "two.npz:pdg": "Did you mean 'pgd'",
        "ids.npz": "5 different whole numbers",
        "batches.pt": "Join them",
        **dict.fromkeys(("objects.npy", "flipped.npz", "text.pt"), "damaged"),
    }
    for name, message in faults.items():
        with pytest.raises(InputError, match=message):
            open_images(tmp_path / name, attacked=True)


def test_each_array_of_a_file_gets_its_own_labels_and_ids(tmp_path):
    np.savez(file := tmp_path / "successes.npz", x=X, y=Y, x_adv=X[[3, 1]], ids=[3, 1])
    clean, attacked = open_images(file), open_images(file, attacked=True)
    assert (clean.ids, clean.labels().tolist()) == (None, Y.tolist())
    assert (attacked.ids, attacked.labels()) == ([3, 1], None)
    np.savez(file := tmp_path / "splits.npz", x_train=X, y_train=Y + 1, x_test=X, y_test=Y)
    assert open_images(f"{file}:x_train").labels().tolist() == (Y + 1).tolist()


def test_attacked_images_never_pass_for_clean_ones():
    saved = {"adv_inputs": X, "labels": Y}
    with pytest.raises(InputError, match="adv_inputs, but no clean images"):
        open_images(saved)
    assert open_images(saved | {"originals": X[:2]}).count == 2


def test_two_arrays_of_one_file_have_two_digests(tmp_path):
    np.savez(file := tmp_path / "both.npz", images=X, x_adv=1 - X)
    chosen, named = (open_images(name, attacked=True) for name in (file, f"{file}:images"))
    assert chosen.digest() != named.digest() == file_hash(file)


def test_names_pair_if_one_path_ends_the_other():
    clean = ["val/cat/a.jpg", "val/dog/a.jpg", "val/dog/b.jpg", "val/dog/b.png", "bée.jpg"]
    clean += ["clean-7.jpg", "d.jpg", "d_orig.jpg"]
    expected = {
        "cat/a.png": 0,
        "pgd/val/dog/a.png": 1,
        "b.jpg.png": 2,
        "dog/b.png": 3,
        "be\u0301e.png": 4,
        "cat/a_adv.png": 0,
        "adv-7.png": 5,
        "d.png": 6,
        **dict.fromkeys(("a.png", "train/cat/a.png", "dog/b.bmp", "c.png")),
    }
    assert sources_by_name(list(expected), clean) == list(expected.values())


@pytest.fixture(scope="module")
def digits(tmp_path_factory):
    store = read_source("sample", tmp_path_factory.getbasetemp())[1]
    rows = torch.randperm(store.count, generator=torch.Generator().manual_seed(0))[:256]
    return (store.pixels(rows, Preprocessing(1, 28, 28)) / 255).chunk(2)


def noisy(x, eps):
    return (x + eps * torch.randn_like(x).sign()).clamp(0, 1)


def objections(x, attacked, size):
    check = PairCheck(attacked.split(50), len(attacked))
    parts = torch.arange(len(x)).split(size)
    return [check.objection(x[rows], rows.tolist(), str) for rows in parts]


def test_honest_attacks_of_any_size_pass(digits):
    x = digits[0]
    patched = x.clone()
    patched[..., 3:20, 3:20] = torch.rand(17, 17)
    turned = affine(x, 30, [3, 3], 1, [0, 0])
    honest = [noisy(x, eps) for eps in (0, 0.3, 0.5, 1)] + [1 - x, 0 * x, patched, turned]
    honest += [torch.cat([x[:100], turned[100:]]), torch.rand_like(x)]
    for attacked in honest:
        assert not any(objections(x, attacked, 4) + objections(x, attacked, 32))
    copies = x[:1].expand_as(x)
    assert not any(objections(copies, noisy(copies, 0.03), 32) + objections(copies, copies, 32))


@pytest.mark.parametrize("eps", [0.02, 0.3])
def test_other_orders_and_other_sources_are_refuted(digits, eps):
    x, attacked = digits[0], noisy(digits[0], eps)
    one_lost = torch.cat([attacked[:70], attacked[71:], attacked[:1]])
    for wrong in (attacked.flip(0), attacked.roll(1, 0), one_lost, noisy(digits[1], eps)):
        assert objections(x, wrong, 32)[-1]


def test_two_swapped_rows_are_named(digits):
    attacked = noisy(digits[0], 0.03)
    attacked[[5, 100]] = attacked[[100, 5]]
    first, *others, last = objections(digits[0], attacked, 32)
    assert first == "5 is unlike its clean image, which matches 100 instead"
    assert last.startswith("100 is unlike") and not any(others)
