"""Attacks on 8-bit images."""

import pytest
import torch

from advjury import Classifier
from advjury.attacks import APGD, CarliniWagner, DeepFool, Group, norms
from advjury.attacks.rounding import is_8_bit
from advjury.support.batches import ImageBatch
from tests.attacks.models import central_images, linear, predictions
from tests.helpers import prepared


@pytest.mark.parametrize(
    "attack", [DeepFool(), CarliniWagner(steps=30, rounds=3), APGD(norm="2", eps=0.02, steps=10)]
)
def test_a_success_survives_the_rounding_within_its_budget(attack):
    model, x = linear(), (255 * central_images(64, 0.01)).round() / 255
    y, classifier = predictions(model, x), Classifier(model)
    batch = ImageBatch(torch.arange(len(x)), y, x)
    exact, saved = (Group("g", {"a": attack}, q).attack(classifier, batch) for q in (False, True))
    merely_rounded = predictions(model, norms.to_8_bits(exact.variants[:, 0], x, *attack.ball)) != y
    assert is_8_bit(saved.variants)
    assert torch.equal(saved.fooled[:, 0], predictions(model, saved.variants[:, 0]) != y)
    if attack.ball[1] is None:
        assert merely_rounded.sum() < saved.fooled.sum() == exact.fooled.sum()
    else:
        assert saved.fooled.sum() >= merely_rounded.sum()
        assert norms.size(saved.variants[:, 0] - x, "2").max() <= attack.eps * 1.0001


def test_a_guard_is_fitted_on_8_bits_unless_it_is_told_otherwise():
    assert all(group.quantize for group in prepared("smoke").config.fitting.groups)
    told = prepared("smoke", "fitting.quantize=false").config.fitting
    assert not any(group.quantize for group in told.groups)
