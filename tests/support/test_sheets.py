import csv
import io
from pathlib import Path

import pytest

from advjury.support.sheets import csv_text


def cells(text):
    return list(csv.reader(io.StringIO(text, newline="")))


@pytest.mark.parametrize("text", ["x\r=1", "x\n=1", "x\r\n", 'a","=1', "a,b", "é\u2028", "a-b"])
def test_text_is_one_cell_as_a_value_and_as_a_header(text):
    assert cells(csv_text([{text: text, "n": -1}] * 2)) == [[text, "n"], *[[text, "-1"]] * 2]


@pytest.mark.parametrize("text", ["=1", "+1", "-1", "@a", "\t1", "\r1", " =1", "\n=1", Path("=1")])
def test_a_formula_gets_an_apostrophe(text):
    assert cells(csv_text([{"file": text}], header=False)) == [[f"'{text}"]]


def test_rows_end_in_a_line_feed_and_any_name_can_be_encoded():
    assert csv_text([{"a": "x\udcff"}, {"b": 0.5}]).encode() == b"a,b\nx\\udcff,\n,0.5\n"
