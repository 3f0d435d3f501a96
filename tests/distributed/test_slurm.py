"""A real SLURM of one node on loopback, such as Debian's `slurm-wlm`."""

import getpass
import os
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from advjury.support import storage
from tests.helpers import ROOT, free_port

PATH = f"{os.environ['PATH']}:/usr/sbin"
PROGRAMS = ("munged", "slurmctld", "slurmd", "srun")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not all(shutil.which(p, path=PATH) for p in PROGRAMS), reason="needs SLURM"),
]

CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={home}/munge.socket
StateSaveLocation={home}
SlurmdSpoolDir={home}/spool
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
KillWait=2
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
NodeName=localhost NodeHostname={host} NodeAddr=127.0.0.1 CPUs=4
PartitionName=all Nodes=localhost Default=YES State=UP
"""


def until(condition, seconds=60):
    end = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < end, "It never happened."
        time.sleep(0.2)


class Cluster:
    def __init__(self, home):
        self.environment = {k: v for k, v in os.environ.items() if not k.startswith("SLURM_")}
        self.environment |= {"SLURM_CONF": f"{home}/slurm.conf", "PATH": f"{home}:{PATH}"}
        self.environment["PYTHONPATH"] = f"{ROOT}:{os.environ.get('PYTHONPATH', '')}"

    def __call__(self, *words, **variables):
        environment = self.environment | {"MASTER_PORT": str(free_port())} | variables
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.run(list(map(str, words)), env=environment, timeout=120, **pipes)

    def jobs(self):
        return self("squeue", "--noheader", "--format=%i").stdout.split()

    def cancel(self):
        for job in filter(str.isdigit, self.jobs()):
            self("scancel", job)
        until(lambda: not self.jobs())


@pytest.fixture(scope="module")
def cluster():
    host = socket.gethostname().partition(".")[0]
    if socket.gethostbyname(host) != "127.0.0.1":
        pytest.skip("SLURM binds to the host's name, which is not 127.0.0.1 here")
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory()))  # short, for the sockets
        home.chmod(0o755)
        ports, user = (free_port(), free_port()), getpass.getuser()
        text = CONFIGURATION.format(home=home, host=host, ports=ports, user=user)
        (home / "slurm.conf").write_text(text)
        (home / "munge.key").touch(0o600)
        (home / "munge.key").write_bytes(os.urandom(128))
        (home / "advjury").touch(0o755)
        (home / "advjury").write_text(f'#!/bin/sh\nexec {sys.executable} -m tests.faults "$@"\n')
        slurm = Cluster(home)

        def start(*words):
            daemon = stack.enter_context(subprocess.Popen(words, env=slurm.environment))
            stack.callback(daemon.terminate)

        files = [f"--{name}-file={home}/munge.{name}" for name in ("key", "pid", "seed")]
        start("munged", "--foreground", f"--socket={home}/munge.socket", *files)
        until((home / "munge.socket").exists)
        start("slurmctld", "-D")
        start("slurmd", "-D", "-N", "localhost")
        until(lambda: slurm("sinfo", "--noheader", "--format=%t").stdout.strip() == "idle")
        yield slurm


@pytest.fixture
def slurm(cluster):
    yield cluster
    cluster.cancel()


def run(out):
    return ["run", "smoke", "--out", str(out), "--set", "trainer.accelerator=cpu"]


def devices(out):
    return int(storage.read_json(out / "run.json")["environment"]["devices"].split()[0])


def submit(slurm, out, **variables):
    """The example, on two tasks without GPUs. Returns the job and a function to read its log."""
    lines = (ROOT / "configs/cluster/slurm.sbatch").read_text().splitlines(keepends=True)
    sizes = ("--nodes", "--ntasks-per-node", "--gres", "--cpus-per-task")
    script, log = out.with_suffix(".sbatch"), out.with_suffix(".log")
    script.write_text("".join(line for line in lines if not any(size in line for size in sizes)))
    log.touch()
    words = run(out)[1:]
    done = slurm("sbatch", "--parsable", "-n2", f"--output={log}", script, *words, **variables)
    assert done.returncode == 0, done.stdout
    return done.stdout.strip(), log.read_text


def warn(slurm, job):
    """Bring the time limit so near that SLURM sends its warning."""
    assert slurm("scontrol", "update", f"JobId={job}", "TimeLimit=5").returncode == 0


def requeued(slurm, job):
    state = slurm("scontrol", "show", "job", job).stdout
    return "Restarts=1" in state and "JobState=PENDING" in state


def test_salloc_runs_srun_on_all_tasks_and_a_plain_command_alone(slurm, tmp_path):
    alone, both = (shlex.join(["advjury", *run(tmp_path / name)]) for name in ("alone", "both"))
    done = slurm("salloc", "-n2", "-J", "interactive", "bash", "-c", f"{alone} && srun {both}")
    assert done.returncode == 0, done.stdout
    assert (devices(tmp_path / "alone"), devices(tmp_path / "both")) == (1, 2)
    assert done.stdout.count("Results:") == 2


@pytest.mark.parametrize(
    ("flag", "fault"), [("-K0", "raises_and_sticks"), ("--kill-on-bad-exit", "raises")]
)
def test_a_failing_rank_ends_srun(slurm, tmp_path, flag, fault):
    done = slurm("srun", "-n2", flag, "advjury", *run(tmp_path), FAULT=fault)
    assert done.returncode != 0 and "ZeroDivisionError: a bug" in done.stdout
    assert time.time() - (tmp_path / "fault").stat().st_mtime < 60


def test_the_example_saves_at_the_warning_and_is_requeued(slurm, tmp_path):
    out = tmp_path / "run"
    job, log = submit(slurm, out, FAULT="awaits_signal")
    until((out / "fault").exists)
    warn(slurm, job)
    until(lambda: requeued(slurm, job), 90)
    assert "Stopped by SIGUSR1. Progress is saved" in log()
    assert (out / "classifier/last.ckpt").exists()


def test_a_batch_that_outlasts_the_warning_is_requeued(slurm, tmp_path):
    job, log = submit(slurm, tmp_path / "run", FAULT="hangs", SECONDS_TO_SAVE="2")
    until((tmp_path / "run/fault").exists)
    slurm("scancel", "--batch", "--signal=USR1", job)
    until(lambda: requeued(slurm, job))
    assert "Stopping after the current batch" in log() and "Progress is saved" not in log()
