import pytest
import torch
import torch.nn.functional as F

from advjury.attacks import BIM, FGSM, losses
from tests.attacks.models import central_images, linear, predictions

NAIVE = {
    "ace": lambda q, p, y: -q.gather(1, y[:, None])[:, 0].log(),
    "kl": lambda q, p, y: (p * (p / q).log()).sum(1),
    "fr": lambda q, p, y: 2 * (p * q).sqrt().sum(1).acos(),
    "gini": lambda q, p, y: 1 - q.square().sum(1).sqrt(),
}


@pytest.mark.parametrize("classes", [2, 10])
@pytest.mark.parametrize("name", NAIVE)
def test_value_and_direction_match_naive_autograd(name, classes):
    clean = 3 * torch.randn(50, classes, dtype=torch.float64)
    y = torch.randint(classes, (50,))
    # Confidence in the clean prediction has fallen, so KL and Fisher-Rao are not steered.
    logits = clean + torch.rand_like(clean) - 1.5 * F.one_hot(clean.argmax(1), classes)
    logits.requires_grad_()
    found, expected = (
        losses.LOSSES[name](logits, y, clean),
        NAIVE[name](logits.softmax(1), clean.softmax(1), y),
    )
    torch.testing.assert_close(found, expected)
    ours, naive = (torch.autograd.grad(value.sum(), logits)[0] for value in (found, expected))
    torch.testing.assert_close(F.normalize(ours), F.normalize(naive), atol=1e-6, rtol=0)


@pytest.mark.parametrize("lead", [1, 25, 100, 1000, 1e5])
@pytest.mark.parametrize("loss", ["kl", "fr", "ace"])
@pytest.mark.parametrize("attack", [FGSM, BIM])
def test_attacks_from_the_clean_image_at_any_confidence(attack, loss, lead):
    plain, x = linear(), central_images(1)
    first, second = plain(x).detach().topk(2).values[0]

    def model(images):
        return plain(images) * lead / (first - second)

    y = predictions(plain, x)
    assert predictions(plain, attack(eps=0.05, loss=loss)(model, x, y)) != y


def test_dlr_follows_its_equations_and_ignores_scale():
    logits, y = torch.tensor([[1.0, 7, 4, 0, -5]]), torch.tensor([1])
    for scaled in (logits, 100 * logits + 3):
        assert losses.dlr(scaled, y).item() == pytest.approx(-(7 - 4) / (7 - 1))
        assert losses.dlr(scaled, y, torch.tensor([4])).item() == pytest.approx(-12 / (7 - 0.5))


def test_lead_survives_negative_logits():
    assert losses.lead(torch.tensor([[-1.0, -4, -3]]), torch.tensor([0])).item() == -2
