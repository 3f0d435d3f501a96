"""Devices that torch lists or names, but that cannot do the work."""

import pytest
import torch
from PIL import Image

from advjury import Guard
from advjury.errors import InputError
from advjury.experiment.hardware import Hardware
from advjury.support import storage
from tests.helpers import command, forked, smoke

NO_MPS = "Apple's MPS has no float64"


def list_a_gpu_that_cannot_start(rank):
    """The driver's NVML counts one card, as it does when the driver is too old for torch."""

    def start():
        raise RuntimeError("The NVIDIA driver on your system is too old. Please update it.")

    torch.cuda._raw_device_count_nvml = lambda: 1
    torch._C._cuda_init = start
    assert torch.cuda.device_count() == 1


def run_beside_such_a_gpu(out, logs, accelerator, ranks=1):
    if torch.version.cuda is None:
        pytest.skip("needs a CUDA build of torch")
    arguments = smoke(out, f"trainer.accelerator={accelerator}")
    return forked(arguments, logs, ranks, list_a_gpu_that_cannot_start)


@pytest.mark.parametrize(("accelerator", "warnings"), [("auto", 1), ("cpu", 0)])
def test_the_cpu_works_beside_a_gpu_that_cannot_start(smoke_copy, tmp_path, accelerator, warnings):
    results = (smoke_copy / "results.csv").read_text()
    (smoke_copy / "inpainter/weights.safetensors").unlink()  # so that a Trainer has to run
    (ended,) = run_beside_such_a_gpu(smoke_copy, tmp_path, accelerator)
    assert ended.code == 0, ended.output
    assert ended.output.count("is too old). Using the CPU.") == warnings
    assert "CPU" in storage.read_json(smoke_copy / "run.json")["environment"]["devices"]
    assert (smoke_copy / "results.csv").read_text() == results


@pytest.mark.parametrize(("accelerator", "ranks"), [("gpu", 1), ("auto", 2)])
def test_such_a_gpu_is_refused_by_name_or_among_several_ranks(tmp_path, accelerator, ranks):
    for ended in run_beside_such_a_gpu(tmp_path / "run", tmp_path, accelerator, ranks):
        assert ended.code == 2 and "is too old). Check its driver" in ended.output, ended


def test_auto_takes_a_gpu_only_if_its_kernels_run(simulated_gpu):
    def missing(*arguments):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    assert Hardware().resolved().accelerator == "cuda"
    simulated_gpu.replace_kernel(torch.ops.aten.add.Tensor, missing)
    with pytest.warns(UserWarning, match="no kernel image.*Using the CPU"):
        assert Hardware().resolved().accelerator == "cpu"
    assert torch.cuda.device_count() == 1


@pytest.mark.parametrize(
    ("device", "said"),
    [("mps", NO_MPS), ("mps:0", NO_MPS), ("cuda:99", "is not available"), ("tpu", "Try cpu")],
)
def test_a_guard_refuses_a_device_in_one_line(smoke_run, tmp_path, capsys, device, said):
    Image.new("L", (28, 28)).save(image := tmp_path / "black.png")
    assert command("detect", smoke_run, image, "--device", device) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert said in line


class OnMps(torch.Tensor):
    """Says that it is on Apple's GPU, since only a Mac has tensors that are."""

    device = torch.device("mps", 0)


def test_mps_is_refused_in_a_run_and_by_a_loaded_guard(smoke_run, tmp_path, capsys):
    assert command(*smoke(tmp_path / "run", "trainer.accelerator=mps")) == 2
    assert NO_MPS in capsys.readouterr().err
    guard = Guard.load(smoke_run)
    with pytest.raises(InputError, match=NO_MPS):
        guard._apply(lambda tensor: tensor.as_subclass(OnMps))  # as `guard.to("mps")` does
    with pytest.raises(InputError, match=NO_MPS):
        guard(torch.rand(2, *guard.shape).as_subclass(OnMps))
