"""Attacks follow a model as it changes, and leave no trace in it."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from advjury import Classifier, robust_accuracy
from advjury.attacks import APGD, BIM, FGSM, PGD, Group, Square
from advjury.datamodules.cache import AttackCache
from tests.attacks.models import batch_for, central_images, linear, predictions, small_cnn
from tests.attacks.test_contract import images


class Tempered(nn.Module):
    sign = 1.0

    def forward(self, logits):
        return self.sign * logits


CHANGES = {
    "statistics": lambda model: model[1].running_mean.add_(1),
    "unversioned": lambda model: model[0].weight.data.neg_(),
    "padding": lambda model: setattr(model[0], "padding", (2, 2)),
    "new head": lambda model: model.__setitem__(6, nn.Linear(24, 7)),
    "hook": lambda model: model.register_forward_hook(lambda _, __, logits: -logits),
    "attribute": lambda model: setattr(model[7], "sign", -1.0),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_classifier_attacks_the_current_model(change, placement):
    model, x = small_cnn().append(Tempered()).eval(), images().to(placement[0])
    classifier = Classifier(nn.Sequential(model)).to(x.device)
    surrogate, before = FGSM(surrogate=model), FGSM()(classifier, x)
    held = classifier.model
    assert torch.equal(FGSM()(classifier, x), before) and classifier.model is held
    change(model)
    fresh = Classifier(copy.deepcopy(model)).to(x.device)
    y = fresh(x).argmax(1)
    assert robust_accuracy(classifier, (x, y), FGSM()) == robust_accuracy(fresh, (x, y), FGSM())
    assert torch.equal(FGSM()(classifier, x), FGSM()(fresh, x))
    assert torch.equal(surrogate(fresh, x), FGSM()(fresh, x))
    assert not torch.equal(FGSM()(classifier, x), before)


def test_logits_and_cached_attacks_follow_a_fused_optimiser(tmp_path):
    model, group = linear(), Group("g", {"bim": BIM()})
    classifier, batch = Classifier(model), batch_for(model)
    cache = AttackCache([tmp_path], classifier)
    optimizer = torch.optim.Adam(model.parameters(), 1, fused=True)
    for _ in range(2):
        torch.testing.assert_close(classifier(batch.images), model(batch.images))
        found = cache.attack(group, batch, False).variants[:, 0]
        torch.testing.assert_close(found, BIM()(model, *batch))
        model(batch.images).square().sum().backward()
        optimizer.step()


def test_a_model_that_holds_its_classifier_is_copied_without_it():
    model, x = nn.Module(), central_images()
    model.net = linear()
    model.__class__ = type("Holder", (nn.Module,), {"forward": lambda self, x: self.net(x)})
    model.classifier = Classifier(model)
    for _ in range(3):
        nn.init.normal_(model.net[1].weight)
        torch.testing.assert_close(model.classifier(x), model(x))
    assert len(list(model.parameters())) == 4


class Caching(nn.Module):
    """Keeps its weights while it evaluates, until `train` is called. It counts passes in any mode."""

    def __init__(self):
        super().__init__()
        self.inner, self.cache = linear()[1], {}
        self.register_buffer("passes", torch.zeros(()))

    def train(self, mode=True):
        self.cache.clear()
        super().train(mode)  # as in many models, nothing is returned

    def forward(self, x):
        self.passes += 1
        weight = self.inner.weight
        if not self.training:
            weight = self.cache.setdefault("weight", weight.detach().clone())
        return F.linear(x.flatten(1), weight, self.inner.bias)


@pytest.mark.parametrize("wrap", [lambda m: m, lambda m: Classifier(m, live=True), Classifier])
def test_state_that_is_kept_by_mode_does_not_go_stale(wrap):
    model, x = Caching(), central_images()
    model.inner.eval()
    attacked, y = wrap(model), torch.arange(8) % 4
    for _ in range(2):
        expected = FGSM()(nn.Sequential(nn.Flatten(), copy.deepcopy(model.inner)), x, y)
        torch.testing.assert_close(FGSM()(attacked, x, y), expected)
        assert not model.cache and model.passes == 0
        assert [module.training for module in model.modules()] == [True, False]
        nn.init.normal_(model.inner.weight)


class Loop:
    """A training loop's object, which is no module."""

    def __init__(self, model):
        self.model = model

    def __call__(self, x):
        return self.logits(x)

    def logits(self, x):
        return self.model(x)


CALLERS = {
    "function": lambda model: lambda x: model(x),
    "default": lambda model: lambda x, held=model: held(x),
    "partial": lambda model: partial(lambda held, x: held(x), model),
    "two deep": lambda model: lambda x, inner=lambda x: model(x): inner(x),
    "attribute": lambda model: lambda x, loop=Loop(model): loop.model(x),  # noqa: B008
    "method": lambda model: Loop(model).logits,
    "object": Loop,
}


@pytest.mark.parametrize("caller", CALLERS.values(), ids=CALLERS)
def test_a_model_behind_a_function_is_attacked_in_evaluation_mode(caller):
    model, x = small_cnn().train(), images()
    before = copy.deepcopy(model)
    torch.testing.assert_close(FGSM()(caller(model), x), FGSM()(before, x))
    torch.testing.assert_close(model.state_dict(), before.state_dict())
    assert all(module.training for module in model.modules())


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: lambda: model,
        lambda model: lambda: nn.Sequential(model),
        lambda model: lambda: lambda x: model(x),
        lambda model: lambda held=Classifier(model, live=True): held,  # noqa: B008
        lambda model: lambda held=Classifier(model): held,  # noqa: B008
    ],
    ids=["bare", "wrapped anew", "function", "live", "copied"],
)
def test_each_epoch_of_adversarial_training_starts_elsewhere(wrap):
    def starts():
        model, x, y, found = linear(), central_images(1), torch.tensor([0]), []
        attacked, optimizer = wrap(model), torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(3):
            found.append(PGD(steps=0)(attacked(), x, y))
            assert torch.equal(found[-1], PGD(steps=0)(attacked(), x, y))
            model(found[-1]).square().mean().backward()
            optimizer.step()
        return torch.cat(found).flatten(1)

    assert torch.pdist(starts()).min() > 0.1 and torch.equal(starts(), starts())


@pytest.mark.parametrize("attack", [FGSM(), APGD(steps=50)], ids=["borrowed", "copied"])
def test_no_pass_goes_through_ddp(attack, tmp_path, monkeypatch):
    model, x = small_cnn(), images()
    dist.init_process_group("gloo", (tmp_path / "meeting").as_uri(), world_size=1, rank=0)
    try:
        wrapper = nn.parallel.DistributedDataParallel(model)
        monkeypatch.setattr(type(wrapper), "forward", None)
        for attacked in (wrapper, nn.Sequential(nn.Identity(), wrapper)):
            torch.testing.assert_close(attack(attacked, x), attack(model, x))
        assert "forward" not in vars(wrapper)
    finally:
        dist.destroy_process_group()


@pytest.mark.filterwarnings("ignore")
def test_an_int8_model_judges_each_image_alone():
    model, x = linear(), central_images(20)
    model = torch.ao.quantization.quantize_dynamic(model, {nn.Linear}, torch.qint8)
    alone = torch.cat([model(image) for image in x.split(1)])
    assert torch.equal(Classifier(model)(x), alone)
    found = Square(eps=0.1, queries=20)(model, x, alone.argmax(1))
    assert (predictions(model, found) != alone.argmax(1)).double().mean() > 0.8
    with pytest.raises(ValueError, match="quantised"):
        robust_accuracy(model, (x, alone.argmax(1)))


@pytest.mark.parametrize("wrap", [lambda model: model, Classifier])
def test_an_exported_graph_is_attacked_as_it_is(wrap):
    model, x = linear(), central_images()
    graph = torch.export.export(model, (x,), dynamic_shapes=({0: torch.export.Dim.AUTO},)).module()
    torch.testing.assert_close(FGSM()(wrap(graph), x), FGSM()(model, x))


def test_an_attack_with_a_constructor_of_its_own_follows_the_weights_too():
    class Preset(PGD):
        def __init__(self):
            super().__init__(steps=0)

    model, x = linear(), central_images(1)
    first = Preset()(model, x)
    model(first).sum().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    assert not torch.equal(Preset()(model, x), first)
