import numpy as np
import pytest
import torch
from scipy.special import entr, expit, logit

import advjury
from advjury.detectors.aggregation import RULES


@pytest.mark.parametrize(
    ("members", "expected"),
    [((0, 0, 0, 0.5), 0.2), ((0.2, 0.3, 0.4, 0.7), 0.44499261), ((0, 1), 0.5), ((0.3,), 0.3)],
)
def test_known_values(members, expected):
    assert float(advjury.agree(members)) == pytest.approx(expected, abs=1e-8)


@pytest.mark.parametrize("count", [2, 4, 7])
@pytest.mark.parametrize("spread", [0.3, 2, 6])
def test_closed_form_equals_slsqp(count, spread):
    members = (torch.randn(25, count, dtype=torch.float64) * spread).sigmoid()
    difference = advjury.agree(members) - advjury.agree(members, solver="slsqp")
    assert difference.abs().max() < 1e-6


def test_weights_maximise_the_mutual_information():
    members = torch.rand(50, 5, dtype=torch.float64)
    weights = advjury.agree_weights(members)
    torch.testing.assert_close(weights.sum(1), torch.ones(50, dtype=torch.float64))
    torch.testing.assert_close((weights * members).sum(1), advjury.agree(members))

    def information(w, p):
        return entr(w @ p) + entr(1 - w @ p) - w @ (entr(p) + entr(1 - p))

    rivals = np.random.default_rng(0).dirichlet([0.3] * 5, 2000)
    for w, p in zip(weights.numpy(), members.numpy(), strict=True):
        assert information(w, p) >= information(rivals, p).max() - 1e-12


def test_tied_members_share_their_weight():
    weights = advjury.agree_weights([[0, 0, 0, 0.5], [0.4, 0.4, 0.4, 0.4]])
    np.testing.assert_allclose(weights, [[0.2, 0.2, 0.2, 0.4], [0.25] * 4])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_edges_have_exact_values_and_finite_gradients(dtype):
    rows = [
        [0, 0],
        [1, 1],
        [0.3, 0.3],
        [0, 1],
        [0, 0.4],
        [0.4, 1],
        [1e-30, 2e-30],
        [0.5, 0.5000001],
    ]
    members = torch.tensor(rows, dtype=dtype, requires_grad=True)
    q = advjury.agree(members)
    (gradient,) = torch.autograd.grad(q.sum(), members)
    assert q.dtype == dtype
    assert torch.equal(q[:3], members[:3, 0])
    assert gradient.isfinite().all()
    np.testing.assert_allclose(gradient[:3], 0.5, rtol=1e-5)
    assert advjury.agree_weights(members).isfinite().all()


def test_gradients_match_finite_differences():
    members = torch.rand(6, 4, dtype=torch.float64).mul(0.9).add(0.05).requires_grad_()
    assert torch.autograd.gradcheck(advjury.agree, members)
    assert torch.autograd.gradcheck(
        advjury.agree_log_odds, members.detach().logit().requires_grad_()
    )


def test_log_odds_agree_and_do_not_saturate(placement):
    device, default = placement
    members = torch.randn(3, 7, 4, dtype=torch.float64, device=device) * 3
    far = torch.tensor([[50.0, 60], [70, 80], [900, 1000], [torch.inf, torch.inf]], device=device)
    with torch.device(default):
        torch.testing.assert_close(
            advjury.agree_log_odds(members).sigmoid(), advjury.agree(members.sigmoid())
        )
        assert (advjury.agree_log_odds(far).diff() > 0).all()


def test_other_rules():
    members = np.random.default_rng(0).normal(size=(20, 5)) * 3
    given = torch.from_numpy(members)
    np.testing.assert_allclose(RULES["mean"](given), logit(expit(members).mean(1)))
    np.testing.assert_allclose(RULES["max"](given), members.max(1))


@pytest.mark.parametrize("stuck", [-1e3, 1e3])
def test_trimmed_agree_survives_one_broken_member(stuck):
    healthy = torch.tensor([[-6.0, -5, -4, -7], [6, 5, 4, 7]])
    members = torch.cat([healthy, torch.full((2, 1), stuck)], 1)
    assert (RULES["trimmed"](members) * healthy[:, 0].sign() > 4).all()
    assert RULES["agree"](members).abs().min() < 0.1


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ([0.5, 1.2], r"\[0, 1\]"),
        ([0.5, np.nan], "NaN"),
        (0.5, "shape"),
        (np.zeros((3, 0)), "shape"),
    ],
)
def test_bad_members_are_refused(members, message):
    with pytest.raises(ValueError, match=message):
        advjury.agree(members)
