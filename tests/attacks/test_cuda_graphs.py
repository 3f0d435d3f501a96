"""Steps as CUDA graphs, on a real or the simulated GPU. Compiling is also tested on a CPU."""

import dataclasses
import functools
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from advjury import Classifier
from advjury.attacks import (
    APGD,
    BIM,
    PGD,
    TIFGSM,
    CarliniWagner,
    Group,
    Patch,
    SparseL0,
    Square,
    losses,
    norms,
)
from advjury.attacks.engine import cuda_graphs
from advjury.attacks.losses import LOSSES
from advjury.networks.agreement import FallbackWarning
from advjury.support.chunks import Chunks, free_memory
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
    "pgd-restarts": PGD(eps=0.15, steps=6, loss="margin", restarts=2),
    "apgd-targeted": APGD(eps=0.15, steps=6, loss="targeted", targets=1),
    "patch": Patch(area=9, steps=6),
    "l0": SparseL0(pixels=1, steps=10),
    "cw": CarliniWagner(steps=6, rounds=2),
    "cw-box": CarliniWagner(norm="inf", eps=0.3, steps=12, learning_rate=0.05),
}
pytestmark = pytest.mark.filterwarnings("error::advjury.networks.agreement.FallbackWarning")


@pytest.fixture(params=[pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(
    params=["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.real_gpu("compiles")])]
)
def compiling_device(request, monkeypatch):
    """On a CPU, replaying a graph runs its step again."""
    if request.param == "cpu":
        monkeypatch.setattr(cuda_graphs, "_records", lambda device: True)
        monkeypatch.setattr(cuda_graphs, "free_memory", lambda device: 1 << 30)
        monkeypatch.setattr(
            cuda_graphs, "_capture", lambda work, *_: work() or SimpleNamespace(replay=work)
        )
    return request.param


def recordings(classifier, x):
    return list(classifier.searcher(x).recordings.values())


def setting(device, count=11, **options):
    model, x = small_cnn().to(device), images(count).to(device)
    return Classifier(model, precision="float16", **options), x, predictions(model, x)


def eagerly(attack, classifier, x, y):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cuda_graphs, "_records", lambda device: False)
        return attack(classifier, x, y)


def assert_mostly_equal(found, expected, share=0.9):
    assert torch.isclose(found, expected, rtol=0, atol=2e-3).float().mean() >= share


@each(RECORDED)
def test_a_recorded_step_reads_nothing_on_the_host_and_equals_the_eager_one(attack, device):
    classifier, x, y = setting(device)
    found = attack(classifier, x, y)
    assert recordings(classifier, x)
    assert_mostly_equal(found, eagerly(attack, classifier, x, y), 0.8)
    attack(classifier, x.flip(2), y)  # what the buffers held before must not matter
    assert torch.equal(attack(classifier, x, y), found)


@each({name: RECORDED[name] for name in ("pgd-inf", "square-inf", "ti-targeted", "cw")})
@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_the_network_compiles_whole(attack, compiling_device, backend, monkeypatch):
    compile, whole = torch.compile, []

    def noting(function, fullgraph, dynamic, options):
        whole.append(fullgraph)
        options = options if backend == "inductor" else None
        return compile(
            function, fullgraph=fullgraph, dynamic=dynamic, options=options, backend=backend
        )

    monkeypatch.setattr(torch, "compile", noting)
    monkeypatch.setattr(cuda_graphs, "_compiled", cuda_graphs._compiled.__wrapped__)
    torch._dynamo.reset()
    classifier, x, y = setting(compiling_device)
    searcher = classifier.searcher(x)
    compiling = dataclasses.replace(searcher, compile=True, needs=searcher.needs._replace(size=0))
    monkeypatch.setattr(classifier, "searcher", lambda *_: compiling)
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
    assert all(bool((tensor == 1).all()) for tensor in bystanders)


def test_only_a_long_run_is_compiled(device, monkeypatch):
    compiled = []
    monkeypatch.setattr(cuda_graphs, "_compiled", lambda function: compiled.append(1) or function)
    classifier, x, y = setting(device)
    searcher = classifier.searcher(x)
    searcher = dataclasses.replace(searcher, needs=searcher.needs._replace(footprint=5e6, size=64))
    monkeypatch.setattr(classifier, "searcher", lambda *_: searcher)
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


@pytest.mark.parametrize("fault", ["raises", "wrong logits", "wrong gradient"])
def test_a_failing_compiler_leaves_the_plain_graph(fault, device, monkeypatch):
    def compiled(function):
        if fault == "raises":
            raise RuntimeError("no compiler")
        if fault == "wrong logits":
            return lambda network, x: function(network, x.flip(3))
        return lambda network, x: function(network, 2 * x.detach() - x)

    plain, x, y = setting(device)
    expected, searcher = PGD()(plain, x, y), plain.searcher(x)
    monkeypatch.setattr(cuda_graphs, "_compiled", compiled)
    compiling = dataclasses.replace(searcher, compile=True)
    monkeypatch.setattr(plain, "searcher", lambda *_: compiling)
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


def test_a_users_loss_reads_its_python_values_anew_and_needs_no_hash(device):
    @dataclasses.dataclass
    class Towards:
        target: int = 0

        def __call__(self, logits, y):
            return logits[:, self.target] - logits.logsumexp(1)

    (classifier, x, y), loss = setting(device), Towards()
    for loss.target in range(3):
        found = PGD(eps=0.5, loss=loss)(classifier, x, y)
        assert (predictions(classifier, found) == loss.target).all()
    assert not recordings(classifier, x)
    PGD()(classifier, x, y)
    assert recordings(classifier, x)


ROLL = {"classes": 0}


class Rolled(nn.Module):
    def forward(self, logits):
        return logits.roll(ROLL["classes"], 1)


def test_a_model_whose_python_value_changes_is_recorded_again(device, monkeypatch):
    model, x = nn.Sequential(small_cnn(), Rolled()).to(device), images(8).to(device)
    classifier = Classifier(model)
    for classes in (0, 1):
        monkeypatch.setitem(ROLL, "classes", classes)
        found = PGD(eps=0.5, steps=20, target=2)(classifier, x)
        assert recordings(classifier, x) and (predictions(model, found) == 2).all()


def test_a_step_that_cannot_be_recorded_leaves_other_losses_their_graphs(device, monkeypatch):
    classifier, x, y = setting(device)
    monkeypatch.setattr(losses, "lead", lambda logits, y: logits[:, int(y[0])])
    with pytest.warns(FallbackWarning, match="without CUDA graphs"):
        PGD(loss="margin")(classifier, x, y)
    assert not recordings(classifier, x)
    PGD()(classifier, x, y)
    assert recordings(classifier, x)


def test_a_confident_softmax_model_gets_float16_and_graphs(device):
    model, x = small_cnn().to(device), images(16).to(device)
    model[-1].weight.data *= 60  # far enough apart that float16 holds no such probability
    assert model.eval()(x).softmax(1).min() < 1e-9
    classifier, y = Classifier(nn.Sequential(model, nn.Softmax(1))), predictions(model, x)
    found, expected = (PGD(eps=0.1)(given, x, y) for given in (classifier, Classifier(model)))
    assert classifier.searcher(x).precision == "float16" and recordings(classifier, x)
    assert torch.equal(predictions(model, found) != y, predictions(model, expected) != y)


@pytest.mark.parametrize("norm", BALLS)
def test_squares_budgets_share_their_graphs(norm, simulated_gpu):
    classifier, x, y = setting("cuda")
    captures = []
    for eps in (BALLS[norm] / 20, BALLS[norm] / 10):
        attack = Square(norm=norm, eps=eps, queries=24, rescale=False)
        sizes = norms.size(attack(classifier, x, y) - x, norm)
        assert sizes.max().item() == pytest.approx(eps, rel=0.01)
        captures.append(simulated_gpu.captures)
    assert captures[0] == captures[1] > 0


@each({name: RECORDED[name] for name in ("apgd-inf", "square-inf", "cw")})
def test_padding_never_exceeds_a_pass(attack, simulated_gpu):
    hidden = (nn.Conv2d(3, 256, 1), nn.Tanh(), nn.Tanh(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    classifier = Classifier(nn.Sequential(*hidden, nn.Linear(256, 4))).cuda()
    x = torch.rand(6, 3, 10, 10).cuda()
    simulated_gpu.limit_memory(4)
    assert_valid(attack, attack(classifier, x), x)
    assert simulated_gpu.replays


def test_graphs_take_a_quarter_of_the_memory_at_most_and_give_way(simulated_gpu):
    classifier = Classifier(nn.Sequential(nn.AvgPool2d(8), nn.Flatten(), nn.Linear(48, 4))).cuda()
    x = torch.rand(40, 3, 32, 32).cuda()
    simulated_gpu.limit_memory(16)
    for count in range(30, 40):  # each number of images has a graph of its own
        PGD(steps=5)(classifier, x[:count])
    held = sum(t.nbytes for graph in recordings(classifier, x) for t in graph.buffers.values())
    assert simulated_gpu.captures == 10 and 2 << 20 < held <= 4 << 20
    values = (free_memory(x.device) + held // 2) // 4
    Chunks(1).map(lambda rows: (x.new_zeros(values)[:1].clone(),), 1)
    assert not recordings(classifier, x)
