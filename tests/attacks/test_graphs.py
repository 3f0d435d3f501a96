"""Steps as CUDA graphs. On a CPU a stand-in replays them, so all but the capture itself is tested."""

import dataclasses
import functools
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from advjury import Classifier
from advjury.attacks import APGD, BIM, PGD, TIFGSM, CarliniWagner, Group, Square, graphs, problem
from advjury.attacks.losses import LOSSES
from advjury.networks.agreement import FallbackWarning
from tests.attacks.models import batch_for, predictions, small_cnn
from tests.attacks.test_contract import BALLS, assert_valid, each, images

RECORDED = {
    **{f"pgd-{n}": PGD(norm=n, eps=eps, steps=6, loss="fr") for n, eps in BALLS.items()},
    **{f"apgd-{n}": APGD(norm=n, eps=eps, steps=14) for n, eps in BALLS.items()},
    **{
        f"square-{n}": Square(norm=n, eps=e / 2, queries=24, rescale=False)
        for n, e in BALLS.items()
    },
    "pgd-sparse": PGD(norm="1", eps=6, steps=6, sparsity=0.05),
    "ti-targeted": TIFGSM(eps=0.15, steps=6, kernel=3, target="random"),
    "pgd-own": PGD(eps=0.15, steps=6, loss=lambda z, y: -z.gather(1, y[:, None])[:, 0], restarts=2),
    "apgd-targeted": APGD(eps=0.15, steps=6, loss="targeted", targets=1),
    "cw": CarliniWagner(steps=6, rounds=2),
    "cw-box": CarliniWagner(norm="inf", eps=0.3, steps=12, learning_rate=0.05),
}
pytestmark = pytest.mark.filterwarnings("error::advjury.networks.agreement.FallbackWarning")


class NoHostReads(TorchDispatchMode):
    """Refuses what would make a GPU's host wait: a value read, sent, or deciding a shape."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
        by_numbers = operation is torch.ops.aten.index.Tensor and all(
            index is None or index.dtype != torch.bool for index in args[1]
        )
        sent = operation is torch.ops.aten.lift_fresh.default
        if sent or (tags & set(operation.tags) and not by_numbers):
            raise RuntimeError(f"{operation} waits for the device")
        return operation(*args, **(kwargs or {}))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    def capture(work, device, others):
        work()
        with nullcontext() if "backend" in request.fixturenames else NoHostReads():
            work()
        return SimpleNamespace(replay=work)

    if request.param == "cpu":
        monkeypatch.setattr(graphs, "_records", lambda device: True)
        monkeypatch.setattr(graphs, "_capture", capture)
        monkeypatch.setattr(problem, "_may_wait", lambda device, step: step % 8 == 0)
    return request.param


def recordings(classifier, x):
    kept = classifier.searcher(x).recordings.values()
    return [own for own in kept if isinstance(own, graphs._Recording)]


def setting(device, count=11, **options):
    model, x = small_cnn().to(device), images(count).to(device)
    return Classifier(model, precision="float16", **options), x, predictions(model, x)


def eagerly(attack, classifier, x, y):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(graphs, "_records", lambda device: False)
        return attack(classifier, x, y)


def assert_mostly_equal(found, expected, share=0.9):
    assert torch.isclose(found, expected, rtol=0, atol=2e-3).float().mean() >= share


@each(RECORDED)
def test_a_recorded_step_reads_nothing_on_the_host_and_equals_the_eager_one(attack, device):
    classifier, x, y = setting(device)
    found = attack(classifier, x, y)
    assert recordings(classifier, x)
    assert_mostly_equal(found, eagerly(attack, classifier, x, y), 1 if device == "cpu" else 0.8)
    attack(classifier, x.flip(2), y)  # what the buffers held before must not matter
    assert torch.equal(attack(classifier, x, y), found)


@each(RECORDED)
@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_every_step_compiles_whole(attack, device, backend, monkeypatch):
    compile, whole = torch.compile, []

    def noting(function, fullgraph, dynamic, options):
        whole.append(fullgraph)
        options = options if backend == "inductor" else None
        return compile(
            function, fullgraph=fullgraph, dynamic=dynamic, options=options, backend=backend
        )

    monkeypatch.setattr(torch, "compile", noting)
    monkeypatch.setattr(graphs, "_compiled", graphs._compiled.__wrapped__)
    torch._dynamo.reset()
    classifier, x, y = setting(device)
    searcher = classifier.searcher(x)
    compiling = dataclasses.replace(searcher, compile=True, needs=searcher.needs._replace(size=0))
    monkeypatch.setattr(classifier, "searcher", lambda x: compiling)
    found = attack(classifier, x, y)
    assert whole and all(whole)
    assert_valid(attack, found, x)
    fooled = [predictions(classifier, z) != y for z in (found, eagerly(attack, classifier, x, y))]
    assert (fooled[0] != fooled[1]).sum() <= 2


def test_one_graph_serves_every_budget_loss_and_move(device):
    classifier = setting(device)[0]
    batch = batch_for(small_cnn()).to(device)
    for eps in (0.03, 0.1):
        arms = {loss: PGD(eps=eps, loss=loss) for loss in LOSSES}
        Group("g", arms).attack(classifier.to(device), batch)
        (graph,) = recordings(classifier, batch.images)
    Group("g", {str(n): BIM(eps=n / 50, steps=20) for n in range(4)}).attack(classifier, batch)
    assert recordings(classifier, batch.images) == [graph]


@pytest.mark.gpu
def test_a_graph_outlives_what_a_trainer_frees():
    model = nn.Sequential(nn.Flatten(), nn.Linear(108, 8192), nn.Tanh(), nn.Linear(8192, 8)).cuda()
    classifier, x = Classifier(model), images(8).cuda()
    y = predictions(model, x)
    before = PGD()(classifier, x, y)
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    bystanders = [torch.ones(8 << 20, device="cuda") for _ in range(8)]
    assert torch.equal(PGD()(classifier, x, y), before)
    assert all(bool((own == 1).all()) for own in bystanders)


def test_only_a_long_run_is_compiled(device, monkeypatch):
    compiled = []
    monkeypatch.setattr(graphs, "_compiled", lambda function: compiled.append(1) or function)
    classifier, x, y = setting(device)
    searcher = classifier.searcher(x)
    searcher = dataclasses.replace(searcher, needs=searcher.needs._replace(footprint=5e6, size=64))
    monkeypatch.setattr(classifier, "searcher", lambda x: searcher)
    PGD(steps=50)(classifier, x, y)
    classifier.planned_passes = 1e8
    PGD(steps=10)(classifier, x, y)
    assert not compiled
    PGD(steps=50)(classifier, x, y)
    assert compiled


class Reading(nn.Module):
    def forward(self, x):
        return x * (1 if x.max() > 0 else 2)


def test_a_model_that_reads_on_the_host_runs_eagerly_with_one_warning(device):
    model, x = nn.Sequential(Reading(), small_cnn()).to(device), images(4).to(device)
    classifier, y = Classifier(model, precision="float16"), predictions(model, x)
    with pytest.warns(FallbackWarning, match="without CUDA graphs") as said:
        found = [attack(classifier, x, y) for attack in (PGD(), APGD(steps=8))]
    assert len(said) == 1
    assert torch.equal(found[0], eagerly(PGD(), classifier, x, y))
    assert torch.rand(2, device=device).isfinite().all()  # a broken capture would raise here


@pytest.mark.parametrize("fault", ["raises", "wrong pass", "wrong update"])
def test_a_failing_compiler_leaves_the_plain_graph(fault, device, monkeypatch):
    def compiled(function):
        if fault == "raises":
            raise RuntimeError("no compiler")
        if function is graphs._measure and fault == "wrong pass":
            return lambda *given: function(*given[:-1], given[-1].flip(3))
        if function is graphs.conclude and fault == "wrong update":
            return lambda *given: {k: v / 2 for k, v in function(*given).items()}
        return function

    plain, x, y = setting(device)
    expected, searcher = PGD()(plain, x, y), plain.searcher(x)
    monkeypatch.setattr(graphs, "_compiled", compiled)
    compiling = dataclasses.replace(searcher, compile=True, recordings={})
    monkeypatch.setattr(plain, "searcher", lambda x: compiling)
    with pytest.warns(FallbackWarning, match="uncompiled") as said:
        found = [PGD()(plain, x, y) for _ in range(2)]
    assert len(said) == 1 and torch.equal(found[1], expected)


def test_a_masked_step_is_recorded(device):
    classifier, x, y = setting(device)
    mask = torch.rand_like(x) < 0.5
    attack = functools.partial(PGD(norm=2, eps=1, steps=6), mask=mask)
    found = attack(classifier, x, y)
    assert recordings(classifier, x) and torch.equal(found * ~mask, x * ~mask)
    assert_mostly_equal(found, eagerly(attack, classifier, x, y))
