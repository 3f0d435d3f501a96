import os

# Before anything imports them: tests never reach a network, and two workers share two cores.
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", OMP_NUM_THREADS="1")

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
