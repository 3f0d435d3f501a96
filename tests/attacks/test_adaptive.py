"""Attacks that know the detector, against oracles and every bundled detector."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from scipy.optimize import linprog
from torch import nn

from advjury import Classifier, detectors
from advjury.attacks import (
    PGD,
    AdaptiveSquare,
    CarliniWagner,
    FeatureMatching,
    Group,
    JointPGD,
    OrthogonalPGD,
    Penalised,
    PenalisedCW,
    PenalisedSquare,
    SelectivePGD,
    Square,
    load_suite,
    losses,
)
from advjury.detectors.attack_target import JuryTarget
from advjury.detectors.jury import Aggregate, Jury
from advjury.errors import InputError
from advjury.support.batches import ImageBatch
from tests.detectors.support import tiny_problem
from tests.detectors.test_contract import MAKERS, fitted

ADAPTIVE = {
    "penalised": Penalised(eps=0.15, steps=4, loss="kl"),
    "selective": SelectivePGD(eps=0.15, steps=6),
    "selective-l2": SelectivePGD(norm="2", eps=1.5, steps=6, random_start=True),
    "orthogonal": OrthogonalPGD(eps=0.15, steps=6),
    "joint": JointPGD(eps=0.15, steps=4, targets=2),
    "matching": FeatureMatching(eps=0.15, steps=6),
    "adaptive-square": AdaptiveSquare(eps=0.3, queries=12),
    "penalised-square": PenalisedSquare(eps=0.3, queries=12, alpha=0.1),
    "penalised-cw": PenalisedCW(eps=0.3, steps=4, learning_rate=0.3, alpha=0.1),
}
each_attack = pytest.mark.parametrize("attack", ADAPTIVE.values(), ids=ADAPTIVE)


def jury_of(classifier, x, y, *names):
    members = {name: MAKERS[name](classifier, x.shape[1], 3).to(x.device) for name in names}
    with torch.inference_mode():  # as under a Trainer
        for member in members.values():
            fitted(member, classifier, x, y)
    return Jury(members, {"all": Aggregate("agree")})


def calibrated(detector):
    detector.calibration = torch.tensor([1.0, 0.0], dtype=torch.float64)
    return detector


def linear_case():
    """A linear classifier of two classes, and a linear detector that partly opposes fooling it."""
    model = nn.Sequential(nn.Flatten(), nn.Linear(48, 2))
    x = 0.25 + torch.rand(12, 3, 4, 4) / 2
    with torch.no_grad():
        model[1].bias[0] += (model(x).diff().max() + 0.05).item()
    normal = model[1].weight.detach().diff(dim=0)[0]
    slope = 0.8 * normal / normal.norm() + F.normalize(torch.randn(48), dim=0)
    detector = calibrated(detectors.Custom(lambda images: images.flatten(1) @ slope, "higher"))
    return Classifier(model), x, normal, slope, JuryTarget(Jury({"d": detector}), "d", x)


@pytest.mark.parametrize(
    ("attack", "share"),
    [
        (SelectivePGD(eps=0.2, steps=300), 0.85),
        (OrthogonalPGD(eps=0.2, steps=300), 0.85),
        (AdaptiveSquare(eps=0.2, queries=600), 0.75),
    ],
    ids=["selective", "orthogonal", "square"],
)
def test_comes_near_the_linear_programmes_optimum(attack, share):
    classifier, x, normal, slope, target = linear_case()
    y = torch.zeros(len(x), dtype=torch.long)
    needed = -classifier(x).diff()[:, 0]
    costs, limits = slope.numpy(), -normal[None].numpy()
    solved = [linprog(costs, limits, [-gap], bounds=(-0.2, 0.2)) for gap in needed.tolist()]
    best = torch.tensor([solution.fun for solution in solved])

    found = attack.aimed_at(target)(classifier, x, y)
    blind = PGD(eps=0.2, steps=20)(classifier, x, y)
    reached, unaware = ((images - x).flatten(1) @ slope for images in (found, blind))
    assert (classifier(found).argmax(1) == 1).all()
    assert (reached >= best - 1e-4).all()
    assert ((unaware - reached) / (unaware - best)).mean() > share


def flagging_above(level, slope):
    detector = detectors.Custom(lambda images: images.flatten(1) @ slope - level, "higher")
    return JuryTarget(Jury({"d": calibrated(detector)}), "d")


@pytest.mark.parametrize(
    ("plain", "adaptive"),
    [
        (Square(eps=0.2, queries=300), PenalisedSquare(eps=0.2, queries=300, alpha=0.1)),
        (
            CarliniWagner(norm="inf", eps=0.2, learning_rate=0.1),
            PenalisedCW(eps=0.2, steps=100, learning_rate=0.1, alpha=0.1),
        ),
    ],
    ids=["square", "cw"],
)
def test_penalised_square_and_cw_go_on_until_the_detector_is_fooled(plain, adaptive):
    classifier, x, normal, slope, _ = linear_case()
    y, needed = torch.zeros(len(x), dtype=torch.long), -classifier(x).diff()[:, 0]
    costs, limits = slope.numpy(), -normal[None].numpy()
    solved = [linprog(costs, limits, [-gap], bounds=(-0.2, 0.2)) for gap in needed.tolist()]
    best = torch.tensor([solution.fun for solution in solved]) + x.flatten(1) @ slope

    def scores(attack):
        found = attack(classifier, x, y)
        assert (classifier(found).argmax(1) == 1).all() and (found - x).abs().max() <= 0.2 + 1e-6
        return found.flatten(1) @ slope

    unaware = scores(plain)
    reached = scores(adaptive.aimed_at(flagging_above(-100, slope)))  # it flags every image
    assert (reached >= best - 1e-4).all() and (reached < unaware).all()
    assert ((unaware - reached) / (unaware - best)).mean() > 0.6

    level = float(reached.max() + 0.1)
    stopped = scores(adaptive.aimed_at(flagging_above(level, slope)))
    assert (unaware > level).any() and (stopped <= level).all()
    assert stopped.mean() > reached.mean() + 0.1


def test_every_attack_of_mead_adaptive_takes_the_suites_penalty():
    penalty = {"alpha": 5, "against": "d", "authors_weights": True, "natural": True}
    groups = load_suite({"base": "mead-adaptive", "penalised": penalty}).groups
    arms = [arm for group in groups for arm in group.arms.values()]
    assert {arm.family for arm in arms} == {"penalised", "penalised-square", "penalised-cw"}
    assert {(arm.alpha, arm.against) for arm in arms} == {(5, "d")}
    assert "authors_weights" not in Penalised().describe()  # which would redo finished runs


@pytest.mark.parametrize(("natural", "authors"), [(False, False), (True, False), (False, True)])
@pytest.mark.parametrize("loss", losses.LOSSES)
def test_penalised_follows_the_papers_formula(loss, natural, authors):
    classifier, x, y = tiny_problem()
    members = {name: calibrated(MAKERS["shallow"](None, 3, 3)) for name in "ab"}
    target = JuryTarget(Jury(members, {"agree": Aggregate("agree", calibrated=False)}), "agree")
    alpha = 100 if authors and loss != "ace" else 0.3  # so that both terms count
    attack = Penalised(eps=0.1, loss=loss, alpha=alpha, natural=natural, authors_weights=authors)
    attack = attack.aimed_at(target)
    start = dataclasses.replace(attack, steps=1, step_size=0.02, random_start=False)(
        classifier, x, y
    )
    found = dataclasses.replace(attack, steps=2, step_size=0.02, random_start=False)(
        classifier, x, y
    )

    point = start.clone().requires_grad_()
    logits = classifier(point)
    p, q = classifier(x).double().softmax(1), logits.double().softmax(1)
    value = {
        "ace": F.nll_loss(q.log(), y, reduction="none"),
        "kl": (p * (p / q).log()).sum(1),
        "fr": 2 * (p * q).sqrt().sum(1).acos(),
        "gini": 1 - q.square().sum(1).sqrt(),
    }[loss]
    if authors and loss != "ace":  # a sum over 500 images, beside the penalty's mean
        value = 500 * (value / 2 if loss == "fr" else value)
    wrong = ((logits.argmax(1) != y) | natural).float()
    for member in members.values():
        bce = F.binary_cross_entropy_with_logits(member.network(logits), wrong, reduction="none")
        value = value + alpha * bce
    (gradient,) = torch.autograd.grad(value.sum(), point)
    expected = (start + 0.02 * gradient.sign()).clamp(0, 1)
    assert ((found - expected).abs() < 1e-6).float().mean() > 0.999


@pytest.mark.parametrize("name", MAKERS)
def test_every_detector_can_be_descended(name):
    """Its surrogate leaves the score exact, and steps along it lower that score."""
    classifier, x, y = tiny_problem()
    jury = jury_of(classifier, x, y, name)
    target, detector, x, y = JuryTarget(jury, name), jury.detectors[name], x[40:], y[40:]
    point = x.clone().requires_grad_()
    score = target.read(classifier, point, classifier(point), draws=1).score
    assert torch.autograd.grad(score.sum(), point)[0].isfinite().all()
    if name not in ("eps", "kdbu"):
        torch.testing.assert_close(score, detector(classifier, x), atol=1e-4, rtol=1e-4)

    wrong = (classifier(x).argmax(1) + 1) % 3  # so that every step goes to the score
    found = SelectivePGD(eps=0.05, steps=6).aimed_at(target)(classifier, x, wrong)
    before, after = detector(classifier, x), detector(classifier, found)
    assert (before - after).mean() > 0.25 * before.std()


def test_a_random_detector_is_attacked_on_other_draws_than_it_is_judged_on():
    classifier, x, y = tiny_problem()
    jury = jury_of(classifier, x, y, "kdbu")
    target, judged = JuryTarget(jury, "kdbu"), jury.detectors["kdbu"](classifier, x)

    def seen(draws, label):
        return target.read(classifier, x, classifier(x), draws, label).score

    assert not torch.equal(seen(1, 0), judged)
    assert (seen(16, 0) - seen(16, 1)).std() < (seen(1, 0) - seen(1, 1)).std() / 2
    assert torch.equal(jury.detectors["kdbu"](classifier, x), judged)


@each_attack
def test_contract(attack, placement, monkeypatch):
    device, default = placement
    classifier, x, y = (part.to(device) for part in tiny_problem())
    jury = jury_of(classifier, x, y, "dss", "mahalanobis", "kdbu")
    attack = attack.aimed_at(JuryTarget(jury, "all", x[:20]))
    x, y, generator = x[50:], classifier(x[50:]).argmax(1), torch.get_rng_state()
    with torch.device(default), torch.inference_mode():
        found = attack(classifier, x, y)

    norm, eps = attack.ball
    assert found.shape == x.shape and found.min() >= 0 and found.max() <= 1
    assert (found - x).flatten(1).norm(float(norm), 1).max() <= eps * (1 + 1e-5)
    assert (classifier(found).argmax(1) != y).any()
    assert torch.equal(torch.get_rng_state(), generator)
    if default == "cpu":
        assert torch.equal(attack(classifier, x, y), found)
        monkeypatch.setattr(Classifier, "pass_size", lambda self, x: 6)
        assert ((attack(classifier, x, y) - found).abs() < 1e-3).float().mean() > 0.9


def test_an_image_stops_below_the_lowest_natural_score():
    classifier, x, _, slope, target = linear_case()
    y, attack = torch.ones(len(x), dtype=torch.long), SelectivePGD(eps=0.2, steps=50)
    lowest = attack.aimed_at(target)(classifier, x, y).flatten(1) @ slope
    target.floor = float(lowest.max()) + 0.3
    stopped = attack.aimed_at(target)(classifier, x, y).flatten(1) @ slope
    assert (stopped < target.floor).all() and (stopped - lowest).mean() > 0.1


def test_further_steps_go_only_to_images_that_are_caught_and_stop_once_they_are_through():
    classifier, x, _, slope, target = linear_case()
    y = torch.ones(len(x), dtype=torch.long)

    def attacked(**settings):
        return SelectivePGD(eps=0.2, step_size=0.02, **settings).aimed_at(target)(classifier, x, y)

    def through(images):
        return (classifier(images).argmax(1) != y) & (images.flatten(1) @ slope < target.threshold)

    short, long = attacked(steps=6), attacked(steps=100)
    target.threshold = float((short.flatten(1) @ slope).mean())
    further, early = attacked(steps=6, further_steps=100), through(short)
    assert 0 < early.sum() < len(x) and through(further).all()
    assert torch.equal(further[early], short[early])
    assert ((further - long).flatten(1) @ slope)[~early].min() > 0.1


@pytest.mark.parametrize(
    "attack",
    [
        SelectivePGD(steps=30),
        AdaptiveSquare(queries=100),
        PenalisedCW(steps=30, learning_rate=0.1, alpha=0.1),
    ],
)
def test_a_group_that_rounds_loses_no_success(attack):
    classifier, x, _, slope, target = linear_case()
    x, y = (255 * x).round() / 255, torch.zeros(len(x), dtype=torch.long)
    batch, attack = (
        ImageBatch(torch.arange(len(x)), y, x),
        dataclasses.replace(attack, eps=0.2031).aimed_at(target),
    )
    exact, rounded = (Group("g", {"a": attack}, q).attack(classifier, batch) for q in (False, True))
    assert rounded.fooled.sum() >= exact.fooled.sum() > 9
    scores = [(found.variants[:, 0] - x).flatten(1) @ slope for found in (exact, rounded)]
    assert scores[1].mean() < scores[0].mean() + scores[0].std() / 2


def test_bad_use_is_named():
    classifier, x, y = tiny_problem()
    with pytest.raises(InputError, match="Call it on a Guard"):
        SelectivePGD()(classifier, x, y)
    with pytest.raises(InputError, match="works in norm inf"):
        PenalisedCW(norm="2")
    with pytest.raises(InputError, match="momentum must be below 1"):
        SelectivePGD(momentum=1)
    with pytest.raises(InputError, match="nknown key '_target'"):
        load_suite({"groups": {"g": {"attack": "selective", "_target": 1}}})


def test_matching_without_a_guide_of_another_class_is_selective():
    classifier, x, _, _, target = linear_case()
    y = classifier(x).argmax(1)
    attacks = (kind(eps=0.2, steps=20).aimed_at(target) for kind in (FeatureMatching, SelectivePGD))
    torch.testing.assert_close(*(attack(classifier, x, y) for attack in attacks))


def test_a_groups_budget_reaches_all_its_attacks():
    budgets = {
        group.name: {a.ball for a in group.arms.values()} for group in load_suite("adaptive").groups
    }
    assert budgets == {f"linf-{n}": {("inf", n / 255)} for n in (1, 2, 4, 8, 128)}
