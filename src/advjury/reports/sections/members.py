"""This section looks inside AGREE, at the weight and the accuracy of each member."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from advjury.detectors.aggregation import agree_weights
from advjury.detectors.registry import SHALLOW
from advjury.evaluation.metrics import Classes
from advjury.evaluation.results import percent
from advjury.reports.blocks import Cell, Line, Section, Table
from advjury.reports.run import Run
from advjury.tables import ScoreTable

_WEIGHTS = (
    "The mean weight in percent on successful attacks and, under it, on natural images. Only an "
    "image's lowest and highest probability carry weight."
)
_ACCURACY = (
    "At a probability of one half: the percentage of positives that are flagged and, under it, of "
    "natural images that are accepted (AGREE's Figure 1)."
)


def member_sections(run: Run, tables: Sequence[ScoreTable]) -> list[Section]:
    """Return a section for each aggregate of the suite that follows AGREE's rule."""
    sections, settings = [], run.about["settings"]["detectors"]
    for name, about in tables[0].detectors.items():
        rule = settings.get(name, {})
        if rule.get("rule") != "agree":
            continue
        members, weights, accuracy = about["members"], list[Line](), list[Line]()
        scaled = {m: rule["calibrated"] or settings[m]["kind"] not in SHALLOW for m in members}
        for table in tables:
            table = table.rows(table.counted)
            votes = [_log_odds(table, member, scaled[member]) for member in members]
            weights.append([table.group, *_weights(table, torch.stack(votes, -1))])
            judges = (*votes, table.values[name])
            accuracy.append([table.group, *(_accuracy(table, judge) for judge in judges)])
        header = ["Group", *members]
        blocks = [
            Table("weights", "AGREE's weights", _WEIGHTS, header, weights, "heat-map"),
            Table("accuracy", "Accuracy", _ACCURACY, [*header, name], accuracy, "heat-map"),
        ]
        note = f"the weight and accuracy of its {len(members)} members"
        sections.append(Section(name, f"Inside {name}", blocks, note))
    return sections


def _log_odds(table: ScoreTable, member: str, calibrated: bool) -> Tensor:
    slope, intercept = table.detectors[member]["calibration"] if calibrated else (1, 0)
    return slope * table.values[member] + intercept


def _weights(table: ScoreTable, log_odds: Tensor) -> list[Cell]:
    clean, attacked, noisy = table.versions(agree_weights(log_odds.sigmoid()))
    natural = torch.cat([clean, noisy], 1).mean((0, 1)).tolist()
    return [
        Cell(percent(weight), percent(natural_weight), 1.5 * weight)
        for weight, natural_weight in zip(
            attacked[table.fooled].mean(0).tolist(), natural, strict=True
        )
    ]


def _accuracy(table: ScoreTable, log_odds: Tensor) -> Cell:
    negatives, positives = Classes.of(log_odds, table.fooled).flat
    flagged, accepted = (float(right.double().mean()) for right in (positives > 0, negatives <= 0))
    return Cell(percent(flagged), percent(accepted), 0 if math.isnan(flagged) else 2 * flagged - 1)
