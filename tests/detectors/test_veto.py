"""The witness, novelty, the veto and the attack on all of them, against independent oracles."""

import math

import numpy as np
import pytest
import torch
from scipy import optimize, special, stats
from sklearn.metrics import roc_auc_score
from torch import nn

from advjury import Classifier
from advjury.attacks import JointPGD, SelectivePGD
from advjury.detectors import Detector, Margin, Novelty, Witness
from advjury.detectors.attack_target import JuryTarget
from advjury.detectors.jury import Aggregate, Jury
from advjury.detectors.p_values import knots, surprise
from advjury.errors import InputError
from advjury.evaluation.binarization import trial
from advjury.evaluation.metrics import threshold_at
from advjury.experiment.config.detectors import Roster


def linear(seed, classes=4):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Flatten(), nn.Linear(32, classes)).double()


def test_the_witness_gives_its_log_odds_against_the_classifiers_label():
    model, witness, x = linear(0), linear(1), torch.rand(20, 2, 4, 4).double()
    p = special.softmax(witness(x).detach().numpy(), 1)[np.arange(20), model(x).argmax(1)]
    np.testing.assert_allclose(Witness(witness)(model, x), special.logit(1 - p), atol=1e-5)
    with pytest.raises(InputError, match="3 classes, and the classifier 4"):
        Witness(linear(1, 3))(model, x)


def test_novelty_is_a_density_of_the_natural_examples_alone():
    natural, far = torch.randn(500, 3) @ torch.randn(3, 3), 6 * torch.randn(100, 3)
    features, adversarial = torch.cat([natural, far]), torch.arange(600) >= 500
    alone = Novelty({"m": Margin()}, components=1).fit(natural, adversarial[:500])
    assert torch.equal(
        Novelty({"m": Margin()}, 1).fit(features, adversarial).score(far), alone.score(far)
    )
    z = 3 * np.arcsinh(
        (features.double().numpy() - natural.numpy().mean(0)) / natural.numpy().std(0) / 3
    )
    density = stats.multivariate_normal(
        z[:500].mean(0), np.cov(z[:500].T, bias=True) + 0.01 * np.eye(3)
    )
    np.testing.assert_allclose(alone.score(features), -density.logpdf(z), rtol=1e-4)


def test_novelty_sees_the_gap_between_two_clusters():
    natural = torch.randn(600, 2) / 4 + torch.tensor([[-3.0, 0.0], [3.0, 0.0]]).repeat(300, 1)
    novelty = Novelty({"m": Margin()}).fit(natural, torch.zeros(600, dtype=torch.bool))
    scores = novelty.score(torch.cat([natural, torch.randn(100, 2) / 4]))
    assert roc_auc_score(np.arange(700) >= 600, scores) > 0.999


@pytest.mark.parametrize("law", [stats.expon(2, 3), stats.norm(-5, 0.01), stats.logistic(0, 100)])
def test_ranks_follow_the_natural_scores_law(law):
    ranks = knots(torch.from_numpy(law.rvs(20_000, random_state=0)))
    p = np.array([0.7, 0.3, 0.08, 0.03, 0.01])
    np.testing.assert_allclose(surprise(torch.from_numpy(law.isf(p)), ranks), -np.log(p), atol=0.2)


@pytest.mark.parametrize("seed", range(10))
def test_ranks_keep_the_order_of_any_scores(seed):
    torch.manual_seed(seed)
    naturals = (torch.randn(2 + seed**3) * seed).round() * 10.0 ** (
        seed - 5
    )  # with ties, or all equal
    found = surprise(torch.linspace(-50, 50, 101).double() * 10.0 ** (seed - 5), knots(naturals))
    assert found.isfinite().all() and (found.diff() > 0).all()


def test_each_member_gets_its_share_of_the_false_alarms_and_cannot_be_outvoted():
    laws = {"a": stats.expon(), "b": stats.norm(50, 9), "c": stats.logistic(0, 0.01)}
    shares = (0.6, 0.3, 0.1)
    jury = Jury(
        {n: Margin() for n in laws}, {"veto": Aggregate("veto", tuple(laws), shares=shares)}
    )

    def naturals(seed):
        draws = (law.rvs((40_000, 1), random_state=seed + n) for n, law in enumerate(laws.values()))
        return dict(zip(laws, map(torch.from_numpy, draws), strict=True))

    for name, scores in naturals(0).items():
        jury.detectors[name].natural_ranks = knots(scores)
    threshold, fresh = threshold_at(jury.score(naturals(0))["veto"], 0.05), jury.score(naturals(9))
    assert float((fresh["veto"] > threshold).double().mean()) == pytest.approx(0.05, abs=0.004)
    raised = (jury.objections("veto", fresh) > threshold).double().mean(0)
    assert raised.tolist() == pytest.approx([0.05 * share for share in shares], abs=0.003)
    bought = {"a": torch.tensor([[9.0]]), "b": torch.tensor([[-1e9]]), "c": torch.tensor([[-1e9]])}
    assert jury.score(bought)["veto"] > threshold


def test_a_vetos_settings():
    veto = Roster(["veto"]).aggregates["veto"]
    assert (veto.members, veto.shares) == (("witness", "fusion", "novelty"), (4 / 7, 2 / 7, 1 / 7))
    roster = Roster({"veto": {"members": ["fusion", "nss"], "shares": {"nss": 3}}, "fusion": {}})
    assert roster.aggregates["veto"].shares == (0.25, 0.75) and "dss" in roster.entries
    for settings, cause in (
        ({"shares": {"nss": 1}}, "Unknown member 'nss'"),
        ({"shares": {"witness": 0}}, "above 0"),
        ({"members": ["agree", "nss"]}, "cannot be a member"),
    ):
        with pytest.raises(InputError, match=cause):
            Roster({"veto": settings})


def test_the_joint_attack_gets_through_two_linear_witnesses_where_a_linear_program_does():
    model, witnesses = linear(0, 2), [linear(1, 2), linear(2, 2)]
    x, eps = 0.2 + 0.6 * torch.rand(60, 2, 4, 4).double(), 0.08
    y, names = model(x).argmax(1), ("a", "b")
    jury = Jury(dict(zip(names, map(Witness, witnesses), strict=True)))
    jury.aggregates["veto"] = Aggregate("veto", names, shares=(0.5, 0.5))
    for member in jury.detectors.values():  # it objects unless it agrees
        member.natural_ranks = torch.tensor(
            [[0.0, 0.05], [-math.log(0.5), 1 - math.log(0.5)]]
        ).double()
    best = []
    for image, sign in zip(x.flatten(1).numpy(), (1 - 2 * y).tolist(), strict=True):
        layers = [network[1] for network in (model, *witnesses)]
        w, b = (
            sign
            * torch.stack([getattr(layer, key).diff(dim=0)[0] for layer in layers]).detach().numpy()
            for key in ("weight", "bias")
        )
        bounds = [(-eps, eps)] * 32 + [(None, None)]
        program = optimize.linprog(
            [0] * 32 + [-1], np.c_[-w, np.ones(3)], w @ image + b, bounds=bounds
        )
        best.append(-program.fun)  # the largest lead that the other class can have in all three
    found = JointPGD(eps=eps, steps=100).aimed_at(JuryTarget(jury, "veto"))(model, x, y)
    logits, scores = jury(Classifier(model), found)
    through, best = (logits.argmax(1) != y) & (scores["veto"] <= 0), torch.tensor(best)
    assert through[best > 0.02].all() and not through[best < 0].any()
    assert 10 < through.sum() < 50


class TouchedBackground(Detector):
    """Whether anything is drawn in the top two rows, which no gradient tells."""

    def extract(self, seen):
        return (seen.images[:, :, :2] != 0).flatten(1).any(1).to(seen.images)


@pytest.mark.parametrize("random_start", [False, True])
@pytest.mark.parametrize("masked", [False, True])
def test_the_joint_attack_spares_a_flat_background_wherever_the_rest_suffices(random_start, masked):
    model, eps = linear(0, 2), 0.05
    x = 0.2 + 0.6 * torch.rand(60, 1, 8, 4).double()
    x[:, :, :3] = 0  # the third row borders on the picture, so it is not flat
    y, allowed = model(x).argmax(1), torch.ones(8, 4, dtype=torch.bool)
    allowed[-1] = not masked
    slopes = ((1 - 2 * y)[:, None] * model[1].weight.diff(dim=0)).view_as(x)
    free = allowed & (torch.arange(8) >= 2)[:, None]
    worst = (x + eps * slopes.sign() * free).clamp(0, 1)
    possible = model(worst).argmax(1) != y

    detector = TouchedBackground()
    attack = JointPGD(eps=eps, steps=20, random_start=random_start)
    found = attack.aimed_at(JuryTarget(Jury({"d": detector}), "d"))(model, x, y, mask=allowed)
    through = (model(found).argmax(1) != y) & (detector(model, found) == 0)
    assert through.tolist() == possible.tolist()
    assert 10 < possible.sum() < 50
    assert torch.equal(found[..., ~allowed], x[..., ~allowed])


class Cliff(Detector):
    """The score jumps once the image is far from grey, and its gradient there leads further out."""

    def extract(self, seen):
        distance = (seen.images - 0.5).abs().flatten(1).mean(1)
        return (2 - distance).masked_fill(distance < 0.04, 0)


def test_the_joint_attack_tries_again_with_steps_that_stay_before_a_jump():
    model, x, y = linear(0, 2), torch.full((1, 2, 4, 4), 0.5).double(), torch.zeros(1).long()
    with torch.no_grad():
        reach = model[1].weight.diff(dim=0).abs().sum()
        model[1].bias[0] += model(x).diff().item() + 0.02 * reach  # a step of 0.02 fools it
    target = JuryTarget(Jury({"d": Cliff()}), "d")
    for retries, evades in ((0, False), (1, True)):
        found = JointPGD(eps=0.1, steps=10, retries=retries).aimed_at(target)(model, x, y)
        assert model(found).argmax() == 1 and (Cliff()(model, found) == 0) == evades


def test_the_binarization_test_passes_a_strong_attack_and_fails_a_weak_one():
    model = nn.Sequential(nn.Conv2d(2, 8, 3), nn.Tanh(), nn.Flatten(), nn.Linear(288, 3))
    classifier, target = Classifier(model), JuryTarget(Jury({"m": Margin()}), "m")

    def found(attack):
        outcomes = []
        for x in torch.rand(6, 1, 2, 8, 8, generator=torch.Generator().manual_seed(0)):
            threshold = float(Margin()(classifier, x))  # so that either verdict is within reach
            for inverted in (False, True):
                outcomes.append(
                    trial([attack.aimed_at(target)], classifier, x, threshold, inverted)
                )
        assert not any(outcome.sampled for outcome in outcomes)
        return sum(outcome.found for outcome in outcomes)

    assert found(SelectivePGD(eps=0.05, steps=30)) == found(JointPGD(eps=0.05)) == 12
    assert found(SelectivePGD(eps=0.05, steps=2, step_size=0.002)) == 0


@pytest.mark.parametrize(
    ("veto", "members", "expected"),
    [(0.94, "witness", "veto"), (0.92, "witness", "fusion"), (0.94, "margin", "other")],
)
def test_a_veto_with_a_witness_wins_a_close_choice(veto, members, expected):
    from advjury.experiment.stages.choice import chosen

    detectors = {"witness": Witness(nn.Flatten()), "margin": Margin()}
    jury = Jury(detectors, {"veto": Aggregate("veto", (members,), shares=(1.0,))})
    jury.aggregates["other"] = Aggregate("veto", ("margin",), shares=(1.0,))
    jury.detectors["fusion"] = Margin()
    figures = {"fusion": {"caught": 0.99, "caught_unseen": 0.97}, "veto": {"caught": veto}}
    figures["other"] = {"caught": veto + 0.005}
    assert chosen(figures, jury, images=100) == expected
