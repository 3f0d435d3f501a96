"""`advjury report`: a run's page made again from its score tables, or several runs compared."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from advjury.cli.output_arguments import add_force
from advjury.errors import relying_on, require

if TYPE_CHECKING:
    from advjury.support.outputs import Outputs

_FORMS = ("tex", "md", "csv")
_FILES = {
    "out": "the HTML page to write (default: DIR/report.html, or comparison.html for several runs)",
    "markdown": "also write the tables as Markdown",
    "latex": "also write the tables as LaTeX",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folders",
        type=Path,
        nargs="+",
        metavar="DIR",
        help="the folder of a finished run; several are compared",
    )
    for name, purpose in _FILES.items():
        parser.add_argument(f"--{name}", type=Path, metavar="FILE", help=purpose)
    parser.add_argument("--pdf", type=Path, metavar="FOLDER", help="also write each figure as PDF")
    parser.add_argument("--no-images", action="store_true", help="leave out the example images")
    add_force(parser)
    one = parser.add_argument_group(
        "one table for a paper, printed or written to --out",
        "Several runs, or the folder of an experiment with `repeat`, give mean ± standard "
        "deviation.",
    )
    one.add_argument(
        "--table",
        metavar="NAME",
        help="which table: the name of one of the run's `suites`, or accuracy",
    )
    one.add_argument(
        "--format",
        choices=_FORMS,
        help="the table's format (default: the extension of --out, or tex)",
    )
    one.add_argument(
        "--metric",
        choices=("auroc", "fpr95", "caught"),
        help="the figure to show; `caught` is the share of successful attacks that are rejected "
        "(default: auroc)",
    )
    one.add_argument(
        "--detectors", nargs="+", metavar="NAME", help="the table's columns (default: all)"
    )
    one.add_argument("--intervals", action="store_true", help="add 95%% intervals to each AUROC")


def run(options: argparse.Namespace) -> None:
    folders = list({folder.resolve(): folder for folder in options.folders}.values())
    with relying_on("run.json", "Run the experiment again, which rewrites it"):
        (_whole_report if options.table is None else _one_table)(options, folders)


def _whole_report(options: argparse.Namespace, folders: list[Path]) -> None:
    for name in ("format", "metric", "detectors", "intervals"):
        require(
            not getattr(options, name),
            f"--{name} goes with --table. Add `--table NAME`, or leave --{name} out.",
        )
    default = folders[0] / "report.html" if len(folders) == 1 else Path("comparison.html")
    options.out = options.out or default
    outputs = _outputs(options, folders)

    from advjury.reports import exports
    from advjury.reports.blocks import without_images
    from advjury.reports.comparison import compare
    from advjury.reports.outline import outline
    from advjury.reports.page import render_page
    from advjury.reports.run import Run
    from advjury.support.storage import inside, write_bytes

    runs = [Run.load(folder) for folder in folders]
    require(
        len(runs) == 1 or all(each.chosen for each in runs),
        "A run without detectors cannot be compared. Use `--table accuracy` on each.",
    )
    in_folder = options.out.resolve().parent == folders[0].resolve()
    report = outline(runs[0], in_folder) if len(runs) == 1 else compare(runs)
    if options.no_images:
        report = report._replace(sections=list(map(without_images, report.sections)))
    renderers = zip(_FILES, (render_page, exports.markdown, exports.latex), strict=True)
    asked = ((getattr(options, name), render) for name, render in renderers)
    files = {path: render(report).encode() for path, render in asked if path}
    figures = exports.pdfs(report) if options.pdf else {}
    outputs.check([*files, *(inside(options.pdf, name.parent) / name.name for name in figures)])
    outputs.write(files)
    print(*files, sep="\n", flush=True)
    if options.pdf:
        with outputs.folder(options.pdf) as draft:
            for place, draw in figures.items():
                write_bytes(draft / place, draw())
        print(f"{options.pdf}: {len(figures)} PDF files")


def _one_table(options: argparse.Namespace, folders: list[Path]) -> None:
    alone = not (options.markdown or options.latex or options.pdf)
    require(alone, "--table takes neither --markdown, --latex nor --pdf. Use --format.")

    from advjury.reports.exports import one_table
    from advjury.reports.paper import paper_table
    from advjury.reports.run import Run, repeats_in

    runs = {run.resolve(): run for folder in folders for run in repeats_in(folder)}
    outputs = _outputs(options, [*folders, *runs.values()])
    wishes = options.metric or "auroc", options.detectors or (), options.intervals
    table = paper_table([Run.load(run) for run in runs.values()], options.table, *wishes)
    ending = options.out.suffix[1:].lower() if options.out else ""
    text = one_table(table, options.format or (ending if ending in _FORMS else "tex"))
    if options.out:
        outputs.write({options.out: text.encode()})
    print(options.out or text.rstrip("\n"))


def _outputs(options: argparse.Namespace, folders: list[Path]) -> "Outputs":
    """Return the writer of the files that are asked for, if they may be written."""
    from advjury.support.outputs import Outputs

    is_file = options.pdf and options.pdf.is_file()
    require(not is_file, f"--pdf needs a folder, but '{options.pdf}' is a file. Name a folder.")
    inputs = [folder / name for folder in folders for name in ("run.json", "results.csv")]
    pages = [folder / "report.html" for folder in folders]
    outputs = Outputs("report", options.force, inputs, expected=pages)
    outputs.check(filter(None, (getattr(options, name) for name in _FILES)))
    return outputs
