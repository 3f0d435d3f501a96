"""What every attack promises."""

import copy
import dataclasses
import gc
import json
import warnings

import pytest
import torch
from torch import nn

from advjury import Classifier
from advjury.attacks import (
    APGD,
    BIM,
    DIFGSM,
    FAB,
    FGSM,
    MIFGSM,
    PGD,
    TIFGSM,
    AutoAttack,
    CarliniWagner,
    Custom,
    DeepFool,
    HopSkipJump,
    Patch,
    SparseL0,
    Spatial,
    Square,
    StalledAttackWarning,
    Universal,
    norms,
)
from advjury.attacks.engine import running
from advjury.attacks.suites import ATTACKS
from advjury.errors import InputError
from tests.attacks.models import SHAPE, predictions, small_cnn
from tests.attacks.test_adaptive import ADAPTIVE


def noisy_sign(model, x, y):
    x = (x + 0.01 * torch.randn_like(x)).requires_grad_()
    (gradient,) = torch.autograd.grad(nn.functional.cross_entropy(model(x), y), x)
    return x + gradient.sign()


class FitsItself:
    """A universal attack that learns on fixed images of whatever shape it meets."""

    VALUES = torch.rand(6 * 108, generator=torch.Generator().manual_seed(6))

    def search(self, problem):
        if not self.needs_fitting:
            return super().search(problem)
        x = self.VALUES[: 6 * problem.x[0].numel()].view(6, *problem.x.shape[1:]).to(problem.x)
        return self.fit(problem.classifier, x).search(problem)


class AnyUniversal(FitsItself, Universal):
    pass


class AnyPatch(FitsItself, Patch):
    pass


BALLS = {"inf": 0.15, "2": 1.0, "1": 6.0}
WITH_GRADIENTS = {
    "fgsm": FGSM(eps=0.15),
    "bim-kl": BIM(eps=0.15, steps=4, loss="kl"),
    "pgd-sparse": PGD(norm="1", eps=6, steps=4, sparsity=0.05),
    "pgd-restarts": PGD(eps=0.15, steps=2, loss="dlr", restarts=2),
    "pgd-own": PGD(eps=0.15, steps=4, loss=nn.CrossEntropyLoss(reduction="none")),
    "pgd-target": PGD(eps=0.15, steps=4, target="random"),
    "cw-target": CarliniWagner(norm="inf", eps=0.3, steps=6, learning_rate=0.3, target="random"),
    "mi": MIFGSM(eps=0.15, steps=4),
    "di": DIFGSM(norm="2", eps=1.5, steps=4, smallest=0.7),
    "ti": TIFGSM(eps=0.15, steps=4, kernel=3),
    "apgd-dlr": APGD(eps=0.15, steps=3, loss="dlr", restarts=2),
    "apgd-targeted": APGD(eps=0.15, steps=3, loss="targeted", targets=2),
    "fab-targeted": FAB(eps=0.3, steps=2, targeted=True, candidates=2, restarts=2),
    "deepfool": DeepFool(steps=4, candidates=3),
    "deepfool-inf": DeepFool(norm="inf", steps=4, candidates=3),
    "cw": CarliniWagner(steps=4, rounds=2),
    "cw-inf": CarliniWagner(norm="inf", steps=4, rounds=2),
    "cw-box": CarliniWagner(norm="inf", eps=0.3, steps=4, learning_rate=0.3),
    "patch": Patch(area=9, steps=4, step_size=0.3),
    "patch-universal": AnyPatch(area=16, steps=2, step_size=0.5, universal=True),
    "universal": AnyUniversal(eps=0.15, steps=3, step_size=0.15, batch_size=4),
    "l0": SparseL0(pixels=5, steps=3),
    "autoattack": AutoAttack(eps=0.15, steps=2, targets=1, queries=3),
    **{f"pgd-{n}": PGD(norm=n, eps=eps, steps=4) for n, eps in BALLS.items()},
    **{f"apgd-{n}": APGD(norm=n, eps=eps, steps=4) for n, eps in BALLS.items()},
    **{f"fab-{n}": FAB(norm=n, steps=3, candidates=2) for n in BALLS},
}
BUILT_IN = WITH_GRADIENTS | {
    **{f"square-{n}": Square(norm=n, eps=2 * eps, queries=6) for n, eps in BALLS.items()},
    "hop": HopSkipJump(steps=1, probes=5),
    "hop-inf": HopSkipJump(norm="inf", steps=1, probes=5),
    "spatial": Spatial(rows=1, columns=1, shifts=2, angles=2),
}
ALL = BUILT_IN | {"custom": Custom(function=noisy_sign, norm="inf", eps=0.15)}


def each(attacks):
    return pytest.mark.parametrize("attack", attacks.values(), ids=attacks)


def images(count=4, shape=SHAPE):
    """Random, with some saturated values."""
    generator = torch.Generator().manual_seed(5)
    return (torch.rand(count, *shape, generator=generator) * 1.2 - 0.1).clamp(0, 1)


def assert_valid(attack, found, x):
    assert (found.shape, found.dtype, found.device) == (x.shape, x.dtype, x.device)
    assert not found.requires_grad
    assert ((found >= 0) & (found <= 1)).all()
    norm, eps = attack.ball
    if eps is not None:
        assert (norms.size(found.double() - x.double(), norm) <= eps * (1 + 1e-5)).all()


def test_every_family_is_under_contract():
    covered = {attack.family for attack in (ALL | ADAPTIVE).values()}
    assert covered >= set(ATTACKS) - {"file"}


@each(ALL)
def test_fools_within_budget_on_the_inputs_device(attack, placement):
    device, default = placement
    model, x = small_cnn().to(device), images(8).to(device)
    y = predictions(model, x)
    with torch.device(default):
        found = attack(model, x, y)
    assert_valid(attack, found, x)
    assert (predictions(model, found) != y).any()
    assert json.loads(json.dumps(attack.describe()))["attack"] == attack.family
    assert attack.passes > 0


@each(ALL)
def test_is_reproducible_in_any_mode_and_leaves_no_trace(attack):
    model, x = small_cnn().train(), images()
    y = predictions(model, x)
    weights, original = copy.deepcopy(model.state_dict()), x.clone()
    generator = torch.get_rng_state()
    first = attack(model, x, y)
    assert torch.equal(torch.get_rng_state(), generator)
    assert all(module.training for module in model.modules())
    assert all(p.grad is None and p.requires_grad for p in model.parameters())
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert torch.equal(x, original)

    torch.manual_seed(99)
    with torch.inference_mode(), torch.autocast("cpu"):
        assert torch.equal(attack(model, x.clone(), y.clone()), first)


@pytest.mark.parametrize("name", ["pgd-inf", "apgd-2", "square-1", "hop", "custom"])
def test_another_seed_gives_other_images(name):
    model, x = Classifier(small_cnn()), images(8)
    y, attack = predictions(model, x), ALL[name]
    assert not torch.equal(attack(model, x, y), dataclasses.replace(attack, seed=1)(model, x, y))


@each(ALL)
@pytest.mark.parametrize(
    ("count", "shape", "classes"),
    [(0, SHAPE, 3), (1, (1, 9, 4), 2), (2, (4, 1, 1), 3), (3, (2, 2, 7), 1000)],
)
def test_takes_any_batch_shape_and_classes(attack, count, shape, classes):
    model, x = Classifier(small_cnn(shape[0], classes).double()), images(count, shape).double()
    y = predictions(model, x)
    found = attack(model, x, y)
    assert_valid(attack, found, x)
    if count > 1 and not isinstance(attack, Custom):  # whose draws depend on the batch
        torch.testing.assert_close(attack(model, x[-1:], y[-1:]), found[-1:])


@each(ALL)
@pytest.mark.parametrize(
    ("weights", "pixels"),
    [(torch.float64, torch.float64), (torch.bfloat16, torch.float32), (torch.half, torch.half)],
)
def test_takes_other_precisions(attack, weights, pixels):
    model, x = Classifier(small_cnn().to(weights)), images().to(pixels)
    found = attack(model, x, predictions(model, x))
    assert_valid(attack, found, x)
    assert not torch.equal(found, x)


@each(BUILT_IN)
def test_ignores_chunks_neighbours_and_a_full_memory(attack, monkeypatch):
    class Cramped(Classifier):
        def forward(self, x, **options):
            if len(x) > 2:
                raise torch.OutOfMemoryError
            return super().forward(x, **options)

    model, x = small_cnn().double(), images(5).double()
    y = predictions(model, x)
    whole = attack(model, x, y)
    monkeypatch.setattr(Classifier, "pass_size", lambda self, x: 3)
    monkeypatch.setattr(running, "_PASSES_PER_BLOCK", 1)
    torch.testing.assert_close(attack(Cramped(model), x.flip(0), y.flip(0)).flip(0), whole)


@each({name: attack for name, attack in BUILT_IN.items() if name != "fgsm"})
def test_memory_is_flat_in_the_number_of_steps(attack):
    """Counts the tensors that are alive at the last pass of a short and of a long run."""
    name = next(n for n in ("steps", "queries", "angles") if hasattr(attack, n))
    model, x, alive = Classifier(small_cnn()), images(2), []
    y = predictions(model, x)
    # All that is older is left out of `gc.get_objects`, which makes counting cheap.
    gc.freeze()

    def watched(images):
        alive.append(sum(type(thing) is torch.Tensor for thing in gc.get_objects()))
        logits = model(images)
        stubborn = isinstance(attack, Square | Spatial | SparseL0 | DeepFool | AutoAttack)
        return logits + 100 * nn.functional.one_hot(y[:1], 5) * stubborn

    def peak(steps):
        alive.clear()
        dataclasses.replace(attack, **{name: steps}).run(Classifier(watched), x[:1], y[:1])
        return max(alive)

    try:
        assert peak(26) <= peak(12) + 10  # one tensor kept for each step would add 14
    finally:
        gc.unfreeze()


@each(WITH_GRADIENTS)
@pytest.mark.parametrize("fault", [0.0, torch.nan], ids=["zero", "nan"])
def test_reports_useless_gradients(attack, fault):
    def masked(x):
        if x.requires_grad:
            x = x.clone()
            x.register_hook(lambda gradient: gradient * fault)
        return x.flatten(1)[:, :3] + x.new_tensor([5, 0, 0])

    x, y = images(2), torch.zeros(2, dtype=torch.long)
    assert attack.run(Classifier(masked), x, y).stalled.all()
    with pytest.warns(StalledAttackWarning, match="2 of 2"):
        assert_valid(attack, attack(masked, x, y), x)


@each(ALL)
def test_does_not_cry_wolf(attack):
    model, x = Classifier(small_cnn()), images()
    with warnings.catch_warnings(action="error"):
        assert not attack.run(model, x, predictions(model, x)).stalled.any()


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (images() * 255, [0] * 4, r"\[0, 1\]"),
        (images()[0], [0] * 3, "shape"),
        (images().byte(), [0] * 4, "float"),
        (images(), [0] * 3, "one for each"),
        (images(), [0, 1, 2, 5], "5 classes"),
    ],
)
def test_refuses_bad_batches(x, y, message):
    with pytest.raises(InputError, match=message):
        PGD()(small_cnn(), x, torch.tensor(y))


@pytest.mark.parametrize(
    ("attack", "settings", "message"),
    [
        (PGD, {"eps": 8}, "8/255"),
        (PGD, {"sparsity": 0.1}, "norm 1"),
        (PGD, {"steps": 2.5}, "whole number"),
        (APGD, {"loss": "dlrr"}, "'dlr'"),
        (Square, {"queries": 0}, "above 0"),
        (FAB, {"norm": "L0"}, "Unknown norm"),
        (DeepFool, {"norm": 1}, "use FAB"),
        (CarliniWagner, {"c": -1}, "negative"),
        (HopSkipJump, {"queries": -1}, "whole number"),
    ],
)
def test_refuses_bad_settings(attack, settings, message):
    with pytest.raises(InputError, match=message):
        attack(**settings)
