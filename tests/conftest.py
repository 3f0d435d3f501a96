import os
import shutil
import sys
import tempfile
from pathlib import Path

# Before anything imports them: tests never reach a network, and two workers share two cores.
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", OMP_NUM_THREADS="1")
# Without bfloat16 instructions `auto` searches in float32, so every CPU gives the same results.
os.environ.setdefault("ONEDNN_MAX_CPU_ISA", "AVX2")

# Commands list their outputs there.
os.environ["XDG_STATE_HOME"] = tempfile.mkdtemp(prefix="advjury-state-")

if sys.platform == "linux":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"

import pytest
import torch

from tests import simulated_gpu as simulation

_SIMULATING = pytest.StashKey[bool]()


def pytest_addoption(parser):
    parser.addoption(
        "--simulated-gpu",
        action="store_true",
        help="run only the `gpu` tests, on a simulated GPU unless there is a real one",
    )


def pytest_configure(config):
    if "not slow" in config.option.markexpr:  # only slow tests may find a published model
        os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(Path(__file__).parent / "no-models"))
    wanted = config.getoption("--simulated-gpu") and not torch.cuda.is_available()
    if wanted and (obstacle := simulation.obstacle()):  # skipping them all would look like a pass
        raise pytest.UsageError(
            f"No `gpu` test can run: {obstacle}. `make test-cpu` runs the rest."
        )
    config.stash[_SIMULATING] = wanted


def pytest_unconfigure(config):
    shutil.rmtree(os.environ["XDG_STATE_HOME"], ignore_errors=True)


@pytest.hookimpl(tryfirst=True)  # before `-m` reads the markers
def pytest_collection_modifyitems(config, items):
    for item in items:
        if "simulated_gpu" in item.fixturenames:
            item.add_marker(pytest.mark.gpu)
    if config.getoption("--simulated-gpu"):  # the others expect the machine as it is
        config.hook.pytest_deselected(items=[i for i in items if not i.get_closest_marker("gpu")])
        items[:] = [item for item in items if item.get_closest_marker("gpu")]


def pytest_runtest_setup(item):
    if not item.get_closest_marker("gpu"):
        return
    if item.config.stash[_SIMULATING]:
        if marker := item.get_closest_marker("real_gpu"):
            pytest.skip(f"needs a real GPU: {marker.args[0]}")
        simulation.install()
    elif not torch.cuda.is_available():
        pytest.skip("needs a GPU, or the option --simulated-gpu")


@pytest.fixture
def simulated_gpu(request):
    """The controls of the simulated GPU. A test that asks for them counts as marked `gpu`."""
    if not request.config.stash[_SIMULATING]:
        pytest.skip("needs the simulated GPU")
    controls = simulation.Controls()
    yield controls
    controls.restore()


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
