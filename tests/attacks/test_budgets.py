"""An attack's budget: its default, its limit, and how it reaches a user's attack."""

from dataclasses import dataclass

import pytest
import torch

from advjury.attacks import PGD, Attack, load_suite
from advjury.attacks.suites import ATTACKS
from advjury.errors import InputError
from tests.odd_models import Net, examples


@dataclass(frozen=True, kw_only=True)
class Brighter(Attack):
    family = "brighter"
    norm: str = "inf"
    eps: float = 0.01

    def search(self, problem):
        return problem.x + self.eps


@pytest.mark.parametrize("suite", [{"eps": 0.2}, {}])
def test_a_users_attack_runs_at_the_budget_that_is_reported(suite):
    arm = {"attack": f"{__name__}.Brighter"} | ({} if suite else {"norm": "inf", "eps": 0.2})
    (attack,) = load_suite(suite | {"groups": {"g": arm}}).groups[0].arms.values()
    x, y = examples(3)
    assert attack.ball == ("inf", 0.2)
    torch.testing.assert_close(attack(Net(), x / 2, y), x / 2 + 0.2)


def test_a_users_function_gets_the_budget_that_is_reported():
    def brighter(model, x, y, eps=0.01):
        return x + eps

    arm = {"attack": brighter, "norm": "inf", "eps": 0.2}
    (attack,) = load_suite({"groups": {"g": arm}}).groups[0].arms.values()
    x, y = examples(3)
    torch.testing.assert_close(attack(Net(), x / 2, y), x / 2 + 0.2)


@pytest.mark.parametrize("name", ["fgsm", "pgd", "apgd", "square", "autoattack", "selective"])
def test_the_default_budget_follows_the_norm(name):
    kind = ATTACKS[name]
    assert [kind(norm=norm).eps for norm in ("inf", 2)] == [8 / 255, 0.5]
    assert kind(norm=2, eps=8 / 255).eps == 8 / 255
    (arm,) = load_suite({"groups": {"g": {"attack": name, "norm": 2}}}).groups[0].arms.values()
    assert arm.ball == ("2", 0.5)


def test_too_many_arms_and_a_budget_beyond_any_image_are_refused():
    lists = {key: list(range(1, 101)) for key in ("steps", "seed", "eps")}
    with pytest.raises(InputError, match="over 1,000 attacks"):
        load_suite({"groups": {"g": {"attack": "pgd", "norm": 2} | lists}})
    with pytest.raises(InputError, match="eps is huge, and the limit is 1,000,000"):
        PGD(norm="2", eps=1e300)
