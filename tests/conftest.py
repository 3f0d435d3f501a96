import os
import shutil
import sys
from pathlib import Path

# Before anything imports them: tests never reach a network, and two workers share two cores.
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", OMP_NUM_THREADS="1")

if sys.platform == "linux":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"

import pytest
import torch


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs CUDA")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", "meta-default", pytest.param("cuda", marks=pytest.mark.gpu)])
def placement(request):
    """(device for inputs and models, default device to run the code under).

    Under a `meta` default, a tensor made without `device=` fails when it meets the real inputs.
    """
    return {"cpu": ("cpu", "cpu"), "meta-default": ("cpu", "meta"), "cuda": ("cuda", "cpu")}[
        request.param
    ]


@pytest.fixture(scope="session")
def smoke_run(tmp_path_factory):
    """A finished, uninterrupted run of the smoke experiment. Do not change it."""
    from tests.helpers import command, smoke

    out = tmp_path_factory.mktemp("smoke") / "run"
    assert command(*smoke(out)) == 0
    return out


@pytest.fixture
def smoke_copy(smoke_run, tmp_path):
    return Path(shutil.copytree(smoke_run, tmp_path / "run"))
