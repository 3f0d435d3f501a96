"""Whatever plain torch can run gives the plain model's results, or is refused with the cause."""

import json
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

import advjury
from advjury import Classifier, Guard
from advjury.attacks import PGD, Attack, DeepFool, Square, load_suite
from advjury.attacks.suites import ATTACKS
from advjury.detectors import Detector
from advjury.errors import InputError
from advjury.networks.loading.weights import load_weights
from tests.helpers import command, read_csv, smoke

HABITS = ["in place", "softmax", "squeeze", "checkpoint", "weight norm", "pruned", "locked"]
GROUP = {"groups": {"g": {"attack": "pgd", "eps": 0.1, "steps": 3}}}
EXPERIMENT = {"detectors": ["margin", "mahalanobis"], "fitting": GROUP, "suites": {"s": GROUP}}
EXPERIMENT |= {"guard": {"detector": "mahalanobis"}, "trainer": {"accelerator": "cpu"}}


class WithState(nn.Sequential):
    def get_extra_state(self):
        return {"kept": object}

    def set_extra_state(self, state):
        assert state == {"kept": object}


class Net(nn.Module):
    """The same function of its `seed`, whatever its `habits`."""

    def __init__(self, *habits, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        width, classes = 4 + seed % 3, 3 + seed % 4
        self.conv, self.head = nn.Conv2d(2, width, 3), nn.Linear(width, classes, bias=False)
        self.habits = habits
        if "weight norm" in habits:
            nn.utils.weight_norm(self.conv)
        if "pruned" in habits:
            prune.identity(self.head, "weight")
        if "extra state" in habits:
            self.head = WithState(self.head)
        if "locked" in habits:
            self.lock = threading.Lock()

    def forward(self, x):
        x = x.sub_(0.5).mul_(4) if "in place" in self.habits else (x - 0.5) * 4
        x = x.detach() if "detached" in self.habits else x
        x = torch.from_numpy(x.numpy()) if "numpy" in self.habits else x
        x = F.dropout(x, 0.1) if "random" in self.habits else x
        x = x - x.mean() if "mixes" in self.habits else x
        z = (
            checkpoint(self.conv, x, use_reentrant=True)
            if "checkpoint" in self.habits
            else self.conv(x)
        )
        z = z.tanh().mean((2, 3), keepdim=True)
        z = 8 * self.head(z.squeeze() if "squeeze" in self.habits else z.flatten(1))
        return z.softmax(-1) if "softmax" in self.habits else z


def examples(count, seed=0):
    x = torch.rand(count, 2, 4, 4, generator=torch.Generator().manual_seed(seed))
    return x, Net(seed=seed)(x).argmax(1)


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


def test_a_guard_makes_its_model_with_the_runs_arguments(tmp_path):
    sizes = {"source": (data := examples(300, 1)), "held_out": 200, "reference": 0}
    classifier = {"model": f"{__name__}.Net", "init_args": {"seed": 1}}
    advjury.run(EXPERIMENT, classifier=classifier, data=sizes, out=tmp_path)
    for model in (Net, f"{__name__}.Net", lambda: Net(seed=1)):
        assert torch.equal(Guard.load(tmp_path, model=model)(data[0]).label, data[1])
    with pytest.raises(InputError, match="without arguments"):
        Guard.load(tmp_path, model=lambda width: Net())


class Forgetful(Detector):
    reference_split, centre = "train", 0

    def reference(self, seen, labels):
        return {"logits": seen.logits}

    def prepare(self, rows, labels):
        self.centre = rows["logits"].mean(0)  # no buffer, so no file holds it

    def extract(self, seen):
        return (seen.logits - self.centre).norm(dim=1, keepdim=True)


def test_a_guard_that_would_not_load_is_not_left_behind(tmp_path):
    sections = {"detectors": {"mine": Forgetful()}, "guard": {"detector": "mine"}}
    with pytest.raises(InputError, match=r"mine could not be loaded again.*buffers"):
        advjury.run(EXPERIMENT, model=Net(), data=examples(600), out=tmp_path, **sections)
    assert not (tmp_path / "guard/guard.json").exists()


def test_an_averaged_models_weights_load(tmp_path):
    averaged, network = torch.optim.swa_utils.AveragedModel(Net(seed=12)), Net()
    load_weights(
        network, {"model": Net().state_dict(), "ema": averaged.state_dict()}, tmp_path, "ema"
    )
    torch.testing.assert_close(network.state_dict(), Net(seed=12).state_dict())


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


def test_the_adaptive_suite_attacks_the_guard_that_is_shipped(tmp_path):
    sizes = {"source": examples(300), "held_out": 200, "reference": 0}
    arms = ["pgd", {"attack": "selective", "steps": 3}]
    suite = {"images": 10, "detectors": ["margin"], "groups": {"g": {"eps": 0.1, "attacks": arms}}}
    advjury.run(EXPERIMENT, model=Net(), data=sizes, out=tmp_path, suites={"known": suite})
    rows = read_csv(tmp_path / "adaptive.csv")
    attacked = {row["detector"] for row in rows if row["attacks"] == "stronger"}
    assert attacked == {"margin", "mahalanobis"}


def test_too_many_arms_and_a_budget_beyond_any_image_are_refused():
    lists = {key: list(range(1, 101)) for key in ("steps", "seed", "eps")}
    with pytest.raises(InputError, match="over 1,000 attacks"):
        load_suite({"groups": {"g": {"attack": "pgd", "norm": 2} | lists}})
    with pytest.raises(InputError, match="eps is huge, and the limit is 1,000,000"):
        PGD(norm="2", eps=1e300)


def test_a_guard_ignores_casts_and_takes_its_first_calls_from_many_threads(tmp_path):
    data = examples(300)
    sizes = {"source": data, "held_out": 200, "reference": 0}
    advjury.run(EXPERIMENT, model=Net(), data=sizes, out=tmp_path)
    expected = Guard.load(tmp_path, model=Net)(data[0][:5]).score
    for cast in ("float", "half", "double") * 5:
        guard = getattr(Guard.load(tmp_path, model=Net), cast)()
        with ThreadPoolExecutor(8) as pool:
            for verdict in pool.map(guard, [data[0][:5]] * 8):
                torch.testing.assert_close(verdict.score, expected)


@pytest.mark.parametrize("key", ["key", "outputs", "settings"])
def test_a_stage_record_that_parses_but_lacks_a_key_is_redone(key, smoke_copy, smoke_run, capsys):
    path = smoke_copy / "calibration/dss/stage.json"
    record = json.loads(path.read_text())
    path.write_text(
        json.dumps({name.replace(key, "other"): value for name, value in record.items()})
    )
    assert command(*smoke(smoke_copy)) == 0
    assert "calibration/dss: redoing, because its stage.json" in capsys.readouterr().out
    assert (smoke_copy / "results.csv").read_text() == (smoke_run / "results.csv").read_text()
