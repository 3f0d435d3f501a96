"""Starting the processes of a run, and telling each stage's Trainer about them."""

import ctypes
import os
import platform
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from importlib.metadata import version
from typing import Any, Literal

import torch
from lightning.fabric import Fabric
from lightning.fabric.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)
from lightning.fabric.strategies import DDPStrategy

from advjury.callbacks import AtomicCheckpointIO
from advjury.errors import require
from advjury.evaluation.results import counted
from advjury.support import ranks
from advjury.support.arithmetic import arithmetic
from advjury.support.interrupts import PARENT_PID


@dataclass(frozen=True)
class Hardware:
    """The `trainer` section.

    Args:
        accelerator: `auto` takes CUDA if there is any, else the CPU.
        devices: On each node; -1 is all GPUs. By default one, or as many as torchrun or SLURM started.
        num_nodes: By default one, or as many as torchrun or SLURM started.
        precision: Of training. That of attacks is the classifier's `precision`.
    """

    accelerator: Literal["auto", "cpu", "gpu", "cuda"] = "auto"
    devices: int | None = None
    num_nodes: int | None = None
    precision: Literal["32-true", "32", "bf16-mixed", "16-mixed"] = "32-true"

    def resolved(self) -> "Hardware":
        """With every setting decided, and checked against what is there."""
        gpus = torch.cuda.device_count()
        cuda = self.accelerator in ("gpu", "cuda") or (self.accelerator == "auto" and gpus > 0)
        require(gpus or not cuda, "No CUDA GPU was found. Set trainer.accelerator to cpu.")
        started = _started()
        devices, nodes = started or (1, 1)
        asked = self.devices
        if asked == -1:
            asked = devices if started or not cuda else gpus
        asked = devices if asked is None else asked
        require(asked >= 1, f"devices must be at least 1, or -1 for all GPUs, not {asked}.")
        require(
            not started or (asked, self.num_nodes or nodes) == started,
            f"The launcher started {devices} processes on each of {nodes} nodes, but the settings ask "
            f"for {asked} on {self.num_nodes or nodes}. Make them agree, or leave the settings out.",
        )
        require(
            (self.num_nodes or 1) == 1 or started or "NODE_RANK" in os.environ,
            "Several nodes need a launcher. Start the command with torchrun or srun.",
        )
        require(
            not cuda or asked <= gpus, f"{asked} devices were asked for, but {gpus} GPUs found."
        )
        precision = "32-true" if self.precision == "32" else self.precision
        accelerator: Any = "cuda" if cuda else "cpu"
        nodes = self.num_nodes or nodes
        return replace(
            self, accelerator=accelerator, devices=asked, num_nodes=nodes, precision=precision
        )

    def launch(self) -> None:
        """Join the other processes, and start them first if no launcher has."""
        if self._distributed:
            _follow_parent()
            placement = self._placement()
            placement["strategy"] = DDPStrategy(timeout=ranks.PATIENCE)
            Fabric(**placement, plugins=[_cluster()]).launch()
            assert ranks.world_size() == (self.devices or 1) * (self.num_nodes or 1)

    @contextmanager
    def tuned(self) -> Iterator[None]:
        """The process-wide settings of a run, which end with it."""
        gpus = [self.device] if self.accelerator == "cuda" else []
        memory = nullcontext() if gpus else _keeping_freed_memory()
        with memory, arithmetic(self.device, tf32=None), torch.random.fork_rng(gpus):
            yield

    def trainer_arguments(self) -> dict[str, Any]:
        """What every Trainer of the run is given."""
        plugins = [_cluster(), AtomicCheckpointIO()]
        return self._placement() | {"precision": self.precision, "plugins": plugins}

    @property
    def device(self) -> torch.device:
        """This rank's, once it is launched."""
        if self.accelerator != "cuda":
            return torch.device("cpu")
        return torch.device("cuda", torch.cuda.current_device() if self._distributed else 0)

    def describe(self) -> dict[str, str]:
        """Versions and hardware, for the report."""
        cpu = f"{platform.machine()} CPU, {counted(torch.get_num_threads(), 'thread')}"
        name = torch.cuda.get_device_name(0) if self.accelerator == "cuda" else cpu
        versions = {package: version(package) for package in ("advjury", "torch", "lightning")}
        return {
            "devices": f"{ranks.world_size()} × {name}",
            "python": platform.python_version(),
        } | versions

    @property
    def _distributed(self) -> bool:
        return (self.devices or 1) * (self.num_nodes or 1) > 1

    def _placement(self) -> dict[str, Any]:
        strategy = "ddp" if self._distributed else "auto"
        names = ("accelerator", "devices", "num_nodes")
        return {name: getattr(self, name) for name in names} | {"strategy": strategy}


def _started() -> tuple[int, int] | None:
    """The processes on each node, and the nodes, that torchrun or srun has started."""
    if TorchElasticEnvironment.detect():
        devices = int(os.environ["LOCAL_WORLD_SIZE"])
        return devices, int(os.environ["WORLD_SIZE"]) // devices
    # A job with a single task starts its own processes, as it would outside SLURM.
    # So does a batch script's own shell, which has the job's variables but is no step of srun.
    script = "SLURM_SUBMIT_DIR" in os.environ and "SLURM_STEP_ID" not in os.environ
    if SLURMEnvironment.detect() and not script and int(os.environ["SLURM_NTASKS"]) > 1:
        nodes = int(os.environ.get("SLURM_NNODES", 1))
        return int(os.environ["SLURM_NTASKS"]) // nodes, nodes
    return None


def _cluster() -> ClusterEnvironment:
    if TorchElasticEnvironment.detect():
        return TorchElasticEnvironment()
    return SLURMEnvironment(auto_requeue=False) if _started() else LightningEnvironment()


@contextmanager
def _keeping_freed_memory() -> Iterator[None]:
    """glibc hands each large tensor back to the system, and the next one faults its pages in anew."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc, trim_threshold, mmap_threshold = ctypes.CDLL(None), -1, -3  # from malloc.h
    libc.mallopt(trim_threshold, 512 << 20)
    libc.mallopt(mmap_threshold, 32 << 20)
    try:
        yield
    finally:
        # They cannot be read. 32 and 64 MB are where glibc's own adjustment of them ends.
        libc.mallopt(trim_threshold, 64 << 20)
        libc.malloc_trim(0)


def _follow_parent() -> None:
    """End the processes that rank zero starts if it is killed. NCCL would leave them waiting."""
    parent = os.environ.setdefault(PARENT_PID, str(os.getpid()))
    if parent == str(os.getpid()):
        return

    def watch() -> None:
        while str(os.getppid()) == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
