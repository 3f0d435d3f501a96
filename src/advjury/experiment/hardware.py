"""Starting the processes of a run, and telling each stage's Trainer about them."""

import os
import platform
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.metadata import version
from typing import Any, Literal

import torch
from lightning import fabric, pytorch
from lightning.fabric.strategies import DDPStrategy

from advjury.callbacks import AtomicCheckpointIO
from advjury.distributed import ranks, watchdog
from advjury.errors import require
from advjury.evaluation.results import counted
from advjury.experiment import launchers
from advjury.support.cuda import arithmetic, has_bfloat16_instructions
from advjury.support.devices import failure_of


@dataclass(frozen=True)
class Hardware:
    """The `trainer` section chooses the devices of a run, and the precision of training.

    Args:
        accelerator: `auto` takes CUDA if there is a GPU that works, else the CPU.
        devices: How many GPUs or CPU processes each node uses; -1 is all GPUs. By default one, or
            as many as torchrun or SLURM started.
        num_nodes: How many machines take part. By default one, or as many as torchrun or SLURM
            started.
        precision: The precision of training. `auto` takes `bf16-mixed` if the device computes
            bfloat16 in hardware, and otherwise `32-true`. That of attacks is `classifier.precision`.
    """

    accelerator: Literal["auto", "cpu", "gpu", "cuda"] = "auto"
    devices: int | None = None
    num_nodes: int | None = None
    precision: Literal["32-true", "32", "bf16-mixed", "16-mixed", "auto"] = "32-true"

    def resolved(self) -> "Hardware":
        """Return a copy with every setting decided, and checked against what is there."""
        gpus = torch.cuda.device_count()
        cuda = self.accelerator in ("gpu", "cuda") or (self.accelerator == "auto" and gpus > 0)
        require(gpus or not cuda, "No CUDA GPU was found. Set trainer.accelerator to cpu.")
        started = launchers.started()
        devices, nodes = started or (1, 1)
        asked = self.devices
        if asked == -1:
            asked = devices if started or not cuda else gpus
        asked = devices if asked is None else asked
        require(asked >= 1, f"devices must be at least 1, or -1 for all GPUs, not {asked}.")
        require(
            not started or (asked, self.num_nodes or nodes) == started,
            f"The launcher started {devices} processes on each of {nodes} nodes, but the settings "
            f"ask for {asked} on {self.num_nodes or nodes}. Make --devices and trainer.num_nodes "
            "agree with the launcher, or leave both out.",
        )
        require(
            (self.num_nodes or 1) == 1 or started or "NODE_RANK" in os.environ,
            "Several nodes need a launcher. Start the command with torchrun or srun.",
        )
        require(  # whether a launcher's processes have a GPU each is seen when they meet
            not cuda or started or asked <= gpus,
            f"{asked} devices were asked for, but {gpus} GPUs were found. Lower --devices.",
        )
        precision = "32-true" if self.precision == "32" else self.precision
        nodes = self.num_nodes or nodes
        if cuda and (failure := failure_of(f"cuda:{launchers.cluster().local_rank() % gpus}")):
            require(  # one of several processes cannot take another kind of device than the rest
                self.accelerator == "auto" and asked * nodes == 1,
                f"CUDA cannot use the GPU ({failure}). Check its driver, or set "
                "trainer.accelerator to cpu.",
            )
            warnings.warn(f"CUDA cannot use the GPU ({failure}). Using the CPU.", stacklevel=1)
            cuda = False
        if gpus and not cuda:
            _hide_gpus_that_cannot_start()
        if precision == "auto":
            fast = torch.cuda.is_bf16_supported(False) if cuda else has_bfloat16_instructions()
            precision = "bf16-mixed" if fast else "32-true"
        accelerator: Any = "cuda" if cuda else "cpu"
        return replace(
            self, accelerator=accelerator, devices=asked, num_nodes=nodes, precision=precision
        )

    def launch(self) -> None:
        """Join the other processes, and start them first if no launcher has."""
        if not self._distributed or watchdog.Lifeline.current:
            return
        launchers.follow_parent()
        cluster, devices = launchers.cluster(), self.devices or 1
        size = devices * (self.num_nodes or 1)
        place = cluster.node_rank() * devices + cluster.local_rank()
        rank = cluster.global_rank() if launchers.started() else place
        port = int(os.environ.setdefault("MASTER_PORT", str(cluster.main_port)))
        line = watchdog.Lifeline(cluster.main_address, port, rank, size)
        try:
            if self.accelerator == "cuda" and devices > torch.cuda.device_count():
                index = _VisibleGpus.parse_devices(devices)[cluster.local_rank()]
                require(
                    line.store.add(f"gpus/{torch.cuda.get_device_properties(index).uuid}", 1) == 1,
                    "Two processes were given the same GPU. Start one for each GPU, as with "
                    "--ntasks-per-node=N and --gres=gpu:N.",
                )
            placement = self._placement(_FabricGpus)
            placement["strategy"] = DDPStrategy(timeout=ranks.PATIENCE)
            fabric.Fabric(**placement, plugins=[cluster]).launch()
        except BaseException as error:
            line.leave(error)
            raise
        assert ranks.world_size() == size

    @contextmanager
    def tuned(self) -> Iterator[None]:
        """Apply the process-wide settings of a run, which end with it."""
        gpus = [self.device] if self.accelerator == "cuda" else []
        numbers = arithmetic(self.device, tf32=None)
        with watchdog.held(), numbers, torch.random.fork_rng(gpus):
            yield

    def trainer_arguments(self) -> dict[str, Any]:
        """Return what every Trainer of the run is given."""
        plugins = [launchers.cluster(), AtomicCheckpointIO()]
        return self._placement(_TrainerGpus) | {"precision": self.precision, "plugins": plugins}

    @property
    def device(self) -> torch.device:
        """Return this rank's device, once it is launched."""
        if self.accelerator != "cuda":
            return torch.device("cpu")
        return torch.device("cuda", torch.cuda.current_device() if self._distributed else 0)

    def describe(self) -> dict[str, str]:
        """Return versions and hardware, for the report."""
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

    def _placement(self, gpus: "type[_VisibleGpus]") -> dict[str, Any]:
        strategy = "ddp" if self._distributed else "auto"
        names = ("accelerator", "devices", "num_nodes")
        placement = {name: getattr(self, name) for name in names} | {"strategy": strategy}
        if self.accelerator == "cuda" and (self.devices or 1) > torch.cuda.device_count():
            placement["accelerator"] = gpus()
        return placement


def _hide_gpus_that_cannot_start() -> None:
    """Even on a CPU, a Trainer reads the random generator of every GPU that torch lists."""
    try:
        torch.cuda.init()
    except Exception:  # torch has several kinds for this
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


class _VisibleGpus:
    """Lightning gives local rank N GPU N, but a launcher may show each process only its own."""

    @staticmethod
    def parse_devices(devices: Any) -> list[int]:
        return [index % torch.cuda.device_count() for index in range(devices)]


class _FabricGpus(_VisibleGpus, fabric.accelerators.CUDAAccelerator): ...


class _TrainerGpus(_VisibleGpus, pytorch.accelerators.CUDAAccelerator): ...
