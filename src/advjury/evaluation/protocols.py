"""This module turns feature tables into scores, under MEAD's and DSS's protocols."""

import copy
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from advjury.attacks.engine.running import predict
from advjury.detectors.base import Detector
from advjury.detectors.heads import Logistic
from advjury.detectors.jury import Columns, Jury
from advjury.detectors.p_values import knots
from advjury.networks import Classifier
from advjury.support.batches import AttackedBatch
from advjury.tables import FOLDS, Arm, FeatureTable


def family(arm: Arm) -> str:
    """Return an attack's algorithm and norm. FGSM, BIM, PGD and MI-FGSM count as one algorithm."""
    algorithm = "pgd" if arm["attack"] in ("fgsm", "bim", "mi-fgsm") else arm["attack"]
    return f"{algorithm} L{arm['norm']}" if arm["norm"] else algorithm


def feature_columns(
    jury: Jury, classifier: Classifier, batch: AttackedBatch, earlier: FeatureTable | None = None
) -> Columns:
    """Return a `FeatureTable`'s columns for one batch, with the features as `values/MEMBER`.

    Args:
        earlier: This jury's table of the same images under another group. The clean images'
            features are taken from it.
    """
    noisy = batch.noisy[:, :1]  # one copy for each image keeps the classes in proportion
    if earlier is None:
        features = jury.features(classifier, batch.images[:, None], batch.variants, noisy)
    else:
        ids, order = earlier.ids.sort()
        rows = order[torch.searchsorted(ids, batch.ids.to(ids.device))]
        features = {
            name: torch.cat([earlier.values[name][rows, :1].to(changed), changed], 1)
            for name, changed in jury.features(classifier, batch.variants, noisy).items()
        }
    harmless = batch.fooled[:, :0]
    if noisy.shape[1]:
        harmless = (predict(classifier, noisy[:, 0]).argmax(1) == batch.logits.argmax(1))[:, None]
    masks = {"correct": batch.correct, "fooled": batch.fooled, "stalled": batch.stalled}
    return masks | {"harmless": harmless} | {f"values/{name}": features[name] for name in features}


def example_rows(features: Tensor, fooled: Tensor, harmless: Tensor) -> Columns:
    """Return `features` [N, 1 + A + M, F], which of them a head learns from, and their labels.

    The negatives are the clean image and its harmless noisy copies, and the positives are the
    successful attacks.
    """
    clean = fooled.new_ones(len(fooled), 1)
    adversarial = torch.cat([~clean, torch.ones_like(fooled), torch.zeros_like(harmless)], 1)
    counts = torch.cat([clean, fooled, harmless], 1)
    return {"features": features, "counts": counts, "adversarial": adversarial}


def joined_examples(parts: Sequence[Columns]) -> tuple[Tensor, Tensor]:
    """Join `example_rows` with `ids` into features [N, F] and labels [N]. A clean image counts once."""
    negatives, positives, seen = [], [], parts[0]["ids"][:0]
    for rows in parts:
        features, natural = rows["features"], rows["counts"] & ~rows["adversarial"]
        negatives.append(features[natural[:, 0] & ~torch.isin(rows["ids"], seen), 0])
        negatives.append(features[:, 1:][natural[:, 1:]])
        positives.append(features[rows["counts"] & rows["adversarial"]])
        seen = torch.cat([seen, rows["ids"]])
    features, first_positive = torch.cat(negatives + positives), sum(map(len, negatives))
    return features, torch.arange(len(features), device=features.device) >= first_positive


def examples(
    jury: Jury, name: str, tables: Sequence[FeatureTable], use: Callable[[Arm], bool] = bool
) -> tuple[Tensor, Tensor]:
    """Return a detector's `joined_examples` in these tables, under the attacks to `use`."""
    return examples_of([(table, jury.inputs(name, table.values)) for table in tables], use)


def examples_of(
    tables: Iterable[tuple[FeatureTable, Tensor]], use: Callable[[Arm], bool] = bool
) -> tuple[Tensor, Tensor]:
    """Return `joined_examples` from tables with values [N, versions, F] for their images."""
    parts = []
    for table, values in tables:
        used = table.fooled.new_tensor([use(arm) for arm in table.arms])
        harmless = table.harmless & used[:1].all()  # the noise has the first arm's size
        rows = example_rows(values, table.fooled & used, harmless)
        parts.append(rows | {"ids": table.ids})
    return joined_examples(parts)


@torch.no_grad()
def cross_validate(jury: Jury, table: FeatureTable, fitting: FeatureTable) -> dict[str, Tensor]:
    """Return log-odds [N, versions] for `table` by DSS's protocol, from heads fitted on `fitting`.

    Both hold the same source images. Each fifth of them is scored by heads that saw only the other
    four. A detector with a plain score gets logistic regression on it, as in the paper. One that was
    trained as a detector stays as it is.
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
    combined = {name: torch.empty_like(next(iter(log_odds.values()))) for name in jury.aggregates}
    for fold in folds.unique():
        held = folds == fold
        held_log_odds = {name: scores[held] for name, scores in log_odds.items()}
        others = ~held if (~held).any() else held
        ranks = {name: knots(scores[others, 0]) for name, scores in log_odds.items()}
        for name, scores in jury.aggregate(held_log_odds, held_log_odds, ranks).items():
            combined[name][held] = scores
    return log_odds | combined


def _refitted(detector: Detector, features: Tensor, labels: Tensor) -> Callable[[Tensor], Tensor]:
    if detector.gives_log_odds:
        return detector.score
    if labels.all() or not labels.any():  # no attack succeeded: nothing is known, so even odds
        return lambda rows: rows.new_zeros(len(rows), dtype=torch.float64)
    if detector.head.learns and not detector.head.needs_attacks:
        detector = copy.deepcopy(detector).fit(features, labels)
    elif detector.head.learns:
        return copy.deepcopy(detector).fit(features, labels).log_odds
    head = Logistic()
    head.fit(detector.score(features)[:, None], labels)
    return lambda rows: head(detector.score(rows)[:, None])
