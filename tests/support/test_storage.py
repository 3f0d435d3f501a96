import errno
import json
import os
from pathlib import Path

import pytest
import torch

from advjury.errors import DamagedFileError, InputError, StorageError
from advjury.support import storage


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def test_a_full_disk_leaves_the_old_file(tmp_path, monkeypatch):
    storage.write_bytes(tmp_path / "file", b"old")

    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(StorageError, match=r"No space left.*Free some space"):
        storage.write_bytes(tmp_path / "file", b"new")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"file": b"old"}


def test_damage_is_noticed(tmp_path):
    tensors = {"a": torch.rand(2000), "b": torch.tensor(True)}
    storage.write_tensors(tmp_path / "t", tensors, {"note": "é"})
    torch.save(tensors, tmp_path / "c")
    stored, about = storage.read_tensors(tmp_path / "t")
    torch.testing.assert_close(stored, tensors)
    assert about == {"note": "é"}
    for read, path in (
        (storage.read_tensors, tmp_path / "t"),
        (storage.read_checkpoint, tmp_path / "c"),
    ):
        flip_a_bit(path)
        with pytest.raises(DamagedFileError):
            read(path)
        path.write_bytes(path.read_bytes()[:100])
        with pytest.raises(DamagedFileError):
            read(path)


def test_a_checkpoint_cannot_run_code(tmp_path):
    class Touches:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    torch.save({"state_dict": Touches()}, tmp_path / "c")
    with pytest.raises(InputError, match="Python objects"):
        storage.read_checkpoint(tmp_path / "c")
    assert not (tmp_path / "ran").exists()


def test_a_newer_format_asks_for_an_upgrade(tmp_path):
    (tmp_path / "j").write_text(json.dumps({"format_version": storage.FORMAT_VERSION + 1}))
    with pytest.raises(InputError, match="Upgrade advjury"):
        storage.read_json(tmp_path / "j")


def test_names_stay_inside_their_folder_and_apart():
    names = ["..", "../x", "a/b", "a b", "a_b", "A_b", "", "é", "x" * 300, "linf-0.125"]
    safe = [storage.safe_name(name) for name in names]
    assert len({name.lower() for name in safe}) == len(names)
    assert all(Path(name).name == name and name != ".." and len(name) < 100 for name in safe)
    assert safe[-1] == "linf-0.125"
