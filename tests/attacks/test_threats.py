"""Patches, universal patterns and the L0 attack, on models whose answer is known."""

import itertools

import pytest
import torch
from torch import nn

from advjury import Classifier, robust_accuracy
from advjury.attacks import Group, Patch, SparseL0, Universal, load_suite
from advjury.errors import InputError
from tests.attacks.models import batch_for, central_images, linear, predictions, small_cnn

ZEROS = torch.zeros(64, dtype=torch.long)


def stubborn():
    """A linear model that always says 0, and the gradient [C, H, W] of its margin."""
    model = linear(2)
    with torch.no_grad():
        model[1].bias[0] += 200
    return model, (model[1].weight[1] - model[1].weight[0]).detach().view(3, 6, 6)


def changed(found, x):
    return (found != x).any(1)


def corners(found, x):
    """The top left pixel of what changed in each image."""
    return [tuple(pixels.nonzero()[0].tolist()) for pixels in changed(found, x)]


@pytest.mark.parametrize("area", [9, 15, 0.25])
def test_a_patch_takes_the_best_colours_in_one_square_at_any_place(area):
    (model, slope), x = stubborn(), central_images(200)
    found = Patch(area=area, steps=16)(model, x)
    expected = x.clone()
    for image, (top, left) in zip(expected, corners(found, x), strict=True):
        window = slice(None), slice(top, top + 3), slice(left, left + 3)
        image[window] = (slope[window] > 0).float()
    assert torch.equal(found, expected)
    assert set(corners(found, x)) == set(itertools.product(range(4), range(4)))


def test_a_universal_patch_is_the_best_on_average_over_its_places():
    (model, slope), x = stubborn(), central_images(64)
    attack = Patch(area=16, universal=True, steps=60, batch_size=64).fit(model, x)
    mean = slope.unfold(1, 4, 1).unfold(2, 4, 1).mean((1, 2))
    clear = mean.abs() > 0.1
    assert clear.sum() > 30 and torch.equal(attack.pattern[clear], (mean > 0).float()[clear])
    others = 1 - x
    found = attack(model, others)
    assert (changed(found, others).sum((1, 2)) == 16).all() and len({*corners(found, others)}) == 9
    for image, (top, left) in zip(found, corners(found, others), strict=True):
        assert torch.equal(image[:, top : top + 4, left : left + 4], attack.pattern)


@pytest.mark.parametrize("target", [None, 1])
@pytest.mark.parametrize(("norm", "eps"), [("inf", 0.1), ("2", 0.5)])
def test_a_universal_perturbation_is_the_steepest_in_its_ball(norm, eps, target):
    (model, slope), x = stubborn(), central_images(16)
    attack = Universal(norm=norm, eps=eps, steps=80, target=target).fit(model, x)
    best = eps * (slope.sign() if norm == "inf" else slope / slope.norm())
    torch.testing.assert_close(attack(model, 1 - x), 1 - x + best, atol=1e-4, rtol=0)


def test_a_pattern_fools_images_that_it_has_not_met_far_more_than_noise():
    model, x = small_cnn(), torch.rand(264, 3, 6, 6, generator=torch.Generator().manual_seed(0))
    attack, unseen = Universal(eps=0.08, steps=20).fit(model, x[:64]), x[64:]
    noise = attack.with_pattern(attack.pattern.flatten()[torch.randperm(108)].view(3, 6, 6))
    clean = predictions(model, unseen)
    learnt, chance = (
        (predictions(model, a(model, unseen)) != clean).sum() for a in (attack, noise)
    )
    assert learnt > 100 and learnt > 2 * chance


def test_a_pattern_follows_from_the_first_examples_and_the_seed_alone(monkeypatch):
    model, x = small_cnn().double(), central_images(20, 0.2).clamp(0, 1).double()
    attack = Universal(norm=2, steps=6, examples=12, batch_size=5)
    first = attack.fit(model, x)
    monkeypatch.setattr(Classifier, "pass_size", lambda self, x: 2)
    torch.testing.assert_close(attack.fit(model, x[:12]).pattern, first.pattern)
    group = Group("g", {"a": attack}).seeded(1)
    other = group.with_patterns(group.learn_patterns(Classifier(model), batch_for(small_cnn())))
    assert not other.unfitted and other.describe() != group.describe()
    assert not torch.allclose(group.arms["a"].fit(model, x).pattern, first.pattern)


@pytest.mark.parametrize("pixels", [2, 0.06])
def test_l0_finds_the_pixels_that_exhaustive_search_finds(pixels):
    (model, _), x = stubborn(), central_images(3, 0.3).clamp(0, 1)
    found = SparseL0(pixels=pixels, steps=2)(model, x)
    assert (changed(found, x).sum((1, 2)) == 2).all()
    colours = torch.tensor(list(itertools.product([0.0, 1.0], repeat=3)))
    for image, result in zip(x, found, strict=True):
        tries = image.flatten(1).repeat(36, 8, 1, 1)
        for place in range(36):
            tries[place, :, :, place] = colours
        base, *margins = model(
            torch.cat([image[None], result[None], tries.view(-1, 3, 6, 6)])
        ).diff()
        gains = (torch.stack(margins[1:]) - base).view(36, 8).amax(1)
        assert (margins[0] - base).item() == pytest.approx(gains.topk(2).values.sum().item(), 1e-4)


def test_l0_reaches_a_target_and_leaves_a_misclassified_image_alone():
    model, x = linear(), central_images()
    target = model(x).argmin(1)
    found = SparseL0(pixels=8)(model, x, target=target)
    assert torch.equal(predictions(model, found), target)
    assert (changed(found, x).sum((1, 2)) <= 8).all()
    assert torch.equal(SparseL0(pixels=8)(model, x, target), x)


def test_rounding_keeps_the_bundled_threats_within_their_budgets():
    classifier = Classifier(small_cnn())
    x = torch.randint(256, (2, 3, 20, 20), generator=torch.Generator().manual_seed(0)) / 255
    batch = type(batch_for(classifier))(torch.arange(2), predictions(classifier, x), x)
    found = {}
    for group in load_suite("threats").groups:
        group = group.with_patterns(group.learn_patterns(classifier, batch))
        found[group.name] = group.attack(classifier, batch).variants[:, 0]
    assert (found.pop("universal") - x).abs().max() == pytest.approx(10 / 255, abs=1e-6)
    counts = {name: changed(images, x).sum((1, 2)).tolist() for name, images in found.items()}
    assert counts == {"patch": [16, 16], "universal-patch": [16, 16], "l0": [4, 4]}


def test_what_cannot_work_is_refused():
    model, x = small_cnn(), central_images(4)
    fitted = Universal(steps=1).fit(model, x)
    for cause, call in {
        r"attack.fit\(classifier, x\)": lambda: Universal()(model, x),
        "'patch' has learnt no": lambda: robust_accuracy(
            model, (x, predictions(model, x)), Patch(universal=True)
        ),
        "Set `universal`": lambda: Patch().fit(model, x),
        "does not suit images": lambda: fitted(model, x[:, :, :5]),
        "as a setting": lambda: fitted(model, x, target=1),
        "Name a class": lambda: Universal(target="random"),
        "at least one": lambda: Universal().fit(model, x[:0]),
        "one label for each": lambda: Universal().fit(model, x, ZEROS),
        "Unknown loss": lambda: Patch(loss="kl"),
        "area must be above 0": lambda: Patch(area=0),
        "pixels must not be negative": lambda: SparseL0(pixels=-1),
    }.items():
        with pytest.raises(InputError, match=cause):
            call()


def test_a_pattern_is_learnt_on_the_surrogate():
    (model, slope), x = stubborn(), central_images(4)
    judge = nn.Sequential(nn.Flatten(), nn.Linear(108, 2))
    attack = Universal(eps=0.1, steps=30, surrogate=model).fit(judge, x, ZEROS[:4])
    torch.testing.assert_close(attack.pattern, 0.1 * slope.sign())
