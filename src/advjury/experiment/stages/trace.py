"""Recording DSS's loops for the report: a few images' states, and all images' mean distances."""

from collections.abc import Iterable, Sequence

import torch

from advjury.detectors import DSS
from advjury.evaluation.results import is_adaptive
from advjury.evaluation.tables import FeatureTable
from advjury.experiment.stages.features import FeatureJob
from advjury.experiment.stages.score import Scoring
from advjury.networks import Classifier
from advjury.reports.pictures import to_bytes
from advjury.reports.trajectories import Drift, Trace, Trajectories

_TRACES = 3


def trace_dss(
    suites: Iterable[tuple[Scoring, Sequence[FeatureJob]]],
    classifier: Classifier,
    device: torch.device,
) -> Trajectories | None:
    """Follow the first DSS detector that measures the most spaces, if there is any."""
    # DSS's own protocol first: its groups have one attack each, and noisy images too.
    ordered = sorted(suites, key=lambda pair: pair[0].evaluation.suite.protocol != "dss")
    members = {name: d for suite, _ in ordered for name, d in suite.jury.members.items()}
    candidates = [(name, d) for name, d in members.items() if isinstance(d, DSS)]
    if not candidates:
        return None
    name, dss = max(candidates, key=lambda pair: pair[1].space == "both")
    found = Trajectories(name, "2" if "2" in dss.norms else dss.norms[0], [], [])
    classifier.to(device)
    dss.to(device)
    for suite, jobs in (pair for pair in ordered if name in pair[0].jury.members):
        rules = suite.evaluation.suite
        for table in (job.table() for job in jobs):
            if is_adaptive(table):
                continue
            counted = table.rows(table.correct | rules.keep_misclassified)
            found.drifts.append(_drift(rules.name, counted, name, dss, found.norm))
            if len(found.traces) < _TRACES:
                found.traces += _trace(table, dss, classifier, device, len(found.traces))
    dss.cpu()
    return found


def _drift(suite: str, table: FeatureTable, name: str, dss: DSS, norm: str) -> Drift:
    """The composed images' distances are among the features."""
    spaces = ("pixel", "logit") if dss.space == "both" else (dss.space,)
    features = table.values[name].unflatten(-1, (dss.loops, len(spaces), 2, len(dss.norms)))
    clean, attacked, noisy = table.versions(features[..., 0, dss.norms.index(norm)].double())
    kinds = {"clean": clean[:, 0], "adversarial": attacked[table.fooled]}
    kinds["noisy"] = noisy.flatten(0, 1)
    kinds = {kind: rows for kind, rows in kinds.items() if len(rows)}
    distances = {
        space: {kind: rows[..., index].mean(0).tolist() for kind, rows in kinds.items()}
        for index, space in enumerate(spaces)
    }
    return Drift(suite, table.group, {kind: len(rows) for kind, rows in kinds.items()}, distances)


@torch.no_grad()
def _trace(
    table: FeatureTable, dss: DSS, classifier: Classifier, device: torch.device, turn: int
) -> list[Trace]:
    """The first example, counting from `turn`, whose 8-bit attack changes the prediction."""
    for versions in table.examples.roll(-turn, 0):
        x = versions.to(device) / 255
        predicted = classifier(x).argmax(1)
        for arm in (predicted[1:] != predicted[0]).nonzero().flatten().tolist():
            pair = x[[0, 1 + arm]]
            loops = list(dss.trajectory(classifier, pair))
            states = to_bytes(torch.stack([pair, *(loop.composed for loop in loops)], 1))
            kept = torch.stack([loop.mask for loop in loops], 1).cpu()
            return [Trace(table.group, table.arms[arm]["name"], states, kept)]
    return []
