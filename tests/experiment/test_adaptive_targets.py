"""Which detectors an adaptive suite attacks."""

from functools import partial

import torch

import advjury
from advjury import Classifier, Guard
from advjury.attacks import Group
from advjury.guard.harmless import USUAL
from advjury.support.batches import ImageBatch
from tests.helpers import read_csv
from tests.odd_models import EXPERIMENT, Net, examples


def test_the_adaptive_suite_attacks_the_guard_that_is_shipped(tmp_path):
    sizes = {"source": examples(300), "held_out": 200, "reference": 0}
    arms = ["pgd", {"attack": "selective", "steps": 3}]
    suite = {"images": 10, "detectors": ["margin"], "groups": {"g": {"eps": 0.1, "attacks": arms}}}
    advjury.run(EXPERIMENT, model=Net(), data=sizes, out=tmp_path, suites={"known": suite})
    rows = read_csv(tmp_path / "adaptive.csv")
    attacked = {row["detector"] for row in rows if row["attacks"] == "stronger"}
    assert attacked == {"margin", "mahalanobis"}


def test_a_suite_can_spend_its_attacks_on_the_guard_alone(tmp_path, capsys, monkeypatch):
    arms = ["pgd", {"attack": "selective", "steps": 2, "further_steps": 98}]
    suite = {"images": 4, "guard_only": True, "groups": {"g": {"eps": 0.3, "attacks": arms}}}
    sizes = {"source": examples(300), "held_out": 200, "reference": 0}
    run = partial(advjury.run, EXPERIMENT, model=Net(), data=sizes, out=tmp_path)
    judged, forward = [], Guard.forward
    monkeypatch.setattr(Guard, "forward", lambda self, x: judged.append(len(x)) or forward(self, x))
    run(suites={"known": suite, "s": False})
    assert {row["detector"] for row in read_csv(tmp_path / "adaptive.csv")} == {"mahalanobis"}
    assert "short ones" not in capsys.readouterr().out

    # Each version of a test image is judged once, and a false alarm once more for its picture.
    measured = Guard.load(tmp_path, Net).measured
    counted, alarms = (sum(row[key] for row in measured) for key in ("of", "rejected"))
    assert counted < sum(judged) <= counted + alarms

    assert not run(suites={"known": suite, "s": False}, dry_run=True)
    planned = run(
        suites={"known": suite, "s": False}, guard={"false_alarm_rate": 0.2}, dry_run=True
    )
    assert "features/suites/known/g" in {row["stage"] for row in planned}


def test_harmless_changes_cost_no_pass_of_the_classifier():
    classifier, seen = Classifier(Net()), []
    x, y = examples(6)
    batch = ImageBatch(torch.arange(6), y, x)
    expected = Group("g", USUAL.changes).attack(classifier, batch)
    classifier.register_forward_hook(lambda _, inputs, logits: seen.append(len(logits)))
    found = Group("g", USUAL.changes, harmless=True).attack(classifier, batch)
    assert sum(seen) == 6 and torch.equal(found.variants, expected.variants)
