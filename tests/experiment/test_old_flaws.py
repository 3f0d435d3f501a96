"""A rerun redoes the stages that formats 1 and 2 could get wrong, and no others."""

import json
from functools import partial

import numpy as np
import pytest
import torch
from lightning.pytorch import LightningModule
from PIL import Image, PngImagePlugin, TiffImagePlugin
from torch import nn

import advjury
from advjury import Classifier
from advjury.attacks import BIM, FGSM, PGD
from advjury.datamodules import Data, ImageDataModule, old_flaws
from advjury.experiment.config.read import read_config
from advjury.experiment.prepare import prepare
from advjury.support.storage import read_tensors, write_tensors
from tests.attacks.test_logit_range import CHANGES, Stretched
from tests.odd_models import Net, examples

GROUPS = {"groups": {"g": {"attack": "bim", "eps": 0.3, "steps": 2}}}
SETTINGS = {"fitting": GROUPS, "suites": {"s": GROUPS}, "trainer": {"accelerator": "cpu"}}
DATA = {"source": examples(120), "held_out": 100, "fit": 30, "calibration": 30, "reference": 0}


def runner(out, model, **sections):
    settings = SETTINGS | {"detectors": ["margin"]} | sections
    return partial(advjury.run, settings, model=model, data=DATA, out=out)


def make_old(out):
    """Mark the records and the cached attacks as format 2 did."""
    for path in out.rglob("stage.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 2}))
    for path in out.glob("attacks/*/*"):
        write_tensors(path, read_tensors(path)[0], {})


def planned(run, **sections):
    return {row["stage"]: row["cause"] for row in run(dry_run=True, **sections)}


def test_attacks_on_huge_logits_are_made_again_once(tmp_path, monkeypatch, capsys):
    model = nn.Sequential(Net(), Stretched(scale=1e20))
    run = runner(tmp_path / "run", model, detectors=False)
    run()
    make_old(tmp_path / "run")
    assert "features/suites/s/g" in planned(run, out=tmp_path / "other", reuse="run")
    searches, search = [], BIM.search_stacked.__func__
    counting = classmethod(lambda *given: searches.append(1) or search(*given))
    monkeypatch.setattr(BIM, "search_stacked", counting)
    run()
    assert searches and "mishandled logits" in " ".join(capsys.readouterr().out.split())
    (kept,) = tmp_path.glob("run/superseded/features/suites/s/g-*-flawed/stage.json")
    assert json.loads(kept.read_text())["format_version"] == 2
    assert not planned(run)


def brightness(x):
    return x.detach().mean((1, 2, 3))


def test_only_attacks_that_know_a_users_detector_are_made_again(tmp_path):
    known = {"attack": "selective", "eps": 0.3, "steps": 1}
    groups = {name: known | {"against": name} for name in ("mine", "margin")}
    run = runner(
        tmp_path,
        Net(),
        detectors={"margin": {}, "mine": {"detector": brightness, "direction": "higher"}},
        guard={"detector": "margin"},
        suites={"s": GROUPS, "known": {"images": 2, "groups": groups}},
    )
    run()
    make_old(tmp_path)
    causes = planned(run)
    assert "gradient of your own detector" in causes["features/suites/known/mine"]
    assert causes.keys() == {"features/suites/known/mine", "scores/known/mine", "evaluation"}


@pytest.mark.parametrize("name", [*CHANGES, "plain"])
def test_every_unusual_range_of_logits_is_a_flaw(name):
    classifier = Classifier(nn.Sequential(Net(), Stretched(**CHANGES.get(name, {}))))
    assert bool(old_flaws.in_logits(classifier, examples(8)[0])) == (name != "plain")


def png_with(chunk, content):
    info = PngImagePlugin.PngInfo()
    info.add(chunk, content)
    return {"pnginfo": info}


@pytest.mark.parametrize(
    ("suffix", "options", "misread"),
    [
        ("png", {}, False),
        ("jpg", {}, False),
        ("tif", {}, False),
        ("png", png_with(b"gAMA", (45455).to_bytes(4)), False),
        ("png", png_with(b"gAMA", (100000).to_bytes(4)), True),
        ("png", png_with(b"sBIT", bytes([5])), True),
        ("tif", {"tiffinfo": {TiffImagePlugin.PHOTOMETRIC_INTERPRETATION: 0}}, True),
    ],
)
def test_only_the_split_with_an_unusual_file_is_flawed(tmp_path, suffix, options, misread):
    for number in range(20):
        (folder := tmp_path / ("train", "test")[number % 2] / "a").mkdir(
            parents=True, exist_ok=True
        )
        picture = Image.new("L", (4, 4), 10 * number)
        picture.save(folder / f"{number}.{suffix}", **({} if number else options))
    data = ImageDataModule(Data(tmp_path))
    assert (f"0.{suffix}" in data.old_flaw("train")) == misread and not data.old_flaw("test")


class Noise:
    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __call__(self, x):
        return x * self.generator.random()


class Adversarial(LightningModule):
    def __init__(self, attack):
        super().__init__()
        self.attack = attack


def test_training_is_flawed_where_its_draws_repeated():
    assert old_flaws.in_transform(Noise())
    assert not old_flaws.in_transform(lambda x: x * torch.rand(()))
    assert old_flaws.in_module(Adversarial(PGD()))
    assert not old_flaws.in_module(Adversarial(FGSM()))


@pytest.mark.parametrize(
    ("attack", "rounded"),
    [
        ({"attack": "pgd", "eps": 0.1}, False),
        ({"attack": "pgd", "eps": "1/255"}, True),
        ({"attack": "pgd", "norm": 2, "eps": 0.5}, True),
        ({"attack": "deepfool"}, True),
    ],
)
def test_an_old_fit_keeps_only_attacks_that_rounding_hardly_changes(tmp_path, attack, rounded):
    (folder := tmp_path / "features/calibration/g").mkdir(parents=True)
    record = {"format_version": 2, "key": "0" * 16, "settings": {"quantize": False}}
    record |= {"inputs": {}, "outputs": {}, "seconds": 0}
    (folder / "stage.json").write_text(json.dumps(record))
    x = (255 * examples(120)[0]).byte()
    settings = SETTINGS | {"detectors": ["margin"], "fitting": {"groups": {"g": attack}}}
    settings |= {"data": DATA | {"source": x}, "classifier": {"model": Net()}}
    config = read_config("old", settings)
    assert prepare(config, tmp_path).config.fitting.groups[0].quantize == rounded
    assert prepare(config, tmp_path / "new").config.fitting.groups[0].quantize
