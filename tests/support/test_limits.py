"""Settings beyond any real use are refused at once, and output that cannot be written is one line."""

import subprocess
from pathlib import Path

import pytest

from tests.helpers import ADVJURY, command, smoke

GROUP = "suites.mead.groups.big="


@pytest.mark.parametrize(
    "setting",
    [
        "data.size=10000",
        "data.size=[28, 100000]",
        "data.channels=1000000",
        "shallow.width=1000000000",
        "inpainter.levels=40",
        "inpainter.width=4000",
        "score_network.depth=100000",
        "classifier.epochs=1000000000000",
        "classifier.lr=1e300",
        "detectors.dss.loops=1000000000",
        "detectors.kdbu.samples=1000000000",
        "detectors.fusion.width=1000000",
        f"seed={10**22}",
        f"data.seed={10**22}",
        GROUP + "{attack: pgd, norm: 2, eps: 1e300}",
        GROUP + "{attack: pgd, step_size: 1e300}",
        GROUP + "{attack: apgd, steps: 1000000000000}",
        GROUP + "{attack: spatial, shifts: 100000}",
        GROUP + "{attack: spatial, shifts: 900, angles: 900}",
    ],
)
def test_too_much_is_refused_before_any_work(setting, tmp_path, capsys):
    assert command(*smoke(tmp_path / "run", setting)) == 2
    said = capsys.readouterr().err
    assert "the limit is" in said and len(said) < 200 and not (tmp_path / "run").exists()


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
@pytest.mark.slow
def test_a_full_disk_behind_the_output(smoke_copy):
    with Path("/dev/full").open("w") as full:
        arguments = [*ADVJURY, *map(str, smoke(smoke_copy))]
        ended = subprocess.run(arguments, stdout=full, stderr=subprocess.PIPE, text=True)
    assert ended.returncode == 1 and "Traceback" not in ended.stderr
    assert ended.stderr.splitlines()[-1].startswith("error: Cannot write the output: No space")
