"""The `study` section: a paper's study that the experiment repeats, for its report."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from advjury import configs
from advjury.detectors.registry import AGGREGATES, CLASSES
from advjury.errors import Problems, require, unknown
from advjury.experiment.config.layers import as_entries
from advjury.support.settings import build, parse_number


@dataclass(frozen=True)
class Study:
    """A study is a paper's experiment that this one repeats. The section changes only the report.

    Args:
        title: One line that names the paper's experiment.
        differences: How this set-up differs from the published one.
        published: The paper's figures in percent, each an AUROC or the pair `[AUROC, FPR95]`. They
            are nested by suite, then by source (such as `AGREE, Table 2, ResNet-18`), by detector,
            and by group or `mean`. A file may instead list other experiments, whose figures are
            taken for the suites of the same name.
        sweeps: For a plot of AUROC against a setting: the setting's label, with its value in each
            detector, as in `ratio: {dss: 0.03, dss-0.1: 0.1}`.
    """

    title: str = ""
    differences: str = ""
    published: dict[str, dict[str, dict[str, dict[str, Any]]]] = field(default_factory=dict)
    sweeps: dict[str, dict[str, float]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for by_source in self.published.values():
            for source, by_detector in by_source.items():
                for detector, by_group in by_detector.items():
                    for group, given in by_group.items():
                        where = f"the published figure of {detector} on {group} ({source})"
                        by_group[group] = _figures(given, where)


def _figures(given: Any, where: str) -> float | list[float]:
    """Return a published AUROC, or an AUROC and its FPR95, as numbers."""
    if not isinstance(given, list | tuple):
        return parse_number(given, where)
    require(len(given) == 2, f"{where} must be an AUROC or [AUROC, FPR95], not {given!r}.")
    return [parse_number(figure, where) for figure in given]


def check_study(settings: Mapping[str, Any], experiment: Mapping[str, Any]) -> None:
    """Refuse a study's suites and detectors that are not bundled, and that no setting names.

    `experiment` holds the settings before any overlay or assignment, which may take some away.
    """
    suites, detectors = list(configs.bundled("suites")), [*CLASSES, *AGGREGATES]
    for layer in (experiment, settings):
        detectors += _entries(layer, "detectors")
        for key, entry in _entries(layer, "suites").items():
            given = entry if isinstance(entry, Mapping) else {}
            name = given.get("name", key)
            suites += [name, f"{name}-unseen", f"{name}-from-{given.get('transfer_from')}"]
    study, problems = build(Study, settings.get("study"), "study"), Problems()
    for suite in study.published.keys() - suites:
        problems.found.append(unknown("suite", suite, suites).within("study.published"))
    for quantity, values in study.sweeps.items():
        for name in values.keys() - detectors:
            error = unknown("detector", name, detectors)
            problems.found.append(error.within(f"study.sweeps.{quantity}"))
    problems.report()


def _entries(settings: Mapping[str, Any], section: str) -> dict[str, Any]:
    entries = as_entries(settings.get(section))
    return {str(k): v for k, v in entries.items()} if isinstance(entries, Mapping) else {}
