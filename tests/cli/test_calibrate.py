"""What `advjury calibrate` says of the new threshold."""

import json

from torchvision.utils import save_image

from tests.helpers import command, prepared


def test_it_prints_what_each_rate_would_catch(smoke_run, tmp_path, capsys):
    for place, image in enumerate(prepared("smoke").splits["test"].floats):
        save_image(image, tmp_path / f"{place}.png")
    new = tmp_path / "guard"
    assert command("calibrate", smoke_run, tmp_path, "--false-alarm-rate", "2%", "--out", new) == 0
    said = " ".join(capsys.readouterr().out.split())
    assert "rests on 50 images" in said and "1% – – needs 99 calibration images" in said
    rows = json.loads((new / "guard.json").read_text())["trade_off"]
    for label, row in zip(("2% (set)", "5%", "10%"), rows[1:], strict=True):
        share = f"{100 * row['caught']['linf']:.1f}"
        assert f"{label} {share} {share} linf" in said
