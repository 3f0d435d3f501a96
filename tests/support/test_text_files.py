"""Users' files give the same text in every encoding, however short or unnatural they are."""

import pytest

from advjury.errors import InputError
from advjury.support.text_files import read_text

WESTERN = [*"éüñÃÿ€±°×—…™\xa0", "España", "«x»"]
OTHERS = ["L∞", "−2", "猫", "кошка", "😀", "\u200b"]
UNICODE = ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]
FORMS = [
    "d: {}",
    "cat\r\n{}\r\n",
    "id,a\n{},0.5\n",
    "# coding: cp1252\n{}",
    "0.1\n" * 2000 + "{}\n",
]


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "file").write_bytes(content)
        return read_text(tmp_path / "file", 100_000, "too large")

    return read


@pytest.mark.parametrize(
    ("encoding", "mark"),
    [*((encoding, "\ufeff") for encoding in UNICODE), ("utf-8", ""), ("cp1252", "")],
)
def test_one_unusual_letter_is_read_as_written(read, encoding, mark):
    words = WESTERN if encoding == "cp1252" else WESTERN + OTHERS
    for text in (form.format(word) for form in FORMS for word in words):
        assert read((mark + text).encode(encoding)) == text


@pytest.mark.parametrize(
    "content",
    [
        b"a\x81",
        b"abc\0def",
        "é,a".encode("utf-16-le"),
        "a,b".encode("utf-16")[:-1],
    ],
)
def test_what_is_not_whole_text_is_refused(read, content):
    with pytest.raises(InputError, match="is not a text file, or is damaged"):
        read(content)


def test_an_empty_file_is_empty_text_without_a_warning(read, caplog):
    assert read(b"") == "" and not caplog.records
