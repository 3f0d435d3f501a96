"""Loading weights into a network."""

import torch

from advjury.networks.loading.weights import load_weights
from tests.odd_models import Net


def test_an_averaged_models_weights_load(tmp_path):
    averaged, network = torch.optim.swa_utils.AveragedModel(Net(seed=12)), Net()
    load_weights(
        network, {"model": Net().state_dict(), "ema": averaged.state_dict()}, tmp_path, "ema"
    )
    torch.testing.assert_close(network.state_dict(), Net(seed=12).state_dict())
