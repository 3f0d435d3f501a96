"""Detectors on a classifier with a thousand classes."""

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist
from torch import nn

from advjury.detectors import JTLA, KDBU, Mahalanobis
from advjury.detectors.shallow import shallow_network
from advjury.support.batches import LogitBatch


@pytest.mark.parametrize("count", [400, 12])
def test_one_image_of_each_class_gives_one_gaussian(count):
    model = nn.Sequential(nn.Flatten(), nn.Linear(48, 20), nn.Linear(20, 1000)).eval()
    x, new = torch.rand(count, 3, 4, 4), torch.rand(5, 3, 4, 4)
    found = Mahalanobis().fit_reference(model, x, torch.arange(count)).features(model, new)
    z, queries = (model[:2](images).detach().double().numpy() for images in (x, new))
    variances, axes = np.linalg.eigh(np.cov(z.T, bias=True))
    inverse = axes / variances.clip(variances[variances > 1e-9].min()) @ axes.T
    distances = cdist(queries, z.mean(0)[None], "mahalanobis", VI=inverse)
    np.testing.assert_allclose(found.exp(), distances**2 / 2, rtol=1e-3)
    for kind in (KDBU, JTLA):
        features = kind().fit_reference(model, x, torch.arange(count)).features(model, new)
        assert features.isfinite().all() and features[:, 0].std() >= (kind is KDBU) * 1e-3


def test_shallow_detectors_read_the_largest_of_many_logits_and_old_ones_all():
    network, logits = shallow_network(1000, 4), torch.randn(6, 1000)
    nn.init.normal_(network[4].weight)
    labels = torch.where(torch.arange(6) < 3, logits.argmax(1), 1000)
    flags = torch.ones(6, 1, dtype=torch.bool)
    small = LogitBatch(
        torch.arange(6), labels, "", ("",), logits, logits[:, None], flags, flags
    ).largest(100)
    assert small.correct.tolist() == [True] * 3 + [False] * 3 and small.logits.shape == (6, 100)
    torch.testing.assert_close(network(logits.flip(1)), network(small.logits))
    old = nn.Sequential(nn.Linear(1000, 4), *network[1:])
    network.load_state_dict(old.state_dict())
    torch.testing.assert_close(network(logits), old(logits))
