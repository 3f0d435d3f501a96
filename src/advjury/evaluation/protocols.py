"""From feature tables to scores, under MEAD's and DSS's protocols."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from advjury.detectors.base import Detector
from advjury.detectors.heads import Logistic
from advjury.detectors.jury import Jury
from advjury.detectors.shallow import Shallow
from advjury.evaluation.tables import FeatureTable

FOLDS = 5

Arm = dict[str, Any]


def family(arm: Arm) -> str:
    """An attack's algorithm and norm. FGSM, BIM and PGD count as one algorithm."""
    algorithm = "pgd" if arm["attack"] in ("fgsm", "bim") else arm["attack"]
    return f"{algorithm} L{arm['norm']}" if arm["norm"] else algorithm


def examples(
    jury: Jury,
    name: str,
    tables: Sequence[FeatureTable],
    use: Callable[[Arm], bool] = lambda arm: True,
) -> tuple[Tensor, Tensor]:
    """A detector's features [N, F] to fit on, and their bool labels [N].

    The negatives are each clean image, once, and its harmless noisy copies. The positives are the
    successful attacks among the arms to `use`.
    """
    negatives, positives = [], []
    seen = tables[0].ids[:0]
    for table in tables:
        clean, attacked, noisy = table.versions(jury.inputs(name, table.values))
        used = torch.tensor([use(arm) for arm in table.arms], device=table.fooled.device)
        negatives.append(clean[~torch.isin(table.ids, seen), 0])
        if used[0]:  # the noise has the first arm's size
            negatives.append(noisy[table.harmless])
        positives.append(attacked[table.fooled & used])
        seen = torch.cat([seen, table.ids])
    features = torch.cat(negatives + positives)
    first_positive = sum(map(len, negatives))
    return features, torch.arange(len(features), device=features.device) >= first_positive


@torch.no_grad()
def cross_validate(jury: Jury, table: FeatureTable, fitting: FeatureTable) -> dict[str, Tensor]:
    """DSS's protocol: log-odds [N, versions] for `table`, from heads fitted on `fitting`.

    Both hold the same source images. Each fifth of them is scored by heads that saw only the other
    four. A detector with a plain score gets logistic regression on it, as in the paper. The shallow
    detectors have no head, and stay as they were trained.
    """
    assert torch.equal(table.ids, fitting.ids)
    folds = torch.arange(len(table.ids), device=table.ids.device) % FOLDS
    log_odds = {}
    for name, detector in jury.detectors.items():
        features = jury.inputs(name, table.values)
        log_odds[name] = features.new_zeros(features.shape[:2], dtype=torch.float64)
        for fold in folds.unique():
            held = folds == fold
            scorer = _refitted(detector, *examples(jury, name, [fitting.rows(~held)]))
            log_odds[name][held] = scorer(features[held].flatten(0, 1)).view(-1, features.shape[1])
    return log_odds | jury.aggregate(log_odds, log_odds)


def _refitted(detector: Detector, features: Tensor, labels: Tensor) -> Callable[[Tensor], Tensor]:
    if isinstance(detector, Shallow):
        return detector.score
    if labels.all() or not labels.any():  # no attack succeeded: nothing is known, so even odds
        return lambda rows: rows.new_zeros(len(rows), dtype=torch.float64)
    if detector.head.learns:
        return copy.deepcopy(detector).fit(features, labels).log_odds
    head = Logistic()
    head.fit(detector.score(features)[:, None], labels)
    return lambda rows: head(detector.score(rows)[:, None])
