"""Universal attacks in a run, and under a user's Trainer."""

import pytest
import torch

import advjury
from advjury import Classifier
from advjury.attacks.universal import Patterned
from advjury.datamodules import AttackedDataModule, Data
from advjury.support.storage import read_tensors
from tests.attacks.models import small_cnn

GROUPS = {"one": {"attack": "universal", "eps": 0.2, "steps": 2, "examples": 30}}
SIZES = {"held_out": 0.9, "fit": 40, "calibration": 40, "reference": 0, "test": 12}


@pytest.fixture
def source():
    x = torch.randint(256, (120, 3, 6, 6), generator=torch.Generator().manual_seed(0)) / 255
    return x, Classifier(small_cnn())(x).argmax(1)


@pytest.fixture
def learnt_on(monkeypatch):
    """The images of each call of `fit`."""
    seen, fit = [], Patterned.fit
    monkeypatch.setattr(Patterned, "fit", lambda *given: seen.append(given[2]) or fit(*given))
    return seen


def test_a_run_learns_each_pattern_once_and_never_on_test_images(source, learnt_on, tmp_path):
    settings = {"detectors": ["margin"], "batch_size": 20, "harmless": []}
    settings |= {"fitting": {"groups": GROUPS}, "suites": {"s": {"groups": GROUPS}}}
    settings |= {"data": {"source": source} | SIZES, "trainer": {"accelerator": "cpu"}}
    rows = advjury.run(settings, model=small_cnn(), out=tmp_path)
    assert "universal 2 steps on up to 30 images" in rows[0]["budget"]
    fit_split = Data(source, **SIZES)["fit"][:30].floats
    assert len(learnt_on) == 2 and all(torch.equal(x, fit_split) for x in learnt_on)
    files = sorted(tmp_path.glob("patterns/**/*.safetensors"))
    calibrated, tested = (read_tensors(file)[0]["universal"] for file in files)
    assert not torch.equal(calibrated, tested)
    advjury.run(settings | {"batch_size": 7}, model=small_cnn(), out=tmp_path)
    assert len(learnt_on) == 2


def test_a_datamodule_learns_its_patterns_on_the_fit_split(source, learnt_on):
    images = Data(source, **SIZES)
    data = AttackedDataModule(small_cnn(), {"groups": GROUPS}, images=images)
    for stage in ("fit", "test"):
        data.setup(stage)
    assert len(learnt_on) == 2 and torch.equal(learnt_on[0], images["fit"][:30].floats)
    suites = data.suite, data.attacker.train_suite
    assert not torch.equal(*(suite.groups[0].arms["universal"].pattern for suite in suites))
