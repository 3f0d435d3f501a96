import subprocess
import sys

import pytest

from advjury import configs
from advjury.cli.modules import read_command
from advjury.experiment.config import read_experiment
from advjury.experiment.pipeline import Pipeline
from advjury.support.yaml_files import read_yaml
from tests.helpers import ROOT, command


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
        ("run smoke --set detectors.fusion.members=[{nss:{}}]", "must list names"),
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
        ("fit --config classifier --model.lr x", "In model.lr: Expected a float"),
        ("fit --config classifier --ckpt_path none.ckpt", "no checkpoint at 'none.ckpt'"),
        ("fit --config shallow", "Train the classifier first"),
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
    demo = Pipeline("demo", read_experiment("demo"))
    suites = {evaluation.suite.name: evaluation.suite for evaluation in demo.evaluations}
    assert len(suites["mead"].groups) >= 3 and suites["dss"].protocol == "dss"
    assert len(suites["adaptive"].groups) == 1
    assert {"agree", "dss", "fusion"} <= set(demo.roster.names)


def test_a_sweep_trial_gets_its_settings_and_its_own_folder(smoke_run, monkeypatch):
    sweep = read_yaml(configs.bundled("cluster")["sweep"])
    monkeypatch.setenv("WANDB_SWEEP_ID", "sweep")
    monkeypatch.setenv("WANDB_RUN_ID", "trial7")
    flags = [f"--{name}=64" for name in sweep["parameters"]]
    classifier = f"--data.classifier={{checkpoint: {smoke_run}/classifier/last.ckpt}}"
    run = read_command(sweep["command"][3], [*sweep["command"][4:-1], *flags, classifier])
    assert run.out.parts == ("runs", "shallow", "trial7") and run.logger == "wandb"
    assert run.module.hparams["width"] == run.module.hparams["lr"] == 64
