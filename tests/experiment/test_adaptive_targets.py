"""Which detectors an adaptive suite attacks."""

import advjury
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
