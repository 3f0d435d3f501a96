"""The evaluation: every suite, group by group, and then the results."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from typing import Any

from advjury.evaluation.results import Row
from advjury.experiment.folder import Stage
from advjury.experiment.runner import Runner
from advjury.experiment.stages.costs import Pace, detector_costs, forecast, seconds_per_image
from advjury.experiment.stages.publish import Publisher
from advjury.experiment.stages.score import Scoring
from advjury.experiment.stages.scrutiny import binarization, witness_alone
from advjury.experiment.stages.trace import trace
from advjury.networks.precision import precision_key
from advjury.reports.terminal import print_guard
from advjury.support import ranks
from advjury.support.storage import fingerprint, read_json, write_json

_COSTS, _TRAJECTORIES = "costs.json", "trajectories.safetensors"


def announce(runner: Runner, guard: Mapping[str, Any]) -> list[Row]:
    """End a run that has no suites, and so no rows."""
    print_guard(runner.console, guard)
    runner.console.print(f"No attack was tried on it.\n\nGuard:   {runner.folder.path / 'guard'}")
    return []


def evaluate(
    suites: Sequence[Scoring],
    pace: Pace,
    name: str,
    guard: Mapping[str, Any],
    resolved: Mapping[str, Any],
) -> list[Row]:
    """Finish each suite, and publish the results with the run's name, guard and settings."""
    fitting = suites[0].fitting
    runner, experiment = fitting.features.runner, fitting.features.experiment
    jobs = [suite.jobs() for suite in suites]
    inputs = {
        "features": fingerprint([job.stage.key for own in jobs for job in own]),
        "fitted detectors": fingerprint(fitting.results),
    }
    settings = {section: resolved[section] for section in ("detectors", "suites")}
    stage = runner.open(Stage(("evaluation",), settings, inputs, [_COSTS, _TRAJECTORIES]))

    for suite, own in zip(suites, jobs, strict=True):
        if ranks.rank() == 0 and (left := [job for job in own if not job.stage.finished]):
            size = forecast(left, suite.jury, pace, ranks.world_size())
            runner.console.print(f"{suite.evaluation.suite.name}: {size}")

    def measure(stage: Stage) -> None:
        classifier, x = fitting.features.classifier, pace.batch.images
        measured = {
            "costs": detector_costs([suite.jury for suite in suites], classifier, x),
            "classifier_cost": seconds_per_image(partial(classifier, x), x),
            "environment": runner.hardware.describe()
            | precision_key(classifier.precisions(x.shape[1:])[0]),
        }
        if traced := trace(zip(suites, jobs, strict=True), classifier, x.device):
            traced.save(stage.folder / _TRAJECTORIES)
            measured["trajectories"] = f"{stage.name}/{_TRAJECTORIES}"
        write_json(stage.folder / _COSTS, measured)

    with ExitStack() as stack:
        loggers = [] if stage.finished else stack.enter_context(runner.dashboards.open(stage))
        publisher = Publisher(runner.folder, loggers)
        for suite, own in zip(suites, jobs, strict=True):
            for path in suite.run(own):
                ranks.on_root(partial(publisher.add, path))
        stage.work = measure
        about: dict[str, Any] = {
            "name": name,
            "guard": guard,
            "study": asdict(experiment.study),
            "settings": resolved,
        }
        for key, stages in (("witness_alone", witness_alone), ("binarization", binarization)):
            about[key] = [
                row for suite in suites for row in stages(suite, guard.get("detector", ""))
            ]
        about |= read_json(runner.run(stage).folder / _COSTS)
        ranks.on_root(partial(publisher.finish, about))
    return publisher.rows or publisher.accuracies
