"""The cache of attacked images."""

import pytest
import torch
from torch import nn

from advjury import Classifier
from advjury.attacks import FGSM, PGD, Group
from advjury.datamodules.cache import AttackCache
from advjury.support.batches import ImageBatch


@pytest.mark.parametrize(("attack", "share"), [(FGSM(), 0.25), (PGD(), 0.5), (PGD(norm=2), 1)])
def test_the_cache_is_smaller_than_float32_and_loses_nothing(attack, share, tmp_path, monkeypatch):
    classifier = Classifier(
        nn.Sequential(nn.Flatten(), nn.Linear(3072, 9), nn.Tanh(), nn.Linear(9, 3))
    )
    x = torch.randint(256, (4, 3, 32, 32)) / 255
    batch, group = ImageBatch(torch.arange(4), torch.zeros(4).long(), x), Group("g", {"a": attack})
    fresh = AttackCache([tmp_path], classifier).attack(group, batch, False).variants
    monkeypatch.setattr(type(attack), "search_stacked", None)
    assert torch.equal(
        AttackCache([tmp_path], classifier).attack(group, batch, False).variants, fresh
    )
    assert next(tmp_path.glob("*/*")).stat().st_size < share * x.nbytes
