import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from advjury import Classifier
from advjury.attacks import PGD, DeepFool
from advjury.errors import InputError
from advjury.networks import build_network

X = torch.rand(4, 3, 8, 8, generator=torch.Generator().manual_seed(0))


def with_statistics(model):
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.running_mean.normal_(std=0.2)
            module.running_var.uniform_(1, 2)
    return model.eval()


@pytest.fixture
def resnet():
    return with_statistics(build_network("resnet20", X.shape[1:], 7))


class Odd(nn.Module):
    """Convolution and batch norm, used as `habit` says."""

    def __init__(self, habit=""):
        super().__init__()
        self.conv, self.norm, self.out = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Linear(144, 5)
        self.habit = habit
        with_statistics(self)

    def forward(self, x):
        raw = self.conv(x)
        y = self.norm(raw.relu_() if self.habit == "works in place" else raw)
        if self.habit == "reuses":
            y = y + raw
        if self.habit == "calls twice":
            y = self.norm(y)
        return self.out(y.view(len(x), -1) if self.habit == "views" else y.flatten(1))


@pytest.fixture
def norms_run(monkeypatch):
    """Counts the batch norms that a function runs, once any faster copy has been made."""
    calls, original = [], nn.BatchNorm2d.forward
    monkeypatch.setattr(nn.BatchNorm2d, "forward", lambda *a: calls.append(1) or original(*a))

    def count(function):
        function()
        calls.clear()
        function()
        return len(calls)

    return count


def gradient(model, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(model(x)[:, 0].sum(), x)[0]


def test_folds_batch_norm_and_keeps_logits_and_gradients(resnet, norms_run, placement):
    device, default = placement
    classifier, x = Classifier(resnet, 0.5, (0.2, 0.3, 0.4)).to(device), X.to(device)
    std = torch.tensor([0.2, 0.3, 0.4])[:, None, None]
    with torch.device(default), torch.inference_mode():
        assert norms_run(lambda: classifier(x)) == 0
    close = {"atol": 1e-4 if device == "cpu" else 0.05, "rtol": 1e-4, "check_device": False}
    torch.testing.assert_close(classifier(x), resnet((X - 0.5) / std), **close)
    found = gradient(classifier, x)
    torch.testing.assert_close(found, gradient(lambda z: resnet((z - 0.5) / std), X), **close)
    assert found.is_contiguous()


@pytest.mark.parametrize(
    ("habit", "norms"), [("views", 0), ("reuses", 1), ("works in place", 1), ("calls twice", 2)]
)
@pytest.mark.filterwarnings("error")
def test_falls_back_quietly_as_far_as_it_must(habit, norms, norms_run):
    model = Odd(habit)
    classifier = Classifier(model)
    assert norms_run(lambda: classifier(X)) == norms
    torch.testing.assert_close(classifier(X), model(X))


@pytest.mark.parametrize(("layer", "norms"), [("layer2", 0), ("bn1", 0), ("conv1", 19)])
def test_hidden_layers_are_the_originals(resnet, layer, norms, norms_run):
    classifier, expected = Classifier(resnet).fixed(), []
    resnet.get_submodule(layer).register_forward_hook(lambda *a: expected.append(a[2]))
    logits, hidden = classifier.with_hidden(X, [layer])
    torch.testing.assert_close(
        (logits, hidden[layer]), (resnet(X), expected[0]), atol=1e-4, rtol=1e-4
    )
    assert hidden[layer].is_contiguous()
    assert norms_run(lambda: classifier.with_hidden(X, [layer])) == norms
    assert norms_run(lambda: classifier(X)) == 0


def test_the_faster_copy_stays_out_of_sight():
    classifier = Classifier(Odd())
    before = classifier.fingerprint(), list(classifier.state_dict()), len(pickle.dumps(classifier))
    logits = classifier(X)
    after = classifier.fingerprint(), list(classifier.state_dict()), len(pickle.dumps(classifier))
    assert after == before
    for duplicate in (copy.deepcopy(classifier), pickle.loads(pickle.dumps(classifier))):
        assert torch.equal(duplicate(X), logits)


def test_the_faster_copy_never_goes_stale():
    classifier, other, seen = Classifier(Odd()), Odd(), []
    classifier(X)
    classifier.model.load_state_dict(other.state_dict())
    torch.testing.assert_close(classifier(X), other(X))
    with torch.inference_mode():
        classifier.double()
    torch.testing.assert_close(
        gradient(classifier, X.double()), gradient(other.double(), X.double())
    )
    classifier.model.norm.register_forward_hook(lambda *_: seen.append(1))
    classifier(X)
    assert seen


def test_threads_get_their_own_results(resnet):
    classifier, batches = Classifier(resnet), [X.roll(shift, 3) for shift in range(8)]

    def work(x):
        return classifier.with_hidden(x, ["layer1"])[1], classifier(x)

    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(work, batches))
    torch.testing.assert_close(together, [work(x) for x in batches])


def test_is_frozen_and_leaves_the_original_alone():
    model = Odd().train()
    classifier = Classifier(model).fixed().train()
    logits, hash_before = classifier(X), classifier.fingerprint()
    assert model.training and not any(module.training for module in classifier.modules())
    assert not logits.requires_grad and model.conv.weight.requires_grad
    nn.init.zeros_(model.conv.weight)
    assert torch.equal(classifier(X), logits) and classifier.fingerprint() == hash_before
    hashes = {Classifier(model).fingerprint(), Classifier(model, std=2).fingerprint(), hash_before}
    assert len(hashes) == 3


def test_borrows_a_model_that_cannot_be_copied():
    model = Odd().train()
    model.lock = threading.Lock()
    logits = Classifier(model)(X)
    assert model.training
    assert torch.equal(logits, model.eval()(X))


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda: Classifier("resnet"), "nn.Module"),
        (lambda: Classifier(Odd(), std=0), "std above 0"),
        (lambda: Classifier(Odd(), mean=(0, 0))(X), "3 channels"),
        (lambda: Classifier(nn.Conv2d(3, 3, 1))(X), r"logits \[N, classes\]"),
        (lambda: Classifier(Odd()).with_hidden(X, ["nrom"]), "'norm'"),
    ],
)
def test_mistakes_are_explained(use, message):
    with pytest.raises(InputError, match=message):
        use()


def test_a_failing_compiler_costs_only_a_warning(monkeypatch):
    def broken(*args, **kwargs):
        raise RuntimeError("no C++ compiler")

    monkeypatch.setattr(torch, "compile", broken)
    model = Odd()
    with pytest.warns(UserWarning, match="uncompiled: no C"):
        torch.testing.assert_close(Classifier(model, compile=True)(X), model(X))


@pytest.mark.slow
@pytest.mark.real_gpu("it compiles")
@pytest.mark.filterwarnings("error:The classifier runs uncompiled")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_compiled_attacks_equal_eager_ones(device):
    model, x = Odd().to(device), X.to(device)
    compiled, y = Classifier(model, compile=True), model(x).argmax(1)
    for attack in (PGD(norm="2", eps=0.5), DeepFool()):
        for count in (4, 3, 1):
            found, expected = (attack(m, x[:count], y[:count]) for m in (compiled, model))
            torch.testing.assert_close(found, expected, atol=2e-3, rtol=0)
