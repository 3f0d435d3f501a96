import shlex
import subprocess
import sys

import pytest
import yaml

from advjury import configs
from advjury.cli.module_arguments import read_command
from advjury.datamodules import Data
from advjury.support.storage import fingerprint
from advjury.support.yaml_files import read_yaml
from tests.helpers import ROOT, command, prepared


@pytest.mark.parametrize("arguments", [["--help"], ["run", "--help"]])
def test_help_imports_nothing_heavy(arguments):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", ROOT / "train.py", *arguments],
        capture_output=True,
        text=True,
        check=True,
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "usage: advjury" in done.stdout and "argparse" in imported
    assert not imported & {"torch", "lightning", "numpy", "pydantic"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("rnu", "Did you mean 'run'"),
        ("run smok", "Did you mean 'smoke'"),
        ("run mine.yaml", "no file 'mine.yaml'"),
        ("run demo.yaml", "write 'demo' for the bundled one"),
        ("run smoke --device 2", "Did you mean '--devices'"),
        ("run smoke --devices 0", "at least 1"),
        ("run smoke --logger mlflow", "invalid choice"),
        ("run smoke --set seed", "KEY=VALUE"),
        ("run smoke --set sede=1", "Did you mean 'seed'"),
        (
            "run smoke --set classifier.epoch=1",
            "In classifier: Unknown key 'epoch'. Did you mean 'epochs'",
        ),
        ("run smoke --set classifier.lr=fast", "classifier.lr must be a number"),
        ("run smoke --set classifier.lr=-1", "lr"),
        ("run smoke --set classifier.mean=[0,0,0]", "1 channels"),
        ("run smoke --set classifier.checkpoint=none.pt", "'none.pt' is not in"),
        ("run smoke --set inpainter.epochs=0", "at least 1"),
        ("run smoke --set detectors.dss.loop=2", "Did you mean 'loops'"),
        ("run smoke --set detectors.dss.ratio=3", "In detectors.dss: ratio must lie between"),
        ("run smoke --set detectors=[mahalanobs]", "Did you mean 'mahalanobis'"),
        ("run smoke --set detectors.lid.layers=[stage9]", "Unknown layer 'stage9'"),
        ("run smoke --set detectors.fusion.members=[agree]", "cannot be a member"),
        ("run smoke --set detectors=[margin,agree-trimmed]", "3 or more members"),
        ("run smoke --set detectors.dss.fit_on=[]", "must list groups"),
        ('run smoke --set detectors.fusion.members=[{"nss":{}}]', "must list names"),
        ("run smoke --set detectors.eps.steps=30", "score_network.steps"),
        (
            "run smoke --set detectors.x.detector=torch.trace detectors.x.direction=lower",
            "fails on",
        ),
        ("run smoke --set detectors.dss.fit_on=l2", "Unknown group 'l2'"),
        ("run smoke --set suites.dss.detector=[dss]", "Did you mean 'detectors'"),
        ("run smoke --set suites.dss.detectors=[nss]", "Unknown detector 'nss'"),
        ("run smoke --set suites.dss.eps=8", "8/255"),
        ("run smoke --set suites=[maed]", "Did you mean 'mead'"),
        ("run smoke --set shallow.attack.loss=ace", "loss"),
        ("run smoke --set data.source=mine.npz", "no file 'mine.npz'"),
        ("run smoke --set data.fit=5000", "need more than the 240 images"),
        ("run smoke --set data.fit=0", "`fit` split"),
        ("run smoke --set trainer.num_nodes=2", "torchrun or srun"),
        ("fit", "needs --config"),
        ("fit --config clasifier", "Did you mean 'classifier'"),
        (
            "fit --config classifier --model.shfit 1",
            "In model: Unknown key 'shfit'. Did you mean 'shift'",
        ),
        ("fit --config classifier --trainer.max_epoch 1", "Did you mean 'max_epochs'"),
        ("fit --config classifier --data.images.sorce x", "Did you mean 'source'"),
        ("fit --config classifier --model.lr x", "model.lr must be a number such as 0.03 or 8/255"),
        ("fit --config classifier --model.lr", "--model.lr needs a value"),
        ("fit --config classifier --model Clasifier", "Did you mean 'ClassifierModule'"),
        ("fit --config classifier --model torch.nn.Linear", "is not a LightningModule"),
        ("fit --model ClassifierModule", "data.class_path is missing"),
        (
            "fit --config classifier --trainer.callbacks=Timer --trainer.callbacks.duraton=1",
            "Did you mean 'duration'",
        ),
        ("fit --config classifier --ckpt_path none.ckpt", "no checkpoint at 'none.ckpt'"),
        ("fit --config shallow", "Train the network first"),
        ("test --config classifier", "Run `fit` first"),
    ],
)
def test_mistakes_stop_before_any_work(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert command(*arguments.split()) == 2
    error = capsys.readouterr().err
    assert message in error and error.count("\n") == 1 and len(error) < 350
    assert not list(tmp_path.iterdir())


def test_the_demo_covers_both_protocols():
    demo = prepared("demo").config
    suites = {evaluation.suite.name: evaluation.suite for evaluation in demo.suites}
    assert len(suites["mead"].groups) >= 3 and suites["dss"].protocol == "dss"
    assert [group.name for group in suites["adaptive"].groups] == ["linf-0.2", "linf-0.3"]
    assert {"agree", "dss", "fusion"} <= set(demo.detectors.names)


def test_a_sweep_trial_gets_its_settings_and_its_own_folder(smoke_run, monkeypatch):
    sweep = read_yaml(configs.bundled("cluster")["sweep"])
    monkeypatch.setenv("WANDB_SWEEP_ID", "sweep")
    monkeypatch.setenv("WANDB_RUN_ID", "trial7")
    flags = [f"--{name}=64" for name in sweep["parameters"]]
    classifier = f"--data.classifier={{checkpoint: {smoke_run}/classifier/last.ckpt}}"
    run = read_command(sweep["command"][3], [*sweep["command"][4:-1], *flags, classifier])
    assert run.out.parts == ("runs", "shallow", "trial7") and run.logger == "wandb"
    assert run.module.hparams["width"] == run.module.hparams["lr"] == 64


def read(arguments):
    return read_command("fit", shlex.split(arguments))


@pytest.mark.parametrize(
    ("section", "mistake"),
    [
        ("model", "lr=fast"),
        ("model", "lr=8/0"),
        ("model", "lr=null"),
        ("model", "shift=1.5"),
        ("model", "shift=true"),
        ("model", "shfit=1"),
        ("model", "mean=grey"),
        ("model", "optimizer=adma"),
        ("model", "attack.attack=pdg"),
        ("data.images", "sorce=mnist"),
        ("data.images", "fit=half"),
        ("data.images", "resize=corp"),
    ],
)
def test_run_and_fit_explain_a_mistake_alike(section, mistake, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    place = {"model": "classifier", "data.images": "data"}[section]
    assert command("run", "smoke", "--set", f"{place}.{mistake}") == 2
    expected = capsys.readouterr().err.replace(place, section, 1)
    assert command("fit", "--config", "classifier", f"--{section}.{mistake}") == 2
    assert capsys.readouterr().err == expected


def test_run_and_fit_read_fractions(tmp_path):
    assert prepared("smoke", "data.fit=64/255").config.data.fit == 64 / 255
    (tmp_path / "a.yaml").write_text("model: {init_args: {momentum: 1/2}}")
    run = read(f"-c classifier -c {tmp_path}/a.yaml --model.lr 8/255 --data.images.fit 1/4")
    assert (run.module.hparams.lr, run.module.hparams.momentum) == (8 / 255, 0.5)
    assert run.data.images.fit == 0.25
    as_decimals = f"--model.lr {8 / 255} --model.momentum 0.5 --data.images.fit 0.25"
    assert run.settings == read(f"-c classifier {as_decimals}").settings


@pytest.mark.parametrize(
    ("flags", "name", "value"),
    [
        ("--model.init_args.lr=2", "lr", 2),
        ("--model.init_args '{lr: 2}'", "lr", 2),
        ("--model '{class_path: ClassifierModule, init_args: {lr: 2}}'", "shift", 2),
        ("--model InpainterModule --model.width 4", "lr", 3e-3),
        ("--model advjury.lightning_modules.EPSModule", "lr", 3e-3),
        ("--model.flip yes", "flip", True),
        ("--model.mean [0.5] --model.mean+ 0.25", "mean", [0.5, 0.25]),
        ("--model.lr .inf", "lr", float("inf")),
    ],
)
def test_lightning_clis_notations(flags, name, value):
    assert read(f"--config classifier {flags}").module.hparams[name] == value


def test_a_dataclass_changes_by_field_and_text_stays_text():
    flags = "--data.images.fit 9 --data.images '{seed: 3}' --data.images.data_dir 1.10"
    assert read(f"--config classifier {flags}").data.images == Data(fit=9, seed=3, data_dir="1.10")


OWN = """
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.cli import OptimizerCallable
from advjury.datamodules import ImageDataModule

class Mine(LightningModule):
    def __init__(
        self, body: torch.nn.Module, optimizer: OptimizerCallable, eps: float = 0, **kwargs
    ):
        super().__init__()
        self.body, self.eps, self.rest = body, eps, kwargs
        self.optimizer = optimizer(body.parameters())

class Images(ImageDataModule):
    def __init__(self, share: float = 1, **kwargs):
        super().__init__(seed=7, **kwargs)
        self.share = share
"""


def test_own_classes_take_objects_fractions_and_their_parents_settings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "own_classes.py").write_text(OWN)
    body = {"class_path": "torch.nn.Linear", "init_args": {"in_features": 2, "out_features": 3}}
    model = {"init_args": {"body": body, "eps": "8/255"}, "dict_kwargs": {"extra": 1}}
    config = {"model": {"class_path": "own_classes.Mine"} | model, "data": "own_classes.py:Images"}
    (tmp_path / "a.yaml").write_text(yaml.safe_dump(config))
    run = read(
        "-c a.yaml --model.body.out_features 5 --model.optimizer SGD --model.optimizer.lr 0.3 "
        "--data.share 1/2 --data.batch_size 6 "
        "--trainer.callbacks+ LearningRateMonitor"
    )
    assert run.module.body.weight.shape == (5, 2) and run.module.optimizer.defaults["lr"] == 0.3
    assert (run.module.eps, run.module.rest) == (8 / 255, {"extra": 1})
    assert (run.data.share, run.data.batch_size, run.data.seed) == (0.5, 6, 7)
    assert run.settings["model"]["body"]["init_args"]["out_features"] == 5
    assert [type(callback).__name__ for callback in run.trainer.callbacks] == [
        "LearningRateMonitor"
    ]


def test_a_printed_config_gives_the_same_run(tmp_path, capsys):
    assert command("fit", "--config", "classifier", "--model.lr", "1/4", "--print_config") == 0
    (tmp_path / "a.yaml").write_text(capsys.readouterr().out)
    assert read_yaml(tmp_path / "a.yaml")["model"]["init_args"]["lr"] == 0.25
    assert read(f"-c {tmp_path}/a.yaml").settings == read("-c classifier --model.lr 0.25").settings
    assert command("fit", "--model.help", "ClassifierModule") == 0
    assert "Mirror half of the training images" in capsys.readouterr().out


def test_a_fit_has_the_settings_that_the_first_release_keyed_it_by():
    assert (
        fingerprint(read("--config classifier --trainer.accelerator cpu").settings)
        == "bc69351998ef1641"
    )
