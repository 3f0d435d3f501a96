"""Targets, losses, restarts, masks, random models, transfer attacks and live models."""

import copy
import dataclasses

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import ndimage
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from advjury import Classifier, robust_accuracy
from advjury.attacks import (
    APGD,
    BIM,
    FAB,
    FGSM,
    MIFGSM,
    PGD,
    TIFGSM,
    AutoAttack,
    CarliniWagner,
    Custom,
    DeepFool,
    FromFile,
    Group,
    HopSkipJump,
    Square,
    load_suite,
    transfer,
)
from advjury.errors import InputError
from tests.attacks.models import batch_for, central_images, linear, predictions, small_cnn
from tests.attacks.test_contract import BUILT_IN, assert_valid, each, images

TARGETED = {
    **{f"pgd-{loss}": PGD(eps=0.3, steps=20, loss=loss) for loss in ("ce", "dlr", "margin")},
    "own": BIM(eps=0.3, loss=nn.CrossEntropyLoss(reduction="none")),
    "mi": MIFGSM(eps=0.3),
    "apgd": APGD(eps=0.3, steps=10),
    "apgd-targeted": APGD(eps=0.3, steps=20, loss="targeted"),
    "fab": FAB(norm=2, steps=30),
    "deepfool": DeepFool(),
    "cw": CarliniWagner(steps=30, rounds=3),
    "cw-inf": CarliniWagner(norm="inf", steps=15, rounds=2),
    "square": Square(eps=0.3, queries=300),
    "hop": HopSkipJump(steps=2, probes=20),
    "autoattack": AutoAttack(eps=0.3, steps=5, queries=10),
}


@each(TARGETED)
def test_every_image_reaches_its_target(attack):
    model, x = linear(), central_images()
    target = model(x).argmin(1)
    found = attack(model, x, target=target)
    assert_valid(attack, found, x)
    assert torch.equal(predictions(model, found), target)


def test_a_targeted_step_descends_the_targets_cross_entropy():
    model, x = linear(), central_images().requires_grad_()
    (slope,) = torch.autograd.grad(F.cross_entropy(model(x), torch.full((8,), 2)), x)
    torch.testing.assert_close(FGSM(eps=0.01)(model, x, target=2), x - 0.01 * slope.sign())


def test_a_suite_counts_only_the_target_as_success():
    classifier = Classifier(linear(6))
    batch = batch_for(classifier, 200)
    arms = {"attack": "fgsm", "eps": 0.05, "target": ["least-likely", "random", 3]}
    (group,) = load_suite({"groups": {"g": arms}}).groups
    found = group.attack(classifier, batch)
    least, random, given = (
        a.targets_for(batch.images, batch.labels, found.logits) for a in group.arms.values()
    )
    assert torch.equal(least, found.logits.argmin(1)) and (given == 3).all()
    assert ((random - batch.labels) % 6).bincount().tolist() == pytest.approx(
        [0, *[40] * 5], rel=0.4
    )
    predicted, wanted = found.variant_logits.argmax(2), torch.stack([least, random, given], 1)
    wrong = predicted != batch.labels[:, None]
    assert torch.equal(found.fooled, wrong & (predicted == wanted))
    assert found.fooled.any() and (wrong & ~found.fooled).any() and "target random" in group.budget


def test_what_has_no_such_form_is_refused():
    model, x, custom = linear(), central_images(), Custom(function=lambda model, x, y: x)
    for cause, call in {
        "'gini' has no targeted": lambda: PGD(loss="gini")(model, x, target=1),
        "'custom' has no targeted": lambda: custom(model, x, target=1),
        "takes no mask": lambda: custom(model, x, mask=torch.ones(6, 6)),
        "Targets range from 9": lambda: PGD()(model, x, target=9),
        "Did you mean 'least-likely'": lambda: PGD(target="least_likely"),
        "one value for each image": lambda: PGD(loss=F.cross_entropy)(model, x),
        r"\[N, 1, H, W\]": lambda: PGD()(model, x[:3], mask=torch.ones(3, 6, 6)),
        "only true and false": lambda: PGD()(model, x, mask=torch.rand(6, 6)),
    }.items():
        with pytest.raises(InputError, match=cause):
            call()


def margin(logits, y):
    return logits.scatter(1, y[:, None], -torch.inf).amax(1) - logits.gather(1, y[:, None])[:, 0]


def dlr(logits, y):
    top = logits.sort(descending=True).values
    return margin(logits, y) / (top[:, 0] - top[:, 2])


@pytest.mark.parametrize("name", ["ce", "dlr", "margin", "own"])
def test_a_step_ascends_its_loss_and_labels_default_to_predictions(name):
    loss = {"dlr": dlr, "margin": margin, "own": lambda z, y: z[:, 1] * z[:, 2]}.get(
        name, F.cross_entropy
    )
    model, x = linear(), central_images().requires_grad_()
    (slope,) = torch.autograd.grad(loss(model(x), predictions(model, x)).sum(), x)
    found = FGSM(eps=0.01, loss=loss if name == "own" else name)(model, x)
    torch.testing.assert_close(found, x + 0.01 * slope.sign())


def test_restarts_keep_every_success_and_add_some():
    model, x = linear(), central_images(200)
    y, once = predictions(model, x), PGD(eps=0.03, steps=1, step_size=0.002)
    few, many = (
        predictions(model, dataclasses.replace(once, restarts=n)(model, x, y)) != y for n in (1, 8)
    )
    assert (many >= few).all() and many.sum() > 1.5 * few.sum() > 0


@each(BUILT_IN)
def test_nothing_changes_outside_a_mask(attack):
    model, x = small_cnn(), images(8)
    mask = torch.rand(8, 1, 6, 6) < 0.8
    mask[0] = False
    found = attack(model, x, mask=mask)
    assert_valid(attack, found, x)
    assert torch.equal(found * ~mask, x * ~mask) and (found != x).any()


@pytest.mark.parametrize(
    "attack", [BIM(norm=2, eps=0.2), DeepFool(overshoot=0), FAB(norm=2, steps=5)]
)
def test_a_mask_leaves_the_whole_budget_to_the_rest(attack):
    model, x, mask = linear(2), central_images(spread=0.02), torch.rand(6, 6) < 0.5
    normal = (model[1].weight[0] - model[1].weight[1]).view(3, 6, 6) * mask
    distance = model(x).diff().abs()[:, 0] / normal.norm()
    expected = torch.full((8,), 0.2) if isinstance(attack, BIM) else distance
    found = (attack(model, x, mask=mask) - x).flatten(1).norm(dim=1)
    torch.testing.assert_close(found, expected, rtol=0.03, atol=1e-4)


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = linear(2)

    def forward(self, x):
        return self.inner(0.5 + (x - 0.5) * (1 + 2 * torch.randn_like(x)))


def test_gradients_are_averaged_over_a_random_models_draws():
    model, x = Noisy(), central_images()
    y = predictions(model.inner, x)
    with pytest.raises(InputError, match="eot="):
        FGSM()(model, x, y)
    state, exact = torch.get_rng_state(), FGSM(eps=0.1)(model.inner, x, y)
    few, many, again = (FGSM(eps=0.1, eot=n)(model, x, y) for n in (2, 100, 100))
    assert (few == exact).float().mean() < 0.85 and (many == exact).float().mean() > 0.99
    assert torch.equal(many, again) and torch.equal(state, torch.get_rng_state())
    assert robust_accuracy(model, (x, y), FGSM(eps=0.3, eot=30)).robust == 0


@pytest.mark.parametrize("attack", [MIFGSM(), TIFGSM(kernel=5, diversity=0, momentum=0.5)])
def test_momentum_and_smoothing_follow_their_formulas(attack):
    model, x = small_cnn().eval().double(), images().double()
    y, point, velocity = predictions(model, x), x, 0
    for _ in range(attack.steps):
        point = point.detach().requires_grad_()
        (slope,) = torch.autograd.grad(F.cross_entropy(model(point), y), point)
        sigma = attack.kernel // 2 / 3
        slope = torch.tensor(
            ndimage.gaussian_filter(slope, (0, 0, sigma, sigma), mode="constant", truncate=3)
        )
        velocity = attack.momentum * velocity + slope / slope.abs().sum((1, 2, 3), keepdim=True)
        point = (
            (point + attack.eps / 4 * velocity.sign())
            .clamp(x - attack.eps, x + attack.eps)
            .clamp(0, 1)
        )
    torch.testing.assert_close(attack(model, x, y), point)


def test_diverse_inputs_are_resized_and_padded():
    x, window = torch.rand(1, 2, 9, 12), torch.tensor([[7.0, 10, 2, 1]])
    expected = F.pad(F.interpolate(x, (7, 10), mode="bilinear"), (1, 1, 2, 0))
    torch.testing.assert_close(transfer._Transfer("inf", 1).shown({"now": window}, x), expected)


def test_an_arm_is_made_on_its_surrogate_and_judged_by_the_classifier():
    victim, other = Classifier(small_cnn()), linear(5)
    batch = batch_for(victim, 20)
    found = Group("g", {"a": BIM(eps=0.1, surrogate=other), "b": BIM(eps=0.1)}).attack(
        victim, batch
    )
    torch.testing.assert_close(found.variants[:, 0], BIM(eps=0.1)(other, *batch))
    assert torch.equal(found.fooled[:, 0], victim(found.variants[:, 0]).argmax(1) != batch.labels)
    assert found.fooled[:, 0].sum() < found.fooled[:, 1].sum()


@pytest.mark.parametrize("live", [False, True])
def test_a_model_is_followed_through_training_and_left_as_it_was(live, monkeypatch):
    model, x, y = small_cnn().train(), images(), torch.arange(4)
    model[5].eval()
    attacked, optimizer = (
        Classifier(model, live=True) if live else model,
        torch.optim.SGD(model.parameters(), 1),
    )
    for _ in range(3):
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        before, grads = copy.deepcopy(model), [p.grad.clone() for p in model.parameters()]
        with monkeypatch.context() as patch:
            patch.setattr(copy, "deepcopy", None)
            found = FGSM()(attacked, x, y)
        torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
        torch.testing.assert_close([p.grad for p in model.parameters()], grads, rtol=0, atol=0)
        assert [m.training for m in model.modules()] == [m.training for m in before.modules()]
        point = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(F.cross_entropy(before.eval()(point), y), point)
        torch.testing.assert_close(found, (x + 8 / 255 * slope.sign()).clamp(0, 1))
    passes = []
    model[0].register_forward_hook(lambda *_: passes.append(1))
    FGSM()(attacked, x, y)
    assert len(passes) == 1


def test_robust_accuracy_is_that_of_a_linear_model():
    model, x = linear(2), central_images(101)
    y = predictions(model, x) ^ (torch.arange(101) < 9)
    reach = 0.004 * model[1].weight.diff(dim=0).abs().sum()
    expected = (92 / 101, int((margin(model(x), y) < -reach).sum()) / 101, 101)
    assert 0.1 < expected[1] < 0.8
    for data in ((x, y), DataLoader(TensorDataset(x, y), 30)):
        assert robust_accuracy(model, data, [FGSM(eps=0.002), FGSM(eps=0.004)], 17) == expected


def test_a_file_of_attacks_keeps_its_rows_in_robust_accuracy(tmp_path):
    model, x = linear(), central_images(40)
    np.savez(tmp_path / "same.npz", images=x.numpy())
    y = torch.where(torch.arange(40) < 1, (predictions(model, x) + 1) % 4, predictions(model, x))
    found = robust_accuracy(model, (x, y), FromFile(path=tmp_path / "same.npz"), batch_size=16)
    assert found == (39 / 40, 39 / 40, 40)


def test_a_method_a_module_that_holds_its_classifier_and_inference_weights():
    model, x = small_cnn().train(), images()
    expected, before = FGSM()(Classifier(model), x), copy.deepcopy(model.state_dict())
    holder = nn.Module()
    holder.net, holder.forward = model, model.forward
    holder.live = Classifier(holder, live=True)
    assert len(holder.train().state_dict()) == len(before)
    with torch.inference_mode():
        frozen = small_cnn()
    for attacked in (model.forward, holder.live, frozen):
        torch.testing.assert_close(FGSM()(attacked, x), expected)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
