"""Where a run starts, from Python and from the command line."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from advjury import configs
from advjury.errors import unknown
from advjury.evaluation.results import Row
from advjury.experiment.config.layers import changed, overlaid, read_experiment, with_bases
from advjury.experiment.config.read import read_config
from advjury.experiment.config.study import check_study
from advjury.experiment.pipeline import run_experiment
from advjury.experiment.prepare import prepare
from advjury.experiment.rehearsal import rehearse
from advjury.experiment.repeats import run_repeats

LOGGERS = ("csv", "wandb", "tensorboard")


def run(
    experiment: str | Path | Mapping[str, Any] | None = None,
    *,
    model: Any = None,
    data: Any = None,
    out: str | Path | None = None,
    logger: str = "csv",
    data_dir: str | Path | None = None,
    devices: int | None = None,
    overlay: str | Path | Sequence[str | Path] = (),
    set: str | Sequence[str] = (),
    dry_run: bool = False,
    **sections: Any,
) -> list[dict[str, Any]]:
    """Run or resume an experiment, as `advjury run` does, and return the rows of `results.csv`.

    With `repeat`, the rows are those of `spread.csv`, and without detectors those of `accuracy.csv`.

    Args:
        experiment: A bundled name, a YAML file, or its settings. By default `quick` for your own
            model or data, and otherwise `demo`.
        model: The classifier: an `nn.Module`, an import path or a `torch.export` file.
        data: The images: a path or a torch `Dataset`, or changes to the `data` section.
        out: The run's folder; `runs/EXPERIMENT` by default.
        logger: `wandb` or `tensorboard`, beside the CSV logs.
        data_dir: Where data sets are.
        devices: How many GPUs or CPU processes each node uses.
        overlay: Settings to lay on top of the experiment: bundled names or YAML files.
        set: Assignments such as `classifier.epochs=3`, which are applied after `sections`.
        dry_run: Check everything and print what would be done, but write nothing. The rows then
            hold each `stage` that would run, and its `cause`.
        sections: Changes to other top-level keys, as in `classifier={"mean": [0.5], "std": [0.5]}`.
    """
    if logger not in LOGGERS:
        raise unknown("logger", logger, LOGGERS)
    if experiment is None:
        experiment = "demo" if model is None and data is None else "quick"
    if isinstance(experiment, Mapping):
        name, settings = "experiment", with_bases(experiment)
    else:
        name = configs.locate(experiment, "experiments").stem
        settings = read_experiment(str(experiment))
    first = dict(settings)
    settings = changed(settings, [overlay] if isinstance(overlay, str | Path) else overlay)
    if model is not None:  # the file's own classifier and its recipe do not apply
        settings["classifier"] = {"model": str(model) if isinstance(model, Path) else model}
    if isinstance(data, Mapping):
        sections["data"] = data
    elif data is not None:  # nor do its split sizes
        settings["data"] = {"source": str(data) if isinstance(data, Path) else data}
    assignments = [set] if isinstance(set, str) else set
    settings = changed(overlaid(settings, sections), assignments=assignments)
    if data_dir is not None:
        settings = overlaid(settings, {"data": {"data_dir": str(data_dir)}})
    if devices is not None:
        settings = overlaid(settings, {"trainer": {"devices": devices}})
    check_study(settings, first)
    return run_settings(name, settings, Path(out or Path("runs", name)), logger, dry_run)


def run_settings(
    name: str, settings: dict[str, Any], out: Path, logger: str, dry_run: bool = False
) -> list[Row]:
    """Check the settings, load what they name, and run the stages."""
    if settings.get("repeat"):
        return run_repeats(name, settings, out, logger, dry_run)
    setup = prepare(read_config(name, settings), out)
    return rehearse(setup, out, logger) if dry_run else run_experiment(setup, out, logger)
