"""The evaluation: every suite, group by group, and then the results."""

from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from typing import Any

from advjury.distributed import ranks
from advjury.evaluation.results import Row
from advjury.experiment.context import Context
from advjury.experiment.input_note import input_note
from advjury.experiment.stage_record import Stage
from advjury.experiment.stages.adaptive_checks import binarization, witness_alone
from advjury.experiment.stages.adaptive_targets import aim
from advjury.experiment.stages.dss_trajectories import trace
from advjury.experiment.stages.estimate import forecast
from advjury.experiment.stages.fitted import FittedJury
from advjury.experiment.stages.guard import MadeGuard
from advjury.experiment.stages.mistakes import open_mistakes
from advjury.experiment.stages.publish import Publisher
from advjury.experiment.stages.score import Scoring, open_suite
from advjury.experiment.stages.timing import Pace, detector_costs, seconds_per_image
from advjury.networks.precision import precision_key
from advjury.support.private_paths import without_credentials, without_folders
from advjury.support.storage import fingerprint, read_json, write_json
from advjury.tables import ScoreTable

_COSTS, _TRAJECTORIES = "costs.json", "trajectories.safetensors"


def evaluate(context: Context, fitted: FittedJury, made: MadeGuard, pace: Pace) -> list[Row]:
    """Finish each suite, and publish the results."""
    guard = made.summary
    config, runner, classifier = context.config, context.runner, context.classifier
    detector, described = guard.get("detector", ""), config.describe()
    aimed = [aim(context, fitted, evaluation, detector) for evaluation in config.suites]
    suites = [open_suite(context, fitted, evaluation, jury) for evaluation, jury in aimed]
    shipped = config.candidates(fitted.jury).behind(detector) if guard else fitted.jury
    tables: list[ScoreTable] = []
    mistakes = open_mistakes(context, fitted, shipped, made, suites, tables) if guard else None
    inputs = {
        "features": fingerprint([job.stage.key for suite in suites for job in suite.jobs]),
        "fitted detectors": fingerprint(fitted.hashes),
    }
    settings = {section: described[section] for section in ("detectors", "suites")}

    def old_flaw() -> str:
        if not all(job.stage.finished for suite in suites for job in suite.jobs):
            return "its attacks are made again"
        shows_folders = without_folders(described) != described
        return "an earlier version's report shows your folders" if shows_folders else ""

    files = [_COSTS, _TRAJECTORIES]
    stage = runner.open(Stage(("evaluation",), settings, inputs, files, old_flaw=old_flaw))

    if runner.rehearses:
        for suite in suites:
            list(Scoring(context, fitted, suite.evaluation, suite.jury).run(suite.jobs))
            witness_alone(context, suite, detector)
            binarization(context, fitted, suite, detector)
        return []

    for suite in suites if ranks.rank() == 0 else ():
        if left := [job for job in suite.jobs if not job.stage.finished]:
            size = forecast(left, suite.jury, pace, ranks.world_size())
            runner.console.print(f"{suite.evaluation.suite.name}: {size}")

    def measure(stage: Stage) -> None:
        x = pace.batch.images
        measured = {
            "costs": detector_costs([suite.jury for suite in suites] or [shipped], classifier, x),
            "classifier_cost": seconds_per_image(partial(classifier, x), x),
            "environment": runner.hardware.describe()
            | precision_key(classifier.precisions(x.shape[1:])[0]),
        }
        if traced := trace(suites, classifier, x.device):
            traced.save(stage.folder / _TRAJECTORIES)
            measured["trajectories"] = f"{stage.name}/{_TRAJECTORIES}"
        write_json(stage.folder / _COSTS, measured)

    with ExitStack() as stack:
        loggers = [] if stage.finished else stack.enter_context(runner.dashboards.open(stage))
        publisher = Publisher(runner.folder, loggers, tables)
        for suite in suites:
            for path in Scoring(context, fitted, suite.evaluation, suite.jury).run(suite.jobs):
                ranks.on_root(partial(publisher.add, path))
        stage.work = measure
        about: dict[str, Any] = {"name": config.name, "guard": guard, "study": asdict(config.study)}
        about |= {"settings": without_credentials(described), "inputs": input_note(context.setup)}
        about["has_opinion"] = any(
            config.detectors.entries[name].spec.kind == "opinion" for name in shipped.detectors
        )
        about["witness_alone"] = [r for s in suites for r in witness_alone(context, s, detector)]
        trials = (binarization(context, fitted, suite, detector) for suite in suites)
        about["binarization"] = [row for rows in trials for row in rows]
        about |= read_json(runner.run(stage).folder / _COSTS)
        pictures = runner.run(mistakes).folder / mistakes.files[0] if mistakes else None
        ranks.on_root(partial(publisher.finish, about, pictures))
    return publisher.rows or publisher.accuracies
