"""Recording DSS's loops for the report: a few images' states, and all images' mean distances."""

from collections.abc import Iterable, Iterator
from itertools import filterfalse
from typing import Any, Protocol, cast, runtime_checkable

import torch
from torch import Tensor

from advjury.evaluation.results import is_adaptive
from advjury.experiment.stages.score import OpenSuite
from advjury.networks import Classifier
from advjury.reports.pictures import to_bytes
from advjury.reports.trajectories import Drift, Trace, Trajectories
from advjury.tables import FeatureTable

_TRACES = 3


@runtime_checkable
class Traceable(Protocol):
    """A detector that changes an image loop by loop, as `DSS` does."""

    def drifts(self, features: Tensor) -> tuple[str, dict[str, Tensor]]: ...

    def trajectory(self, classifier: Classifier, x: Tensor) -> Iterator[Any]: ...


def trace(
    suites: Iterable[OpenSuite], classifier: Classifier, device: torch.device
) -> Trajectories | None:
    """Follow the first `Traceable` detector that measures the most spaces, if there is any."""
    # DSS's own protocol first: its groups have one attack each, and noisy images too.
    ordered = sorted(suites, key=lambda suite: suite.evaluation.suite.protocol != "dss")
    measures = {}
    for suite in ordered:
        for name, detector in suite.jury.members.items():
            if isinstance(detector, Traceable) and name not in measures:
                measures[name] = detector.drifts(suite.jobs[0].table().values[name])
    if not measures:
        return None
    name = max(measures, key=lambda name: len(measures[name][1]))
    found = Trajectories(name, measures[name][0], [], [])
    for suite in (suite for suite in ordered if name in suite.jury.members):
        rules, member = suite.evaluation.suite, cast(Traceable, suite.jury.members[name])
        for table in filterfalse(is_adaptive, (job.table() for job in suite.jobs)):
            counted = table.rows(table.correct | rules.keep_misclassified)
            found.drifts.append(_drift(rules.name, counted, member.drifts(counted.values[name])[1]))
            if len(found.traces) < _TRACES:
                with suite.jury.subset([name]).on(device):
                    found.traces += _trace(table, member, classifier, device, len(found.traces))
    return found


def _drift(suite: str, table: FeatureTable, spaces: dict[str, Tensor]) -> Drift:
    clean, attacked, noisy = table.versions(torch.stack(list(spaces.values()), -1).double())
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
    table: FeatureTable, member: Traceable, classifier: Classifier, device: torch.device, turn: int
) -> list[Trace]:
    """Return the first example, counting from `turn`, whose 8-bit attack changes the prediction."""
    for versions in table.examples.roll(-turn, 0):
        x = versions.to(device) / 255
        predicted = classifier(x).argmax(1)
        for arm in (predicted[1:] != predicted[0]).nonzero().flatten().tolist():
            pair = x[[0, 1 + arm]]
            loops = list(member.trajectory(classifier, pair))
            states = to_bytes(torch.stack([pair, *(loop.composed for loop in loops)], 1))
            kept = torch.stack([loop.mask for loop in loops], 1).cpu()
            return [Trace(table.group, table.arms[arm]["name"], states, kept)]
    return []
