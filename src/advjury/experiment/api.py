"""Running an experiment from Python."""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from advjury import configs
from advjury.errors import require, unknown
from advjury.experiment.config import changed, overlaid, read_experiment, with_bases
from advjury.experiment.pipeline import Pipeline
from advjury.experiment.repeats import Repeats, plan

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
        devices: How many on each node.
        overlay: Settings to lay on top of the experiment: bundled names or YAML files.
        set: Assignments such as `classifier.epochs=3`, which are applied after `sections`.
        sections: Changes to other top-level keys, as in `classifier={"mean": [0.5], "std": [0.5]}`.
    """
    if logger not in LOGGERS:
        raise unknown("logger", logger, LOGGERS)
    pipeline = planned(experiment, overlay, set, data_dir, devices, model, data, sections)
    require(
        pipeline.hardware.devices == 1 or hasattr(sys.modules["__main__"], "__file__"),
        "Several devices start the script again, so they need one. In a notebook, use one device.",
    )
    return pipeline.run(Path(out or Path("runs", pipeline.name)), logger)


def planned(
    experiment: str | Path | Mapping[str, Any] | None,
    overlays: str | Path | Sequence[str | Path],
    assignments: str | Sequence[str],
    data_dir: str | Path | None,
    devices: int | None,
    model: Any = None,
    data: Any = None,
    sections: Mapping[str, Any] | None = None,
) -> Pipeline | Repeats:
    """The checked experiment that the arguments of `run`, or of the command line, describe."""
    sections = dict(sections or {})
    if experiment is None:
        experiment = "demo" if model is None and data is None else "quick"
    if isinstance(experiment, Mapping):
        name, settings = "experiment", with_bases(experiment)
    else:
        name = configs.locate(experiment, "experiments").stem
        settings = read_experiment(str(experiment))
    settings = changed(settings, [overlays] if isinstance(overlays, str | Path) else overlays)
    if model is not None:  # the file's own classifier and its recipe do not apply
        settings["classifier"] = {"model": str(model) if isinstance(model, Path) else model}
    if isinstance(data, Mapping):
        sections["data"] = data
    elif data is not None:  # nor do its split sizes
        settings["data"] = {"source": str(data) if isinstance(data, Path) else data}
    assignments = [assignments] if isinstance(assignments, str) else assignments
    settings = changed(overlaid(settings, sections), assignments=assignments)
    if data_dir is not None:
        settings = overlaid(settings, {"data": {"data_dir": str(data_dir)}})
    if devices is not None:
        settings = overlaid(settings, {"trainer": {"devices": devices}})
    return plan(name, settings)
