"""What the report says, on invented score tables and on the smoke run."""

import re
from dataclasses import asdict

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

import advjury
from advjury.datamodules import Data
from advjury.detectors.aggregation import agree_weights
from advjury.errors import InputError
from advjury.evaluation import results
from advjury.experiment.config.layers import read_experiment
from advjury.experiment.config.study import Study
from advjury.reports import svg
from advjury.reports.blocks import as_cell, walk
from advjury.reports.charts import pen
from advjury.reports.comparison import compare
from advjury.reports.exports import latex
from advjury.reports.outline import outline
from advjury.reports.page import render_page
from advjury.reports.run import Run
from advjury.reports.sections.groups import histograms, roc_figure
from advjury.reports.sections.summary import findings
from advjury.support.settings import build
from tests.helpers import command, read_csv, smoke
from tests.synthetic_runs import arm, table, write_run


def blocks(report):
    """By their path, as exports name them."""
    return {
        "/".join([*(part.key for part in trail), block.key]): block
        for trail, block in walk(report.sections)
        if hasattr(block, "key")
    }


def texts(found):
    """A table's cells by their row's first."""
    return {row[0]: [as_cell(entry).text for entry in row[1:]] for row in found.rows}


def curves(chart):
    return {series.label: list(series.y) for series in chart.series}


def attacked(suite, levels, selective, square=2):
    """A group aimed at `a`. A shift of 2 is always caught, and one of -2 never."""
    eps = levels / 255
    aimed = [arm(name, eps, against="a", steps=9) for name in ("selective", "adaptive-square")]
    shifts = {"a": [2, selective, square], "b": [2, 2, 2]}
    return table(suite, f"linf-{levels}", shifts, [arm(eps=eps), *aimed])


def test_the_answer_is_the_guards_detector_and_not_the_best_on_the_test_split(tmp_path):
    tables = [
        table("s", "easy", {"a": [2], "b": [2]}),
        table("s", "hard", {"a": [0], "b": [2]}),
        table("s", "failed", {"a": [-2], "b": [-2]}),
        table("folds", "refitted", {"a": [-2], "b": [2]}),
    ]
    tables[2].fooled = ~tables[2].fooled
    tables[3].protocol = "dss"
    run = Run.load(write_run(tmp_path, tables, "a"))
    alarms, _, adaptive, worst, cost = findings(run)
    assert outline(run).sections[0].title == "Use a"
    assert worst.figure.text == "50.0" and "hard in s" in worst.conditions
    assert adaptive.figure.text == "not measured"
    assert (alarms.figure.text, cost.figure.text) == ("7.5%", "2.00 ms")
    heat_map = texts(blocks(outline(run))["s/heat-map"])
    assert heat_map["failed"] == ["0", "–", "–"] and heat_map["mean"] == ["", "75.0", "100.0"]
    assert not re.search(r"\bnan\b", render_page(outline(run)).split("</style>")[1])

    only_folds = Run.load(write_run(tmp_path, tables[3:], "a"))
    assert "fitted anew" in findings(only_folds)[3].conditions


def test_adaptive_groups_stay_apart_from_ordinary_ones(tmp_path):
    ordinary = table("s", "plain", {"a": [2], "b": [2]})
    tables = [ordinary, attacked("s", 2, 2), attacked("s", 8, 0.5), attacked("s", 128, -2)]
    run = Run.load(write_run(tmp_path, tables, "a"))
    found = blocks(outline(run))
    assert texts(found["s/summary"])["a"][1:3] == ["100.0", "100.0"]
    assert list(texts(found["s/heat-map"])) == ["plain"]
    assert [row["budget"].rpartition("; ")[0] for row in run.rows[:4]] == [
        *("", "", "adaptive", "adaptive against other detectors")
    ]
    # The budget that only checks the attacks is not the headline.
    assert findings(run)[2].figure.text == "50.0%"
    assert {row[0] for row in found["adaptive/s/side-by-side"].rows} == {"a"}
    evaded = curves(found["adaptive/s/evaded"].charts[0])
    assert evaded["non-adaptive attacks"] == [0, 0, 0]
    assert evaded["stronger adaptive attacks"] == [0, 0.5, 1]
    assert list(found["adaptive/s/linf-8/roc"].legend) == ["a"]

    bystander = Run.load(write_run(tmp_path, tables, "b"))
    assert findings(bystander)[2].figure.text == "not measured"


@pytest.mark.parametrize(("selective", "alarms"), [(2, 2), (-2, 0)])
def test_masked_gradients_raise_an_alarm_in_the_answer(tmp_path, selective, alarms):
    run = Run.load(write_run(tmp_path, [attacked("s", 8, selective, square=-2)], "a"))
    page = render_page(outline(run))
    assert page.count('class="alarm"') == alarms
    assert ('class="alarm"' in page.split("</section>")[0]) == bool(alarms)
    assert findings(run)[3].figure.text == "100.0"  # from the group's non-adaptive attack


def test_auroc_is_plotted_against_each_norms_budget(tmp_path):
    groups = [("inf", 0.2, 2), ("inf", 0.1, 0), ("2", 1, -2), ("2", 2, 0), ("1", 5, 2)]
    tables = [table("s", f"{n}-{e}", {"a": [shift]}, [arm("pgd", e, n)]) for n, e, shift in groups]
    charts = blocks(outline(Run.load(write_run(tmp_path, tables, "a"))))["s/budget"].charts
    assert {c.title: (list(c.series[0].x), curves(c)["a"]) for c in charts} == {
        "L∞": ([0.1, 0.2], [0.5, 1]),
        "L2": ([1, 2], [0, 0.5]),
    }


def test_published_figures_and_sweeps(tmp_path):
    tables = [table("s", g, {"a": [2], "b": [shift]}) for g, shift in (("x", 0), ("y", -2))]
    study = {
        "differences": "Fewer images.",
        "published": {
            "s": {"Table 2": {"b": {"mean": 61.5, "x": 92.1, "absent": 1}, "nss": {"x": 76.1}}},
            "adaptive": {"Table 11": {"a": {"linf-8": 40.2}, "b": {"linf-8": 41}}},
        },
        "sweeps": {"ratio": {"a": 0.1, "b": 0.01, "absent": 1}},
    }
    report = outline(
        Run.load(write_run(tmp_path, [*tables, attacked("adaptive", 8, -2)], "a", study))
    )
    found = blocks(report)
    beside = found["study/Table 2/published"]
    assert list(texts(beside).items()) == [("x", ["92.1", "50.0"]), ("mean", ["61.5", "25.0"])]
    assert "not run here: nss, absent" in beside.caption
    assert texts(found["study/Table 11/published"]) == {"linf-8": ["40.2", "0.0"]}  # b: no target
    assert curves(found["study/ratio"].charts[0]) == {"x": [0.5, 1], "y": [0, 1], "mean": [0.25, 1]}
    assert "Fewer images." in render_page(report)


def test_published_fpr95_stands_beside_ours_and_means_are_over_the_same_groups(tmp_path):
    shifts = {"x": 2, "y": 0, "z": -2, "failed": 2, "unpublished": -2}
    tables = [table("s", group, {"a": [shift]}) for group, shift in shifts.items()]
    tables[3].fooled = ~tables[3].fooled
    figures = {"x": [90, 10], "y": [70, 40.5], "z": 20, "failed": [1, 2], "absent": [3, 4]}
    study = build(Study, {"published": {"s": {"Table 2": {"a": figures}}}}, "study")
    report = outline(Run.load(write_run(tmp_path, tables, "a", asdict(study))))
    assert texts(blocks(report)["study/Table 2/published"]) == {
        "x": ["90.0", "100.0", "10.0", "0.0"],
        "y": ["70.0", "50.0", "40.5", "95.0"],
        "z": ["20.0", "0.0", "–", "100.0"],
        "failed": ["1.0", "–", "2.0", "–"],
        "mean": ["60.0", "50.0", "25.2", "47.5"],
    }
    exported = latex(report)
    assert "a (published FPR95) & a (our FPR95)" in exported
    assert "25.2 (2 groups) & 47.5 (2 groups)" in exported


@pytest.mark.parametrize("given", [[90], [90, 10, 1], "high", [90, None], {"auroc": 90}])
def test_a_published_figure_is_a_number_or_a_pair(given):
    with pytest.raises(InputError, match=r"figure of a on x \(Table 2\) must be"):
        build(Study, {"published": {"s": {"Table 2": {"a": {"x": given}}}}}, "study")


def test_attacks_on_single_members_are_compared_without_the_one_on_the_guard(tmp_path):
    arms = [arm("penalised", against=name, steps=9) for name in ("m", "n", "a")]
    singly = table("s", "x", dict.fromkeys("amn", (2, 0, -2)), arms)
    singly.detectors["a"] = {"fitted_on": "no attack", "threshold": 1.0, "members": ["m", "n"]}
    study = {"published": {"s": {"Table 11": {"a": {"x": [61.3, 88.6]}}}}}
    run = Run.load(write_run(tmp_path, [singly], "a", study))
    found = blocks(outline(run))["study/Table 11/published"]
    assert texts(found) == {"x": ["61.3", "50.0", "88.6", "95.0"]}
    aurocs = {row["attacks"]: row["auroc"] for row in run.adaptive_rows if row["detector"] == "a"}
    assert aurocs == {"paper": 0, "singly": 0.5, "all": 0}


def test_runs_are_compared_on_the_groups_that_they_share(tmp_path):
    runs = []
    for seed, shift in enumerate((0, 2)):
        tables = [table("s", "same", {"a": [shift]}), attacked("t", 8, shift - 2)]
        tables.append(table("s", "unlike", {"a": [-2]}, [arm(eps=0.1 + seed)]))
        runs.append(Run.load(write_run(tmp_path / str(seed) / "run", tables, "a", seed=seed)))
    found = blocks(compare(runs))
    assert found["s/means"].header[1:3] == ["0/run", "1/run"]
    assert texts(found["s/means"]) == {"a": ["50.0", "100.0", "75.0"]}
    assert found["s/means"].rows[0][-1].note == f"± {np.std([50, 100], ddof=1):.1f}"
    assert texts(found["set-up/settings"]) == {"seed": ["0", "1"]}
    assert [cell.text for cell in found["adaptive/evaded"].rows[0][-2:]] == ["100.0%", "100.0%"]


def test_the_drawn_roc_has_the_area_of_the_exact_one():
    scores = table("s", "g", {"a": [0]}, images=5000)
    scores.values["a"] = torch.randn(5000, 2).double() + torch.tensor([0, 1])
    figure = roc_figure(scores, {"a": pen(0)})
    start, steps = re.search(
        r'class="s0" d="M(.*?)l(.*?)"', svg.draw(figure.charts[0], figure)
    ).groups()
    x, y = np.array(f"{start} {steps}".split(), float).reshape(-1, 2).cumsum(0).T
    x, y = (x - x[0]) / (x[-1] - x[0]), (y - y[0]) / (y[-1] - y[0])
    exact = roc_auc_score([0, 1] * 5000, scores.values["a"].flatten())
    assert (np.diff(x) * (y[1:] + y[:-1]) / 2).sum() == pytest.approx(exact, abs=0.004)
    assert len(x) < 400


@pytest.mark.parametrize("values", [(3.0, 3.0), (0.0, np.inf), (-1e300, 1e300), (1e17, 1e17 + 16)])
def test_histograms_hold_every_score_however_odd(values):
    scores = table("s", "g", {"a": [0]})
    scores.values["a"] = torch.tensor(values, dtype=torch.float64).expand(40, 2)
    figure = histograms(scores)
    assert [sum(y) / 2 for y in curves(figure.charts[0]).values()] == [1, 1]
    assert svg.draw(figure.charts[0], figure).count('class="area') == 2


def test_agrees_weights_and_its_members_accuracy(smoke_run):
    run = Run.load(smoke_run)
    found, scores = blocks(outline(run)), run.tables[1]
    members = torch.stack([scores.values[m] for m in scores.detectors["agree"]["members"]], -1)
    solved = agree_weights(members[:, 1:][scores.fooled].sigmoid(), "slsqp").mean(0)
    weights = list(map(float, texts(found["mead/agree/weights"])[scores.group]))
    assert weights == pytest.approx((100 * solved).tolist(), abs=1)

    judges = torch.cat([members.sigmoid(), advjury.agree(members.sigmoid())[..., None]], -1)
    caught = ((judges[:, 1:] > 0.5) | ~scores.fooled[..., None]).all(1)[scores.fooled.any(1)]
    accuracy = list(map(float, texts(found["mead/agree/accuracy"])[scores.group]))
    assert accuracy == pytest.approx((100 * caught.double().mean(0)).tolist(), abs=0.051)


def test_agree_calibrates_a_fifth_member_and_not_the_papers_four(smoke_copy):
    four = ["shallow-ace", "shallow-kl", "shallow-fr", "shallow-gini"]
    five = f"detectors.five={{kind: agree, members: [{', '.join(four)}, margin]}}"
    assert command(*smoke(smoke_copy, five, "guard.detector=five", "suites.dss=false")) == 0
    run = Run.load(smoke_copy)
    scores = run.suites["mead"][0]
    slope, intercept = scores.detectors["margin"]["calibration"]
    votes = [*(scores.values[name] for name in four), slope * scores.values["margin"] + intercept]
    members = torch.stack(votes, -1).sigmoid()
    torch.testing.assert_close(scores.values["five"].sigmoid(), advjury.agree(members))

    solved = agree_weights(members[:, 1:][scores.fooled], "slsqp").mean(0)
    weights = texts(blocks(outline(run))["mead/five/weights"])[scores.group]
    assert list(map(float, weights)) == pytest.approx((100 * solved).tolist(), abs=1)

    batch = Data(**read_experiment("smoke")["data"])["test"].batch(slice(None))
    deployed = advjury.Guard.load(smoke_copy / "guard")(batch.images[batch.ids.argsort()]).score
    torch.testing.assert_close(deployed, scores.values["five"][:, 0], atol=1e-3, rtol=0)


def test_dss_trajectories_are_stored_and_optional(smoke_copy):
    run = Run.load(smoke_copy)
    for trace in run.trajectories.traces:
        changed = trace.states[:, 1:] != trace.states[:, :-1]
        assert changed.any() and not (changed & trace.kept).any()
        assert not torch.equal(*trace.states[:, 0])
    assert "dss/example-1/loops" in blocks(outline(run))

    guard = advjury.Guard.load(smoke_copy / "guard")
    dss, drift = guard.jury.detectors["dss"], run.trajectories.drifts[-1]
    x = Data(**read_experiment("smoke")["data"])["test"].batch(slice(None)).images
    with torch.no_grad():
        loops, logits = list(dss.trajectory(guard.classifier, x)), guard.classifier(x)
    moved = {
        "pixel": [(loop.composed - x).flatten(1) for loop in loops],
        "logit": [loop.composed_logits - logits for loop in loops],
    }
    for space, deltas in moved.items():
        means = [float(delta.norm(dim=1).mean()) for delta in deltas]
        assert drift.distances[space]["clean"] == pytest.approx(means, rel=1e-2)

    (smoke_copy / "evaluation/trajectories.safetensors").unlink()
    assert command("report", smoke_copy) == 0
    assert "has stored none" in (smoke_copy / "report.html").read_text()


def test_rebuilding_skips_the_bootstrap_only_while_the_results_are_untouched(
    smoke_copy, monkeypatch
):
    calls, original = [], results.auroc_interval
    monkeypatch.setattr(results, "auroc_interval", lambda *a: calls.append(a) or original(*a))
    quick = Run.load(smoke_copy).rows
    assert not calls
    (smoke_copy / "results.csv").write_text("edited")
    assert Run.load(smoke_copy).rows == quick and len(calls) == len(quick)


def test_a_run_with_adaptive_attacks(smoke_copy, capsys):
    attacks = "[fgsm, {attack: selective, steps: 3, against: agree}]"
    group = f"suites.mead.groups.knowing={{eps: 0.2, attacks: {attacks}}}"
    assert command(*smoke(smoke_copy, "suites.mead.images=10", "suites.dss=false", group)) == 0
    printed, rows = capsys.readouterr().out, read_csv(smoke_copy / "adaptive.csv")
    assert [(r["detector"], r["attacks"]) for r in rows] == [
        (name, kind) for name in ("dss", "agree") for kind in ("ordinary", "stronger", "all")
    ]  # the first is the guard's
    rows = rows[3:]
    shares = r"%\s+\S+\s+".join(f"{100 * float(row['evaded']):.1f}" for row in rows)
    assert re.search(rf"agree\s+knowing\s+10\s+{shares}", printed)
    assert "over 2 non-adaptive groups" in printed
    logged = read_csv(smoke_copy / "evaluation/metrics.csv")[0].keys()
    assert "mead/knowing/agree/all/evaded" in logged and "mead/knowing/dss/auroc" not in logged
