from pathlib import Path

import pytest
import torch

from advjury.errors import InputError
from advjury.networks import ARCHITECTURES, build_network
from advjury.networks.loading.weights import load_weights

# Millions of weights for CIFAR-10, from He et al.'s Table 6 and the architectures' definitions.
SIZES = {"resnet20": 0.27, "resnet32": 0.46, "resnet44": 0.66, "resnet56": 0.85}
SIZES |= {"resnet18": 11.17, "resnet50": 23.52, "vgg19": 20.04, "lenet": 0.08, "resnet9": 1.65}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_architectures(name):
    with torch.device("meta"):
        weights = sum(p.numel() for p in build_network(name, (3, 32, 32), 10).parameters())
        logits = build_network(name, (1, 28, 21), 7)(torch.empty(2, 1, 28, 21))
    assert weights / 1e6 == pytest.approx(SIZES[name], abs=0.006)
    assert logits.shape == (2, 7)


def test_weights_as_they_are_published():
    trained, fresh = (build_network("resnet20", (3, 8, 8), 10).eval() for _ in range(2))
    state = {f"module.{k}": v for k, v in trained.state_dict().items() if "num_batches" not in k}
    load_weights(fresh, {"state_dict": state, "best": 91.7}, Path("a.th"))
    x = torch.rand(2, 3, 8, 8)
    assert torch.equal(fresh(x), trained(x))
    with pytest.raises(InputError, match=r"missing \(layer1.3.*another shape \(linear.weight"):
        load_weights(build_network("resnet32", (3, 8, 8), 5), state, Path("a.th"))
