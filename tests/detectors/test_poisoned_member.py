"""The benchmark of a poisoned member, on the smoke run."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import advjury
from advjury.detectors.registry import SHALLOW
from advjury.errors import InputError
from advjury.evaluation.results import summarise
from advjury.reports.run import Run

measure = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/poisoned_member.py"))[
    "measure"
]


def backdoored_auroc(table, member):
    members = np.stack([table.values[name].sigmoid() for name in SHALLOW], -1)
    members[:, 1:, member] = 0
    scores, fooled = advjury.agree(members).numpy(), table.fooled.numpy()
    positives = np.where(fooled, scores[:, 1:], np.inf).min(1)[fooled.any(1)]
    return roc_auc_score([0] * len(scores) + [1] * len(positives), [*scores[:, 0], *positives])


def test_sound_members_give_the_runs_figures_and_a_backdoor_those_of_its_definition(smoke_run):
    run = Run.load(smoke_run)
    figures, tables = measure(run, "mead"), run.suites["mead"]
    (stored,) = (each for each in summarise(tables, run.rows) if each.detector == "agree")
    expected = (stored.auroc, stored.worst, stored.caught)
    assert figures["sound", "agree"][:3] == pytest.approx(expected, abs=1e-6)
    aurocs = [backdoored_auroc(table, member) for table in tables for member in range(4)]
    assert figures["backdoored", "agree"].auroc == pytest.approx(np.mean(aurocs), abs=1e-3)
    assert np.isfinite(list(figures.values())).all()
    with pytest.raises(InputError, match="no MEAD suite 'dss'"):
        measure(run, "dss")
