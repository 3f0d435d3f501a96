"""The way from settings to a `Setup`."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from advjury.data.load_data import Data
from advjury.errors import InputError
from advjury.experiment.config.layers import overlaid, read_experiment
from advjury.experiment.config.read import read_config
from advjury.experiment.prepare import prepare
from advjury.lightning_modules import ClassifierModule
from tests.helpers import command, load_both, prepared


def test_reading_opens_neither_images_nor_the_classifier():
    changes = ["data=nowhere/", "classifier.checkpoint=none.pt"]
    config = read_config("smoke", read_experiment("smoke", (), changes))
    with pytest.raises(InputError, match="nowhere/"):
        prepare(config)


def test_problems_with_what_is_loaded_are_listed_together():
    surrogate = "suites.mead.groups.other={attack: pgd, surrogate: {checkpoint: none.pt}}"
    with pytest.raises(InputError, match=r"(?s)2 problems.*none\.pt.*calibration images"):
        prepared("smoke", "guard.false_alarm_rate=0.001", surrogate)


def test_a_model_changes_neither_the_data_nor_its_sources(tmp_path):
    for name in ("a", "c"):
        (tmp_path / name).mkdir()
        for number in range(10):
            Image.new("L", (2, 2), number).save(tmp_path / name / f"{number}.png")
    (tmp_path / "b").mkdir()
    data, model = Data(tmp_path), nn.Sequential(nn.Flatten(), nn.Linear(4, 3))
    with pytest.warns(match="b hold no images"):
        _, splits = load_both(data, model=model)
    assert splits.classes == 3 and splits["train"].labels.unique().tolist() == [0, 2]
    assert data.splits.classes == 2 and data["train"].labels.unique().tolist() == [0, 1]


@pytest.mark.parametrize(
    ("given", "expected"),
    [({}, "squash"), ({"resize": "crop"}, "crop"), ({"crop": 0.9}, "crop")],
)
def test_resize_is_the_classifiers_unless_it_or_crop_is_set(given, expected):
    sources = Data(torch.rand(10, 1, 4, 4), **given).sources
    assert sources.preprocessing({"resize": "squash"}).resize == expected
    assert sources.preprocessing({}).resize == "crop"


def test_an_unset_architecture_is_lenet_also_in_the_key():
    unset, named = (prepared("smoke", f"classifier.architecture={a}") for a in ("null", "lenet"))
    assert unset.config.classifier.describe() == named.config.classifier.describe()
    assert unset.model.classifier.fingerprint() == named.model.classifier.fingerprint()
    assert ClassifierModule().hparams["architecture"] == "lenet"


def plan(images, side=8, **sections):
    model = nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(12, 9), nn.Linear(9, 3))
    x = torch.rand(images, 3, side, side)
    given = read_experiment("quick") | {"classifier": {"model": model}, "data": {"source": x}}
    return prepare(read_config("quick", overlaid(given, sections)))


def test_few_images_are_shared_out_unless_a_size_is_given():
    data = plan(230, detectors={"lid": {}}).splits
    ids = [data[name].ids.tolist() for name in ("train", "reference", "fit", "calibration", "test")]
    assert list(map(len, ids)) == [50, 30, 100, 100, 50] and len(set(np.concatenate(ids))) == 230
    assert ids[2] == ids[3]
    sizes = {name: len(images) for name, images in plan(500).splits.images.items()}
    # The model may have learnt from the default `train`, 60% of the images, so that stays whole.
    assert sizes == {"train": 300, "reference": 0, "fit": 133, "calibration": 133, "test": 67}
    with pytest.raises(InputError, match="19 or more calibration images, and there are 9"):
        plan(230, data={"fit": 20})


def test_large_images_take_the_large_values_and_the_users_own_stand():
    large = plan(100, side=130, detectors={"opinion": False}, suites={"adaptive": {"images": 7}})
    assert [evaluation.suite.images for evaluation in large.config.suites] == [30, 7]
    assert large.config.detectors.aggregates["veto"].members == ("fusion", "mottle")
    small = plan(100)
    assert [evaluation.suite.images for evaluation in small.config.suites] == [200, 50]
    squeezers = [
        setup.config.detectors.entries["fs"].spec.settings["squeezers"] for setup in (small, large)
    ]
    assert (
        squeezers == [["depth", "median"], ["zoom"]] and "veto" not in small.config.detectors.names
    )


def test_all_problems_of_the_settings_are_reported_together_before_any_file(capsys):
    mistakes = ["detectors.nsss={}", "batch_sise=3", "guard.false_alarm_rate=low", "data=nowhere/"]
    mistakes += ["suites.mead.groups.deepfool=deepfoul", "fitting.groups.linf-1.eps=8"]
    assert command("run", "quick", "--set", *mistakes, "classifier=torchvision:resnet18") == 2
    said = capsys.readouterr().err
    assert "There are 5 problems" in said
    for hint in ("'nss'", "'batch_size'", "not 'low'", "'deepfool'", "8/255"):
        assert hint in said


def test_small_images_need_no_second_reading_of_detectors_and_trainings():
    config = read_config("smoke", read_experiment("smoke"))
    suited = prepare(config).config
    assert suited.detectors is config.detectors and suited.trainings is config.trainings
