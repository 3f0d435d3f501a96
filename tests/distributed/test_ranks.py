"""Real processes over gloo."""

import os
import re
import shutil
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch import Trainer
from torch import distributed

from advjury import configs
from advjury.datamodules import Data
from advjury.distributed import ranks
from advjury.errors import InputError
from advjury.experiment import hardware, launchers
from advjury.experiment.config.layers import read_experiment
from advjury.experiment.hardware import Hardware
from advjury.experiment.idling import Idling
from advjury.lightning_modules.base import Module
from advjury.lightning_modules.evaluation import EvaluationModule
from advjury.support import storage
from advjury.tables import ScoreTable
from tests import faults
from tests.helpers import (
    ADVJURY,
    ROOT,
    Signal,
    assert_same_run,
    command,
    forked,
    free_port,
    read_csv,
    smoke,
)


def only_weights(run):
    for path in run.iterdir():
        if path.is_dir() and path.name not in ("classifier", "shallow", "inpainter"):
            shutil.rmtree(path)
    (run / "results.csv").unlink()
    return run


def others_write_only_attacks(rank):
    def checked(source, target, replace=os.replace):
        assert "attacks" in Path(target).parts, target
        print("rank 1 cached an attack", flush=True)
        replace(source, target)

    if rank:
        os.replace, os.rename = checked, None


def test_two_devices_stop_resume_and_give_the_same_results(smoke_run, smoke_copy):
    # 50 test images make three batches, of 20, 20 and 10.
    arguments = [*ADVJURY, *map(str, smoke(only_weights(smoke_copy))), "--devices", "2"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(arguments, **pipes) as first:
        assert any("features/fit" in line for line in first.stdout)
        first.terminate()
        output, _ = first.communicate(timeout=240)
    assert (first.returncode, output.count("run the same command again")) == (143, 1), output
    done = subprocess.run(arguments, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Results:") == 1
    assert storage.read_json(smoke_copy / "run.json")["environment"]["devices"].startswith("2 ×")
    assert_same_run(smoke_copy, smoke_run)


def test_two_torchrun_nodes_train_and_evaluate(tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    work = ["-m", "advjury", *map(str, smoke(tmp_path / "two"))]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    nodes = [subprocess.Popen([*launcher, f"--node-rank={n}", *work], **pipes) for n in range(2)]
    try:
        for node in nodes:
            output, _ = node.communicate(timeout=240)
            assert node.returncode == 0, output
    finally:
        for node in nodes:
            node.terminate()
    assert storage.read_json(tmp_path / "two/run.json")["environment"]["devices"].startswith("2 ×")
    one = only_weights(shutil.copytree(tmp_path / "two", tmp_path / "one"))
    assert command(*smoke(one)) == 0
    assert_same_run(one, tmp_path / "two")


def test_idle_ranks_and_failed_attacks(smoke_copy, tmp_path):
    """One suite is a single batch. In the other, no attack succeeds on the second rank's."""
    known = ScoreTable.load(smoke_copy / "scores/mead/l2-2/scores.safetensors")
    ids = Data(**read_experiment("smoke")["data"])["test"].ids
    size = next(place for place in range(20, 50) if known.correct[known.ids == ids[place]])
    changes = [
        f"batch_size={size}",
        "suites.dss.images=7",
        f"suites.mead={{images: {size + 1}, groups: {{none: {{attack: fgsm, eps: 0}}}}}}",
        "detectors=[agree,dss,mahalanobis,fusion,agree-all]",
        "detectors.dss.loops=1",
        "cache_attacks=true",
    ]
    two = shutil.copytree(only_weights(smoke_copy), tmp_path / "two")
    assert command(*smoke(smoke_copy, *changes)) == 0
    for ended in forked(smoke(two, *changes), tmp_path, 2, others_write_only_attacks):
        assert ended.code == 0, ended.output
    assert "rank 1 cached an attack" in ended.output
    assert_same_run(two, smoke_copy)
    table = ScoreTable.load(two / "scores/mead/none/scores.safetensors")
    last = table.ids == ids[size]
    assert table.fooled.any() and last.any() and not table.fooled[last].any()
    cached = ({path.name for path in run.glob("attacks/*/*")} for run in (two, smoke_copy))
    assert next(cached) == next(cached) != set()


def announce_batches(rank):
    def announced(self, batch, batch_idx, step=EvaluationModule.test_step):
        stage = Path(self.trainer.default_root_dir)
        print(f"\nbatch of {stage} from image {int(batch.ids[0])}", flush=True)
        return step(self, batch, batch_idx)

    EvaluationModule.test_step = announced


def test_no_batch_is_scored_by_two_ranks(smoke_run, smoke_copy, tmp_path):
    ends = forked(smoke(only_weights(smoke_copy)), tmp_path, 2, announce_batches)
    assert [ended.code for ended in ends] == [0, 0], ends
    first, second = (set(re.findall("^batch of .*", end.output, re.MULTILINE)) for end in ends)
    assert len(first) > len(second) > 0 and first.isdisjoint(second)
    assert_same_run(smoke_copy, smoke_run)


def test_a_signal_to_an_idle_rank_stops_both(smoke_copy, tmp_path):
    arguments = smoke(only_weights(smoke_copy), "batch_size=1000")
    ends = forked(arguments, tmp_path, 2, Signal(Idling, "on_test_start", 1, signal.SIGTERM, 1))
    assert [ended.code for ended in ends] == [143, 143], ends


def agree_as_beside_nccl(port, rank):
    store = distributed.TCPStore("127.0.0.1", port, 3, is_master=rank == 0)
    distributed.init_process_group("gloo", store=store, rank=rank, world_size=3)
    distributed.get_backend = lambda: "nccl"
    distributed.new_group = distributed.all_reduce = None  # no route but the store's
    keys = []
    for turn in range(40):
        time.sleep(0.01 * (turn % 7 == rank))  # so that each rank is sometimes the last
        assert ranks.largest(turn % 3 == rank, turn * rank, -rank) == [1, turn * 2, 0]
        keys.append(store.num_keys())
    distributed.barrier()
    assert max(keys) - min(keys) <= 6


def test_ranks_beside_nccl_agree_through_the_store_and_leave_no_keys(tmp_path):
    ends = forked([], tmp_path, 3, partial(agree_as_beside_nccl, free_port()))
    assert [ended.code for ended in ends] == [0, 0, 0], ends


def test_a_signal_to_one_rank_stops_both_and_loses_nothing(tmp_path):
    for ended in forked(smoke(tmp_path / "whole"), tmp_path, 2, others_write_only_attacks):
        assert ended.code == 0, ended.output
    stops = [
        Signal(Module, "on_train_batch_start", 27, signal.SIGTERM, rank=1),
        Signal(Module, "on_train_batch_start", 17, signal.SIGINT, rank=0),
        Signal(EvaluationModule, "test_step", 6, signal.SIGUSR1, rank=1),
    ]
    for stop in stops:
        ends = forked(smoke(tmp_path / "cut"), tmp_path, 2, stop)
        assert [ended.code for ended in ends] == [128 + stop.number] * 2, ends
        assert "run the same command again" in ends[0].output
    assert [ended.code for ended in forked(smoke(tmp_path / "cut"), tmp_path, 2, nodes=2)] == [0, 0]
    assert_same_run(tmp_path / "cut", tmp_path / "whole")


def test_a_killed_rank_does_not_leave_the_other_waiting(tmp_path):
    kill = Signal(Module, "on_train_batch_start", 3, signal.SIGKILL, rank=1)
    root, _ = forked(smoke(tmp_path / "run"), tmp_path, 2, kill)
    assert root.code == 1 and "another process of this run has ended" in root.output


def fail_on_rank_one(rank):
    def refuse(*arguments):
        raise InputError("Cannot read 'one.png'.")

    if rank:
        Module.on_train_batch_start = refuse


def test_an_error_on_another_rank_is_shown(tmp_path):
    root, other = forked(smoke(tmp_path / "run"), tmp_path, 2, fail_on_rank_one)
    assert (root.code, other.code) == (1, 2) and "one.png" in other.output


@pytest.mark.parametrize(
    ("fault", "survivor", "message"),
    [
        (faults.raises, 0, "ZeroDivisionError: a bug"),
        (faults.raises_and_sticks, 1, "ZeroDivisionError: a bug"),
        (faults.other_is_killed, 0, "rank 1 does not answer"),
        (faults.root_is_killed, 1, "rank 0 has ended"),
    ],
)
def test_a_failure_ends_a_rank_that_cannot_notice_it(tmp_path, fault, survivor, message):
    ends = forked(smoke(tmp_path / "run"), tmp_path, 2, partial(faults.hurried, fault, tmp_path))
    assert ends[survivor].code == 1 and message in ends[survivor].output
    assert time.time() - (tmp_path / "fault").stat().st_mtime < 30


def fail_before_joining(failing, rank):
    def refuse(self):
        raise InputError("No data on this node.")

    faults.hurried(None, None, rank)
    if rank == failing:
        time.sleep(rank)  # the store is rank zero's
        Hardware.launch = refuse


@pytest.mark.parametrize("failing", [0, 1])
def test_a_rank_that_fails_before_it_joins_ends_the_others(tmp_path, failing):
    ends = forked(smoke(tmp_path / "run"), tmp_path, 2, partial(fail_before_joining, failing))
    assert (ends[failing].code, ends[1 - failing].code) == (2, 1), ends
    assert all("No data on this node." in ended.output for ended in ends), ends


@pytest.mark.slow
@pytest.mark.parametrize("torchrun", [False, True])
def test_a_failure_ends_our_launcher_and_torchrun_within_a_minute(tmp_path, torchrun):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}"]
    work = ["-m", "tests.faults", *map(str, smoke(tmp_path)), "--devices=2"]
    done = subprocess.run(
        [sys.executable, *launcher * torchrun, *work],
        env=os.environ | {"FAULT": "raises"},
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=180,
    )
    assert done.returncode != 0 and "ZeroDivisionError: a bug" in done.stderr
    assert time.time() - (tmp_path / "fault").stat().st_mtime < 60


@pytest.fixture
def srun(monkeypatch):
    """Sets the variables of `srun -n4`, with changes."""

    def enter(**changes):
        usual = {"SUBMIT_DIR": ".", "STEP_ID": 0, "NTASKS": 4, "NODEID": 0, "PROCID": 0}
        for name, value in (usual | changes).items():
            monkeypatch.setenv(f"SLURM_{name}", str(value))

    return enter


@pytest.mark.parametrize(
    ("variables", "started"),
    [
        ({"JOB_NAME": "interactive"}, (4, 1)),  # srun within salloc
        ({"STEP_ID": 0xFFFFFFFA}, None),  # salloc's shell, where it runs on a node
        ({"PTY_PORT": 1}, None),
        ({"NNODES": 4, "STEP_NUM_NODES": 2, "STEP_TASKS_PER_NODE": "2(x2)"}, (2, 2)),
        ({"STEP_NUM_NODES": 2, "STEP_TASKS_PER_NODE": "3,1"}, (4, 1)),
    ],
)
def test_the_tasks_are_those_of_the_step(srun, variables, started):
    srun(**variables)
    assert launchers.started() == started


def show_gpus(count, change=setattr):
    change(torch.cuda, "device_count", lambda: count)
    change(torch.cuda, "is_available", lambda: True)
    change(hardware, "failure_of", lambda device: "")


@pytest.mark.parametrize(("visible", "index"), [(1, 0), (4, 3)])
def test_a_task_takes_the_gpu_that_it_sees(srun, monkeypatch, visible, index):
    srun(PROCID=3, LOCALID=3)
    show_gpus(visible, monkeypatch.setattr)
    monkeypatch.setattr(
        "lightning.fabric.utilities.rank_zero.rank_zero_only.rank", 0
    )  # restores it
    chosen = Hardware().resolved()
    trainer = Trainer(**chosen.trainer_arguments(), logger=False)
    placement = chosen._placement(hardware._FabricGpus)
    fabric = hardware.fabric.Fabric(**placement, plugins=[launchers.cluster()])
    assert trainer.strategy.root_device == fabric.device == torch.device("cuda", index)
    assert trainer.strategy.distributed_sampler_kwargs == {"num_replicas": 4, "rank": 3}


def meet_on_gpus(names, rank):
    show_gpus(1)
    torch.cuda.get_device_properties = lambda index: SimpleNamespace(uuid=names[rank])
    hardware.fabric.Fabric.launch = lambda self: (time.sleep(2), os._exit(0))
    Hardware().resolved().launch()


@pytest.mark.parametrize(("names", "refused"), [("ab", False), ("aa", True)])
def test_tasks_that_share_a_gpu_are_refused(tmp_path, names, refused):
    ends = forked([], tmp_path, 2, partial(meet_on_gpus, names))
    assert any(ended.code for ended in ends) == refused, ends
    assert any("given the same GPU" in ended.output for ended in ends) == refused
    assert any("--gres=gpu:N" in ended.output for ended in ends) == refused


def test_a_batch_script_without_srun_runs_alone(monkeypatch):
    for name, value in {"NTASKS": "4", "JOB_NAME": "job", "SUBMIT_DIR": "."}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert Hardware("cpu").resolved().devices == 1
    monkeypatch.setenv("SLURM_STEP_ID", "0")
    assert Hardware("cpu").resolved().devices == 4


def test_settings_that_contradict_the_launcher_are_refused(tmp_path):
    for ended in forked([*smoke(tmp_path / "run"), "--devices", 3], tmp_path, 2):
        assert ended.code == 2 and "The launcher started 2 processes" in ended.output


@pytest.mark.parametrize(("status", "requeued"), [(138, True), (0, False), (2, False)])
def test_the_sbatch_example_requeues_only_at_the_time_limit(tmp_path, status, requeued):
    for name, body in {"srun": f"exit {status}", "scontrol": 'echo "scontrol $*"'}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    script = configs.bundled("cluster")["sweep"].with_name("slurm.sbatch")
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "7"}
    done = subprocess.run(["bash", script, "demo"], env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (status, "scontrol requeue 7\n" * requeued)


@pytest.mark.parametrize(
    ("reaction", "requeued"), [("exit 138", True), ("exit 0", False), ("", True)]
)
def test_the_sbatch_example_requeues_what_the_warning_cuts_short(tmp_path, reaction, requeued):
    step = f"trap '{reaction}' USR1; sleep 0.5; kill -USR1 $PPID; for _ in $(seq 40); do sleep 0.1; done"
    for name, body in {"srun": step, "scontrol": 'echo "scontrol $*"'}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "7"}
    script = ["bash", ROOT / "configs/cluster/slurm.sbatch"]
    output = subprocess.run(script, env=environment | {"SECONDS_TO_SAVE": "2"}, capture_output=True)
    assert output.stdout == b"scontrol requeue 7\n" * requeued


@pytest.mark.gpu
@pytest.mark.parametrize("overlays", [["gpu"], ["gpu", "bf16"], ["multi-gpu"]])
def test_on_cuda(tmp_path, overlays):
    arguments = ["run", "smoke", "--out", tmp_path, *(f"--overlay={name}" for name in overlays)]
    if torch.cuda.device_count() == 1:  # in this process, which alone has a simulated GPU
        assert command(*arguments) == 0
    else:
        subprocess.run([*ADVJURY, *arguments], check=True, timeout=600)
    devices = storage.read_json(tmp_path / "run.json")["environment"]["devices"]
    assert torch.cuda.get_device_name(0) in devices
    rows = [row for row in read_csv(tmp_path / "results.csv") if row["detector"] == "dss"]
    assert min(float(row["auroc"]) for row in rows) > 0.8
