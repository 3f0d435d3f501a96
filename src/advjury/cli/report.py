"""`advjury report`: a run's page, made again from its score tables."""

import argparse
from pathlib import Path

from advjury.errors import require


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="a finished run")


def run(options: argparse.Namespace) -> None:
    from advjury.reports.page import render_page
    from advjury.reports.results import result_rows
    from advjury.storage import read_json, write_bytes
    from advjury.tables import ScoreTable

    folder = options.folder
    about = read_json(folder / "run.json") if (folder / "run.json").is_file() else {}
    paths = [folder / name for name in about.pop("tables", ())]
    require(
        paths and all(path.is_file() for path in paths),
        f"'{folder}' holds no finished run. Finish it with `advjury run`, or check the path.",
    )
    tables = [ScoreTable.load(path) for path in paths]
    rows = [row for table in tables for row in result_rows(table)]
    write_bytes(folder / "report.html", render_page(tables, rows, about).encode())
    print(folder / "report.html")
