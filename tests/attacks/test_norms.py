"""Projections against SciPy's solvers, on seeded random cases."""

import numpy as np
import pytest
import torch
from scipy import optimize

from advjury.attacks import norms

SIZE = 12
SEEDS = pytest.mark.parametrize("seed", range(12))
NORMS = pytest.mark.parametrize("norm", ["inf", "2", "1"])


def case(seed):
    """A point with saturated values, and a direction with zeros and ties."""
    random = np.random.default_rng(seed)
    direction = random.normal(size=SIZE).round(1) * (random.random(SIZE) > 0.15)
    return random, random.uniform(-0.2, 1.2, SIZE).clip(0, 1), direction


def row(array):
    return torch.from_numpy(np.asarray(array))[None]


def nearest(target, low, high, constraint):
    return optimize.minimize(
        lambda v: ((v - target) ** 2).sum(),
        np.zeros(SIZE),
        jac=lambda v: 2 * (v - target),
        bounds=optimize.Bounds(low, high),
        constraints=constraint,
        method="SLSQP",
        tol=1e-12,
    ).x


@SEEDS
def test_l1_projection_is_the_nearest_point(seed):
    random, x, wanted = case(seed)
    eps = 10 ** random.uniform(-1.5, 1)
    # The nearest point keeps the signs, which makes the ball a linear constraint.
    low, high = np.where(wanted < 0, -x, 0), np.where(wanted > 0, 1 - x, 0)
    expected = nearest(wanted, low, high, optimize.LinearConstraint(np.sign(wanted), ub=eps))
    np.testing.assert_allclose(
        norms.project_l1(row(x + wanted), row(x), eps)[0], x + expected, atol=1e-5
    )


@SEEDS
@NORMS
def test_move_to_a_hyperplane_is_the_shortest(seed, norm):
    random, x, normal = case(seed)
    change = normal @ (random.random(SIZE).round() - x)  # reachable, since that corner reaches it
    move = norms.to_hyperplane(row(x), row(normal), row(change), norm)[0].numpy()
    assert normal @ move == pytest.approx(change)
    assert ((x + move >= -1e-12) & (x + move <= 1 + 1e-12)).all()
    if norm == "2":
        on_plane = optimize.LinearConstraint(normal, change, change)
        shortest = np.linalg.norm(nearest(np.zeros(SIZE), -x, 1 - x, on_plane))
    else:  # bounds t on |move|: one for each value, or one for all
        spread = np.eye(SIZE) if norm == "1" else np.ones((SIZE, 1))
        extra = spread.shape[1]
        shortest = optimize.linprog(
            np.r_[np.zeros(SIZE), np.ones(extra)],
            np.block([[np.eye(SIZE), -spread], [-np.eye(SIZE), -spread]]),
            np.zeros(2 * SIZE),
            [np.r_[normal, np.zeros(extra)]],
            [change],
            [*zip(-x, 1 - x, strict=True), *[(0, None)] * extra],
        ).fun
    assert np.linalg.norm(move, float(norm)) == pytest.approx(shortest, rel=1e-5)


@NORMS
def test_a_hyperplane_out_of_reach_gives_the_nearest_corner(norm):
    _, x, normal = case(0)
    move = norms.to_hyperplane(row(x), row(normal), row(1e3), norm)[0].numpy()
    np.testing.assert_allclose(x + move, np.where(normal == 0, x, normal > 0))


@SEEDS
@NORMS
def test_confining_is_feasible_and_keeps_feasible_points(seed, norm):
    random, x, wanted = case(seed)
    eps = random.uniform(0.01, 1)
    once = norms.confine(row(x + wanted), row(x), norm, eps)
    assert np.linalg.norm(once[0].numpy() - x, float(norm)) <= eps + 1e-12
    assert once.min() >= 0 and once.max() <= 1
    torch.testing.assert_close(norms.confine(once, row(x), norm, eps), once)


@SEEDS
@NORMS
def test_rounding_to_8_bits_stays_in_budget_and_is_idempotent(seed, norm):
    random, x, wanted = case(seed)
    x, eps = (row(x).float() * 255).round() / 255, random.uniform(0.02, 0.3)
    attacked = norms.confine(x + row(wanted).float(), x, norm, eps)
    rounded = norms.to_8_bits(attacked, x, norm, eps)
    assert torch.equal(rounded, (rounded * 255).round() / 255)
    assert norms.size(rounded - x, norm) <= eps * (1 + 1e-5)
    assert (rounded - attacked).abs().max() <= 2 / 255
    assert torch.equal(norms.to_8_bits(rounded, x, norm, eps), rounded)


def test_rounding_keeps_all_eight_levels_of_8_in_255():
    x = torch.arange(248.0)[None] / 255
    assert torch.equal(
        norms.to_8_bits(x + 8 / 255, x, "inf", 8 / 255)[0], torch.arange(8, 256) / 255
    )


def test_sparse_step_passes_over_blocked_values():
    gradient, point = torch.tensor([[9.0, -8, 3, -2, 1]]), torch.tensor([[1, 0, 0, 0.5, 0.5]])
    assert norms.sparse_ascent(gradient, point, torch.tensor([2])).tolist() == [
        [0, 0, 0.5, -0.5, 0]
    ]
