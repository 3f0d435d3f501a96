"""The guard at its threshold: what it rejects, what it catches, and what gets through."""

from collections.abc import Mapping
from typing import Any

from advjury.evaluation.adaptive import VERY_LARGE, ball, targets
from advjury.evaluation.operating import Operation, operation, trade_off
from advjury.evaluation.results import is_adaptive, percent
from advjury.reports.blocks import Block, Cell, Line, Section, Table
from advjury.reports.charts import BOLD, Axis, Chart, Figure, Series, pen, rate_axis
from advjury.reports.run import Run
from advjury.tables import ScoreTable

EVADED = "misclassified and accepted"
_SHORT = 100  # steps


def operations(run: Run) -> list[tuple[ScoreTable, Operation]]:
    """The groups that judge the very guard. Other suites fit heads of their own."""
    listed = run.about["settings"]["suites"]
    tables = (t for t in run.tables if t.protocol == "mead" and t.suite in listed)
    own = (t for t in tables if run.chosen in (targets(t) if is_adaptive(t) else t.detectors))
    return [(table, found) for table in own if (found := operation(table, run.chosen))]


def attacker(table: ScoreTable) -> str:
    """`adaptive` knows the guard, `ordinary` the classifier, and `transfer` only a surrogate."""
    if is_adaptive(table):
        return "adaptive"
    return "transfer" if all("surrogate" in arm for arm in table.arms) else "ordinary"


def shortness(run: Run) -> str:
    """A warning if no attack on the guard is as long as those of the `adaptive` suite."""
    arms = [arm for table in run.adaptive for arm in table.arms if arm.get("against") == run.chosen]
    longest = max((arm["steps"] or 0 for arm in arms if "square" not in arm["attack"]), default=0)
    if not arms or longest >= _SHORT:
        return ""
    return (
        f"The adaptive attacks here are short ones, of {longest} steps at most. They get less through "
        "than the full `adaptive` suite does."
    )


def operation_section(run: Run) -> Section:
    """False alarms, each group's counts, and the choice between the guard and its witness."""
    tables = (false_alarms_table(run.about["guard"]), attacks_table(run))
    blocks: list[Block] = [table for table in tables if table.rows]
    return Section("guard", "The guard at its threshold", [*blocks, *_trade_offs(run)])


def attacks_table(run: Run) -> Table:
    """Return what the guard catches at its threshold, and what gets through, in each group."""
    rows: list[Line] = [
        [
            table.suite,
            table.group,
            attacker(table),
            Cell(
                percent(own.share_caught),
                f"{own.caught:,} of {own.positives:,}",
                2 * own.share_caught - 1,
            ),
            Cell(percent(own.evaded), f"of {own.images:,}", -own.evaded),
        ]
        for table, own in operations(run)
    ]
    header = ("Suite", "Group", "Attacker", "Caught, %", f"{EVADED.capitalize()}, %")
    caption = "An image is caught if every attack on it that fools the classifier is rejected."
    return Table("operation", "Attacks", caption, header, rows)


def false_alarms_table(guard: Mapping[str, Any]) -> Table:
    """Return how many harmless test images the guard rejects, from the guard's record in the run."""
    rows: list[Line] = []
    for row in guard["measured"]:
        share = row["rejected"] / row["of"]
        excess = Cell(percent(share), "", min(0, 2 * (guard["false_alarm_rate"] - share)))
        rows.append([row["images"], excess, Cell(f"{row['rejected']:,} of {row['of']:,}")])
    caption = (
        f"The threshold of {guard['detector']} was set for {100 * guard['false_alarm_rate']:g}% "
        "false alarms on the calibration split. These test images are all harmless."
    )
    return Table("false-alarms", "False alarms", caption, ("Images", "Rejected, %", "Count"), rows)


def _trade_offs(run: Run) -> list[Figure]:
    alone = {(own["suite"], own["cell"]): own for own in run.about.get("witness_alone", ())}
    x = Axis("clean images rejected, %", 0, 0.5, {n / 10: str(10 * n) for n in range(6)})
    charts = []
    for table in (t for t in run.adaptive if run.chosen in targets(t)):
        norm, eps = ball(table)
        if norm == "inf" and eps >= VERY_LARGE:
            continue
        curve = trade_off(table, table.values[run.chosen], table.correct | table.keep_misclassified)
        series = [Series("the guard", *curve, BOLD, "curve")]
        if own := alone.get((table.suite, table.group)):
            label = "its witness as the classifier, rejecting small margins"
            series.append(Series(label, own["rejected"], own["evaded"], pen(1), "curve"))
        if curve[0]:
            charts.append(
                Chart(f"{table.suite}: {table.group}", x, rate_axis(f"{EVADED}, %"), series)
            )
    caption = "Against an attacker who knows each, as the threshold moves. Lower is better."
    if alone:
        caption += " Where the witness is as low, using it as the classifier is the simpler choice."
    return (
        [Figure("trade-off", "Rejections against what gets through", caption, charts)]
        if charts
        else []
    )
