"""Attacks on models whose answer is known."""

import pytest
import torch
from scipy import ndimage

from advjury import Classifier
from advjury.attacks import (
    APGD,
    BIM,
    FAB,
    FGSM,
    PGD,
    AutoAttack,
    CarliniWagner,
    DeepFool,
    HopSkipJump,
    Spatial,
    Square,
    norms,
)
from advjury.attacks.engine import problem
from advjury.attacks.spatial import transform
from tests.attacks.models import central_images, linear, predictions


def exact_distance(model, x, norm):
    """The smallest (z_y − z_k) / ‖w_y − w_k‖ in the dual norm."""
    weight, logits = model[1].weight.detach(), model(x).detach()
    gaps = logits.amax(1, keepdim=True) - logits
    normals = weight[logits.argmax(1)][:, None] - weight
    dual = {"inf": 1, "2": 2, "1": torch.inf}[norm]
    return (gaps / normals.norm(dual, dim=2)).nan_to_num(torch.inf).amin(1)


@pytest.mark.parametrize(
    ("attack", "slack"),
    [
        (DeepFool(overshoot=0), 0.002),
        (DeepFool(norm="inf", overshoot=0), 0.002),
        *((FAB(norm=norm, steps=5), 0.005) for norm in ("inf", "2", "1")),
        (FAB(norm="2", steps=5, targeted=True), 0.005),
        (CarliniWagner(steps=100, rounds=3), 0.03),
        (CarliniWagner(norm="inf", steps=30, rounds=12), 0.03),
        (HopSkipJump(steps=25), 0.06),
        (HopSkipJump(norm="inf", steps=25), 0.2),
    ],
    ids=lambda value: f"{value.family}-{value.norm}" if hasattr(value, "family") else "",
)
def test_minimum_norm_attacks_find_the_nearest_boundary(attack, slack):
    # Only attacks that compare all classes can know which boundary is the nearest.
    model = linear(4 if isinstance(attack, DeepFool | FAB) else 2)
    x = central_images(spread=0.02)
    y = predictions(model, x)
    found = attack(model, x, y)
    assert (predictions(model, found) != y).all()
    ratio = norms.size(found - x, attack.norm) / exact_distance(model, x, attack.norm)
    assert ratio.min() >= 0.999 and ratio.max() <= 1 + slack


@pytest.mark.parametrize(
    ("make", "norm", "slack"),
    [
        (FGSM, "inf", 0.001),
        (FGSM, "2", 0.001),
        (lambda **ball: PGD(**ball, steps=40), "2", 0.01),
        (lambda **ball: BIM(**ball, sparsity=0.01), "1", 0.01),
        *((lambda **ball: APGD(**ball, steps=30), norm, 0.02) for norm in ("inf", "2", "1")),
        (lambda **ball: APGD(**ball, steps=10, loss="targeted"), "inf", 0.02),
        (lambda **ball: AutoAttack(**ball, steps=5, queries=5), "2", 0.02),
        (lambda **ball: Square(**ball, queries=1000), "inf", 0.2),
        (lambda **ball: Square(**ball, queries=400), "2", 1),
        (lambda **ball: Square(**ball, queries=200), "1", 1.5),
    ],
)
def test_bounded_attacks_succeed_just_beyond_the_boundary(make, norm, slack):
    model, x = linear(2), central_images(1, spread=0.02)
    y, distance = predictions(model, x), exact_distance(model, x, norm).item()
    assert predictions(model, make(norm=norm, eps=distance * (1 + slack))(model, x, y)) != y


def test_targeted_apgd_reaches_a_class_that_is_not_the_runner_up():
    def model(x):  # class 1 is second but out of reach; class 2 is within it
        constant = x.new_ones(len(x))
        return torch.stack(
            [5 * constant, 4.9 * constant, 40 * x.mean((1, 2, 3)) - 18, -constant], 1
        )

    x, y = torch.full((1, 1, 4, 4), 0.5), torch.tensor([0])
    found = [APGD(eps=0.1, steps=5, loss="targeted", targets=n)(model, x, y) for n in (1, 2)]
    assert [model(images).argmax().item() for images in found] == [0, 2]


def test_carlini_wagner_reaches_its_confidence_and_moves_saturated_pixels():
    model, x = linear(), (central_images() > 0.5).float()
    y = predictions(model, x)
    logits = model(CarliniWagner(steps=50, rounds=3, confidence=10)(model, x, y))
    lead = logits.amax(1) - logits.gather(1, y[:, None])[:, 0]
    assert ((lead > 10) & (lead < 11)).all()


def test_fab_counts_only_successes_within_eps():
    model, x = linear(), central_images()
    distance = exact_distance(model, x, "2")
    eps = distance.sort().values[3:5].mean().item()
    found = FAB(norm="2", eps=eps, steps=5)(model, x, predictions(model, x))
    assert torch.equal((found != x).flatten(1).any(1), distance < eps)


@pytest.mark.parametrize(
    "attack",
    [APGD(steps=2), FAB(steps=2), Square(), DeepFool(), CarliniWagner(steps=2), HopSkipJump()],
    ids=lambda attack: attack.family,
)
def test_misclassified_images_stay_clean(attack):
    model, x = linear(), central_images(2)
    assert torch.equal(attack(model, x, (predictions(model, x) + 1) % 4), x)


@pytest.mark.parametrize(
    "attack", [Square(eps=1e-5, queries=37), HopSkipJump(queries=137, probes=10)]
)
def test_queries_are_spent_but_not_exceeded(attack):
    model, x, asked = linear(), central_images(1), []
    y = predictions(model, x)
    (classifier := Classifier(lambda z: asked.append(len(z)) or model(z))).check(x)
    asked.clear()
    attack.run(classifier, x, y, model(x).detach())
    assert attack.queries - 15 <= sum(asked) <= attack.queries


@pytest.mark.parametrize(
    "attack",
    [
        Square(eps=0.03, queries=40),
        CarliniWagner(norm="inf", eps=0.1, steps=30),
        HopSkipJump(steps=2, probes=5),
        Spatial(shifts=2, angles=5),
    ],
    ids=lambda attack: attack.family,
)
def test_dropping_finished_images_late_as_on_a_gpu_changes_nothing(attack, monkeypatch):
    model, x = linear(dtype=torch.float64), central_images().double()
    y = predictions(model, x)
    at_once = attack(model, x, y)
    monkeypatch.setattr(problem, "_may_wait", lambda device, step: step % 8 == 0)
    torch.testing.assert_close(attack(model, x, y), at_once)


def test_square_reaches_the_last_row_and_column():
    def model(x):
        corner = x[:, 0, -1, -1] - x[:, 0, -2, -1] - x[:, 0, -1, -2]
        return torch.stack([torch.full_like(corner, -0.25), corner], 1)

    x, y = torch.full((1, 1, 4, 4), 0.5), torch.tensor([0])
    assert model(Square(eps=0.1, queries=300)(model, x, y)).argmax() == 1


def test_transform_agrees_with_scipy():
    down, across = torch.meshgrid(torch.arange(24.0), torch.arange(32.0), indexing="ij")
    blob = torch.exp(-((down - 9) ** 2 + (across - 20) ** 2) / 12)
    expected = ndimage.rotate(ndimage.shift(blob.numpy(), (1, -3)), -30, reshape=False)
    found = transform(blob[None, None], 1, -3, -30)[0, 0]
    torch.testing.assert_close(found, torch.from_numpy(expected), atol=0.03, rtol=0)


def test_spatial_searches_each_image_or_applies_one_fixed_transform():
    def model(x):  # wrong once the dot is in the middle
        return torch.stack([torch.full((len(x),), 0.9), x[:, 0, 3, 3]], 1)

    x, y = torch.zeros(2, 1, 7, 7), torch.tensor([0, 0])
    x[0, 0, 1, 3] = x[1, 0, 5, 1] = 1
    found = Spatial(rows=2, columns=2, degrees=0, shifts=3)(model, x, y)
    assert model(found).argmax(1).tolist() == [1, 1]
    fixed = Spatial(rows=0, columns=1, degrees=30, shifts=1, angles=1)(model, x, y)
    assert torch.equal(fixed, transform(x, 0, -1, -30))
