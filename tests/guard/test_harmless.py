"""Harmless changes: the defaults on photos, a user's own, and what `calibrate` keeps of them."""

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.ndimage import gaussian_filter
from torch import nn

import advjury
from advjury import Guard
from advjury.attacks.rounding import is_8_bit
from advjury.errors import InputError
from advjury.guard.harmless import Change, read_harmless


def test_photos_get_all_changes_unless_some_are_turned_off():
    every = {"noise", "jpeg", "brightness", "blur", "sharpen", "resize"}
    assert read_harmless(None, are_photos=True).amounts.keys() == every
    assert read_harmless({"blur": False}, are_photos=True).amounts.keys() == every - {"blur"}
    assert not read_harmless(None).changes and not read_harmless(False, are_photos=True).changes
    with pytest.raises(InputError, match="Did you mean 'noise'"):
        read_harmless({"nois": "2/255"})
    with pytest.raises(InputError, match="no folder"):
        read_harmless({"scans": "no/such/folder"})


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_each_change_gives_8_bits_and_the_blur_is_gaussian(channels):
    x = torch.randint(256, (2, channels, 20, 24)) / 255
    for change in read_harmless(None, are_photos=True).changes.values():
        changed = change.apply(x)
        assert changed.shape == x.shape and is_8_bit(changed) and not torch.equal(changed, x)
    expected = gaussian_filter(x.numpy(), (0, 0, 1.5, 1.5), mode="nearest")
    assert np.abs(Change(kind="blur", amount=1.5).apply(x).numpy() - expected).mean() < 0.01


def brightness(x):
    return x.mean((1, 2, 3))


def glare(x):
    return x + 0.1


def images(count):
    return (torch.randint(64, (count, 1, 8, 8)) + torch.randint(64, 96, (count, 1, 1, 1))) / 255


@pytest.mark.parametrize("kind", ["bundled", "function", "folder"])
@pytest.mark.parametrize("detector", ["mean", "veto"])
def test_a_change_passes_and_calibrate_keeps_it(kind, detector, tmp_path):
    model, x = nn.Sequential(nn.Flatten(), nn.Linear(64, 3)), images(300)
    model[1].bias.data -= model(x).mean(0).detach()
    (tmp_path / "glare").mkdir()
    for number, image in enumerate(glare(images(100))):
        Image.fromarray((255 * image[0]).byte().numpy()).save(tmp_path / f"glare/{number}.png")
    sections = {"bundled": {"brightness": 0.25}, "function": {"glare": glare}}
    settings = {
        "data": {"source": (x, model(x).argmax(1))},
        "detectors": {
            "mean": {"detector": brightness, "direction": "higher"},
            "veto": {"members": ["mean", "margin"]},
        },
        "harmless": sections.get(kind, {"glare": str(tmp_path / "glare")}),
        "fitting": {"groups": {"up": {"attack": "fgsm", "eps": 0.05}}},
        "guard": {"detector": detector},
        "suites": False,
        "trainer": {"accelerator": "cpu"},
    }
    advjury.run(settings, model=model, out=tmp_path / "run")
    guard = Guard.load(tmp_path / "run", model=model, members={"mean": brightness})

    def rejected(x):
        return guard(x).rejected.double().mean()

    assert rejected(glare(images(300))) < 0.15 and rejected(images(300) + 0.3) > 0.9
    before = guard.trade_off()
    guard.calibrate(images(99), 0.02)
    guard.save(tmp_path / "new")
    guard = Guard.load(tmp_path / "new", model=model, members={"mean": brightness})
    assert rejected(glare(images(300))) < 0.15 and rejected(images(300) + 0.3) > 0.9
    shares = [row["caught"]["up"] for row in guard.trade_off()]
    assert [row["rate"] for row in before] == [0.01, 0.02, 0.05, 0.1] and shares == sorted(shares)
