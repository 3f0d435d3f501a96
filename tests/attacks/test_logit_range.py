"""Masks, offsets and scales in a model's logits change neither attacks nor detectors."""

import pytest
import torch
from torch import nn

from advjury import Classifier, detectors, robust_accuracy
from advjury.attacks import APGD, FAB, FGSM, PGD, AutoAttack, CarliniWagner, DeepFool, Square
from advjury.detectors.shallow import shallow_network
from advjury.errors import InputError
from advjury.networks import Inpainter
from advjury.networks.loading.outputs import find_adapter
from tests.attacks.models import central_images, linear, predictions
from tests.attacks.test_contract import each
from tests.detectors.support import tiny_problem
from tests.detectors.test_contract import fitted, jittered

EPS = 0.004
LOWEST = torch.finfo(torch.float32).min
CHANGES = {
    "mask": {"mask": -1e9},
    "infinite mask": {"mask": -torch.inf},
    "lowest mask": {"mask": LOWEST},
    "mild mask": {"mask": -1e4},
    "offset": {"offset": 1e4},
    "huge": {"scale": 1e20},
    "tiny": {"scale": 1e-12},
    "huge and masked": {"scale": 1e5, "mask": -torch.inf},
}
QUICK = ("infinite mask", "offset", "huge")
every_change = pytest.mark.parametrize(
    "change",
    [
        pytest.param(change, id=name, marks=[pytest.mark.slow] * (name not in QUICK))
        for name, change in CHANGES.items()
    ],
)


class Stretched(nn.Module):
    """Scales and shifts logits, and adds three classes that `mask` rules out."""

    def __init__(self, scale=1, offset=0, mask=None):
        super().__init__()
        self.scale, self.offset, self.mask = scale, offset, mask

    def forward(self, logits):
        logits = logits * self.scale + self.offset
        if self.mask is None:
            return logits
        return torch.cat([logits, logits[:, :1].expand(-1, 3) * 0 + self.mask], 1)


def exact_accuracy(model, x, y):
    """Each rival of a linear model gains eps times the L1 norm of its slope."""
    slopes = model[1].weight - model[1].weight[y, None]
    return float(((model(x) + EPS * slopes.abs().sum(2)).argmax(1) == y).double().mean())


@every_change
@pytest.mark.parametrize("classes", [2, 4])
@each(
    {
        "pgd": PGD(eps=EPS, loss="dlr"),
        "apgd": APGD(eps=EPS, steps=8),
        "apgd-kl": APGD(eps=EPS, steps=8, loss="kl"),
        "apgd-targeted": APGD(eps=EPS, steps=5, loss="targeted", targets=4),
        "fab": FAB(eps=EPS, steps=3, targeted=True, candidates=4),
        "cw": CarliniWagner(norm="inf", eps=EPS, steps=12, learning_rate=0.3),
    }
)
def test_robust_accuracy_is_that_of_the_linear_model(attack, classes, change):
    plain, x = linear(classes), central_images(40)
    y = predictions(plain, x)
    found = robust_accuracy(nn.Sequential(plain, Stretched(**change)), (x, y), attack).robust
    exact = exact_accuracy(plain, x, y)
    # Cross-entropy at a high temperature aims at the mean of the rivals, and not at the nearest.
    slack = 0.15 if change.get("scale", 1) < 1 else 0.06
    assert 0.1 < exact < 0.8 and exact - 0.03 <= found <= exact + slack


@every_change
@each(
    {
        "deepfool": DeepFool(),
        "cw": CarliniWagner(steps=20, rounds=2),
        "square": Square(eps=0.05, queries=20),
    }
)
def test_perturbations_are_as_long_as_on_the_plain_model(attack, change):
    plain, x = linear(), central_images()
    models = plain, nn.Sequential(plain, Stretched(**change))
    expected, found = ((attack(m, x) - x).flatten(1).norm(dim=1).median() for m in models)
    assert float(found) == pytest.approx(float(expected), rel=0.1)


def test_small_logits_change_only_the_aim_of_cross_entropy():
    plain, x = linear(4), central_images(40)
    y, cooled = predictions(plain, x), nn.Sequential(plain, Stretched(scale=1e-3))
    found = robust_accuracy(cooled, (x, y), AutoAttack(eps=EPS, steps=5, queries=2)).robust
    assert found == exact_accuracy(plain, x, y)
    # The softmax is nearly even, so cross-entropy rises towards the mean of all classes.
    towards_mean = (plain[1].weight.mean(0) - plain[1].weight[y]).sign().view_as(x)
    assert ((FGSM(eps=EPS)(cooled, x, y) - x).sign() == towards_mean).float().mean() > 0.99


@pytest.mark.parametrize("target", ["least-likely", "random"])
def test_a_class_that_is_ruled_out_is_no_target(target):
    plain, x, attack = linear(), central_images(20), PGD(eps=0.2, target=target)
    found = attack(nn.Sequential(plain, Stretched(mask=-1e9)), x)
    assert torch.equal(predictions(plain, found), predictions(plain, attack(plain, x)))


@every_change
@pytest.mark.filterwarnings("ignore:The classifier fails in float16")
def test_a_search_in_float16_loses_nothing(change, placement):
    plain, x = linear().to(placement[0]), central_images(40).to(placement[0])
    y, model = predictions(plain, x), nn.Sequential(plain, Stretched(**change))
    found = robust_accuracy(Classifier(model, precision="float16"), (x, y), FAB(eps=EPS, steps=3))
    assert found.robust == pytest.approx(exact_accuracy(plain, x, y), abs=0.06)


@pytest.mark.parametrize("change", [{"mask": -1e9}, {"offset": 1e4}])
def test_a_huge_logit_hides_no_randomness(change):
    noisy = nn.Sequential(linear(), Stretched(**change))
    noisy[0].register_forward_hook(lambda _, __, logits: logits + torch.randn_like(logits))
    with pytest.raises(InputError, match="random"):
        PGD()(noisy, central_images())


def test_a_run_takes_minus_infinity_and_notices_a_change_beside_it():
    x = central_images(3)
    models = [nn.Sequential(linear(), Stretched(scale, mask=-torch.inf)) for scale in (1, 1.05)]
    assert find_adapter(models[0], x, None, None).outputs == "logits"
    first, second = (Classifier(model).behaviour(x.shape[1:]) for model in models)
    assert abs(first[0] - second[0]) > 1


@pytest.mark.parametrize("mask", [-torch.inf, pytest.param(LOWEST, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "make",
    [
        lambda: detectors.DSS(Inpainter(3, 4, 2), loops=2),
        lambda: detectors.FeatureSqueezing(["depth", "median"]),
        detectors.JTLA,
        detectors.KDBU,
        lambda: detectors.Fusion({"margin": detectors.Margin()}, "logistic"),
    ],
    ids=["dss", "fs", "jtla", "kdbu", "margin"],
)
def test_detectors_rank_as_without_the_mask(make, mask):
    (plain, x, y), scores = tiny_problem(), []
    for classifier in (plain, Classifier(nn.Sequential(*plain.model, Stretched(mask=mask)))):
        torch.manual_seed(0)
        detector = make()
        scores.append(detector(classifier, fitted(detector, classifier, x, y)))
    assert torch.stack(scores).corrcoef()[0, 1] > 0.97


@every_change
def test_a_shallow_detector_gets_logits_that_it_can_learn_from(change):
    logits = Stretched(**change)(3 * torch.randn(50, 4))
    network = jittered(shallow_network(logits.shape[1], 8))
    assert network(logits.clamp(min=LOWEST)).abs().max() < 20
