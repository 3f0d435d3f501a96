"""Adaptive attacks and hardening in real runs, and the checks on the attacks."""

import shutil

import pytest
import torch
import yaml
from lightning.pytorch import Trainer

from advjury import Guard
from advjury.attacks import PGD, SelectivePGD
from advjury.datamodules import ImageDataModule
from advjury.errors import InputError
from advjury.evaluation.adaptive import adaptive_rows, checks
from advjury.lightning_modules import ClassifierModule
from advjury.support.storage import read_json, read_tensors
from advjury.tables import ScoreTable
from tests.helpers import command, forked, prepared, read_csv

SETTINGS = {
    "base": "smoke",
    "trainer": {"accelerator": "cpu"},
    "detectors": {"dss": False},
    "guard": {"detector": "agree"},
    "suites": {
        "mead": False,
        "dss": False,
        "adaptive": {
            "images": 30,
            "groups": {
                "linf": {
                    "eps": 0.3,
                    "attacks": [
                        "pgd",
                        {"attack": "penalised", "steps": 3},
                        {"attack": "selective", "steps": [3, 25]},
                    ],
                }
            },
        },
    },
}


def run_arguments(folder, *assignments):
    (folder / "adaptive.yaml").write_text(yaml.safe_dump(SETTINGS))
    changes = [part for assignment in assignments for part in ("--set", assignment)]
    return ["run", folder / "adaptive.yaml", "--out", folder / "run", *changes]


@pytest.fixture(scope="module")
def adaptive_run(smoke_run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adaptive")
    shutil.copytree(smoke_run, folder / "run")
    assert command(*run_arguments(folder)) == 0
    return folder / "run"


def table_of(run):
    return ScoreTable.load(run / "scores/adaptive/linf/scores.safetensors")


def test_the_stronger_attacks_evade_more_at_the_guards_own_threshold(adaptive_run):
    table = table_of(adaptive_run)
    rows = {row["attacks"]: row for row in adaptive_rows(table)}
    assert {row["detector"] for row in rows.values()} == {"agree"}
    assert rows["stronger"]["evaded"] > rows["ordinary"]["evaded"]
    assert rows["all"]["auroc"] <= rows["stronger"]["auroc"] < rows["ordinary"]["auroc"]
    assert table.detectors["agree"]["threshold"] == pytest.approx(
        Guard.load(adaptive_run).threshold
    )
    assert [check.passed for check in checks([table])] == [True]


def test_a_saved_guard_is_attacked_as_in_the_run(adaptive_run):
    guard, table = Guard.load(adaptive_run), table_of(adaptive_run)
    batch = prepared("smoke").splits["test"].batch(slice(30))
    x, y = batch.images, batch.labels
    verdict = guard(SelectivePGD(eps=0.3, steps=25)(guard, x, y))
    evaded = ((verdict.label != y) & ~verdict.rejected).float().mean()
    (row,) = (row for row in adaptive_rows(table) if row["attacks"] == "stronger")
    assert float(evaded) == pytest.approx(row["evaded"], abs=0.1)

    unaware = guard(PGD(eps=0.3)(guard.classifier, x, y)).members["shallow-kl"]
    aware = guard(SelectivePGD(eps=0.3, steps=9, against="shallow-kl")(guard, x, y))
    assert aware.members["shallow-kl"].mean() < unaware.mean()
    with pytest.raises(InputError, match="shallow-kl"):
        SelectivePGD(against="shalow-kl")(guard, x, y)


def test_two_processes_give_the_same_results(adaptive_run, tmp_path):
    shutil.copytree(adaptive_run, tmp_path / "run")
    for stage in ("features/suites", "scores", "features/naturals"):
        shutil.rmtree(tmp_path / "run" / stage)
    ended = forked(run_arguments(tmp_path, "trainer.devices=2"), tmp_path, ranks=2)
    assert [end.code for end in ended] == [0, 0], ended[0].output
    assert read_csv(tmp_path / "run/results.csv") == read_csv(adaptive_run / "results.csv")


def test_hardened_detectors_are_attacked_afresh(adaptive_run, tmp_path):
    run = shutil.copytree(adaptive_run, tmp_path / "run")
    harden = "{rounds: 2, images: 40, attacks: {attack: selective, eps: 0.3, steps: 8}}"
    arguments = run_arguments(
        tmp_path,
        "shallow.harden={alpha: 0.1, steps: 2}",
        "detectors.fusion={members: [margin, nss]}",
        f"detectors.hardened={{kind: fusion, members: [margin, nss], harden: {harden}}}",
        "guard.detector=hardened",
    )
    assert command(*arguments) == 0

    before, after = table_of(adaptive_run), table_of(run)
    aimed = [arm["name"] for arm in before.arms].index("selective-25 on agree")
    again = [arm["name"] for arm in after.arms].index("selective-25 on agree")
    assert torch.equal(before.examples[:, 1], after.examples[:, 1])  # PGD knows no detector
    assert not torch.equal(before.examples[:, 1 + aimed], after.examples[:, 1 + again])
    weights = [
        read_tensors(run / p / "weights.safetensors")[0] for p in ("shallow", "hardening/shallow")
    ]
    assert not any(torch.equal(weights[0][key], weights[1][key]) for key in weights[0])

    guard = Guard.load(run)
    seen = read_tensors(run / "features/hardening/hardened/round-1/features.safetensors")[0]
    features = torch.cat([seen["values/margin"], seen["values/nss"]], 2)[:, 1][seen["fooled"][:, 0]]
    plain = Guard.load(run).jury.detectors["hardened"]
    plain.load_state_dict(
        plain.state_dict() | read_tensors(run / "detectors/fusion/state.safetensors")[0],
        strict=False,
    )
    assert (
        guard.jury.detectors["hardened"].score(features) > plain.score(features)
    ).float().mean() > 0.8
    rounds = [read_json(run / f"features/hardening/hardened/round-{n}/stage.json") for n in (1, 2)]
    assert len({record["settings"]["arms"]["selective"]["target"] for record in rounds}) == 2


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("suites.adaptive.groups.linf={attacks: {attack: selective, against: agre}}", "agree"),
        ("suites.dss={protocol: dss, groups: {one: selective}}", "fitted once"),
        ("fitting.groups.linf={attack: selective}", "detector's `harden.attacks`"),
        ("detectors.margin={harden: {attacks: selective}}", "cannot be hardened"),
        ("detectors.nss={harden: {attacks: pgd}}", "must be adaptive"),
        ("shallow.harden={alpa: 1}", "alpha"),
        ("classifier.attack={eps: [0.1, 0.2]}", "must be one attack"),
    ],
)
def test_bad_settings_stop_before_any_work(assignment, message, tmp_path, capsys):
    assert command(*run_arguments(tmp_path, assignment)) != 0
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_adversarial_training_buys_robustness():
    data = ImageDataModule(images={"source": "sample"}, train_images=1600, batch_size=16)
    batch, attack, kept = data.images["test"].batch(slice(200)), PGD(eps=0.15), []
    for training in (None, {"attack": "fgsm", "eps": 0.15}):
        module = ClassifierModule(lr=4e-3, attack=training)
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        Trainer(max_epochs=2, accelerator="cpu", limit_val_batches=0, **quiet).fit(module, data)
        classifier = module.frozen()
        found = attack(classifier, batch.images, batch.labels)
        kept.append((classifier(found).argmax(1) == batch.labels).float().mean())
    assert kept[1] > kept[0] + 0.15


def made_up(eps, evaded):
    """A table of 10 images, where each (attack, steps) gets its first few past the threshold."""
    arms = [
        {"name": f"{a}-{s}", "attack": a, "norm": "inf", "eps": eps, "against": "d", "steps": s}
        for a, s in evaded
    ]
    passed = torch.arange(10)[:, None] < torch.tensor(list(evaded.values()))
    scores = torch.cat([torch.zeros(10, 1), torch.where(passed, -1.0, 2.0)], 1).double()
    yes = torch.ones_like(passed)
    return ScoreTable(
        *(f"linf-{eps}", "", arms, torch.arange(10), yes[:, 0], yes, ~yes, yes[:, :0], scores[:0]),
        *(
            {"d": scores},
            "adaptive",
            "mead",
            True,
            {"d": {"threshold": 1.0, "calibration": [1, 0]}},
        ),
    )


@pytest.mark.parametrize(
    ("small", "large", "failed"),
    [
        ((3, 6, 2), 10, []),
        ((6, 3, 2), 10, ["More steps never help the defender"]),
        ((3, 6, 7), 10, ["Gradients are not masked"]),
        ((3, 6, 2), 8, ["A very large budget breaks the detector"]),
        ((3, 10, 2), 9, ["A larger budget never helps the defender"]),
    ],
)
def test_each_check_fails_when_it_should(small, large, failed):
    arms = [("selective", 10), ("selective", 100), ("adaptive-square", 500)]
    tables = [made_up(0.03, dict(zip(arms, small, strict=True))), made_up(0.5, {arms[1]: large})]
    found = checks(tables)
    assert len(found) == 4
    assert [check.name for check in found if not check.passed] == failed
    assert adaptive_rows(tables[0])[-1]["evaded"] == max(small) / 10
