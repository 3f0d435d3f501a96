"""Whatever plain torch can run gives the plain model's results, or is refused with the cause."""

import random

import pytest
import torch

import advjury
from advjury import Classifier, Guard
from advjury.attacks import PGD, DeepFool, Square
from advjury.errors import InputError
from tests.odd_models import EXPERIMENT, HABITS, Net, examples

pytestmark = pytest.mark.filterwarnings("ignore:.*(weight_norm|None of the inputs)")


@pytest.mark.parametrize("seed", range(14))
def test_attacks_find_the_plain_models_images(seed):
    habits = {HABITS[seed % 7], *random.Random(seed).sample(HABITS, seed // 7 * 2)}
    (x, y), odd, plain = examples(6, seed), Classifier(Net(*habits, seed=seed)), Net(seed=seed)
    original = x.clone()
    for attack in (PGD(norm="2", eps=0.3, steps=3), DeepFool(), Square(eps=0.05, queries=8)):
        for rows in (slice(None), slice(1)):
            expected = attack(plain, x[rows], y[rows])
            torch.testing.assert_close(attack(odd, x[rows], y[rows]), expected, atol=2e-3, rtol=0)
    torch.testing.assert_close(odd(x).log_softmax(1), plain(x).log_softmax(1), atol=1e-4, rtol=0)
    assert torch.equal(x, original)


@pytest.mark.parametrize("habits", [HABITS[:4], HABITS[4:6], HABITS[6:]], ids=" and ".join)
def test_a_run_and_its_guard_give_the_plain_models_results(habits, tmp_path):
    data, found = examples(300), []
    for name, model_habits in (("plain", ()), ("odd", habits)):
        torch.save(Net(*model_habits).state_dict(), tmp_path / "weights.pt")
        classifier = {"checkpoint": str(tmp_path / "weights.pt")}
        sizes = {"source": data, "held_out": 200, "reference": 0}
        rows = advjury.run(
            EXPERIMENT,
            model=Net(*model_habits),
            data=sizes,
            out=tmp_path / name,
            classifier=classifier,
        )
        guard = Guard.load(tmp_path / name, model=Net(*model_habits))
        found.append(([row["auroc"] for row in rows], guard(data[0][:1]).score))
    torch.testing.assert_close(*found, atol=0.01, rtol=0)


@pytest.mark.parametrize(
    ("habit", "cause"),
    [("random", "random"), ("mixes", "rest of its batch"), ("numpy", "cannot be differentiated")],
)
def test_a_model_without_one_verdict_is_refused_before_any_work(habit, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        PGD()(Net(habit), *examples(4))
    with pytest.raises(InputError, match=cause):
        advjury.run(EXPERIMENT, model=Net(habit), data=examples(600), out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_model_without_gradients_takes_only_attacks_that_need_none(tmp_path):
    sizes = {"source": examples(300), "held_out": 200, "reference": 0}
    with pytest.raises(InputError, match="no gradient, which 'pgd' needs"):
        advjury.run(EXPERIMENT, model=Net("detached"), data=sizes, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
    blind = {"groups": {"g": {"attack": "square", "eps": 0.3, "queries": 10}}}
    settings, found = EXPERIMENT | {"fitting": blind, "suites": {"s": blind}}, []
    for habits in ((), ("detached", "extra state")):
        found.append(
            advjury.run(settings, model=Net(*habits), data=sizes, out=tmp_path / str(habits))
        )
        assert (
            Guard.load(tmp_path / str(habits), model=Net(*habits))(examples(5)[0]).label.tolist()
            == examples(5)[1].tolist()
        )
    assert found[0] == found[1]
