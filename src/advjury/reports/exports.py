"""This module writes a report's tables as Markdown and LaTeX, and its figures as PDF files."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Any

from advjury.reports.blocks import Cell, Note, Section, Table, as_cell, walk
from advjury.reports.outline import Report
from advjury.support.sheets import csv_text
from advjury.support.storage import safe_name

_LATEX = {sign: f"\\{sign}" for sign in "#$%&_{}"}
_LATEX |= {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
_LATEX |= {"`": r"\textasciigrave{}"}
_LATEX |= {"[": "{[}", "]": "{]}", "*": "{*}"}  # after \\, these would be its options
_LATEX |= {"–": "--", "∞": r"$\infty$", "×": r"$\times$", "±": r"$\pm$", "σ": r"$\sigma$"}
_LATEX |= {"α": r"$\alpha$", "ε": r"$\varepsilon$"}
_PREAMBLE = "% Needs \\usepackage[T1]{fontenc} and \\usepackage{booktabs,adjustbox}."
_FLOATS = 12  # LaTeX can hold back only so many
_WRAPPED = 60  # letters, from which a column of words becomes a paragraph


def markdown(report: Report) -> str:
    """Return every table as Markdown, under a heading that says where it belongs, and the remarks."""
    parts = [f"# {_markdown(report.title)}"]
    for section in report.sections:
        texts = [
            _markdown(block.text) if isinstance(block, Note) else _markdown_table(block)
            for block in _exported(section)
        ]
        parts += [f"## {_markdown(section.title)}", *texts] if texts else []
    return "\n\n".join(parts) + "\n"


def latex(report: Report) -> str:
    """Return every table as a LaTeX `table` environment, and each section's remarks as comments."""
    parts = [_PREAMBLE]
    for block in (block for section in report.sections for block in _exported(section)):
        parts.append(f"% {_latex(block.text)}" if isinstance(block, Note) else _latex_table(block))
        if len(parts) % _FLOATS == 0:
            parts.append(r"\clearpage")
    return "\n\n".join(parts) + "\n"


def one_table(table: Table, form: str) -> str:
    """Return a table as `tex`, which needs only booktabs, as `md` or as `csv`."""
    if form != "csv":
        return (_markdown_table(table) if form == "md" else _latex_table(table, alone=True)) + "\n"
    rows = []
    for row in table.rows:
        rows.append(fields := dict[str, Any]())
        for place, (title, entry) in enumerate(zip(table.header, row, strict=True)):
            name = as_cell(title).text
            name += f" ({place})" * (name in fields)
            intervals = any(as_cell(other[place]).numbers[1:] for other in table.rows)
            columns = (name, f"{name} low", f"{name} high") if intervals else (name,)
            values = [entry] if isinstance(entry, str) else entry.numbers
            fields.update(zip_longest(columns, values, fillvalue=""))
            if any(as_cell(other[place]).spread is not None for other in table.rows):
                fields[f"{name} std"] = "" if (spread := as_cell(entry).spread) is None else spread
    return csv_text(rows)


def pdfs(report: Report) -> dict[Path, Callable[[], bytes]]:
    """Return a function that draws each figure, picture and heat map, by its path in a folder."""
    from advjury.reports.matplotlib_charts import pdf  # matplotlib is slow to import

    files: dict[Path, Callable[[], bytes]] = {}
    for trail, block in walk(report.sections):
        if isinstance(block, Note) or (isinstance(block, Table) and block.look != "heat-map"):
            continue
        parts = [safe_name(part.key) for part in trail]
        files[Path(*parts, f"{safe_name(block.key)}.pdf")] = partial(pdf, block)
    return files


def _exported(section: Section) -> Iterator[Table | Note]:
    """Yield a section's remarks and tables, each table with its sections' titles and notes."""
    for trail, block in walk([section]):
        if isinstance(block, Note) and len(trail) == 1 and not block.link:
            yield block
        elif isinstance(block, Table):
            title = ": ".join(filter(None, (*(part.title for part in trail), block.title)))
            notes = "; ".join(part.note for part in trail if part.note)
            caption = f"({notes}) {block.caption}" if notes else block.caption
            yield replace(block, title=title, caption=caption)


def _markdown_table(table: Table) -> str:
    header, *rows = (
        [_entry(entry, _markdown, "**{}**") for entry in row] for row in (table.header, *table.rows)
    )
    rule = [":--" if words else "--:" for words in table.words]
    lines = "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows))
    return f"### {_markdown(table.title)}\n\n{lines}\n\n{_markdown(table.caption)}".strip()


def _latex_table(table: Table, alone: bool = False) -> str:
    header, *rows = (
        " & ".join(_entry(entry, _latex, r"\textbf{{{}}}") for entry in row) + r" \\"
        for row in (table.header, *table.rows)
    )
    texts = ([as_cell(entry).text for entry in row] for row in table.rows)
    longest = (max(map(len, column)) for column in zip(*texts, strict=True))
    columns = "".join(
        "r" if not words else "l" if letters < _WRAPPED else "p{8cm}"
        for words, letters in zip(table.words, longest, strict=True)
    )
    lines = [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", header, r"\midrule", *rows]
    lines += [r"\bottomrule", r"\end{tabular}"]
    if alone:
        label = re.sub("[^A-Za-z0-9]+", "-", table.key)
        lines[:0] = [rf"\label{{tab:{label}}}", r"\small\setlength{\tabcolsep}{4pt}"]
    else:
        fitted = r"\begin{adjustbox}{max width=\linewidth, max totalheight=0.85\textheight}"
        lines = [fitted, *lines, r"\end{adjustbox}"]
    caption = rf"\caption{{{_latex(f'{table.title}. {table.caption}')}}}"
    return "\n".join([r"\begin{table}[htp]\centering", caption, *lines, r"\end{table}"])


def _entry(entry: str | Cell, escape: Callable[[str], str], bold: str) -> str:
    cell = as_cell(entry)
    text = bold.format(escape(cell.text)) if cell.best else escape(cell.text)
    return f"{text} ({escape(cell.note)})" if cell.note else text


def _markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|#~$&@]|:(?=/)|(?<=www)\.", r"\\\g<0>", _one_line(text))


def _latex(text: str) -> str:
    escaped = "".join(_LATEX.get(sign, sign) for sign in re.sub("-(?=-)", "-\0", _one_line(text)))
    return escaped.replace("\0", "{}")  # two hyphens would become a dash


def _one_line(text: str) -> str:
    return re.sub(r"[\s\x00-\x1f\x7f]+", " ", text).strip()
