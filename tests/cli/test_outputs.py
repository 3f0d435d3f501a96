"""Commands replace their own earlier outputs, and other files only with --force."""

import os
from pathlib import Path

import pytest

from advjury.errors import InputError
from advjury.support.outputs import Outputs
from advjury.support.storage import write_bytes
from tests.helpers import command
from tests.kills import after_each_kill, contents
from tests.synthetic_runs import table, write_run


@pytest.fixture(autouse=True)
def _inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("advjury.reports.matplotlib_charts.pdf", lambda block: block.key.encode())
    write_run(Path("run"), [table("mead", "g", {"a": [0.5]})], "a")
    Path("scores.csv").write_text("attack,a,b\nclean,0.1,0.2\npgd,0.8,0.7\n")


@pytest.mark.parametrize(
    ("words", "name"),
    [
        ("report run --out x", "x"),
        ("report run --markdown x", "x"),
        ("report run --latex x", "x"),
        ("report run --pdf x", "x/mead/heat-map.pdf"),
        ("report run --table mead --format csv --out x", "x"),
        ("aggregate scores.csv --out x", "x"),
        ("aggregate scores.csv --out y --metrics x", "x"),
    ],
)
def test_a_users_file_is_kept_unless_forced(words, name, capsys):
    write_bytes(path := Path(name), b"mine")
    before = contents(Path())
    assert command(*words.split()) == 2 and "--force" in capsys.readouterr().err
    assert contents(Path()) == before
    assert command(*words.split(), "--force") == 0 and path.read_bytes() != b"mine"
    assert command(*words.split()) == 0

    path.write_bytes(edited := path.read_bytes() + b"my remark")
    assert command(*words.split()) == 2 and path.read_bytes() == edited


def test_another_commands_output_is_kept():
    assert command("aggregate", "scores.csv", "--out", "x") == 0
    assert command("report", "run", "--out", "x") == 2


def test_force_replaces_no_input_and_no_pipe():
    os.link("scores.csv", "before")
    os.mkfifo("pipe")
    Path("link").symlink_to("scores.csv")
    for name in ("scores.csv", "link", "pipe"):
        assert command("aggregate", "scores.csv", "--out", name, "--force") == 2
    assert Path("scores.csv").samefile("before") and Path("pipe").is_fifo()


def test_an_empty_file_and_a_runs_own_page_need_no_force():
    Path("empty").touch()
    Path("run/report.html").write_text("as an earlier version wrote it")
    assert command("report", "run", "--latex", "empty") == 0


def test_a_folder_of_outputs_is_refused_as_a_whole():
    write_bytes(Path("out/b"), b"mine")
    with pytest.raises(InputError, match="--force"), Outputs("test").folder(Path("out")) as draft:
        write_bytes(draft / "a", b"new")
        write_bytes(draft / "b", b"new")
    assert contents(Path("out")) == {"b": b"mine"}


def test_a_kill_never_blocks_the_retry(tmp_path):
    def write(folder, version):
        content = f"{folder} {version}".encode()
        Outputs("test").write({folder / "alone": content})
        with Outputs("test").folder(folder / "many") as draft:
            write_bytes(draft / "a", content)
            write_bytes(draft / "b", content)

    for folder in after_each_kill(tmp_path, lambda f: write(f, 1), lambda f: write(f, 2)):
        write(folder, 3)
        last = f"{folder} 3".encode()
        assert contents(folder) == dict.fromkeys(("alone", "many/a", "many/b"), last)
