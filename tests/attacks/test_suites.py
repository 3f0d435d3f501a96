import json
import math
import random
from collections import Counter

import numpy as np
import pytest
import yaml

from advjury import Classifier
from advjury.attacks import load_suite
from advjury.errors import InputError
from tests.attacks.models import batch_for, small_cnn

NAMES = ["mead", "dss", "autoattack"]


def arms_of(source):
    return {(g.name, name): arm for g in load_suite(source).groups for name, arm in g.arms.items()}


def test_mead_is_agrees_table_1():
    arms = arms_of("mead")
    assert (len(load_suite("mead").groups), len(arms)) == (24, 134)
    expected = {"pgd": 80, "fgsm": 24, "bim": 24, "cw": 2, "square": 1, "hop": 1, "deepfool": 1}
    assert Counter(arm.family for arm in arms.values()) == expected | {"spatial": 1}
    assert [arm.steps for key, arm in arms.items() if key[1] == "bim-kl"] == [
        10,
        20,
        40,
        80,
        100,
        160,
    ]
    assert arms["l1-5", "pgd-gini"].sparsity is None
    assert arms["spatial", "spatial"].effort == "1 transform"
    assert arms["linf-0.3125", "cw"].eps == 0.3 and arms["cw2", "cw"].confidence == 10


def test_autoattack_is_agrees_table_9():
    groups = load_suite("autoattack").groups
    assert [g.name for g in groups] == [g.name for g in load_suite("mead").groups[:20]]
    assert {tuple(g.arms) for g in groups} == {("apgd-ce", "apgd-dlr", "fab", "square")}


@pytest.mark.parametrize("name", NAMES)
def test_light_suites_keep_every_arm_and_their_limits(name):
    full, light = arms_of(name), arms_of(f"{name}-light")
    assert load_suite(f"{name}-light").name == load_suite(name).name == name
    assert [(k, arm.ball) for k, arm in light.items()] == [(k, arm.ball) for k, arm in full.items()]
    for (group, _), arm in light.items():
        if group[0] == "l" and arm.family != "cw":
            assert group == f"l{arm.norm}-{arm.eps:g}"
        if name == "mead" and arm.family in ("pgd", "bim"):
            assert arm.steps == 20 and arm.step_size >= arm.eps / 8
        if arm.family == "cw":
            assert arm.effort == "150 steps"
        if hasattr(arm, "queries"):
            assert arm.queries <= (1000 if arm.family == "hop" else 500)


@pytest.mark.parametrize("name", ["dss", "dss-light"])
def test_a_suites_eps_reaches_only_the_bounded_attacks(name):
    budgets = {
        group: arm.ball[1] for (group, _), arm in arms_of({"base": name, "eps": 0.3}).items()
    }
    bounded = dict.fromkeys(["fgsm", "pgd", "square", "autoattack"], 0.3)
    assert budgets == bounded | {"cw": None, "deepfool": None}
    assert arms_of(name)["pgd", "pgd"].eps == 8 / 255


def test_changing_a_bases_groups():
    changed = arms_of({"base": "dss", "groups": {"pgd": {"steps": 3}, "cw": {"attack": "fgsm"}}})
    assert changed["pgd", "pgd"].steps == 3 and ("cw", "fgsm") in changed


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_every_group_of_a_light_suite_runs(name):
    classifier = Classifier(small_cnn())
    batch = batch_for(classifier)
    fooled = [g.attack(classifier, batch).fooled.any() for g in load_suite(f"{name}-light").groups]
    assert sum(fooled) >= len(fooled) / 2


def random_suite(chance):
    """A suite file's contents, and how many arms each group must get."""
    choices = {
        "pgd": {"steps": [1, 5, 9], "loss": ["ace", "kl", "fr"], "norm": ["inf", 2, "L1"]},
        "square": {"queries": [10, 20], "eps": ["8/255", 0.1, "1e-2"]},
        "apgd": {"loss": ["ce", "dlr", "targeted"], "restarts": [1, 2]},
        "deepfool": {"overshoot": [0, 0.02]},
    }
    groups, counts = {}, []
    for index in range(chance.randint(1, 4)):
        entries, count = [], 0
        for family in chance.choices(list(choices), k=chance.randint(1, 3)):
            lists = {k: chance.sample(v, chance.randint(1, 2)) for k, v in choices[family].items()}
            entries.append({"attack": family} | {k: v if v[1:] else v[0] for k, v in lists.items()})
            count += math.prod(map(len, lists.values()))
        groups[f"group {index}"] = entries
        counts.append(count)
    return {"quantize": chance.random() < 0.5, "groups": groups}, counts


@pytest.mark.parametrize("seed", range(15))
def test_random_suites_expand_and_round_trip(seed, tmp_path):
    content, counts = random_suite(random.Random(seed))
    (tmp_path / "mine.yaml").write_text(yaml.safe_dump(content))
    suite = load_suite(tmp_path / "mine.yaml")
    assert suite.name == "mine" and [len(group.arms) for group in suite.groups] == counts
    for group in suite.groups:
        described = json.loads(json.dumps(group.describe()))
        assert described["quantize"] == content["quantize"]
        for arm in described["arms"].values():
            assert content["quantize"] >= arm.pop("outlasts_rounding", False)  # which is no setting
        (again,) = load_suite({"groups": {"g": list(described["arms"].values())}}).groups
        assert list(again.arms.values()) == list(group.arms.values())


@pytest.mark.parametrize("seed", range(15))
def test_random_damage_is_an_input_error(seed):
    chance = random.Random(seed)
    content, _ = random_suite(chance)
    entry = chance.choice(chance.choice(list(content["groups"].values())))
    entry[chance.choice([*entry, "stpes"])] = chance.choice([-1, "many", {"a": 1}, None, [], [[1]]])
    with pytest.raises(InputError, match=r"groups\.group \d"):
        load_suite(content)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("meed", "Did you mean 'mead'"),
        ({"base": "mead", "only": ["linf-0.03"]}, "linf-0.03125"),
        ({"groups": {}}, "at least one group"),
        ({"groups": {"g": "pdg"}}, "'pgd'"),
        ({"groups": {"g": ["pgd", "fgsm"]}, "protocol": "dss"}, "one attack at a time"),
        ({"base": "dss", "eps": 8}, "8/255"),
        ({"base": "dss", "quantise": True}, "'quantize'"),
    ],
)
def test_mistakes_name_their_remedy(source, message):
    with pytest.raises(InputError, match=message):
        load_suite(source)


def test_false_takes_a_group_of_the_base_away():
    whole = load_suite("dss").groups
    left = load_suite({"base": "dss", "groups": {"square": False}}).groups
    assert [g.name for g in left] == [g.name for g in whole if g.name != "square"]
    assert len(left) == 5


def test_the_names_of_arms_show_no_folders(tmp_path):
    paths = [str(tmp_path / name) for name in ("a.npy", "b.npy")]
    for path in paths:
        np.save(path, np.full((2, 1, 4, 4), 0.5, np.float32))
    suite = load_suite({"groups": {"saved": {"attack": "file", "path": paths}}})
    assert list(suite.groups[0].arms) == ["file-a", "file-b"]
