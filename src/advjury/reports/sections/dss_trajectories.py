"""This section shows DSS's loops."""

import numpy as np
import torch

from advjury.reports.blocks import Block, Cell, Note, Section, Strip
from advjury.reports.charts import Chart, Figure, Series, pen, value_axis
from advjury.reports.run import Run, grouped
from advjury.reports.sections.groups import norm_name
from advjury.reports.trajectories import Drift, Trace

_TITLE = "DSS's trajectories"
_PENS = {"clean": pen(0), "adversarial": pen(1), "noisy": pen(12)}
_MARK = (255, 0, 200)
_UNFOLDED = 8


def loops(run: Run) -> list[Section]:
    """Return the distances per loop and a few images' masks and restorations, if the run has DSS."""
    stored = run.trajectories
    if stored is None:
        kinds = run.about["settings"]["detectors"]
        if not any(kinds.get(row["detector"], {}).get("kind") == "dss" for row in run.rows):
            return []
        missing = Note("This run has stored none. Delete its evaluation folder and run it again.")
        return [Section("dss", _TITLE, [missing])]
    if not stored.drifts:  # it met adaptive attacks only
        return []
    lead = (
        f"In each loop {stored.detector} removes the most salient elements and restores them. "
        "It expects an attacked image to drift further from its input than a natural one."
    )
    blocks: list[Block] = [Note(lead)]
    for suite, drifts in grouped(stored.drifts, lambda drift: drift.suite).items():
        unfolded = len(blocks) == 1 and len(drifts) <= _UNFOLDED
        title = f"Distance per loop in suite {suite}"
        blocks.append(Section(suite, title, [_distances(drifts, stored.norm)], open=unfolded))
    for number, trace in enumerate(stored.traces, 1):
        note = f"{trace.attack} of group {trace.group}"
        title = f"Masks and restorations, example {number}"
        blocks.append(Section(f"example-{number}", title, [_strip(trace)], note, number == 1))
    return [Section("dss", _TITLE, blocks)]


def _distances(drifts: list[Drift], norm: str) -> Figure:
    charts = []
    for drift in (drift for drift in drifts if drift.counts):
        for space, kinds in drift.distances.items():
            curves = np.array([[0, *means] for means in kinds.values()])
            steps = np.arange(curves.shape[1])
            series = [Series(kind, steps, curves[i], _PENS[kind]) for i, kind in enumerate(kinds)]
            x = value_axis("loop", 0, len(steps) - 1, min(len(steps), 6))
            y = value_axis(f"{norm_name(norm)} distance in {space}s", 0, 1.05 * np.nanmax(curves))
            title = f"{drift.group}, {space}s (n = {drift.counts.get('adversarial', 0):,})"
            charts.append(Chart(title, x, y, series))
    caption = (
        "The mean distance between the input and each loop's result, as in DSS's Figure 3. "
        "n counts the successful attacks."
    )
    return Figure("distances", "", caption, charts)


def _strip(trace: Trace) -> Strip:
    states, kept = trace.states, trace.kept
    if states.shape[2] != 3:
        states = states[:, :, :1].expand(-1, -1, 3, -1, -1)
    mark = torch.tensor(_MARK, dtype=torch.uint8).view(3, 1, 1)
    marked = torch.where(kept.all(2, keepdim=True), states[:, :-1], mark)
    masks = torch.cat([states[:, :1], marked], 1)
    drift = states.float() - states[:, :1]
    stretched = (128 + 127 * drift / drift.abs().max().clamp(min=1)).byte()
    images = torch.stack([masks, states, stretched], 1).flatten(0, 1)
    views = ("mask", "restored", "drift")
    rows = [f"{kind}: {view}" for kind in ("clean", "attacked") for view in views]
    columns = [Cell("input"), *(Cell(f"loop {loop}") for loop in range(1, states.shape[1]))]
    caption = (
        "Magenta pixels lost at least one channel. The drift from the input is stretched by one "
        "factor for both images. Both were rounded to 8 bits, and the attack still works."
    )
    return Strip("loops", "", caption, images, rows, columns)
