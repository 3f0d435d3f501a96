"""Thresholds hold on average, for every kind of guard, and on few images."""

import json

import numpy as np
import pytest
import torch
from scipy.stats import chi2
from sklearn.base import BaseEstimator, ClassifierMixin
from torch import nn

import advjury
from advjury import Guard
from advjury.detectors import Margin
from advjury.detectors.jury import Aggregate, Jury
from advjury.detectors.p_values import joint_surprise, knots
from advjury.evaluation.metrics import threshold_at
from advjury.evaluation.thresholds import false_alarm_interval, scores_in_turn, worst_version


@pytest.mark.parametrize("count", [2, 3])
def test_members_that_vote_together_get_fishers_p_value(count):
    surprises = 3 * torch.rand(count, 20, dtype=torch.float64)
    expected = -chi2.logsf(2 * surprises.sum(0).numpy(), 2 * count)
    assert joint_surprise(list(surprises)).tolist() == pytest.approx(expected.tolist())


@pytest.mark.parametrize("together", [(), ("a", "b")])
def test_a_vetos_false_alarm_rate_holds_on_average(together):
    veto = Aggregate("veto", ("a", "b", "c"), shares=(1 / 3,) * 3, together=together)
    jury, rates = Jury({name: Margin() for name in "abc"}, {"veto": veto}), []
    for _ in range(400):
        seen, new = (
            dict(zip("abc", torch.randn(3, n, 1).double(), strict=True)) for n in (50, 500)
        )
        scores = scores_in_turn(jury, seen, torch.arange(50) % 5)["veto"]
        ranks = {name: knots(values) for name, values in seen.items()}
        rejected = jury.aggregate(new, {}, ranks)["veto"] > threshold_at(scores, 0.02)
        rates.append(rejected.double().mean().item())
    assert 0.005 < np.mean(rates) <= 0.022


def test_the_rate_holds_for_each_harmless_change_and_is_used_up_by_the_worst():
    widths = torch.tensor([0.5, 0.5, 0.9, 1.0])  # of four versions' uniform scores
    thresholds = torch.tensor(
        [threshold_at(worst_version(torch.rand(99, 4) * widths), 0.05) for _ in range(2000)]
    )
    rates = (1 - thresholds[:, None] / widths).clamp(min=0).mean(0)
    assert rates.argmax() == 3 and rates[3].item() == pytest.approx(0.05, abs=0.002)


def test_the_interval_is_that_of_simulated_thresholds():
    rates = [1 - threshold_at(torch.rand(80), 0.05) for _ in range(4000)]
    expected = np.quantile(rates, [0.025, 0.975]).tolist()
    assert false_alarm_interval(80, 0.05) == pytest.approx(expected, abs=0.005)


class Memory(ClassifierMixin, BaseEstimator):
    """This estimator remembers its examples, and takes anything else for half an attack."""

    def fit(self, features, labels):
        self.known_, self.labels_ = np.array(features), np.array(labels, float)
        return self

    def decision_function(self, features):
        same = np.isclose(features[:, None], self.known_, atol=1e-5).all(2)
        return np.where(same.any(1), self.labels_[same.argmax(1)], 0.5 + features[:, 0] / 100)


def test_few_images_serve_in_turn_and_no_head_scores_its_own(tmp_path, capsys):
    model, x = (
        nn.Sequential(nn.Flatten(), nn.Linear(64, 3)),
        torch.randint(256, (600, 1, 8, 8)) / 255,
    )
    model[1].bias.data -= model(x).mean(0).detach()
    y = model(x).argmax(1)
    settings = {
        "data": {"source": (x[:150], y[:150])},
        "detectors": {"memory": {"detector": Memory(), "direction": "higher", "input": "logits"}},
        "fitting": {"groups": {"fgsm": {"attack": "fgsm", "eps": 0.1}}},
        "suites": False,
        "trainer": {"accelerator": "cpu"},
    }
    advjury.run(settings, model=model, out=tmp_path)
    assert "fit and calibration (shared) 100, test 50" in " ".join(capsys.readouterr().out.split())
    assert json.loads((tmp_path / "guard/guard.json").read_text())["calibration_images"] == 100
    guard = Guard.load(tmp_path, model=model, members={"memory": Memory()})
    assert (
        guard(x[150:]).rejected.double().mean() < 0.15
    )  # all, with a threshold from its own images
