"""Every bundled experiment: its settings at once, and a few batches of it in the slow tests."""

import math
import shutil
from dataclasses import replace
from functools import cache

import pytest
import torch

import advjury
from advjury import configs
from advjury.attacks import load_suite
from advjury.data.downloads import is_address
from advjury.errors import InputError
from advjury.experiment.config.detectors import Roster
from advjury.experiment.config.layers import overlaid, read_experiment, with_bases
from advjury.experiment.config.read import read_config
from advjury.experiment.config.study import check_study
from advjury.experiment.config.suites import by_size, read_evaluations
from advjury.experiment.repeats import repeated
from advjury.lightning_modules.stored_settings import UNSAVED
from advjury.networks import build_network
from tests.data.test_load_data import write_official

BUNDLED = list(configs.bundled("experiments"))
SECTIONS = ("classifier", "shallow", "inpainter", "libre", "score_network", "witness")
EFFORT = {"steps": 2, "rounds": 1, "queries": 4, "probes": 2, "max_probes": 2, "targets": 1}
EFFORT |= {"candidates": 2, "draws": 1, "shifts": 1, "angles": 2}
LIGHTER = {"dss": {"loops": 1}, "fusion": {"epochs": 1}}
LIGHTER["eps"] = {"steps": 2, "passes": 2, "kernel_steps": 2}
# Each large architecture runs once, on images of this side. Elsewhere a LeNet stands in for it.
OWN_NETWORK = {"agree-svhn": 16, "dss-cifar100-vgg19": 32, "dss-cifar100-resnet50": 8}
OWN_NETWORK |= {"dss-cifar100-cpu": 8}
STAND_IN_WEIGHTS = "random.th"  # for a published checkpoint, which tests do not download


@cache
def read(name):
    return by_size(read_experiment(name), "small")


def evaluations(settings):
    return read_evaluations(
        settings, Roster(settings.get("detectors"), opinion=False).listed, "small"
    )


@pytest.mark.parametrize("name", BUNDLED)
def test_a_study_names_only_what_its_experiment_has(name):
    check_study(read(name), read(name))


def suites_of(settings):
    """The groups of each suite in the results."""
    groups = {}
    for evaluation in evaluations(settings):
        name, group_names = evaluation.suite.name, [group.name for group in evaluation.suite.groups]
        groups[name] = group_names
        if source := evaluation.transfer_from:
            groups[f"{name}-from-{source}"] = [group for group in group_names if group != source]
        if evaluation.leave_families_out:
            groups[f"{name}-unseen"] = group_names
    return groups


@pytest.mark.parametrize("name", BUNDLED)
def test_settings_parse_and_published_figures_name_what_is_run(name, tmp_path, monkeypatch):
    settings = read(name)
    monkeypatch.chdir(tmp_path)
    for run_settings in repeated(settings).values() if settings.get("repeat") else [settings]:
        experiment = read_config(name, run_settings | {"trainer": None})
        for training in experiment.trainings.values():
            saved = {key: v for key, v in training.arguments.items() if key not in UNSAVED}
            assert training.new_module().hparams == saved
    suites, detectors = suites_of(settings), set(experiment.detectors.names)
    for values in experiment.study.sweeps.values():
        assert values.keys() <= detectors
    # A reduced study may leave out some detectors and groups.
    full = name.startswith(("agree-", "dss-")) and not name.endswith("-cpu")
    assert experiment.study.published.keys() <= suites.keys()
    for suite, sources in experiment.study.published.items():
        for figures in sources.values() if full else ():
            assert figures.keys() <= detectors
            assert {group for by_group in figures.values() for group in by_group} <= {
                *suites[suite],
                "mean",
            }


def test_a_study_is_not_inherited_but_lends_its_figures():
    assert "study" not in with_bases({"base": "mnist"})
    lenders = {"dss": "mnist", "mead": "agree-cifar10"}  # which has other suites too
    study = with_bases({"base": "smoke", "study": {"published": list(lenders.values())}})["study"]
    theirs = {suite: read(name)["study"]["published"][suite] for suite, name in lenders.items()}
    assert study == {"published": theirs}
    with pytest.raises(InputError, match="names 'smoke', which has no published figures"):
        with_bases({"base": "smoke", "study": {"published": "smoke"}})


def capped(value):
    if isinstance(value, list):
        return [capped(item) for item in value]
    if not isinstance(value, dict):
        return value
    most = EFFORT | {"images": 4}
    return {
        key: min(inner, most[key]) if key in most and isinstance(inner, int) else capped(inner)
        for key, inner in value.items()
    }


def thinned(suite, needed=()):
    """The first arm of each algorithm, norm and target, with a few steps."""
    groups, seen = {}, set()
    for group in suite.groups:
        for arm in group.arms.values():
            kind = (arm.family, arm.ball[0], getattr(arm, "against", None))
            if kind not in seen or (group.name in needed and group.name not in groups):
                seen.add(kind)
                effort = {key: most for key, most in EFFORT.items() if hasattr(arm, key)}
                if arm.surrogate:
                    effort["surrogate"] = build_network("resnet20", (3, 32, 32), 10)
                groups.setdefault(group.name, []).append(replace(arm, **effort))
    # A classifier that has taken one step gets nearly every image wrong.
    return {"groups": groups, "protocol": suite.protocol, "keep_misclassified": True}


def shrunk(settings, data_dir, side=None):
    """The same data set, detectors, suites and stages, on twenty images."""
    settings = by_size(settings, "small")
    roster = Roster(settings["detectors"], opinion=False)
    fit_on = {group for entry in roster.entries.values() for group in entry.fit_on or ()}
    fitting = settings.get("fitting", "mixture")
    small = capped(settings) | {
        "suites": {
            e.suite.name: thinned(e.suite, [e.transfer_from])
            | {key: value for key, value in vars(e).items() if key != "suite"}
            | {"binarization": min(1, e.binarization)}
            for e in evaluations(settings)
        }
        or False,
        "fitting": fitting and thinned(load_suite(fitting), fit_on),
        "repeat": {key: values[:2] for key, values in (settings.get("repeat") or {}).items()},
    }
    changes = {section: {"epochs": 1, "images": 4, "batch_size": 4} for section in SECTIONS}
    changes["classifier"] |= {"min_accuracy": 0, "lr": 1e-4}  # 0.1 overflows on four images
    changes["witness"] |= {"lr": 1e-4}
    changes["shallow"]["attack"] = {"steps": 1}
    changes["libre"]["candidates"] = 2
    changes["score_network"]["architecture"] = None  # a denoiser stands in for a download
    changes |= {
        "data": {"data_dir": str(data_dir), "fit": 4, "calibration": 4, "reference": 6, "test": 3},
        "detectors": {
            n: LIGHTER[e.spec.kind] for n, e in roster.entries.items() if e.spec.kind in LIGHTER
        },
        "guard": {"false_alarm_rate": 0.25, "images": 1},
        "trainer": {"accelerator": "cpu", "devices": 1},
        "batch_size": 3,
        "reference_images": 12,
    }
    classifier = settings.get("classifier") or {}
    if is_address(classifier.get("checkpoint") or ""):
        changes["classifier"]["checkpoint"] = STAND_IN_WEIGHTS
    if side is not None:
        changes["data"]["size"] = side
    elif "architecture" in classifier and "checkpoint" not in classifier:
        changes["classifier"]["architecture"] = "lenet"
    return overlaid(small, changes)


def write_inputs(settings, folder, monkeypatch):
    source, classifier = settings["data"]["source"], settings.get("classifier", {})
    if source != "sample":
        write_official(source, folder, monkeypatch)
    if "checkpoint" in classifier:
        network = build_network(classifier["architecture"], (3, 32, 32), 10)
        torch.save(network.state_dict(), folder / STAND_IN_WEIGHTS)


@pytest.mark.slow
@pytest.mark.parametrize("name", BUNDLED)
def test_a_few_batches_of_every_experiment(name, tmp_path, monkeypatch):
    monkeypatch.setattr("urllib.request.urlopen", lambda *_, **__: pytest.fail("a download"))
    monkeypatch.chdir(tmp_path)
    write_inputs(read(name), tmp_path, monkeypatch)
    settings = shrunk(read(name), tmp_path, OWN_NETWORK.get(name))
    rows = advjury.run(settings, out=tmp_path / "run")

    cells = {
        (suite, group)
        for suite, group_names in suites_of(settings).items()
        for group in group_names
    }
    assert {(row["suite"], row["cell"]) for row in rows} == cells
    assert suites_of(settings).keys() == suites_of(read(name)).keys()
    for evaluation in evaluations(settings):
        judged = {row["detector"] for row in rows if row["suite"] == evaluation.suite.name}
        assert judged >= set(
            evaluation.detectors or Roster(settings["detectors"], opinion=False).names
        )
    metric = "auroc_mean" if settings["repeat"] else "auroc"
    assert all(math.isfinite(row[metric]) for row in rows)
    shutil.rmtree(tmp_path / "run")  # the large networks' checkpoints would add up
