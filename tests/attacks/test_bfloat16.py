"""Searches in bfloat16, on a CPU that is made to claim the instructions."""

import dataclasses
import json

import pytest
import torch
from torch import nn

from advjury import Classifier
from advjury.attacks import APGD, MIFGSM, PGD, AutoAttack, DeepFool, Group, Square
from advjury.datamodules.cache import AttackCache
from advjury.networks import classifier as classifier_module
from tests.attacks.models import batch_for, predictions, small_cnn
from tests.attacks.test_contract import assert_valid, each, images
from tests.helpers import command, smoke


@dataclasses.dataclass(frozen=True, kw_only=True)
class UsersPGD(PGD):
    pass


@pytest.fixture
def instructions(monkeypatch):
    def have(present):
        monkeypatch.setattr(classifier_module, "has_bfloat16_instructions", lambda: present)

    have(True)
    return have


def watched(model):
    """The type of each output of the last layer."""
    types = []
    model[-1].register_forward_hook(lambda layer, inputs, output: types.append(output.dtype))
    return types


@each(
    {
        "pgd": PGD(eps=0.03),
        "pgd-l2": PGD(norm="2", eps=0.25, loss="kl"),
        "pgd-l1": PGD(norm="1", eps=2),
        "mi-fgsm": MIFGSM(eps=0.03),
        "apgd": APGD(eps=0.03, steps=10),
        "apgd-l1": APGD(norm="1", eps=1, steps=10, loss="dlr"),
    }
)
@pytest.mark.filterwarnings("error")
def test_gradient_attacks_search_in_bfloat16_and_lose_nothing(attack, instructions):
    model, x = small_cnn(), images(300)
    y, types = predictions(model, x), watched(model)
    exact = attack(Classifier(model, precision="float32"), x, y)
    assert torch.bfloat16 not in types
    found = attack(model, x, y)
    assert types.count(torch.bfloat16) >= 10
    assert_valid(attack, found, x)
    rates = [(predictions(model, z) != y).float().mean().item() for z in (found, exact)]
    assert 0.1 < rates[1] < 0.95 and rates[0] >= rates[1] - 0.01


def test_apgd_returns_only_what_fools_float32(instructions):
    model, x = small_cnn(), images(300)
    y = predictions(model, x)
    found = APGD(eps=0.03, steps=10)(model, x, y)
    assert torch.equal((found != x).flatten(1).any(1), predictions(model, found) != y)


@each(
    {
        "square": Square(queries=20),
        "deepfool": DeepFool(),
        "autoattack": AutoAttack(steps=3, targets=1, queries=5),
        "subclass": UsersPGD(),
        "loss": PGD(loss=lambda logits, y: logits[:, 0]),
    }
)
def test_other_attacks_give_what_any_cpu_gives(attack, instructions):
    model, x = small_cnn(), images(8)
    found = attack(Classifier(model), x)
    instructions(False)
    assert torch.equal(found, attack(Classifier(model), x))


class Brittle(nn.Module):
    def forward(self, logits):
        return -logits if logits.dtype == torch.bfloat16 else logits


@pytest.mark.filterwarnings("error")
def test_a_model_that_differs_in_bfloat16_stays_in_float32(instructions):
    model, x = nn.Sequential(small_cnn(), Brittle()), images(8)
    assert torch.equal(
        PGD()(Classifier(model), x), PGD()(Classifier(model, precision="float32"), x)
    )


@pytest.mark.parametrize("first", [True, False])
def test_the_attack_cache_serves_either_kind_of_cpu(first, instructions, tmp_path):
    model, group = small_cnn(), Group("g", {"pgd": PGD(norm="2", eps=0.5)})

    def attacked(precision):
        cache = AttackCache([tmp_path], Classifier(model, precision=precision))
        return cache.attack(group, batch_for(model), noise=False).variants

    instructions(first)
    stored = attacked("auto")
    instructions(not first)
    assert torch.equal(attacked("auto"), stored)
    assert torch.equal(attacked("float32"), stored) != first


def test_a_run_keeps_its_work_on_another_kind_of_cpu(smoke_copy, instructions, capsys):
    def precision():
        return json.loads((smoke_copy / "run.json").read_text())["environment"].get("precision")

    results = (smoke_copy / "results.csv").read_bytes()
    assert command(*smoke(smoke_copy)) == 0
    assert not (smoke_copy / "superseded").exists() and precision() is None
    assert (smoke_copy / "results.csv").read_bytes() == results

    record = smoke_copy / "features/fit/linf/stage.json"
    record.unlink()
    assert command(*smoke(smoke_copy)) == 0
    assert json.loads(record.read_text())["inputs"]["precision"] == "bfloat16"
    instructions(False)
    capsys.readouterr()
    assert command(*smoke(smoke_copy)) == 0
    assert "redoing" not in capsys.readouterr().out
    assert command(*smoke(smoke_copy, "classifier.precision=float32")) == 0
    assert "features/fit/linf: redoing, because the precision changed" in capsys.readouterr().out
