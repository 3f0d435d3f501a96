"""Installing from a wheel and from git, without a network and without touching this environment."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.helpers import ROOT, read_csv

_CHECKED_RUN = """
import advjury.cli, sys
assert advjury.__file__.startswith(sys.argv[1])
advjury.cli.main(["run", "smoke"])
"""


def run(*arguments, **options):
    done = subprocess.run(arguments, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_an_install_adds_one_name_and_runs_elsewhere(source, tmp_path):
    clone, site, work = (tmp_path / name for name in ("clone", "site", "work"))
    anywhere = shutil.ignore_patterns(".*", "runs", "build", "*.egg-info", "__pycache__")

    def leftovers(folder, names):
        return anywhere(folder, names) | ({"data"} if folder == str(ROOT) else set())

    shutil.copytree(ROOT, clone, symlinks=True, ignore=leftovers)
    pip, offline = (
        [sys.executable, "-m", "pip"],
        ["--no-deps", "--no-index", "--no-build-isolation"],
    )
    if source == "git":
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for step in (["init"], ["add", "."], [*identity, "commit", "-m", "test"]):
            run("git", *step, cwd=clone)
        wanted = f"git+{clone.as_uri()}"
    else:
        run(*pip, "wheel", *offline, "--wheel-dir", tmp_path, clone)
        (wanted,) = tmp_path.glob("*.whl")
    run(*pip, "install", *offline, "--no-compile", "--target", site, wanted)
    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == {
        "advjury",
        "bin",
    }
    for pattern in ("*/__init__.py", "configs/*/*"):
        names = (
            {p.relative_to(r) for p in r.glob(pattern)}
            for r in (site / "advjury", clone / "src/advjury")
        )
        assert next(names) == next(names)

    for name in ("callbacks", "configs", "datamodules", "lightning_modules"):  # a user's own
        (work / name).mkdir(parents=True)
        (work / name / "__init__.py").write_text("raise SystemExit('imported a bare name')")
    run(
        sys.executable,
        "-c",
        _CHECKED_RUN,
        site,
        cwd=work,
        env=os.environ | {"PYTHONPATH": str(site)},
    )
    assert len(read_csv(work / "runs/smoke/results.csv")) == 18
    assert (work / "runs/smoke/report.html").is_file()
