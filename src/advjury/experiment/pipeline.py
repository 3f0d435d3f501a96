"""An experiment's stages, in order. Each has a file in `stages/`."""

from pathlib import Path

from advjury.distributed import ranks
from advjury.evaluation.results import Row
from advjury.experiment.context import Context, Setup
from advjury.experiment.input_note import input_note
from advjury.experiment.runner import Runner, running
from advjury.experiment.stages.estimate import Estimate, total
from advjury.experiment.stages.evaluate import evaluate
from advjury.experiment.stages.features import prepare_members, sample_batch
from advjury.experiment.stages.fit import fit_detectors
from advjury.experiment.stages.guard import expected_detector, make_guard
from advjury.experiment.stages.timing import Pace
from advjury.experiment.stages.train import train_classifier, train_networks


def run_experiment(setup: Setup, out: Path, logger: str) -> list[Row]:
    """Run or resume in the folder `out`. Rank zero gets the rows of `results.csv`."""
    config, settings = setup.config, setup.config.describe()
    with running(out, config.trainer, logger, settings, config.checkpoint_seconds) as runner:
        runner.folder.reuse(config.reuse or [])
        for note in (*setup.notes, input_note(setup)):
            runner.console.print(note)
        return run_stages(setup, runner)


def run_stages(setup: Setup, runner: Runner) -> list[Row]:
    """Say how long the run will take, and do it. The runner skips the work that is finished."""
    context, pace = start_stages(setup, runner)
    far_along = any((runner.folder.path / name).exists() for name in ("guard", "evaluation"))
    if ranks.rank() == 0 and not far_along:
        estimate = Estimate(setup, pace, expected_detector(context, setup.untrained))
        runner.console.print(f"Estimate for the whole run: {total(estimate)}.")
    rows = finish_stages(context, pace)
    context.classifier.cpu()  # which frees its fast copy and its graphs
    return rows


def start_stages(setup: Setup, runner: Runner) -> tuple[Context, Pace]:
    """Train the classifier, and return what all later stages are given."""
    context = Context(setup, runner, train_classifier(setup, runner))
    return context, Pace(context.classifier, setup.untrained, sample_batch(context))


def finish_stages(context: Context, pace: Pace) -> list[Row]:
    """Hand each stage after the classifier what the earlier ones returned."""
    networks, weight_hashes = train_networks(context)
    jury = context.config.detectors.assemble(networks)
    versions = prepare_members(context, jury, weight_hashes)
    fitted = fit_detectors(context, jury, versions)
    return evaluate(context, fitted, make_guard(context, fitted), pace)
