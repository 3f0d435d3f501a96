"""A user's detector that withholds its gradient falls to adaptive attacks as its smooth twin does."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import roc_auc_score
from torch import nn

from advjury import Classifier
from advjury.attacks import PGD, JointPGD
from advjury.detectors import Custom, Detector, Fusion, Margin, Witness
from advjury.detectors.attack_target import JuryTarget
from advjury.detectors.heads import Head
from advjury.detectors.jury import Aggregate, Jury
from advjury.detectors.p_values import knots
from advjury.detectors.user_gradients import with_gradient
from advjury.errors import InputError

SHAPE, EPS = (1, 16, 16), 0.1
WEIGHT = torch.randn(256, generator=torch.Generator().manual_seed(1)) / 16


def linear(x):
    return (x.flatten(1) - 0.5) @ WEIGHT.to(x.device)


def roughness(x):
    return x.diff(dim=2).square().mean((1, 2, 3)) + x.diff(dim=3).square().mean((1, 2, 3))


def in_numpy(score):
    return lambda x: score(torch.from_numpy(x.cpu().numpy())).numpy()


def under(mode):
    def score(x):
        with mode():
            return linear(x)

    return score


def through_its_own_gradient(x):
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        (slope,) = torch.autograd.grad(linear(x).square().sum() / 2, x)
    return slope.flatten(1) @ WEIGHT


HIDDEN = {
    "detached": lambda x: linear(x.detach()),
    "data": lambda x: linear(x.data),
    "half detached": lambda x: linear(x).detach() + 1e-3 * x.mean((1, 2, 3)),
    "no_grad": under(torch.no_grad),
    "inference_mode": under(torch.inference_mode),
    "own gradient": through_its_own_gradient,
    "list": lambda x: linear(x).tolist(),
    "items": lambda x: [value.item() for value in linear(x)],
    "numpy": in_numpy(linear),
    "half numpy": lambda x: torch.tensor(in_numpy(linear)(x.detach())) + 1e-3 * x.mean((1, 2, 3)),
    "rounded": lambda x: linear(x).round(decimals=1),
    "rounded in numpy": lambda x: np.round(in_numpy(linear)(x), 2),
    "8-bit input": lambda x: linear((255 * x).to(torch.uint8).float() / 255),
    "thresholded": lambda x: linear(x) > 0,
    "where": lambda x: torch.where(linear(x) < 0, 0.0, 1.0),
    "count": lambda x: (linear(x)[:, None] > torch.linspace(-1, 1, 9)).sum(1),
    "sign": lambda x: linear(x).sign(),
    "jump": lambda x: (linear(x) > 0).float() + 1e-3 * x.mean((1, 2, 3)),
}


def gradient(score, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(score(x).sum(), x)[0].flatten(1)


def smooth_images(count, shape=SHAPE):
    coarse = 0.3 + 0.4 * torch.rand(count, shape[0], 3, 3)
    return F.interpolate(coarse, shape[1:], mode="bilinear") + 0.02 * torch.randn(count, *shape)


@pytest.mark.parametrize("name", HIDDEN)
def test_the_score_stays_exact_and_the_gradient_is_the_smooth_twins(name):
    detector, x = Custom(HIDDEN[name], "higher"), smooth_images(3)
    model = nn.Sequential(nn.Flatten(), nn.Linear(256, 2))
    attacked = detector(model, x.clone().requires_grad_())
    torch.testing.assert_close(attacked.detach(), detector(model, x))
    found = gradient(lambda images: detector(model, images), x)
    assert F.cosine_similarity(found, WEIGHT[None], eps=1e-20).min() > 0.9


def test_a_true_gradient_is_left_as_it_is(placement):
    def runner_up(x):
        values = x.flatten(1) * (x.flatten(1) > 0.5)
        return (values - 1e9 * (values >= values.amax(1, keepdim=True))).logsumexp(1)

    x = smooth_images(3).to(placement[0])
    found = gradient(lambda images: with_gradient(runner_up, images), x)
    torch.testing.assert_close(found, gradient(runner_up, x))


def test_an_estimate_is_made_on_the_inputs_device(placement):
    device, default = placement
    detector, x = Custom(in_numpy(linear), "higher"), smooth_images(1).to(device)
    classifier = Classifier(nn.Sequential(nn.Flatten(), nn.Linear(256, 2))).to(device)
    with torch.device(default):
        found = gradient(lambda images: detector(classifier, images), x)
    torch.testing.assert_close(found.cpu(), WEIGHT[None], atol=1e-3, rtol=0)


def test_a_large_input_is_estimated_along_likely_directions_or_refused():
    x, model = smooth_images(1, (3, 40, 40)), nn.Flatten()
    weight = torch.randn(x.numel())

    def opaque(images):
        return torch.from_numpy(images.detach().flatten(1).numpy() @ weight.numpy())

    def with_stand_in(images):
        stand_in = images.flatten(1) @ weight
        return opaque(images) + (stand_in - stand_in.detach())

    def found(score):
        return gradient(lambda images: Custom(score, "higher")(model, images), x)

    assert F.cosine_similarity(found(in_numpy(roughness)), gradient(roughness, x), eps=1e-20) > 0.9
    with pytest.raises(InputError, match=r"4,800 values.*Write the detector in torch"):
        found(opaque)
    assert F.cosine_similarity(found(with_stand_in), weight[None]) > 0.99


class OnImages(Detector):
    def extract(self, seen):
        return torch.from_numpy(in_numpy(linear)(seen.images))


class OnLogits(Detector):
    def extract(self, seen):
        return torch.from_numpy(seen.logits.numpy()[:, 2].copy())


class NumPyHead(Head):
    learns = False

    def fit(self, features, adversarial):
        pass

    def forward(self, features):
        return torch.from_numpy(features.numpy()[:, 0].astype(float))


class WithHead(Detector):
    def __init__(self):
        super().__init__(NumPyHead())

    def extract(self, seen):
        return linear(seen.images)


class Frozen(nn.Module):
    @torch.no_grad()
    def forward(self, x):
        return torch.stack([linear(x) * 0, linear(x), linear(x)], 1)


def problem():
    """Return a classifier whose third logit is the detectors' score less 9, and images of class 0."""
    model, x = nn.Sequential(nn.Flatten(), nn.Linear(256, 3)), smooth_images(12)
    with torch.no_grad():
        model[1].weight[:] = torch.stack([0 * WEIGHT, WEIGHT / 2 + torch.randn(256) / 16, WEIGHT])
        model[1].bias[:] = torch.tensor([0, 0, -9 - WEIGHT.sum() / 2])
        model[1].bias[1] -= model(x)[:, 1].max() + 0.05
    return Classifier(model), x, torch.zeros(len(x), dtype=torch.long)


@pytest.mark.parametrize("detector", [OnImages(), OnLogits(), WithHead(), Witness(Frozen())])
def test_a_subclass_a_head_and_a_witness_get_a_gradient_too(detector):
    classifier, x, _ = problem()
    found = gradient(lambda images: detector(classifier, images), x[:2])
    assert F.cosine_similarity(found, WEIGHT[None]).min() > 0.99


@pytest.mark.parametrize("name", ["numpy", "rounded", "detached"])
@pytest.mark.parametrize("against", ["user", "fusion", "mean", "veto"])
def test_it_is_broken_alone_and_as_a_member(name, against):
    classifier, x, y = problem()
    members = {"user": Custom(HIDDEN[name], "higher"), "other": Custom(roughness, "lower")}
    blind = PGD(eps=EPS)(classifier, x, y)
    both, labels = torch.cat([x, blind]), torch.arange(2 * len(x)) >= len(x)
    members["fusion"] = Fusion({"user": members["user"], "margin": Margin(top=0)}, "logistic")
    members["margin"] = members["fusion"].members[1]
    for member in members.values():
        features = member.features(classifier, both)
        member.fit(features, labels).calibrate(features, labels)
        member.natural_ranks = knots(member(classifier, x))
    rules = {"mean": Aggregate("mean", ("user", "other"))}
    jury = Jury(members, rules | {"veto": Aggregate("veto", ("user", "other"), shares=(0.5, 0.5))})

    attack = JointPGD(eps=EPS, steps=12, targets=1).aimed_at(JuryTarget(jury, against))
    logits, scores = jury(classifier, torch.cat([x, attack(classifier, x[:4], y[:4])]))
    assert (logits[len(x) :].argmax(1) == 1).all()
    assert roc_auc_score(labels, jury(classifier, both)[1]["user"]) > 0.95
    assert roc_auc_score(torch.arange(len(logits)) >= len(x), scores[against]) < 0.1


def test_a_bare_verdict_from_numpy_is_evaded_wherever_a_smaller_change_suffices():
    classifier, x, y = problem()
    detector = Custom(lambda images: in_numpy(roughness)(images) > 0.006, "higher")
    assert detector(classifier, PGD(eps=EPS)(classifier, x, y)).all()
    small = PGD(eps=0.03)(classifier, x, y)
    possible = (classifier(small).argmax(1) != y) & (detector(classifier, small) == 0)
    attack = JointPGD(eps=EPS, steps=10, targets=1).aimed_at(JuryTarget(Jury({"d": detector}), "d"))
    found = attack(classifier, x, y)
    evaded = (classifier(found).argmax(1) != y) & (detector(classifier, found) == 0)
    assert possible.any() and evaded[possible].all()
