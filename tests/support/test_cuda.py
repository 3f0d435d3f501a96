"""What makes a GPU fast and repeatable. Whatever a CPU can show of it runs there too."""

import json
import subprocess
import sys
import threading
from functools import partial

import pytest
import torch
from rich.console import Console
from torch import nn
from torch.backends import cuda, cudnn

import advjury
from advjury import Classifier, Guard
from advjury.attacks import PGD, DeepFool
from advjury.attacks.engine import cuda_graphs
from advjury.detectors import NSS, Fusion, Mahalanobis, Margin
from advjury.detectors.jury import Jury
from advjury.experiment import parallel_heads
from advjury.networks import precision
from advjury.networks.exported import exported_network
from advjury.networks.loading.models import unwrapped
from advjury.support.chunks import pass_size
from advjury.support.cuda import arithmetic
from advjury.support.torch_modes import full_precision
from tests.attacks.models import predictions, small_cnn
from tests.helpers import assert_same_run, command, smoke

gpu = pytest.mark.gpu
each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=gpu)])
CUDA, ON_GPU = torch.device("cuda"), "trainer.accelerator=gpu"


def settings():
    flags = cudnn.allow_tf32, cuda.matmul.allow_tf32, cudnn.deterministic, cudnn.benchmark
    return *flags, cudnn.enabled, torch.get_float32_matmul_precision()


def test_blocks_nest_and_the_strictest_thread_decides(monkeypatch):
    monkeypatch.setattr(cudnn, "benchmark", True)
    before, inside, leave = settings(), threading.Event(), threading.Event()

    def strict():
        with arithmetic(CUDA, tf32=False):
            inside.set()
            leave.wait()

    with arithmetic(CUDA, tf32=None):
        assert settings()[:5] == (*before[:2], True, False, True)
        with arithmetic(CUDA, tf32=True, cudnn=False):
            assert settings()[:5] == (True, True, True, False, False)
            (thread := threading.Thread(target=strict)).start()
            inside.wait()
            assert settings()[:2] == (False, False)
    assert settings()[:5] == (False, False, True, False, True)  # it outlasts the first thread
    leave.set()
    thread.join()
    assert settings() == before


@pytest.mark.parametrize(
    "choice",
    ["torch.set_float32_matmul_precision('medium')", "b.cudnn.conv.fp32_precision = 'ieee'"],
)
def test_either_of_torchs_ways_to_choose_tf32_is_put_back(choice):
    script = f"""
import torch, torch.backends as b
from advjury.support.cuda import arithmetic
{choice}
read = lambda: [o.fp32_precision for o in (b.cuda.matmul, b.cudnn.conv, b.cudnn.rnn, b.mkldnn.matmul)]
before = read(), torch.get_float32_matmul_precision()
with arithmetic(torch.device("cuda"), tf32=True):
    assert read()[:3] == ["tf32"] * 3
assert (read(), torch.get_float32_matmul_precision()) == before
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_float32_overrides_inherited_settings_and_leaves_them_inherited():
    script = """
import torch, torch.backends as b
from advjury.support.cuda import arithmetic
read = lambda: [o.fp32_precision for o in (b.cuda.matmul, b.cudnn.conv, b.cudnn.rnn)]
b.fp32_precision = "tf32"
with arithmetic(torch.device("cuda"), tf32=False):
    assert read() == ["ieee"] * 3
assert read() == ["tf32"] * 3
b.fp32_precision = "ieee"
assert read() == ["ieee"] * 3
torch.set_float32_matmul_precision("medium")
with arithmetic(torch.device("cpu"), tf32=False):
    assert b.mkldnn.matmul.fp32_precision == "ieee"
assert b.mkldnn.matmul.fp32_precision == "bf16"
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    ("shape", "footprint", "free", "size"),
    [(32, 5e6, 80e9, 2048), (32, 5e6, 4e9, 256), (224, 9e7, 80e9, 256), (224, 9e7, 1e8, 1)],
)
def test_passes_take_half_of_the_free_memory_at_most(shape, footprint, free, size, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (int(free), 0))
    for name in ("memory_reserved", "memory_allocated"):
        monkeypatch.setattr(torch.cuda, name, lambda device: 0)
    assert pass_size(torch.empty(1, 3, shape, shape, device="meta"), int(footprint)) == size


def test_the_footprint_is_what_a_gradient_keeps(monkeypatch):
    monkeypatch.setattr(precision, "pass_size", lambda x, footprint: 1)
    model = nn.Sequential(nn.Flatten(), nn.Linear(12, 1000), nn.Tanh(), nn.Linear(1000, 2))
    needs = precision.measure_needs(model.requires_grad_(False), torch.rand(3, 3, 2, 2))
    assert needs.footprint == 4 * 1000


class Cramped(nn.Module):
    def forward(self, x):
        if len(x) > 3:
            raise torch.OutOfMemoryError
        return x


def test_detectors_and_the_guard_survive_a_full_memory(smoke_run):
    model, x = small_cnn(), torch.rand(10, 3, 6, 6)
    found = []
    for classifier in (Classifier(model), Classifier(nn.Sequential(*model, Cramped()))):
        detector = Mahalanobis(["2"]).fit_reference(classifier, x, torch.arange(10) % 2)
        shared = Jury({"": detector}).features(classifier, x.view(5, 2, 3, 6, 6))[""]
        torch.testing.assert_close(shared.flatten(0, 1), detector.features(classifier, x))
        found.append(shared)
    torch.testing.assert_close(*found)
    guard, x = Guard.load(smoke_run), torch.rand(10, 1, 28, 28)
    expected = guard(x)
    guard.classifier.model.append(Cramped())
    guard.classifier._speedups.clear()
    torch.testing.assert_close(guard(x).score, expected.score, atol=1e-3, rtol=1e-3)


def test_heads_fitted_side_by_side_equal_those_fitted_in_turn(monkeypatch, capsys):
    features, adversarial = torch.randn(200, 18), torch.arange(200) % 2 == 1

    def detectors():
        return [Fusion({"margin": Margin()}, width=4, epochs=3), Mahalanobis(), NSS()]

    monkeypatch.setattr(parallel_heads, "_START_SECONDS", 0)
    monkeypatch.setattr(parallel_heads.joblib, "cpu_count", lambda: 2)
    tasks = [parallel_heads.Task("x", detector, features, adversarial) for detector in detectors()]
    with monkeypatch.context() as patch:  # so only another process can have fitted it
        patch.setattr(type(tasks[0].detector.head), "fit", None)
        parallel_heads.fit_heads(tasks, "heads", Console())
    assert "100%" in capsys.readouterr().out
    for task, alone in zip(tasks, detectors(), strict=True):
        alone.fit(features, adversarial)
        torch.testing.assert_close(task.detector.state_dict(), alone.state_dict())
    tasks[2] = tasks[2]._replace(name="detectors/nss", adversarial=adversarial & False)
    with pytest.raises(advjury.errors.InputError, match=r"In detectors/nss.*0 of 200"):
        parallel_heads.fit_heads(tasks, "heads", Console())


def test_a_runs_precision_is_said_and_enters_its_keys(smoke_copy, capsys):
    state = torch.get_rng_state()
    assert command(*smoke(smoke_copy, "classifier.precision=float32")) == 0
    assert not (smoke_copy / "superseded").exists()
    assert command(*smoke(smoke_copy, "classifier.precision=float16")) == 0
    said = capsys.readouterr().out
    assert "Attacks search in float16" in said and "classifier: redoing" not in said
    assert "features/fit/linf: redoing, because the precision changed" in said
    assert (
        json.loads((smoke_copy / "run.json").read_text())["environment"]["precision"] == "float16"
    )
    assert torch.equal(torch.get_rng_state(), state)


class Baked(nn.Module):
    """Its export names a device, and holds a constant."""

    def __init__(self):
        super().__init__()
        self.net, self.offset = small_cnn().eval(), torch.rand(5)

    def forward(self, x):
        ramp = torch.arange(x.shape[3], device=x.device) / 50
        return self.net((x + ramp).to(x.device, torch.float32)) + self.offset


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=gpu)])
@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.filterwarnings("ignore::advjury.networks.agreement.FallbackWarning")
def test_a_model_exported_on_a_cpu_moves(device, whole, tmp_path):
    model, x = Baked(), torch.rand(4, 3, 6, 6)
    program = torch.export.export(model, (x,))
    torch.export.save(program, tmp_path / "net.pt2")
    network = exported_network(tmp_path / "net.pt2")
    network = unwrapped(program.module()) if whole else network
    classifier = Classifier(network).to(device)
    logits = (classifier if device == "cuda" else classifier.model)(x.to(device))
    assert logits.device.type == device
    if device == "cuda":
        torch.testing.assert_close(logits.cpu(), model(x), atol=1e-4, rtol=1e-4)
        found = PGD(eps=0.2)(classifier, x.cuda(), logits.argmax(1))
        assert (model(found.cpu()).argmax(1) != model(x).argmax(1)).any()
        torch.testing.assert_close(classifier.cpu()(x), model(x))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.out = (
            nn.LSTM(18, 8, 2, batch_first=True, dropout=0.5),
            nn.Linear(8, 3, False),
        )

    def forward(self, x):
        return self.out(self.lstm(8 * x.transpose(1, 2).flatten(2) - 4)[0][:, -1])


@gpu
@pytest.mark.parametrize("form", ["module", "function"])
@pytest.mark.filterwarnings("error")
def test_an_lstm_is_attacked_as_on_a_cpu(form):
    model, x = Recurrent().eval(), torch.rand(64, 3, 6, 6)
    y = predictions(model, x)
    for attack in (PGD(eps=0.2), DeepFool()):
        expected = predictions(model.cpu(), attack(model, x, y)) != y
        target = model.cuda() if form == "module" else model.cuda().forward
        found = predictions(model, attack(target, x.cuda(), y.cuda())).cpu() != y
        assert expected.any() and (found != expected).sum() <= 2


@gpu
def test_the_judge_is_float32_whatever_torch_is_told(request):
    model = nn.Sequential(
        nn.Conv2d(3, 64, 3), nn.Conv2d(64, 64, 3), nn.Flatten(), nn.Linear(1024, 9)
    )
    x = torch.rand(64, 3, 8, 8)
    request.addfinalizer(partial(setattr, cuda.matmul, "allow_tf32", cuda.matmul.allow_tf32))
    cuda.matmul.allow_tf32 = True  # monkeypatch could not put it back, as it is no real attribute
    expected, before = model.double()(x.double()).float(), settings()
    found = Classifier(model.float()).cuda()(x.cuda()).cpu()
    torch.testing.assert_close(found, expected, atol=5e-6, rtol=0)
    with full_precision(CUDA):
        assert settings()[:2] == (False, False)
    assert settings() == before


@gpu
@pytest.mark.slow
def test_equal_runs_are_equal_and_keep_one_fast_copy(tmp_path, monkeypatch):
    made, halved, before = [], precision.Search.in_float16, settings()
    monkeypatch.setattr(precision.Search, "in_float16", lambda self: made.append(1) or halved(self))
    changes = [ON_GPU, "classifier.architecture=resnet20", "classifier.epochs=4"]
    captured, capture = [], cuda_graphs._capture
    monkeypatch.setattr(
        cuda_graphs, "_capture", lambda *given: captured.append(1) or capture(*given)
    )
    for name in ("first", "second"):
        assert command(*smoke(tmp_path / name, *changes)) == 0
    assert_same_run(tmp_path / "first", tmp_path / "second")
    assert len(made) == 2 and captured and settings() == before
