"""A suite's `file` attack on folders, and on images that are paired wrongly."""

import numpy as np
import pytest
import torch

import advjury
from advjury.attacks import FromFile, load_suite
from advjury.data.surrogates import with_surrogates
from advjury.datamodules import Data
from advjury.errors import InputError
from tests.attacks.models import central_images, linear, predictions
from tests.exchange.inputs import GUARD, LABELS, PIXELS, X, read_png, write_files
from tests.image_folders import WHOLE


@pytest.mark.parametrize("budget", [{}, {"norm": "inf", "eps": 1.0}])
def test_rows_in_another_order_are_refused_with_or_without_a_budget(tmp_path, budget):
    model, x = linear(), central_images(40)
    data = x, predictions(model, x)
    np.savez(tmp_path / "rolled.npz", x_adv=x.roll(1, 0) + 0.002)
    with pytest.raises(InputError, match="paired wrongly"):
        advjury.robust_accuracy(model, data, FromFile(path=tmp_path / "rolled.npz", **budget), 2)
    trusted = FromFile(path=tmp_path / "rolled.npz", check_pairs=False, **budget)
    survived = (predictions(model, x.roll(1, 0) + 0.002) == data[1]).double().mean()
    assert advjury.robust_accuracy(model, data, trusted).robust == survived


@pytest.mark.parametrize("kind", ["folder", "array"])
def test_what_attack_saves_is_an_arm_of_a_suite(tmp_path, kind):
    names = [f"{label}/{row}.jpg" for row, label in enumerate(LABELS)]
    source = write_files(tmp_path / "in", X, names, (20, 16)) if kind == "folder" else PIXELS
    guard, out = advjury.Guard.load(GUARD), tmp_path / "out"
    advjury.attack(guard, source, out, "fgsm")
    splits = Data(source if kind == "folder" else (PIXELS, LABELS), size=12, **WHOLE).splits
    arm = {"attack": "file", "path": out, "norm": "inf", "eps": "8/255"}
    (group,) = with_surrogates(load_suite({"groups": {"mine": arm}}), splits).groups
    batch = splits["test"].batch(slice(10))
    saved = sorted(out.rglob("*.png"))
    expected = torch.stack([read_png(saved[row]) for row in batch.ids])
    found = group.seeded(1).attack(guard.classifier, batch).variants[:, 0]
    torch.testing.assert_close(found, expected)
    before = group.describe()
    saved[0].write_bytes(saved[1].read_bytes())
    assert load_suite({"groups": {"mine": arm}}).groups[0].describe() != before


@pytest.mark.slow
def test_a_run_takes_a_file_in_the_datas_order_and_no_other(tmp_path):
    x = central_images(200)
    attacked = x + 0.01 * torch.randn_like(x).sign()
    model, labels = linear(), predictions(linear(), x)

    def run(name, images):
        np.save(path := tmp_path / f"{name}.npy", images)
        suites = {"mine": {"groups": {"file": {"attack": "file", "path": path}}}}
        data = {"source": (x, labels), "calibration": 10}
        settings = {"data": data, "detectors": False, "suites": suites}
        return advjury.run(settings, model=model, out=tmp_path / name)

    (row,) = run("right", attacked)
    assert 0.5 < row["robust"] < row["clean"] == 1
    with pytest.raises(InputError, match="paired wrongly"):
        run("reversed", attacked.flip(0))
