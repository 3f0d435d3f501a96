"""Loading a run's guard with a user's model and detectors."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import advjury
from advjury import Guard
from advjury.detectors import Detector
from advjury.errors import InputError
from tests.odd_models import EXPERIMENT, Net, examples


def test_a_guard_makes_its_model_with_the_runs_arguments(tmp_path):
    sizes = {"source": (data := examples(300, 1)), "held_out": 200, "reference": 0}
    classifier = {"model": f"{Net.__module__}.Net", "init_args": {"seed": 1}}
    advjury.run(EXPERIMENT, classifier=classifier, data=sizes, out=tmp_path)
    for model in (Net, f"{Net.__module__}.Net", lambda: Net(seed=1)):
        assert torch.equal(Guard.load(tmp_path, model=model)(data[0]).label, data[1])
    with pytest.raises(InputError, match="without arguments"):
        Guard.load(tmp_path, model=lambda width: Net())


class Forgetful(Detector):
    reference_split, centre = "train", 0

    def reference(self, seen, labels):
        return {"logits": seen.logits}

    def prepare(self, rows, labels):
        self.centre = rows["logits"].mean(0)  # no buffer, so no file holds it

    def extract(self, seen):
        return (seen.logits - self.centre).norm(dim=1, keepdim=True)


def test_a_guard_that_would_not_load_is_not_left_behind(tmp_path):
    sections = {"detectors": {"mine": Forgetful()}, "guard": {"detector": "mine"}}
    with pytest.raises(InputError, match=r"mine could not be loaded again.*buffers"):
        advjury.run(EXPERIMENT, model=Net(), data=examples(600), out=tmp_path, **sections)
    assert not (tmp_path / "guard/guard.json").exists()


def test_a_guard_ignores_casts_and_takes_its_first_calls_from_many_threads(tmp_path):
    data = examples(300)
    sizes = {"source": data, "held_out": 200, "reference": 0}
    advjury.run(EXPERIMENT, model=Net(), data=sizes, out=tmp_path)
    expected = Guard.load(tmp_path, model=Net)(data[0][:5]).score
    for cast in ("float", "half", "double") * 5:
        guard = getattr(Guard.load(tmp_path, model=Net), cast)()
        with ThreadPoolExecutor(8) as pool:
            for verdict in pool.map(guard, [data[0][:5]] * 8):
                torch.testing.assert_close(verdict.score, expected)
