"""This section shows one attack group in detail: figures, ROC curves, histograms and examples."""

import numpy as np
import torch
from torch import Tensor

from advjury.evaluation.adaptive import targets
from advjury.evaluation.metrics import roc
from advjury.evaluation.results import attack_rows, classes, is_adaptive, percent
from advjury.reports.blocks import Block, Cell, Line, Note, Section, Strip, Table, auroc_cell
from advjury.reports.charts import Axis, Chart, Figure, Pen, Series, pen, rate_axis, value_axis
from advjury.reports.run import Run
from advjury.tables import ScoreTable

_BINS = 24
_ROC_STEP = 0.005  # of an axis: finer detail is invisible


def group_section(run: Run, table: ScoreTable, shown: bool = False) -> Section:
    """Return a group's section. An adaptive group plots only the detectors that its attacks know."""
    first = run.row(table, next(iter(table.detectors)))
    blocks: list[Block] = []
    for arm in (arm for arm in attack_rows(table) if arm["stalled"]):
        failure = f"{arm['attack']} failed on {arm['stalled']} images after zero or non-finite"
        blocks.append(Note(f"{failure} gradients. That is not robustness.", "alarm"))
    note = f"{first['positives']:,} positives, {first['negatives']:,} negatives; {table.budget}"
    if not first["positives"]:
        blocks.append(Note("No attack fooled the classifier, so there is nothing to detect."))
    else:
        pens = {name: run.pens[name] for name in plotted_detectors(table)}
        blocks += [roc_figure(table, pens), histograms(table)] if pens else []
        blocks.append(_figures(run, table))
    same = next(other for other in run.tables if _same_examples(other, table))
    if same is table:
        blocks.append(_examples(table))
    else:
        blocks.append(Note(f"The example attacks are those of {same.group} in {same.suite}."))
    return Section(table.group, table.group, blocks, note, shown)


def plotted_detectors(table: ScoreTable) -> list[str]:
    """Return all of a group's detectors, or in an adaptive group those that are attacked."""
    return targets(table) if is_adaptive(table) else list(table.detectors)


def norm_name(norm: str) -> str:
    """Return a norm's name, such as `L∞` or `L2`."""
    return "L∞" if norm == "inf" else f"L{norm}"


def roc_figure(table: ScoreTable, pens: dict[str, Pen]) -> Figure:
    """Return the ROC curves of the detectors that have `pens`."""
    series = []
    for name, line in pens.items():
        x, y = (rate.numpy() for rate in roc(*classes(table, name).flat))
        moved = np.diff((x + y) // _ROC_STEP) > 0
        keep = np.r_[True, moved] | np.r_[moved, True]  # both ends of every visible step
        series.append(Series(name, x[keep], y[keep], line, "curve"))
    axes = rate_axis("false-positive rate, %"), rate_axis("true-positive rate, %")
    return Figure("roc", "ROC curves", "", [Chart("", *axes, series, (0, 1))])


def histograms(table: ScoreTable) -> Figure:
    """Return each plotted detector's histograms of the negatives' and the positives' scores."""
    charts = []
    for name in plotted_detectors(table):
        scores = classes(table, name).flat
        if "calibration" in table.detectors[name]:
            finite = np.concatenate([part[part.isfinite()].numpy() for part in scores])
            low, high = np.quantile(finite, (0.01, 0.99)).tolist() if len(finite) else (0, 1)
            x = value_axis("score", low, high, 4)
        else:  # an aggregate, which AGREE's paper shows as a probability
            scores = scores[0].sigmoid(), scores[1].sigmoid()
            x = value_axis("probability", 0, 1, 3)
        edges = np.linspace(x.low, x.high, _BINS + 1)
        shares = [_shares(part, edges) for part in scores]
        series = [
            Series(label, edges.repeat(2), np.r_[0, shares[index].repeat(2), 0], pen(index), "area")
            for index, label in enumerate(("natural", "adversarial"))
        ]
        charts.append(Chart(name, x, Axis("", 0, float(np.max(shares)), {}), series))
    caption = (
        "Both classes have the same area. An aggregate's scores are probabilities. "
        "The outer bins include all that lies beyond them."
    )
    return Figure("scores", "Score histograms", caption, charts, small=True)


def _shares(scores: Tensor, edges: np.ndarray) -> np.ndarray:
    bins = np.searchsorted(edges[1:-1], scores.numpy())
    return np.bincount(bins, minlength=_BINS) / max(1, len(scores))


def _figures(run: Run, table: ScoreTable) -> Table:
    header = ["Detector", "AUROC", "95% interval", "FPR95", "Fitted on"]
    rows: list[Line] = []
    for name in table.detectors:
        row = run.row(table, name)
        interval = Cell(f"{percent(row['auroc_low'])}–{percent(row['auroc_high'])}")
        rates = auroc_cell(row["auroc"]), interval, Cell(percent(row["fpr95"]))
        rows.append([name, *rates, row["fitted_on"]])
    if is_adaptive(table):
        header.insert(1, "Attacks")
        attacked = targets(table)
        for cells in rows:
            cells.insert(1, "adaptive" if cells[0] in attacked else "aimed at other detectors")
    return Table("figures", "All figures", "", header, rows)


def _same_examples(one: ScoreTable, other: ScoreTable) -> bool:
    return one.arms == other.arms and torch.equal(one.examples, other.examples)


def _examples(table: ScoreTable) -> Strip:
    change = table.examples[0].float() - table.examples[0, :1]
    stretched = 128 + 127 * change / change.abs().amax((1, 2, 3), keepdim=True).clamp(min=1)
    images = torch.cat([table.examples[:1], stretched[None].byte(), table.examples[1:]])
    rows = [f"image {number + 1}" for number in range(len(table.examples))]
    rows.insert(1, "its change")
    columns = [Cell(arm["attack"], f"{percent(arm['success'])}%") for arm in attack_rows(table)]
    caption = (
        "Under each attack's name is its success on correctly classified images. "
        "The change is stretched to full contrast."
    )
    return Strip("examples", "Example attacks", caption, images, rows, [Cell("clean"), *columns])
