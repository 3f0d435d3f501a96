"""Who started this process: torchrun, srun, or another rank."""

import os
import re
import threading
import time
from contextlib import suppress

from lightning.fabric.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)
from torch.distributed import DistError

from advjury.distributed import watchdog
from advjury.distributed.signals import PARENT_PID

_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # from here on, ids mean a batch script or salloc's shell


class _Step(SLURMEnvironment):
    """The tasks of one srun. Lightning's class looks at the job, and needs --ntasks-per-node."""

    @property
    def main_address(self) -> str:
        nodes = os.environ.get("SLURM_STEP_NODELIST")
        if nodes and "MASTER_ADDR" not in os.environ:
            return self.resolve_root_node_address(nodes)
        return super().main_address

    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        """Check nothing, since `Hardware.resolved` has done so."""

    @staticmethod
    def _validate_srun_variables() -> None: ...


def started() -> tuple[int, int] | None:
    """Return the processes on each node, and the nodes, that torchrun or srun has started."""
    env = os.environ
    if TorchElasticEnvironment.detect():
        devices = int(env["LOCAL_WORLD_SIZE"])
        return devices, int(env["WORLD_SIZE"]) // devices
    # A single task starts its own processes, as it would outside SLURM. So does the shell of
    # sbatch, salloc or `srun --pty`, which has the job's variables but runs the command only once.
    step = int(env.get("SLURM_STEP_ID", _FIRST_SPECIAL_STEP if "SLURM_SUBMIT_DIR" in env else 0))
    tasks = int(env.get("SLURM_NTASKS", 1))
    if tasks == 1 or not 0 <= step < _FIRST_SPECIAL_STEP or "SLURM_PTY_PORT" in env:
        return None
    nodes = int(env.get("SLURM_STEP_NUM_NODES", env.get("SLURM_NNODES", 1)))
    # Lightning needs equal nodes. Unequal ones, such as "3,1", count as a single large one.
    equal = re.fullmatch(r"\d+(\(x\d+\))?", env.get("SLURM_STEP_TASKS_PER_NODE", "1"))
    return (tasks // nodes, nodes) if equal else (tasks, 1)


def cluster() -> ClusterEnvironment:
    """Return Lightning's description of the launcher."""
    if TorchElasticEnvironment.detect():
        return TorchElasticEnvironment()
    return _Step(auto_requeue=False) if started() else LightningEnvironment()


def abandon(error: Exception) -> None:
    """Tell the other ranks of an error that came before this one joined them."""
    with suppress(DistError):
        if not watchdog.Lifeline.used and started():
            world = cluster()
            place = (world.main_address, world.main_port, world.global_rank(), world.world_size())
            watchdog.Lifeline(*place, wait=watchdog.GRACE)
        if watchdog.Lifeline.current:
            watchdog.Lifeline.current.leave(error, wait=watchdog.GRACE)


def follow_parent() -> None:
    """End the processes that rank zero starts if it is killed, even before they have joined."""
    parent = os.environ.setdefault(PARENT_PID, str(os.getpid()))
    if parent == str(os.getpid()):
        return

    def watch() -> None:
        while str(os.getppid()) == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
