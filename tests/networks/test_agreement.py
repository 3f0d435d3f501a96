"""No faster form of a model is used unless its logits and gradients are the model's."""

import pytest
import torch
from torch import nn

from advjury import Classifier
from advjury.networks.agreement import FallbackWarning, Response, disagreement
from tests.attacks.models import small_cnn


def input_gradient(network, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(network(x)[:, 0].sum(), x)[0]


class WrongInChannelsLast(nn.Module):
    """As a faulty kernel: the forward pass is right in every layout."""

    def forward(self, x):
        return x if x.is_contiguous() else x.detach() + (x - x.detach()).flip(3)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_layout_with_a_wrong_gradient_is_not_used(device):
    model, x = small_cnn().eval(), torch.rand(4, 3, 6, 6, device=device)
    model = nn.Sequential(*model[:3], WrongInChannelsLast(), *model[3:]).to(device)
    classifier, expected = Classifier(model), input_gradient(model, x)
    for network in (classifier, classifier.searcher(x).network or classifier):
        assert (input_gradient(network, x) - expected).norm() < 0.01 * expected.norm()


def test_compiled_code_with_a_wrong_gradient_is_not_used(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda run: lambda x: run(2 * x.detach() - x))
    model, x = small_cnn().eval(), torch.rand(4, 3, 6, 6)
    with pytest.warns(FallbackWarning, match="uncompiled: its gradients differ"):
        found = input_gradient(Classifier(model, compile=True), x)
    torch.testing.assert_close(found, input_gradient(model, x))


@pytest.mark.parametrize(
    ("logits", "gradient", "dtype", "flaw"),
    [
        (1 + 1e-5, 1.01, torch.float32, ""),
        (1.003, 1, torch.float32, "its logits differ"),
        (1.003, 1.1, torch.float16, ""),
        (1.03, 1, torch.float16, "its logits differ"),
        (1.03, 1, torch.bfloat16, ""),
        (1, 1.1, torch.float32, "its gradients differ"),
        (1, 0, torch.bfloat16, "its gradients differ"),
        (1, torch.inf, torch.float16, "it overflows"),
    ],
)
def test_each_precision_is_allowed_its_rounding_and_no_more(logits, gradient, dtype, flaw):
    expected = Response(torch.randn(3, 5), torch.randn(3, 2, 4, 4))
    found = Response(expected.logits * logits, expected.gradient * gradient)
    assert disagreement(found, expected, dtype) == flaw
