"""The cache of attacked images."""

import shutil

import pytest
import torch
from torch import nn

from advjury import Classifier
from advjury.attacks import FGSM, PGD, Group
from advjury.datamodules import cache as module
from advjury.datamodules.cache import AttackCache
from advjury.guard.harmless import USUAL
from advjury.support.batches import ImageBatch
from advjury.support.storage import write_tensors
from tests.attacks.models import batch_for, small_cnn

PAIR = Group("g", {"a": PGD(steps=2), "b": PGD(steps=2, loss="gini")})


@pytest.mark.parametrize(
    ("attack", "quantize", "share"),
    [
        (FGSM(), False, 0.25),
        (PGD(), False, 0.5),
        (PGD(norm=2), False, 1),
        (PGD(eps=1), True, 0.27),
        (PGD(), True, 0.12),
    ],
)
def test_the_cache_is_smaller_than_float32_and_loses_nothing(
    attack, quantize, share, tmp_path, monkeypatch
):
    classifier = Classifier(
        nn.Sequential(nn.Flatten(), nn.Linear(3072, 9), nn.Tanh(), nn.Linear(9, 3))
    )
    x = torch.randint(256, (4, 3, 32, 32)) / 255
    batch, group = (
        ImageBatch(torch.arange(4), torch.zeros(4).long(), x),
        Group("g", {"a": attack}, quantize),
    )
    fresh = AttackCache([tmp_path], classifier).attack(group, batch, False).variants
    monkeypatch.setattr(type(attack), "search_stacked", None)
    assert torch.equal(
        AttackCache([tmp_path], classifier).attack(group, batch, False).variants, fresh
    )
    assert next(tmp_path.glob("*/*")).stat().st_size < share * x.nbytes


def test_a_full_cache_keeps_what_it_has_and_takes_no_more(tmp_path):
    classifier = Classifier(small_cnn())
    batches = [batch_for(classifier, ids=range(n, n + 4)) for n in range(8)]
    for _ in range(2):  # the second finds the first's files
        cache = AttackCache([tmp_path], classifier, limit=15_000)
        for batch in batches:
            found, expected = cache.attack(PAIR, batch, False), PAIR.attack(classifier, batch)
            assert torch.equal(found.variants, expected.variants)
        assert cache.overflowed
        assert 8_000 < sum(file.stat().st_size for file in tmp_path.glob("*/*")) <= 15_000
    counts = [len(cache.stored(PAIR, batch)) for batch in batches]
    assert counts == sorted(counts, reverse=True) and set(counts) == {0, 2}


def test_the_cache_leaves_room_on_its_disk(tmp_path):
    classifier = Classifier(small_cnn())
    cache = AttackCache([tmp_path], classifier, limit=2 * shutil.disk_usage(tmp_path).free)
    cache.attack(PAIR, batch_for(classifier), False)
    assert cache.overflowed and not list(tmp_path.iterdir())


def test_arms_that_ran_together_count_only_if_all_were_stored(tmp_path, monkeypatch):
    def write_one(*arguments):
        monkeypatch.setattr(module, "write_tensors", None)
        write_tensors(*arguments)

    classifier = Classifier(small_cnn())
    cache, batch = AttackCache([tmp_path], classifier), batch_for(classifier)
    monkeypatch.setattr(module, "write_tensors", write_one)
    with pytest.raises(TypeError):
        cache.attack(PAIR, batch, False)
    assert len(list(tmp_path.glob("*/*"))) == 1 and not cache.stored(PAIR, batch)


def test_harmless_changes_take_no_room(tmp_path):
    classifier = Classifier(small_cnn())
    AttackCache([tmp_path], classifier).attack(
        Group("g", USUAL.changes), batch_for(classifier), False
    )
    assert not list(tmp_path.iterdir())
