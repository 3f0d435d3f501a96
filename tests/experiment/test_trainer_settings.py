"""The `trainer` section in `run` and `fit`, training for longer, and `advjury.run`'s arguments."""

import json
import threading

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, WandbLogger
from lightning.pytorch.plugins import TorchSyncBatchNorm
from lightning.pytorch.strategies import DDPStrategy
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import advjury
from advjury.cli.module_arguments import read_command
from advjury.errors import InputError
from advjury.experiment import hardware
from advjury.experiment.config.layers import read_experiment
from advjury.experiment.config.trainer import read_trainer
from advjury.experiment.repeats import repeated
from tests.helpers import command, forked, read_csv, smoke

SMALL = ["suites.mead.only=[l2-2]", "suites.dss=false", "detectors.dss=false"]
FIT = ["fit", "--config", "classifier", "--trainer.accelerator", "cpu"]
FIT += ["--trainer.limit_train_batches=2", "--trainer.limit_val_batches=1"]


class Witness(Callback):
    """Leaves what it saw in the stage's folder."""

    def __init__(self, label: str = ""):
        self.label, self.batches = label, 0

    def on_train_batch_end(self, trainer, *arguments):
        self.batches += 1

    def on_train_end(self, trainer, module):
        seen = vars(self) | {"steps": trainer.global_step, "clip": trainer.gradient_clip_val}
        seen["unused"] = getattr(trainer.strategy.model, "find_unused_parameters", None)
        if trainer.is_global_zero:
            with open(f"{trainer.default_root_dir}/seen.json", "w") as file:  # noqa: PTH123
                json.dump({k: v for k, v in seen.items() if not callable(v)}, file)


def seen(folder):
    return json.loads((folder / "seen.json").read_text())


@pytest.mark.filterwarnings("ignore:.*val/accuracy")
def test_objects_reach_each_training_stage_afresh(tmp_path):
    out, logger = tmp_path / "run", CSVLogger(tmp_path, "own", version=0)
    best = ModelCheckpoint(tmp_path / "best", monitor="val/accuracy", mode="max")
    trainer = {
        "accelerator": "cpu",
        "accumulate_grad_batches": 2,
        "gradient_clip_val": 0.5,
        "callbacks": [Witness(), EarlyStopping("val/accuracy", mode="max"), best],
        "logger": logger,
    }
    advjury.run("smoke", out=out, trainer=trainer, set=SMALL)

    shared = {"label": "", "clip": 0.5, "unused": None}
    assert seen(out / "classifier") == shared | {"batches": 40, "steps": 20}
    assert seen(out / "shallow") == shared | {"batches": 9, "steps": 6}
    assert {path.parent.name for path in tmp_path.glob("best/*/*.ckpt")} == {"classifier"}
    names = read_csv(tmp_path / "own/version_0/metrics.csv")[0].keys()
    assert {"classifier/val/accuracy", "evaluation/mead/l2-2/agree/auroc"} <= names
    assert "shallow/val/training/agree/auroc" in names


def test_class_paths_and_a_strategy_on_two_processes(tmp_path):
    witness = "{class_path: tests.experiment.test_trainer_settings.Witness, init_args: {label: a}}"
    logger = f"{{class_path: CSVLogger, init_args: {{save_dir: {tmp_path}}}}}"
    changes = ["trainer.strategy=ddp_find_unused_parameters_true", f"trainer.logger={logger}"]
    arguments = smoke(tmp_path / "run", *SMALL, *changes, f"trainer.callbacks=[{witness}]")
    for ended in forked(arguments, tmp_path, ranks=2):
        assert ended.code == 0, ended.output
    for stage in ("classifier", "shallow"):
        assert seen(tmp_path / "run" / stage).items() >= {"label": "a", "unused": True}.items()
    (log,) = tmp_path.glob("lightning_logs/*/metrics.csv")
    assert "classifier/train/loss" in read_csv(log)[0]


def test_fit_takes_a_strategy_object(tmp_path):
    strategy = "{class_path: DDPStrategy, init_args: {find_unused_parameters: true}}"
    arguments = [*FIT, "--out", tmp_path / "run", "--trainer.max_epochs=1"]
    arguments += ["--trainer.strategy", strategy, "--trainer.callbacks", f"{__name__}.Witness"]
    for ended in forked(arguments, tmp_path, ranks=2):
        assert ended.code == 0, ended.output
    assert seen(tmp_path / "run/fit")["unused"] is True


def test_the_recipe_holds_only_what_changes_the_weights():
    def recipe(**section):
        return read_trainer({"accelerator": "cpu"} | section).recipe

    assert recipe() == recipe(accumulate_grad_batches=1, sync_batchnorm=True) == {}
    assert recipe(devices=2, strategy=DDPStrategy(), callbacks=[LearningRateMonitor()]) == {}
    assert recipe(gradient_clip_val="1e-3", log_every_n_steps=1) == {"gradient_clip_val": 0.001}
    written = {"class_path": f"{__name__}.Witness", "init_args": {"label": "a"}}
    assert recipe(callbacks=[written]) == recipe(callbacks=Witness("a"))
    assert recipe(callbacks=Witness("a")) != recipe(callbacks=Witness("b"))


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"max_epochs": 3}, "classifier.epochs=3"),
        ({"profiler": "simple"}, "advjury fit"),
        ({"gradient_clip": 1}, "Did you mean 'gradient_clip_val'"),
        ({"gradient_clip_val": "much"}, "gradient_clip_val"),
        ({"gradient_clip_algorithm": "median"}, "median"),
        ({"accumulate_grad_batches": 0}, "at least 1"),
        ({"strategy": "fsdp"}, "must be one of ddp"),
        ({"strategy": DDPStrategy(start_method="spawn")}, "neither spawns"),
        ({"devices": 2, "sync_batchnorm": True}, "GPUs only"),
        ({"callbacks": ["TQDMProgressBar"]}, "own progress bar"),
        ({"callbacks": [{"class_path": "nowhere.Callback"}]}, "Cannot import"),
        ({"callbacks": [{"class_path": "Timer", "init_args": {"duraton": 1}}]}, "'duration'"),
        ({"callbacks": [Witness(threading.Lock())]}, "gets a copy"),
        ({"callbacks": [3]}, "cannot hold 3"),
        ({"logger": "CSVLogger"}, "required: save_dir"),
        ({"logger": "wandb"}, "--logger wandb"),
        ({"logger": WandbLogger(offline=True)}, "Leave out either"),
    ],
)
def test_a_run_refuses_before_any_work(section, message, tmp_path):
    section = {"accelerator": "cpu"} | section
    with pytest.raises(InputError, match=message):
        advjury.run("smoke", out=tmp_path / "run", logger="wandb", trainer=section)
    assert not (tmp_path / "run").exists()


def test_clipping_is_refused_for_manual_optimisation(tmp_path):
    single = read_command("fit", [*FIT[1:], f"--out={tmp_path}", "--trainer.gradient_clip_val=1"])
    single.module.automatic_optimization = False
    with pytest.raises(InputError, match="uses manual optimisation"):
        single.run("fit")


class Syncing(Callback):
    """Swaps the layers back and forth as DDP does with `sync_batchnorm`, which needs GPUs."""

    def on_train_end(self, trainer, module):
        TorchSyncBatchNorm().revert(TorchSyncBatchNorm().apply(module))
        first = next(layer for layer in module.modules() if hasattr(layer, "running_mean"))
        first.running_mean = torch.full_like(first.running_mean, 7)


def test_synced_layers_get_their_class_back(tmp_path):
    flags = ["--model.architecture=resnet20", "--data.batch_size=4", "--trainer.max_epochs=1"]
    flags += [f"--out={tmp_path}", f"--trainer.callbacks={__name__}.Syncing"]
    single = read_command("fit", [*FIT[1:], *flags])
    single.module.build(single.data.splits.shape, single.data.splits.classes)  # as a run does
    single.run("fit")
    layers = [layer for layer in single.module.modules() if hasattr(layer, "running_mean")]
    assert {type(layer) for layer in layers} == {torch.nn.BatchNorm2d}
    assert layers[0].running_mean.eq(7).all()


def test_training_for_longer_keeps_the_earlier_metrics(tmp_path, monkeypatch):
    def accuracies(out):
        rows = read_csv(out / "fit/metrics.csv")
        return {int(r["step"]): r["val/accuracy"] for r in rows if r["val/accuracy"]}

    out, branch = tmp_path / "run", tmp_path / "branch"
    fit, start = [*FIT, "--logger", "tensorboard"], ["--ckpt_path", out / "fit/last.ckpt"]
    assert command(*fit, "--out", out, "--trainer.max_epochs=2") == 0
    earlier = accuracies(out)
    for folder in (branch, out):
        if folder == out:  # it is stopped just after the checkpoint's folder was superseded
            with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
                patch.setattr("advjury.experiment.stage_record.Stage.save", lambda stage: 1 / 0)
                command(*fit, "--out", out, "--trainer.max_epochs=3", *start)
            assert not (out / "fit/last.ckpt").exists()
        assert command(*fit, "--out", folder, "--trainer.max_epochs=3", *start) == 0
        assert list(accuracies(folder)) == [1, 3, 5]
        assert accuracies(folder).items() >= earlier.items()
    events = EventAccumulator(str(out / "fit/tensorboard")).Reload()
    assert [event.step for event in events.Scalars("val/accuracy")] == [1, 3, 5]


def test_python_takes_what_the_command_line_takes(tmp_path, monkeypatch):
    monkeypatch.setattr("advjury.experiment.api.run_experiment", lambda setup, *_: setup.config)
    flags = {"overlay": "bf16", "set": "classifier.epochs=7", "data_dir": tmp_path, "devices": 2}
    plan = advjury.run("smoke", classifier={"epochs": 1}, trainer={"accelerator": "cpu"}, **flags)
    assert (plan.trainer.hardware.precision, plan.trainer.hardware.devices) == ("bf16-mixed", 2)
    assert plan.classifier.length.epochs == 7
    assert str(plan.data.data_dir) == str(tmp_path)


def test_a_repeat_can_vary_the_recipe():
    repeats = repeated(read_experiment("smoke", (), ["repeat.trainer.gradient_clip_val=[1, 2]"]))
    assert [read_trainer(repeat["trainer"]).recipe for repeat in repeats.values()] == [
        {"gradient_clip_val": 1},
        {"gradient_clip_val": 2},
    ]


def test_a_changed_recipe_trains_again(smoke_copy, capsys):
    assert command(*smoke(smoke_copy, "trainer.gradient_clip_val=0.5")) == 0
    assert (
        "classifier: redoing, because trainer.gradient_clip_val changed" in capsys.readouterr().out
    )


@pytest.mark.parametrize(("in_hardware", "expected"), [(True, "bf16-mixed"), (False, "32-true")])
def test_auto_precision_is_bfloat16_only_where_that_is_fast(in_hardware, expected, monkeypatch):
    monkeypatch.setattr(hardware, "has_bfloat16_instructions", lambda: in_hardware)
    assert hardware.Hardware("cpu", precision="auto").resolved().precision == expected
