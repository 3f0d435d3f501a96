import pytest

from advjury.errors import InputError, StorageError
from advjury.support.folder_changes import changing, current, names_in, settle
from advjury.support.storage import inside, write_bytes
from tests.kills import after_each_kill, contents

OLD = {"a": b"old", "deep/b": b"old", "gone": b"old", "other": b"kept"}
NEW = {"a": b"new", "deep/b": b"new", "added": b"new", "other": b"kept"}


def fill(folder, files=OLD):
    for name, content in files.items():
        write_bytes(folder / name, content)


def change(folder):
    with changing(folder, removing=["gone", "a"]) as draft:
        fill(draft, {name: content for name, content in NEW.items() if name != "other"})


def test_a_kill_at_any_step_leaves_the_old_files_or_the_new(tmp_path):
    seen = []
    for folder in after_each_kill(tmp_path, fill, change):
        paths = {name: current(folder, name) for name in OLD | NEW}
        seen.append({name: path.read_bytes() for name, path in paths.items() if path.exists()})
        assert names_in(folder) == {name.split("/")[0] for name in seen[-1]}
        settle(folder)
        assert contents(folder) == seen[-1]
        change(folder)
        assert contents(folder) == NEW and not list(folder.glob(".*"))
    old = seen.count(OLD)
    assert old > 3 and seen[old:] == [NEW] * (len(seen) - old) and len(seen) - old > 3


def test_an_error_or_a_folder_in_the_way_changes_nothing(tmp_path):
    fill(tmp_path)
    with pytest.raises(ZeroDivisionError), changing(tmp_path) as draft:
        fill(draft, {"a": b"new"})
        raise ZeroDivisionError
    for name in ("deep", "other/c"):
        with pytest.raises(StorageError), changing(tmp_path) as draft:
            fill(draft, {"a": b"new", name: b"new"})
    assert contents(tmp_path) == OLD


@pytest.mark.parametrize("link", [".change.advjury-committed", "deep"])
def test_a_change_follows_no_link_out_of_its_folder(tmp_path, link):
    fill(tmp_path / "mine", {"b": b"mine"})
    (tmp_path / "theirs").mkdir()
    (tmp_path / "theirs" / link).symlink_to(tmp_path / "mine")
    with pytest.raises(InputError, match="leads out of"):
        change(tmp_path / "theirs")
    assert contents(tmp_path / "mine") == {"b": b"mine"}


def test_which_paths_are_inside(tmp_path):
    (folder := tmp_path / "run").mkdir()
    (folder / "up").symlink_to(tmp_path)
    (tmp_path / "alias").symlink_to(folder)
    for name in ("../x", "a/../../x", str(tmp_path / "x"), "up/x", "../run-2/x", "a\0"):
        with pytest.raises(InputError, match="leads out of"):
            inside(folder, name)
    assert inside(tmp_path / "alias", "a/b") == tmp_path / "alias/a/b"
