"""The report of one run, section by section."""

from typing import NamedTuple

import yaml

from advjury.evaluation.results import percent
from advjury.reports.blocks import Block, Cell, Line, Note, Section, Table
from advjury.reports.run import Run
from advjury.reports.sections.answer import answer
from advjury.reports.sections.loops import loops
from advjury.reports.sections.published import study_section
from advjury.reports.sections.suites import suite_section
from advjury.reports.sections.survival import survival


class Report(NamedTuple):
    """What `page` and `exports` write."""

    title: str
    subtitle: str
    sections: list[Section]


def outline(run: Run) -> Report:
    """The answer comes first, and then its evidence."""
    suites = [suite_section(run, own, not place) for place, own in enumerate(run.suites.values())]
    sections = [answer(run), *suites, *survival(run), *study_section(run), *loops(run)]
    subtitle = run.about.get("study", {}).get("title", "")
    return Report(run.about["name"], subtitle, [*sections, _guard(run), _set_up(run)])


def _guard(run: Run) -> Section:
    guard = run.about["guard"]
    rows: list[Line] = []
    for row in guard["measured"]:
        share = row["rejected"] / row["of"]
        excess = Cell(percent(share), "", min(0, 2 * (guard["false_alarm_rate"] - share)))
        rows.append([row["images"], excess, Cell(f"{row['rejected']:,} of {row['of']:,}")])
    caption = (
        f"The threshold of {run.chosen} was set for {100 * guard['false_alarm_rate']:g}% false "
        "alarms on the calibration split. These test images are all harmless."
    )
    table = Table("false-alarms", "", caption, ("Images", "Rejected, %", "Count"), rows)
    return Section("guard", "The guard's false alarms", [table])


def _set_up(run: Run) -> Section:
    rows = [[name, str(value)] for name, value in run.about["environment"].items()]
    listing = Note(
        yaml.safe_dump(run.about["settings"], sort_keys=False, allow_unicode=True), "listing"
    )
    blocks: list[Block] = [
        Table("versions", "Hardware and versions", "", ("Part", "Used"), rows),
        Section("settings", "Settings", [listing], "with their defaults"),
    ]
    return Section("set-up", "Set-up", blocks)
