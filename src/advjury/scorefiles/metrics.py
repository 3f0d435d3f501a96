"""This module applies AGREE to a score file's columns, and computes MEAD's figures for each cell."""

from collections.abc import Collection
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch

from advjury.detectors.aggregation import agree, agree_log_odds
from advjury.evaluation.metrics import detection
from advjury.scorefiles.files import AGGREGATE, Marks, ScoreFile


@dataclass(frozen=True)
class Judgement:
    aggregate: np.ndarray
    """This is AGREE's probability for each row of the file."""
    figures: list[dict[str, Any]]
    """Each cell and detector has a row here, if the file marks its attacks."""


def judge(
    table: ScoreFile, flipped: Collection[str], calibrated: dict[str, np.ndarray]
) -> Judgement:
    """Aggregate and evaluate a score file. `calibrated` holds log-odds for the columns of raw scores."""
    ranks = {name: -scores if name in flipped else scores for name, scores in table.scores.items()}
    if flipped or calibrated:
        # As log-odds, since 1 − p and a steep calibration would round distinct scores into ties.
        members = list(calibrated.values())
        with np.errstate(divide="ignore"):
            for name in table.scores.keys() - calibrated.keys():
                probability, sign = table.scores[name], -1 if name in flipped else 1
                members.append((np.log(probability) - np.log1p(-probability)) * sign)
        log_odds = agree_log_odds(_extremes(members)).numpy().clip(-1e290, 1e290)
        ranks[AGGREGATE] = log_odds.round(12)  # so that a flipped 0.7 still ties with 0.3
        aggregate = np.exp(-np.logaddexp(0, -ranks[AGGREGATE]))
    else:
        aggregate = ranks[AGGREGATE] = agree(_extremes(list(table.scores.values()))).numpy()
    if table.marks is None or table.marks.natural.all():
        return Judgement(aggregate, [])
    return Judgement(aggregate, _figures(table.marks, ranks))


def _extremes(members: list[np.ndarray]) -> torch.Tensor:
    """Return the lowest and highest member [N, 2], which are all that AGREE depends on."""
    return torch.from_numpy(np.stack([np.min(members, 0), np.max(members, 0)])).T


def _figures(marks: Marks, ranks: dict[str, np.ndarray]) -> list[dict[str, Any]]:
    figures = []
    for cell, cell_name in enumerate(marks.cell_names):
        inside = marks.cells == cell
        naturals = marks.natural & inside
        # An image's own row in this cell stands in for the one that serves every cell.
        shared = (marks.cells == -1) & ~np.isin(marks.sources, marks.sources[naturals])
        natural_rows = np.flatnonzero(naturals | shared)
        attacks = np.flatnonzero(marks.successful & inside)
        images, places = np.unique(marks.sources[attacks], return_inverse=True)
        for name, scores in ranks.items():
            hardest = np.full(len(images), np.inf)
            np.minimum.at(hardest, places, scores[attacks])
            # NumPy sorts faster than torch, which is then quick on what is already in order.
            sets = (torch.from_numpy(np.sort(part)) for part in (scores[natural_rows], hardest))
            figures.append({"cell": cell_name, "detector": name} | asdict(detection(*sets)))
    return figures
