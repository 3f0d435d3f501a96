"""Score files as spreadsheets save them: the same table, or a refusal that says where."""

import csv
import io
import random
from decimal import Decimal

import numpy as np
import pytest

from advjury.errors import InputError
from advjury.scorefiles import files as score_files
from advjury.scorefiles import spreadsheets, string_column
from advjury.scorefiles.files import read_scores

NOTES = ["café", "a, b", "x;y", 'say "hi"', "two\nlines", "tab\there", "", "5 €", "a|b"]


@pytest.fixture
def read(tmp_path, monkeypatch):
    for module in (string_column, score_files, spreadsheets):
        monkeypatch.setattr(module, "ROWS", 4)  # so that small tables span several blocks

    def read(content):
        path = tmp_path / "s.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_scores(path)

    return read


def printed(table):
    return b"".join(table.csv_blocks(np.arange(len(table.sheet.rows), dtype=float))).decode()


def random_table(draw):
    kinds = {
        "id": lambda: f"{draw.randrange(50):03}",
        "attack": lambda: draw.choice(["", "clean", "natural", "pgd", "c&w"]),
        "fooled": lambda: draw.random() < 0.5,
        "note": lambda: draw.choice(NOTES),
        "lid": lambda: draw.random() ** draw.choice([1, 20]),
    }
    kinds = {name: kind for name, kind in kinds.items() if draw.random() < 0.7}
    kinds["nss"] = lambda: round(draw.random(), draw.randrange(5))
    names = draw.sample(list(kinds), len(kinds))
    return names, [[kinds[name]() for name in names] for _ in range(draw.randint(1, 12))]


def saved(draw, names, rows):
    """The table in a random dialect."""
    delimiter = draw.choice(",;\t")
    mark = draw.choice(".,")
    truths = draw.choice([("False", "True"), ("FALSE", "TRUE"), ("no", "Yes"), ("0", "1")])
    style = draw.choice(
        [repr, "{:.17E}".format, lambda x: f"{Decimal(repr(x)) * 100:f}{draw.choice(['%', ' %'])}"]
    )
    pad = draw.choice(["", " "])

    def spell(value):
        if isinstance(value, bool):
            return truths[value]
        return style(value).replace(".", mark) if isinstance(value, float) else value

    lines = [[name.upper() if name in ("id", "attack", "fooled") else name for name in names]]
    lines += [list(map(spell, row)) for row in rows]
    if draw.random() < 0.3:
        index = [draw.choice(["", "Unnamed: 0"]), *map(str, range(len(rows)))]
        lines = [[number, *line] for number, line in zip(index, lines, strict=True)]
    spare = [""] * draw.choice([0, 0, 2])
    lines = [[f"{pad}{cell}{pad}" for cell in line + spare] for line in lines]
    for _ in range(draw.randrange(3)):
        lines.insert(draw.randint(0, len(lines)), [""] * draw.choice([0, len(names)]))
    if len(names) > 1 and draw.random() < 0.4:
        lines.insert(0, ["Scores, run 3"] + [""] * draw.choice([0, len(names) - 1]))
    text, end = io.StringIO(), draw.choice(["\n", "\r\n"])
    if draw.random() < 0.2:
        text.write(f"sep={delimiter}{end}")
    quoting = draw.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    csv.writer(text, delimiter=delimiter, lineterminator=end, quoting=quoting).writerows(lines)
    return text.getvalue().encode(draw.choice(["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"]))


def test_every_dialect_gives_the_same_table(read):
    for seed in range(600):
        draw = random.Random(seed)
        names, rows = random_table(draw)
        content = saved(draw, names, rows)
        table = read(content)
        expected = [[*names, "agree"]] + [[*map(str, r), f"{n}.0"] for n, r in enumerate(rows)]
        assert list(csv.reader(io.StringIO(printed(table)))) == expected, content
        assert table.scores["nss"].tolist() == [row[names.index("nss")] for row in rows]


def test_one_bad_score_is_always_refused_with_its_place(read):
    for seed in range(300):
        draw = random.Random(seed)
        names, rows = random_table(draw)
        if len(names) > 1 and len(rows) > 1:
            row = rows[draw.randrange(len(rows))]
            row[names.index("nss")] = draw.choice(["oops", "NaN", "#DIV/0!", "1_0", "inf", "0.1.2"])
            with pytest.raises(InputError, match=r"row \d+, column 'nss'"):
                read(saved(draw, names, rows))


def test_damaged_files_are_read_or_refused_in_one_line(read):
    refused = 0
    for seed in range(400):
        draw = random.Random(seed)
        content = bytearray(saved(draw, *random_table(draw)))
        for _ in range(3):
            start = draw.randrange(len(content) + 1)
            content[start : start + draw.randrange(4)] = [draw.choice(b'",;\n\0\xff%e-. ')]
        try:
            printed(read(bytes(content)))
        except InputError as error:
            refused += 1
            assert "\n" not in str(error)
    assert 0 < refused < 400


@pytest.mark.parametrize(
    ("text", "scores"),
    [
        ("a\n0,5\n1\n", [0.5, 1]),
        ("a;b, raw, x\n0,5;0,25\n0,1;0,75\n", [0.5, 0.1]),
        ("a,b\r0.5,0\r", [0.5]),
        ("id;a\nx;1,234\ny;0,5\n", [1.234, 0.5]),
        ("id,a\nx,1.234\n", [1.234]),
        ("id,a (%)\nx,12.3\ny,0.5\n", [0.123, 0.005]),
        ("id,a\nx,−2\ny,.5e1%\n", [-2, 0.05]),
        ('id, a\n"x" , "0.5" \n', [0.5]),
        ("Scores\nExported,2024\n\nid,b,a\nx,0,0.5\n", [0.5]),
        ("One, two, three, four\nid,a\nx,0.5\n", [0.5]),
        ("a,attack\n0.5\n0.25,pgd\n", [0.5, 0.25]),
        ("a;attack\n0,5;\n0,5;\n1;pgd\n", [0.5, 0.5, 1]),
    ],
)
def test_spellings(read, text, scores):
    assert read(text).scores["a"].tolist() == scores


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("a,b\n", "no rows"),
        ("0.1,0.2\n0.3,0.4\n", "has no header"),
        (b"PK\x03\x04\x14\x00abc", "Save it as CSV"),
        ("a,b\n1,0\n".encode("utf-16")[:-1], "damaged"),
        ("a,A\n0.1,0.2\n", "row 1: columns 1 and 2"),
        ("Title\n\na,b\n0.1,0.2\n\n0.3,\n", "row 6, column 'b': no score"),
        ("a,b\nNA,NA\n0.1,0.2\n", "row 2, column 'a': 'NA'"),
        ("a,b\n0.1,nan\n", "row 2, column 'b': 'nan'"),
        ("a,b\n0.1,\n0.1,\n0.1,0.2\n", "row 2, column 'b': no score"),
        ("a,b\n0.1,1e999\n", "row 2, column 'b': '1e999' is too large"),
        ("a,b\n0.1,5%1\n0.1,5%\n", "row 2, column 'b': '5%1'"),
        ("a,b\n0.1,0.2\n0,1,0,2\n", "row 3, column 4: '2' has no header"),
        ("a,,b\n0.1,0.2,0.3\n", "row 2, column 2: '0.2' has no header"),
        ('a,note\n0.1,"open\n0.2,x\n', "row 2: a quotation mark"),
        ("a;b\n0,5;1.234\n", "row 2, column 'b': '1.234' may be thousands"),
        ('id,a\nx,"1,234"\ny,7\n', "row 2, column 'a': '1,234' may be thousands"),
        ('a,b\n0.5,"1,234.5"\n', "row 2, column 'b': '1,234.5' is not a plain number"),
        ("id,a\nx,0.1\nAverage,0.1\n", "row 3, column 'id': 'Average' looks like a summary"),
        ("attack,a\nnone,0.1\n", "row 2, column 'attack': 'none' is unclear"),
        ("attack,fooled,a\npgd,maybe,0.1\n", "row 2, column 'fooled': 'maybe'"),
        ("attack,fooled,a\n,,0.1\npgd,,0.1\n", "row 3, column 'fooled'"),
        ("id,attack,a\n1,,0.1\n,pgd,0.1\n", "row 3, column 'id'"),
        ("cell,attack,a\nx,pgd,0.1\n,pgd,0.1\n", "row 3, column 'cell'"),
    ],
)
def test_refusals(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content)


@pytest.mark.parametrize(
    ("module", "limit", "size"),
    [
        (spreadsheets, "MAX_BYTES", 30),
        (spreadsheets, "MAX_LINES", 3),
        (spreadsheets, "MAX_LINE_LENGTH", 13),
        (spreadsheets, "MAX_COLUMNS", 3),
        (spreadsheets, "MAX_VALUES", 9),
        (score_files, "MAX_CELLS", 2),
    ],
)
def test_limits(read, monkeypatch, module, limit, size):
    text = "attack,cell,a\npgd,x,1\npgd,y,0\n"
    monkeypatch.setattr(module, limit, size)
    assert read(text).scores["a"].tolist() == [1, 0]
    monkeypatch.setattr(module, limit, size - 1)
    with pytest.raises(InputError, match=f"(over|than) {size - 1} "):
        read(text)


def test_an_accent_is_the_same_however_unicode_spells_it(read):
    marks = read("id,attack,cell,a\n\xe9,pgd,\xc9,0\ne\u0301,bim,e\u0301,1\n").marks
    assert (marks.sources.tolist(), marks.cell_names) == ([0, 0], ["É"])


def test_text_stays_text(read):
    table = read("id,=a,note\n007,-1,=1+1\n1e3,0.50,@x\n")
    assert printed(table) == "id,'=a,note,agree\n007,-1.0,'=1+1,0.0\n1e3,0.5,'@x,1.0\n"
