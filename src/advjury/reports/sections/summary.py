"""This section opens the report: it says which detector to use, and what to expect of it."""

from itertools import chain
from statistics import fmean
from typing import NamedTuple

from advjury.evaluation.results import Row, counted, is_adaptive, percent, summarise, worst_row
from advjury.reports.blocks import Block, Cell, Line, Note, Section, Table, auroc_cell
from advjury.reports.run import Run
from advjury.reports.sections.adaptive import evaded_cell, headline, outcomes
from advjury.reports.sections.threshold import EVADED, NOT_ROBUST, operations, shortness

_LISTED = 5
_UNKNOWN = Cell("not measured")


class Finding(NamedTuple):
    """A finding is one figure about the guard's detector, with its conditions."""

    label: str
    figure: Cell
    conditions: str


def answer(run: Run) -> Section:
    """Return the findings, any doubt about the attacks, and the guard's detector in each suite."""
    blocks: list[Block] = [Note(_cause(run))]
    blocks.append(Table("answer", "", "", ("", "", "Conditions"), findings(run), "cards"))
    if run.about.get("has_opinion"):
        blocks.append(Note(NOT_ROBUST, "alarm"))
    if failed := run.failed_checks:
        detectors = ", ".join(dict.fromkeys(check.detector for check in failed))
        doubt = f"The adaptive attacks failed {counted(len(failed), 'check')}, against {detectors}."
        blocks.append(Note(f"{doubt} Expect a better attack to do more harm there.", "alarm"))
    if len(run.suites) > 1 and (suites := _by_suite(run)).rows:
        blocks.append(suites)
    named = run.about["settings"]["guard"]["detector"]
    return Section("answer", f"{'The guard uses' if named else 'Use'} {run.chosen}", blocks)


def _cause(run: Run) -> str:
    """Return why the guard has its detector."""
    settings, candidates = run.about["settings"], run.about["guard"].get("candidates", {})
    if settings.get("fitting", {}).get("groups") == {}:
        return "The run fitted on no attack, so it had nothing to compare detectors by."
    if settings["guard"]["detector"]:
        return "The settings name it. Others may do better."
    figures = candidates.get(run.chosen, {})
    means = {name: round(fmean(rates.values()), 6) for name, rates in candidates.items() if rates}
    second = run.chosen in means and means[run.chosen] < max(means.values())
    if "caught" in figures:
        lead = "It is a veto, which rests on several kinds of evidence, and caught nearly"
        cause = f"{lead if second else 'It caught'} the most attacks on the calibration split, at "
        cause += (
            f"thresholds near the guard's: {percent(figures['caught'])}% of the fitting suite's"
        )
        if "caught_unseen" in figures:
            cause += (
                f", and {percent(figures['caught_unseen'])}% with each family left out of the fit"
            )
        return f"{cause}."
    # Runs of earlier releases chose by AUROC.
    cause = "It has a witness, and came close to" if second else "It had"
    cause += " the best mean AUROC on the calibration split"
    if "unseen" in figures:
        cause += f" over attacks that it was fitted on ({percent(figures['seen'])})"
        cause += f" and families left out of its fit ({percent(figures['unseen'])})"
    return f"{cause}, so this run's guard uses it."


def findings(run: Run) -> list[Finding]:
    """Return the five findings about the guard's detector, always in the same order."""
    return [
        Finding("False alarms", *_false_alarms(run)),
        Finding("Attacks caught", *_caught(run)),
        Finding("Attacker who knows it", *_adaptive(run)),
        Finding("Worst non-adaptive group", *_worst_group(run)),
        Finding("Cost", *_cost(run)),
    ]


def _caught(run: Run) -> tuple[Cell, str]:
    ordinary = ((table, counts) for table, counts in operations(run) if not is_adaptive(table))
    cases = [(table, counts) for table, counts in ordinary if counts.positives]
    real = [case for case in cases if all(arm.get("quantize") for arm in case[0].arms)]
    if not real and (calibrated := _caught_in_calibration(run)):
        return calibrated
    if not cases:
        cause = "No non-adaptive MEAD group has a threshold for it and a successful attack."
        return _UNKNOWN, cause if run.tables else "No attack was tried on it."
    cases, kind = real or cases, "non-adaptive 8-bit group" if real else "non-adaptive group"
    mean = fmean(counts.share_caught for _, counts in cases)
    table, worst = min(cases, key=lambda case: case[1].share_caught)
    text = f"The mean of {counted(len(cases), kind)}. In the worst, {table.group} "
    text += f"in {table.suite}, it catches {worst.caught:,} of {worst.positives:,}, and "
    text += f"{percent(worst.evaded)}% of the images are {EVADED}."
    if not real:
        text += " These attacks were not rounded to 8 bits, and some may not survive being saved."
    return Cell(f"{percent(mean)}%", "at the threshold", 2 * mean - 1), text


def _caught_in_calibration(run: Run) -> tuple[Cell, str] | None:
    guard = run.about["guard"]
    by_rate = {row["rate"]: row["caught"] for row in guard.get("trade_off", ())}
    if not (caught := by_rate.get(guard["false_alarm_rate"])):
        return None
    mean, worst = fmean(caught.values()), min(caught, key=caught.get)
    text = "No 8-bit test group has a figure for it, so this is the mean of the fitting suite's "
    text += f"{counted(len(caught), 'group')} on the calibration split, and may be optimistic. "
    text += f"In the worst, {worst}, it catches {percent(caught[worst])}%."
    return Cell(f"{percent(mean)}%", "in calibration", 2 * mean - 1), text


def _worst_group(run: Run) -> tuple[Cell, str]:
    tables = [table for table in chain(*run.suites.values()) if run.chosen in table.detectors]
    as_guard = list(filter(run.judges_guard, tables))
    row = worst_row(run.row(table, run.chosen) for table in as_guard or tables)
    if row is None and (row := worst_row(outcomes(run, run.chosen, "ordinary"))):
        text = f"The non-adaptive attacks of {row['cell']} in {row['suite']}"
        counts = f"{row['positives']:,} positives, {row['images']:,} negatives"
        return auroc_cell(row["auroc"], "AUROC"), f"{text}; {counts}."
    if row is None:
        cause = "No attack fooled the classifier" if tables else "No non-adaptive suite lists it"
        return _UNKNOWN, f"{cause}."
    among = f"The lowest of {counted(len(as_guard or tables), 'group')}"
    caveat = "" if as_guard else " Heads were fitted anew for this suite; the guard's may do worse."
    text = f"{among}: {row['cell']} in {row['suite']} ({row['budget']}). {_counts(row)}.{caveat}"
    return auroc_cell(row["auroc"], "AUROC"), text


def _counts(row: Row) -> str:
    interval = f"95% interval {percent(row['auroc_low'])} to {percent(row['auroc_high'])}"
    return f"{interval}; {row['positives']:,} positives, {row['negatives']:,} negatives"


def _adaptive(run: Run) -> tuple[Cell, str]:
    cases = outcomes(run, run.chosen, "all")
    if not cases:
        cause = "No attack in this run knows " + ("this detector" if run.adaptive else "a detector")
        warning = "One that does can do far better than the attacks measured here."
        return _UNKNOWN._replace(level=-0.4), f"{cause}. {warning}"
    row = headline(cases)
    text = f"{row['cell']} in {row['suite']}, on {counted(row['images'], 'image')}; "
    text += f"AUROC {percent(row['auroc'])}."
    if not outcomes(run, run.chosen, "stronger"):
        text += " Only AGREE's own adaptive attack was run; stronger ones do more harm."
    others = [other for other in cases if other is not row]
    if len(others) > _LISTED or any(other["suite"] != row["suite"] for other in others):
        text += f" It was attacked in {counted(len(cases), 'group')}."
    elif others:
        shares = (f"{percent(other['evaded'])}% at {other['cell']}" for other in others)
        text += f" Also {', '.join(shares)}."
    return evaded_cell(row, EVADED), f"{text} {shortness(run)}".strip()


def _false_alarms(run: Run) -> tuple[Cell, str]:
    guard = run.about["guard"]
    clean, *changed = guard["measured"]
    worst = max(changed, key=lambda row: row["rejected"], default=clean)
    text = f"{clean['rejected']:,} of {clean['of']:,}, with the threshold set for "
    text += f"{100 * guard['false_alarm_rate']:g}%."
    if worst["rejected"] > clean["rejected"]:
        share = percent(worst["rejected"] / worst["of"])
        text += f" After a harmless change ({worst['images']}) it is {share}%."
    return Cell(f"{percent(clean['rejected'] / clean['of'])}%", "of clean test images"), text


def _cost(run: Run) -> tuple[Cell, str]:
    seconds = run.about["costs"].get(run.chosen)
    if seconds is None:
        return _UNKNOWN, "No suite lists it."
    text = f"In batches, on one device. The run had {run.about['environment']['devices']}."
    if alone := run.about.get("classifier_cost"):
        text += f" The classifier alone takes {1000 * alone:.2f} ms."
    return Cell(f"{1000 * seconds:.2f} ms", "per image"), text


def _by_suite(run: Run) -> Table:
    rows: list[Line] = []
    for suite, tables in run.suites.items():
        summaries = {summary.detector: summary for summary in summarise(tables, run.rows)}
        if (chosen := summaries.get(run.chosen)) and (worst := worst_row(chosen.cells)):
            best = max(summaries.values(), key=lambda summary: summary.auroc)
            cells = [auroc_cell(chosen.auroc), auroc_cell(worst["auroc"], worst["cell"])]
            cells.append(Cell(percent(best.auroc), best.detector))
            rows.append([suite, Cell(str(len(tables))), *cells])
    header = ("Suite", "Groups", "Mean AUROC", "Worst group", "Best mean of any detector")
    return Table("suites", f"{run.chosen} in each non-adaptive suite", "", header, rows)
