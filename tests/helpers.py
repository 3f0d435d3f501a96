"""Running the command line in this process or in real ones, and reading what it leaves."""

import csv
import itertools
import multiprocessing
import os
import socket
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from advjury.cli import main
from advjury.data.load_data import load_data
from advjury.data.load_model import ModelConfig, load_model
from advjury.experiment.config.layers import read_experiment
from advjury.experiment.config.read import read_config
from advjury.experiment.prepare import prepare
from advjury.support.storage import read_tensors

ROOT = Path(__file__).parents[1]
ADVJURY = [sys.executable, "-m", "advjury"]

# Real processes, forked from one that has already paid for the imports.
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    [
        "advjury.experiment.api",
        "advjury.cli.module_arguments",
        "sklearn.linear_model",
        "torch._dynamo",
        "tests.helpers",
    ]
)


def smoke(out, *changes):
    return ["run", "smoke", "--out", out, "--set", "trainer.accelerator=cpu", *changes]


def prepared(name, *assignments):
    """The `Setup` of a bundled experiment."""
    return prepare(read_config(name, read_experiment(name, (), assignments)))


def load_both(data, *arguments, **settings):
    """The model that these settings name, and the splits of `data` for it."""
    model = load_model(ModelConfig(*arguments, **settings), data.sources)
    return model, load_data(data, data.sources, model)


def command(*arguments):
    """Run in this process; return the exit code."""
    try:
        main([str(argument) for argument in arguments])
    except SystemExit as stop:
        return stop.code
    return 0


@dataclass
class Ended:
    code: int
    output: str


def forked(arguments, logs, ranks=1, before=None, nodes=1):
    """Run in `ranks` processes, started as srun would. Each calls `before(rank)` first."""
    port, processes = free_port(), []
    for rank in range(ranks):
        per_node = ranks // nodes
        slurm = {
            "SLURM_JOB_NAME": "test",
            "SLURM_NTASKS": ranks,
            "SLURM_NNODES": nodes,
            "SLURM_NTASKS_PER_NODE": per_node,
            "SLURM_PROCID": rank,
            "SLURM_LOCALID": rank % per_node,
            "SLURM_NODEID": rank // per_node,
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": port,
        }
        log = Path(logs) / f"rank{rank}.log"
        task = (list(map(str, arguments)), slurm if ranks > 1 else {}, log, before, rank)
        processes.append((_FORKS.Process(target=_child, args=task), log))
        processes[-1][0].start()
    try:
        for process, log in processes:
            process.join(240)
            assert process.exitcode is not None, f"It hangs:\n{log.read_text()}"
    finally:
        for process, _ in processes:
            process.kill()
    return [Ended(process.exitcode, log.read_text()) for process, log in processes]


def _child(arguments, environment, log, before, rank):
    os.environ.update({name: str(value) for name, value in environment.items()})
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    if before:
        before(rank)
    if arguments:
        main(arguments)


def signal_at(owner, method, call, number):
    """A replacement for `owner.method` that signals this process just before its `call`th call."""
    original, calls = getattr(owner, method), itertools.count(1)

    def replacement(*args, **kwargs):
        if next(calls) == call:
            os.kill(os.getpid(), number)
        return original(*args, **kwargs)

    return replacement


@dataclass
class Signal:
    """A `before` for `forked`: `signal_at` on one rank."""

    owner: object
    method: str
    call: int
    number: int
    rank: int = 0

    def __call__(self, rank):
        if rank == self.rank:
            owner = os if self.owner == "os" else self.owner
            setattr(owner, self.method, signal_at(owner, self.method, self.call, self.number))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def read_csv(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def assert_same_run(first, second):
    """Bit-identical weights and results."""
    stages = sorted(path.parent.name for path in first.glob("*/weights.safetensors"))
    assert stages
    for stage in stages:
        weights = [read_tensors(run / stage / "weights.safetensors")[0] for run in (first, second)]
        torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert (first / "results.csv").read_text() == (second / "results.csv").read_text()


def write_shapes(path, count=160, channels=3, size=(12, 14), classes=3, seed=0):
    """An easy data set: each class has a brighter band in its own place."""
    random = np.random.default_rng(seed)
    labels = np.arange(count) % classes
    images = random.integers(60, 120, (count, *size, channels), dtype=np.uint8)
    band = np.arange(size[0]) * classes // size[0] == labels[:, None]
    images[band] += 40
    np.savez(path, images=images, labels=labels)
    return str(path)
