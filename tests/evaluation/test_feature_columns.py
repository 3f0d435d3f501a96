"""A later group takes the clean images' features from an earlier one's table."""

from types import SimpleNamespace

import torch

from advjury.attacks import FGSM, Group
from advjury.detectors import Margin
from advjury.detectors.jury import Jury
from advjury.evaluation.protocols import feature_columns
from advjury.support.batches import ImageBatch
from tests.detectors.support import tiny_problem


def test_clean_features_are_taken_by_id_and_not_computed_again(placement, monkeypatch):
    (classifier, x, y), (device, default) = tiny_problem(count=6), placement
    ids, rows, jury = torch.tensor([9, 2, 40, 7, 5, 11]), [4, 0, 2], Jury({"margin": Margin()})
    clean = Margin().features(classifier, x)[:, None]
    earlier = SimpleNamespace(ids=ids, values={"margin": torch.cat([clean, 0 * clean], 1)})
    batch, classifier = ImageBatch(ids[rows], y[rows], x[rows]).to(device), classifier.to(device)
    attacked = Group("fgsm", {"fgsm": FGSM(eps=0.1)}).attack(classifier, batch, noise=True)
    expected = feature_columns(jury, classifier, attacked)

    counts, extract = [], Margin.extract
    monkeypatch.setattr(
        Margin, "extract", lambda self, seen: counts.append(len(seen.images)) or extract(self, seen)
    )
    with torch.device(default):
        found = feature_columns(jury, classifier, attacked, earlier)
    torch.testing.assert_close(found, expected)
    assert sum(counts) == 2 * len(rows)
