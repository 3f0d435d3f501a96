"""What the report says of other false-alarm rates, of the choice, and of budgets."""

import re

import numpy as np
import pytest

from advjury.reports.outline import outline
from advjury.reports.page import render_page
from advjury.reports.run import Run
from advjury.reports.sections.rates import interval_sentence, rates_table
from advjury.reports.sections.summary import answer, findings
from advjury.support.budget_text import in_levels
from tests.synthetic_runs import arm, table, write_run

TRADE_OFF = [
    {"rate": 0.01, "caught": None},
    {"rate": 0.05, "caught": {"wide": 0.9, "narrow": 0.5}},
]
UNROUNDED = table("mead", "float", {"d": [2]})
ROUNDED = table("mead", "bytes", {"d": [0.5]}, [arm(quantize=True)])


def loaded(folder, tables, **guard):
    run = Run.load(write_run(folder, tables, "d"))
    run.about["guard"].update(guard)
    return run


def test_the_table_has_mean_and_worst_or_the_images_needed():
    few, enough = rates_table(TRADE_OFF, 0.05).rows
    assert (few[0], few[3]) == ("1%", "needs 99 calibration images")
    assert [getattr(c, "text", c) for c in enough] == ["5% (set)", "70.0", "50.0", "narrow"]


def test_the_intervals_are_those_of_simulated_thresholds():
    sentence = interval_sentence(79, 0.05)
    assert "79 images" in sentence and "500 would" in sentence
    intervals = re.findall(r"([\d.]+) to ([\d.]+)%", sentence)
    for count, above, found in zip((79, 500), (4, 25), intervals, strict=True):
        rates = np.sort(np.random.default_rng(0).random((5000, count)))[:, above - 1]
        expected = 100 * np.quantile(rates, (0.025, 0.975))
        assert list(map(float, found)) == pytest.approx(expected, rel=0.06)


@pytest.mark.parametrize(
    ("tables", "guard", "figure", "words"),
    [
        ([UNROUNDED, ROUNDED], {"trade_off": TRADE_OFF}, "50.0%", "1 non-adaptive 8-bit group"),
        ([UNROUNDED], {"trade_off": TRADE_OFF}, "70.0%", "on the calibration split"),
        ([UNROUNDED], {}, "100.0%", "not rounded to 8 bits"),
        ([], {"trade_off": []}, "not measured", "No attack was tried"),
    ],
)
def test_the_headline_prefers_attacks_that_survive_saving(tmp_path, tables, guard, figure, words):
    caught = findings(loaded(tmp_path, tables, **guard))[1]
    assert caught.figure.text == figure and words in caught.conditions


@pytest.mark.parametrize(
    ("candidates", "words"),
    [
        (
            {"d": {"caught": 0.9, "caught_unseen": 0.8}},
            r"caught the most.*90\.0%.*80\.0% with each",
        ),
        ({"d": {"caught": 0.9}, "e": {"caught": 0.91}}, "veto.*nearly the most"),
        ({"d": {"seen": 0.9, "unseen": 0.8}}, r"best mean AUROC.*90\.0.*80\.0"),
    ],
)
def test_the_summary_explains_the_choice(tmp_path, candidates, words):
    assert re.search(
        words, answer(loaded(tmp_path, [ROUNDED], candidates=candidates)).blocks[0].text
    )


def test_a_second_opinion_is_called_not_robust(tmp_path):
    run = loaded(tmp_path, [ROUNDED])
    assert "not robust:" not in render_page(outline(run))
    run.about["has_opinion"] = True
    assert "not robust:" in render_page(outline(run))


def test_budgets_read_in_levels(tmp_path):
    for levels in set(range(1, 255)) - {51, 102, 153, 204}:
        assert in_levels(f"Linf {levels / 255:.4g}; pgd") == f"Linf {levels}/255; pgd"
    others = "Linf 0.03125, Linf 0.2, Linf 0.3, Linf 1, L2 0.03137"
    assert in_levels(others) == others
    page = render_page(outline(loaded(tmp_path, [ROUNDED])))
    assert "Linf 8/255" in page and "Linf 0.03137" not in page
