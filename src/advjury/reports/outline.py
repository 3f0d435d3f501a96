"""This module puts the report of one run together, section by section."""

from typing import NamedTuple

import yaml

from advjury.reports.blocks import Block, Note, Section, Table
from advjury.reports.run import Run
from advjury.reports.sections.accuracy import accuracy_section
from advjury.reports.sections.adaptive import survival
from advjury.reports.sections.dss_trajectories import loops
from advjury.reports.sections.published import study_section
from advjury.reports.sections.suites import suite_section
from advjury.reports.sections.summary import answer
from advjury.reports.sections.threshold import operation_section
from advjury.support.budget_text import in_levels
from advjury.support.private_paths import without_folders


class Report(NamedTuple):
    """`page` and `exports` write a report from these parts."""

    title: str
    subtitle: str
    sections: list[Section]


def outline(run: Run, in_folder: bool = True) -> Report:
    """Return a run's report, in which the answer comes first and then its evidence.

    Only a page that is `in_folder` of the run links to other files.
    """
    subtitle = run.about.get("study", {}).get("title", "")
    if not run.chosen:
        return Report(run.about["name"], subtitle, [*accuracy_section(run), _set_up(run)])
    sections = [answer(run), operation_section(run, in_folder), *accuracy_section(run)]
    for place, tables in enumerate(run.suites.values()):
        sections.append(suite_section(run, tables, first=place == 0))
    sections += [*survival(run), *study_section(run), *loops(run), _set_up(run)]
    return Report(run.about["name"], subtitle, sections)


def _set_up(run: Run) -> Section:
    rows = [[name, str(value)] for name, value in run.about["environment"].items()]
    shown = without_folders(run.about["settings"])
    settings = yaml.safe_dump(shown, sort_keys=False, allow_unicode=True)
    blocks: list[Block] = [
        Table("versions", "Hardware and versions", "", ("Part", "Used"), rows),
        Section(
            "settings", "Settings", [Note(in_levels(settings), "listing")], "with their defaults"
        ),
    ]
    inputs = [Note(run.about["inputs"])] if "inputs" in run.about else []
    return Section("set-up", "Set-up", [*inputs, *blocks])
