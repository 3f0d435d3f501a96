"""`advjury report`: a run's page made again from its score tables, or several runs compared."""

import argparse
from pathlib import Path

from advjury.errors import require

_FORMS = ("tex", "md", "csv")
_FILES = {
    "out": "the page (default: DIR/report.html, or comparison.html for several runs)",
    "markdown": "also write the tables as Markdown",
    "latex": "also write the tables as LaTeX",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folders", type=Path, nargs="+", metavar="DIR", help="a finished run; several are compared"
    )
    for name, purpose in _FILES.items():
        parser.add_argument(f"--{name}", type=Path, metavar="FILE", help=purpose)
    parser.add_argument("--pdf", type=Path, metavar="FOLDER", help="also write each figure as PDF")
    one = parser.add_argument_group("one table for a paper, printed or written to --out")
    one.add_argument("--table", metavar="NAME", help="a suite's name, or accuracy")
    one.add_argument("--format", choices=_FORMS, help="default: --out's ending, or tex")
    one.add_argument("--metric", choices=("auroc", "fpr95", "caught"), help="default: auroc")
    one.add_argument("--detectors", nargs="+", metavar="NAME", help="its columns (default: all)")
    one.add_argument("--intervals", action="store_true", help="add 95%% intervals to each AUROC")


def run(options: argparse.Namespace) -> None:
    folders = list({folder.resolve(): folder for folder in options.folders}.values())
    if options.table is not None:
        _one_table(options, folders)
        return
    for name in ("format", "metric", "detectors", "intervals"):
        require(not getattr(options, name), f"--{name} goes with --table. Add that.")
    default = folders[0] / "report.html" if len(folders) == 1 else Path("comparison.html")
    options.out = options.out or default
    _check_outputs(options, folders)

    from advjury.reports import exports
    from advjury.reports.comparison import compare
    from advjury.reports.outline import outline
    from advjury.reports.page import render_page
    from advjury.reports.run import Run
    from advjury.support.storage import write_bytes

    runs = [Run.load(folder) for folder in folders]
    require(
        len(runs) == 1 or all(each.chosen for each in runs),
        "A run without detectors cannot be compared. Use `--table accuracy` on each.",
    )
    in_folder = options.out.resolve().parent == folders[0].resolve()
    report = outline(runs[0], in_folder) if len(runs) == 1 else compare(runs)
    for name, render in zip(_FILES, (render_page, exports.markdown, exports.latex), strict=True):
        if path := getattr(options, name):
            write_bytes(path, render(report).encode())
            print(path, flush=True)
    if options.pdf:
        print(f"{options.pdf}: {exports.write_pdfs(report, options.pdf)} PDF files")


def _one_table(options: argparse.Namespace, folders: list[Path]) -> None:
    alone = len(folders) == 1 and not (options.markdown or options.latex or options.pdf)
    require(alone, "--table takes one run, and neither --markdown, --latex nor --pdf.")
    _check_outputs(options, folders)

    from advjury.reports.exports import one_table
    from advjury.reports.paper import paper_table
    from advjury.reports.run import Run
    from advjury.support.storage import write_bytes

    wishes = options.metric or "auroc", options.detectors or (), options.intervals
    table = paper_table(Run.load(folders[0]), options.table, *wishes)
    ending = options.out.suffix[1:].lower() if options.out else ""
    text = one_table(table, options.format or (ending if ending in _FORMS else "tex"))
    if options.out:
        write_bytes(options.out, text.encode())
    print(options.out or text.rstrip("\n"))


def _check_outputs(options: argparse.Namespace, folders: list[Path]) -> None:
    paths = {name: getattr(options, name) for name in (*_FILES, "pdf") if getattr(options, name)}
    kept = {
        (f / name).resolve()
        for f in folders
        for name in ("run.json", "results.csv", "accuracy.csv", "adaptive.csv", "mistakes.html")
    }
    for name, path in paths.items():
        require(
            path.resolve() not in kept, f"'{path}' is one of the run's own files. Name another."
        )
        if name == "pdf":
            require(not path.is_file(), f"--pdf needs a folder, but '{path}' is a file. Name one.")
        else:
            require(
                not path.is_dir(), f"--{name} needs a file, but '{path}' is a folder. Name one."
            )
    distinct = {path.resolve() for path in paths.values()}
    require(len(distinct) == len(paths), "Two outputs have the same path. Give each its own.")
