import pytest
import torch
from scipy import stats

from advjury.support.randomness import Draws, derive_seed


def test_streams_follow_the_image_and_the_labels():
    x = torch.rand(5, 3, 4, 4)
    numbers = Draws.for_images(x, "a").uniform(7)
    assert torch.equal(Draws.for_images(x[[3, 1]], "a").uniform(7), numbers[[3, 1]])
    assert torch.equal(Draws.for_images(x, "a")[2:].uniform(7), numbers[2:])
    for other in (Draws.for_images(x, "b"), Draws.for_images(x.flip(3), "a")):
        assert (other.uniform(7) != numbers).all()


def test_is_splitmix64():
    first = 0xE220A8397B1DCDAF  # its published first output from the seed 0
    halves = [(first & 0xFFFFFF) / 2**24, (first >> 32 & 0xFFFFFF) / 2**24]
    assert Draws(torch.tensor([0])).uniform(2)[0].tolist() == halves


@pytest.mark.parametrize("kind", ["uniform", "normal"])
def test_distributions(kind):
    sample = getattr(Draws(torch.arange(20)).fork("test"), kind)(1001).flatten()
    assert stats.kstest(sample, {"normal": "norm"}.get(kind, kind)).pvalue > 0.01


def test_discrete_draws_are_even_and_forks_uncorrelated():
    draws = Draws(torch.arange(20))
    assert stats.chisquare(draws.integers(7, 1000).flatten().bincount()).pvalue > 0.01
    signs = draws.fork(1).signs(1000)
    assert signs.unique().tolist() == [-1, 1]
    assert abs(signs.mean()) < 0.03 and abs((signs * draws.fork(2).signs(1000)).mean()) < 0.03


def test_seeds_tell_labels_apart():
    assert len({derive_seed(1, 2), derive_seed(2, 1), derive_seed(12), derive_seed("12")}) == 4
