"""An experiment's stages, in order. Each has a file in `stages/`."""

from pathlib import Path

from advjury.distributed import ranks
from advjury.evaluation.results import Row
from advjury.experiment.context import Context, Setup
from advjury.experiment.input_note import input_note
from advjury.experiment.runner import Runner, running
from advjury.experiment.stages.evaluate import evaluate
from advjury.experiment.stages.features import prepare_members, sample_batch
from advjury.experiment.stages.fit import fit_detectors
from advjury.experiment.stages.guard import make_guard
from advjury.experiment.stages.timing import Pace, estimate_run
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
    """Hand each stage what the earlier ones returned. The runner skips the work that is finished."""
    context = Context(setup, runner, train_classifier(setup, runner))
    pace = Pace(context.classifier, setup.untrained, sample_batch(context))
    far_along = any((runner.folder.path / name).exists() for name in ("guard", "evaluation"))
    if ranks.rank() == 0 and not far_along:
        runner.console.print(estimate_run(setup, pace))

    networks, weight_hashes = train_networks(context)
    jury = setup.config.detectors.assemble(networks)
    versions = prepare_members(context, jury, weight_hashes)
    fitted = fit_detectors(context, jury, versions)
    guard = make_guard(context, fitted) if jury.detectors else {}
    rows = evaluate(context, fitted, guard, pace)
    context.classifier.cpu()  # which frees its fast copy and its graphs
    return rows
