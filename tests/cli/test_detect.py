"""What `advjury detect` prints when it skips files or is interrupted."""

import json

from PIL import features

from advjury import Guard
from tests.helpers import command
from tests.image_folders import picture


def test_detect_prints_as_it_goes_and_names_what_it_skips(smoke_run, tmp_path, monkeypatch, capsys):
    for row in range(5):
        picture(tmp_path / f"{row}.{'avif' if row == 0 and features.check('avif') else 'png'}", row)
    (tmp_path / "photo.cr2").write_bytes(b"raw")
    (tmp_path / "labels.txt").write_text("no image")
    assert command("detect", smoke_run, tmp_path, "--format", "json", "--batch-size", "2") == 2
    out, err = capsys.readouterr()
    assert len(json.loads(out)) == 5 and "1 of the files" in err and "photo.cr2" in err

    forward, calls = Guard.forward, []

    def stopping(self, x):
        calls.append(len(x))
        if len(calls) == 3:
            raise KeyboardInterrupt
        return forward(self, x)

    monkeypatch.setattr(Guard, "forward", stopping)
    assert command("detect", smoke_run, tmp_path, "--format", "csv", "--batch-size", "2") == 130
    out, err = capsys.readouterr()
    assert len(out.splitlines()) == 1 + 4 and "after 4 of 5" in err
