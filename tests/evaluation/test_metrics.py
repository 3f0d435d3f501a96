import math

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score, roc_curve

import advjury
from advjury.evaluation.metrics import auroc_interval, roc


@pytest.mark.parametrize("seed", range(30))
def test_mead_equals_scikit_learn(seed):
    random = np.random.default_rng(seed)
    count, arms = random.integers(2, 120), random.integers(1, 6)
    scale, offset = 10.0 ** random.integers(-6, 12), random.choice([0, 40, -1e6])

    def scores(mean, *shape):
        values = random.normal(mean, 1, shape)
        return (values.round() if seed % 2 else values) * scale + offset

    natural, attacked = scores(0, count), scores(1.5, count, arms)
    fooled = random.random((count, arms)) < 0.6
    fooled[0, 0] = True
    positives = [row[hit].min() for row, hit in zip(attacked, fooled, strict=True) if hit.any()]
    truth, joined = [0] * count + [1] * len(positives), [*natural, *positives]
    fpr, tpr, _ = roc_curve(truth, joined, drop_intermediate=False)

    found = advjury.mead(natural, np.where(fooled, attacked, np.nan), fooled)
    assert found.auroc == pytest.approx(roc_auc_score(truth, joined), abs=1e-12)
    assert found.fpr95 == pytest.approx(fpr[tpr >= 0.95].min(), abs=1e-12)
    assert (found.positives, found.negatives) == (len(positives), count)
    np.testing.assert_allclose(roc(torch.tensor(natural), torch.tensor(positives)), (fpr, tpr))


def test_one_missed_attack_is_a_missed_image():
    assert advjury.mead([0.5], [[0.9, 0.1]], [[True, True]]).auroc == 0
    assert advjury.mead([0.5], [[0.9, 0.1]], [[True, False]]).auroc == 1


def test_no_positives_is_nan():
    found = advjury.mead(torch.rand(4), torch.rand(4, 2), torch.zeros(4, 2, dtype=torch.bool))
    assert math.isnan(found.auroc) and math.isnan(found.fpr95)
    assert (found.positives, found.negatives) == (0, 4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([0.0], [1.0], [True]), r"attacked \[N, A\]"),
        (([np.nan], [[1.0]], [[True]]), "NaN"),
        (([0.0], [[np.nan]], [[True]]), "NaN"),
        (([0.0], [[1.0]], [[0.7]]), "True and False"),
    ],
)
def test_bad_scores_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        advjury.mead(*arguments)


def test_interval_equals_a_plain_bootstrap_over_source_images():
    random = np.random.default_rng(0)
    shared = random.normal(size=(60, 1))  # an image's versions are strongly correlated
    negatives = (shared + 0.2 * random.normal(size=(60, 2))).round(1)
    positives = (shared[:, 0] + 0.5 + 0.2 * random.normal(size=60)).round(1)
    counts = random.random(60) < 0.8
    aurocs = []
    for picks in random.integers(60, size=(3000, 60)):
        gaps = positives[picks][counts[picks]][:, None] - negatives[picks].ravel()
        aurocs.append((gaps > 0).mean() + (gaps == 0).mean() / 2)
    found = auroc_interval(*map(torch.from_numpy, (negatives, positives, counts)))
    np.testing.assert_allclose(found, np.quantile(aurocs, [0.025, 0.975]), atol=0.008)
