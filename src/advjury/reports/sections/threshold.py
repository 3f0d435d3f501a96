"""This section shows the guard at its threshold: what it rejects, catches and lets through."""

from collections.abc import Mapping
from typing import Any

from advjury.evaluation.adaptive import VERY_LARGE, ball, targets
from advjury.evaluation.at_threshold import Operation, operation, trade_off
from advjury.evaluation.results import is_adaptive, percent
from advjury.reports.blocks import Block, Cell, Line, Note, Section, Table
from advjury.reports.charts import BOLD, Axis, Chart, Figure, Series, pen, rate_axis
from advjury.reports.mistakes import PAGE
from advjury.reports.run import Run
from advjury.reports.sections.groups import plotted_detectors
from advjury.reports.sections.rates import interval_sentence, rates_table
from advjury.tables import ScoreTable

EVADED = "misclassified and accepted"
NOT_ROBUST = (
    "This guard uses a second opinion, an ordinary pretrained network, and so is not robust: "
    "expect an attacker who knows the guard to fool that network too."
)
_SHORT = 100  # steps


def operations(run: Run) -> list[tuple[ScoreTable, Operation]]:
    """Return each group that judges the guard, with the counts at the guard's threshold."""
    tables = filter(run.judges_guard, run.tables)
    judging = (table for table in tables if run.chosen in plotted_detectors(table))
    return [(table, counts) for table in judging if (counts := operation(table, run.chosen))]


def attacker(table: ScoreTable) -> str:
    """Return `adaptive` if the attacks know the guard, `transfer` if only a surrogate, or `ordinary`."""
    if is_adaptive(table):
        return "adaptive"
    return "transfer" if all("surrogate" in arm for arm in table.arms) else "ordinary"


def shortness(run: Run) -> str:
    """Return a warning if no attack on the guard is as long as those of the `adaptive` suite."""
    arms = [arm for table in run.adaptive for arm in table.arms if arm.get("against") == run.chosen]
    longest = max((arm["steps"] or 0 for arm in arms if "square" not in arm["attack"]), default=0)
    if not arms or longest >= _SHORT:
        return ""
    return (
        f"The adaptive attacks here are short ones, of {longest} steps at most. The full "
        "`adaptive` suite gets more images past the guard."
    )


def operation_section(run: Run, in_folder: bool) -> Section:
    """Return the false alarms, the attacks caught, and the choice between guard and witness."""
    guard = run.about["guard"]
    rate = guard["false_alarm_rate"]
    blocks: list[Block] = [false_alarms_table(guard)] if guard["measured"] else []
    if count := guard.get("calibration_images"):
        blocks.append(Note(interval_sentence(count, rate)))
    tables = (rates_table(guard.get("trade_off", ()), rate), attacks_table(run))
    blocks += [table for table in tables if table.rows]
    if in_folder and PAGE in run.about.get("pages", ()):
        blocks.append(Note("Pictures of false alarms and missed attacks are in", link=PAGE))
    return Section("guard", "The guard at its threshold", [*blocks, *_trade_offs(run)])


def attacks_table(run: Run) -> Table:
    """Return what the guard catches at its threshold, and what gets through, in each group."""
    rows: list[Line] = []
    for table, counts in operations(run):
        tally = f"{counts.caught:,} of {counts.positives:,}"
        caught = Cell(percent(counts.share_caught), tally, 2 * counts.share_caught - 1)
        evaded = Cell(percent(counts.evaded), f"of {counts.images:,}", -counts.evaded)
        rows.append([table.suite, table.group, attacker(table), caught, evaded])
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
    alone = {(row["suite"], row["cell"]): row for row in run.about.get("witness_alone", ())}
    x = Axis("clean images rejected, %", 0, 0.5, {tick / 10: str(10 * tick) for tick in range(6)})
    y, charts = rate_axis(f"{EVADED}, %"), []
    for table in (table for table in run.adaptive if run.chosen in targets(table)):
        norm, eps = ball(table)
        if norm == "inf" and eps >= VERY_LARGE:
            continue
        curve = trade_off(table, table.values[run.chosen], table.counted)
        series = [Series("the guard", *curve, BOLD, "curve")]
        if witness := alone.get((table.suite, table.group)):
            label = "its witness as the classifier, rejecting small margins"
            series.append(Series(label, witness["rejected"], witness["evaded"], pen(1), "curve"))
        if curve[0]:
            charts.append(Chart(f"{table.suite}: {table.group}", x, y, series))
    caption = "Against an attacker who knows each, as the threshold moves. Lower is better."
    if alone:
        caption += " Where the witness is as low, using it as the classifier is the simpler choice."
    figure = Figure("trade-off", "Rejections against what gets through", caption, charts)
    return [figure] if charts else []
