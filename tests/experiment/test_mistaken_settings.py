"""Misspelt names and wrong units are refused, and NumPy's numbers are numbers."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch import Trainer
from torch.utils.data import DataLoader, TensorDataset

from advjury import Classifier, detectors
from advjury.attacks import PGD, CarliniWagner, DeepFool, Patch, SelectivePGD, Square, load_suite
from advjury.datamodules import Data
from advjury.errors import InputError
from advjury.evaluation.metrics import conformal_rank
from advjury.experiment.config.layers import overlaid, read_experiment
from advjury.experiment.config.read import read_config
from advjury.experiment.config.study import check_study
from advjury.guard.harmless import read_harmless
from advjury.lightning_modules import ClassifierModule, InpainterModule, LiBReModule, WitnessModule
from tests.attacks.models import central_images, linear
from tests.helpers import command
from tests.lightning_modules.test_user_models import QUIET


def read(*assignments, name="smoke"):
    settings = read_experiment(name, (), assignments)
    check_study(settings, read_experiment(name))
    return read_config(name, settings)


@pytest.mark.parametrize(
    ("assignment", "misspelt", "meant"),
    [
        ("detectors.dsss=false", "dsss", "dss"),
        ("detectors=[dss, {agre: false}]", "agre", "agree"),
        ("suites.dsz=false", "dsz", "dss"),
        ("suites.mead.groups.l2_2=false", "l2_2", "l2-2"),
        ("suites.more={base: dss, groups: {fgsn: false}}", "fgsn", "fgsm"),
        ("fitting.groups.linff=false", "linff", "linf"),
        ("harmless.blurr=false", "blurr", "blur"),
        ("suites.mead.penalised={alpah: 1}", "alpah", "alpha"),
        ("study.sweeps={ratio: {dsss: 0.1}}", "dsss", "dss"),
        ("study.published={meed: {Source: {dss: {fgsm: 1}}}}", "meed", "mead"),
    ],
)
def test_a_misspelt_name_is_refused(assignment, misspelt, meant):
    with pytest.raises(InputError, match=f"'{misspelt}'. Did you mean '{meant}'"):
        read(assignment)


def test_what_is_spelt_well_is_turned_off():
    config = read(
        "detectors.mine={kind: margin}",
        "study.sweeps={ratio: {dss: 0.1}}",
        *[f"{key}=false" for key in ("detectors.mine", "detectors.dss", "detectors.lid")] * 2,
        "suites.mead.groups.l2-2=false",
        "suites.dss=false",
        "suites.dss-light.groups.cw=false",
    )
    mead, dss = ([group.name for group in each.suite.groups] for each in config.suites)
    assert config.detectors.listed == ["agree"] and mead == ["linf-0.2"]
    assert len(dss) == 5 and "cw" not in dss


@pytest.mark.parametrize(("word", "meant"), [("no", False), ("Off", False), ("yes", True)])
def test_a_switch_is_no_folders_name(word, meant):
    assert read(f"cache_attacks={word}").cache_attacks is meant


@pytest.mark.parametrize(
    "make",
    [
        lambda: PGD(step_size=2),
        lambda: PGD(eps=4 / 255, step_size=0.5),
        lambda: PGD(norm=2, eps=0.5, step_size=25),
        lambda: SelectivePGD(step_size=1),
        lambda: Patch(step_size=16),
        lambda: CarliniWagner(learning_rate=2),
        lambda: LiBReModule(eps=16),
        lambda: WitnessModule(eps=1),
        lambda: InpainterModule(noise=1),
        lambda: detectors.Mahalanobis(step=1),
        lambda: detectors.EPS(linear(), kernel_eps=1),
        lambda: read_harmless({"noise": 1}),
        lambda: Classifier(linear(), mean=[125.3, 123.0, 113.9]),
        lambda: Classifier(linear(), std=63),
        lambda: detectors.FeatureSqueezing(nlm_strength=2 / 255),
        lambda: Square(area=80),
        lambda: DeepFool(overshoot=2),
    ],
)
def test_a_size_in_the_wrong_unit_is_refused(make):
    with pytest.raises(InputError, match=r"in levels|a share"):
        make()


def test_long_steps_in_the_right_unit_are_taken():
    for settings in ({"eps": 1 / 255, "step_size": 0.1}, {"eps": 0.3, "step_size": 0.6}):
        assert PGD(**settings).step_size == settings["step_size"]
    assert PGD(norm=1, eps=5, step_size=4).step_size == 4


@pytest.mark.parametrize("cast", [lambda n: np.array(n)[()], np.array, torch.tensor])
def test_arrays_numbers_give_what_pythons_do(cast):
    given = {"steps": 3, "eps": 0.25, "seed": 5, "target": 1, "random_start": True, "norm": 2}
    attack, x = PGD(**{name: cast(value) for name, value in given.items()}), central_images()
    assert repr(attack) == repr(PGD(**given))
    assert torch.equal(attack(linear(), x), PGD(**given)(linear(), x))
    assert Data(seed=cast(3), size=cast([4, 5])) == Data(seed=3, size=[4, 5])
    assert conformal_rank(99, cast(0.25)) == 75

    def described(cast):
        changes = {"seed": cast(3), "classifier": {"epochs": cast(1), "mean": cast([0.5])}}
        changes["detectors"] = {"dss": {"loops": cast(3)}, "agree": cast(False)}
        changes["trainer"] = {"devices": cast(1), "accumulate_grad_batches": cast(2)}
        changes["fitting"] = {"images": cast(9), "groups": {"linf": {"eps": cast([0.25, 0.5])}}}
        return read_config("", overlaid(read_experiment("smoke"), changes)).describe()

    assert described(cast) == described(lambda value: value)
    assert (
        load_suite({"groups": {"g": "fgsm"}, "target": cast(1)}).groups[0].arms["fgsm"].target == 1
    )


def test_a_checkpoint_with_numpys_settings_loads(tmp_path):
    loader = DataLoader(TensorDataset(torch.rand(4, 1, 28, 28), torch.arange(4)), 4)
    module = ClassifierModule(lr=np.float32(0.25), shift=np.int64(1), mean=np.array([0.5]))
    (trainer := Trainer(max_steps=1, **QUIET)).fit(module, loader)
    trainer.save_checkpoint(tmp_path / "a.ckpt")
    assert torch.load(tmp_path / "a.ckpt", weights_only=True)["hyper_parameters"]["lr"] == 0.25


def test_a_tiny_rate_is_explained():
    with pytest.raises(InputError, match="needs a billion or more"):
        conformal_rank(100, 1e-320)


@pytest.mark.parametrize("change", [{"guard": None}, {"settings": {}}, {"tables": 3}])
def test_an_edited_run_is_named_without_a_traceback(change, tmp_path, capsys):
    run = shutil.copytree(Path(__file__).parents[1] / "release/v2/later/hardened", tmp_path / "run")
    (run / "run.json").write_text(json.dumps(json.loads((run / "run.json").read_text()) | change))
    assert command("report", run) == 2
    assert "run.json is damaged" in capsys.readouterr().err


def test_a_file_that_cannot_be_opened_is_named_without_a_traceback(tmp_path, capsys):
    assert command("report", tmp_path / ("x" * 300)) == 2
    assert "shorter name" in capsys.readouterr().err
