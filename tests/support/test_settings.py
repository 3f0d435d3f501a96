import random
from dataclasses import dataclass
from typing import Literal

import pytest

from advjury.errors import InputError
from advjury.experiment.config.layers import read_experiment
from advjury.support.settings import build, parse_number
from advjury.support.yaml_files import parse_yaml, read_yaml


@dataclass
class Inner:
    size: int = 1
    mode: Literal["fast", "exact"] = "fast"


@dataclass
class Outer:
    eps: float
    inner: Inner | None = None
    names: list[str] | None = None


def test_fractions_are_numbers():
    generator = random.Random(0)
    for _ in range(200):
        top, bottom = generator.randint(0, 999), generator.randint(1, 999)
        gap = " " * generator.randint(0, 1)
        assert parse_number(f"{top}{gap}/{gap}{bottom}", "eps") == top / bottom
    assert parse_number("0.5/255", "eps") == 0.5 / 255


@pytest.mark.parametrize("text", ["8/0", "8/", "eight", "nan", "inf", "1/2/3", "0,3", True, None])
def test_other_things_are_not(text):
    with pytest.raises(InputError, match="eps must be a number such as"):
        parse_number(text, "eps")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_yaml_as_editors_save_it(tmp_path, encoding):
    path = tmp_path / "a.yaml"
    path.write_bytes("a: no\r\nb: 010\r\nc: 1e-3\r\nd: é\r\ne: 10_000\r\n".encode(encoding))
    assert read_yaml(path) == {"a": "no", "b": 10, "c": 0.001, "d": "é", "e": 10000}


@pytest.mark.parametrize("name", ["2024-05-01", "20240501_1200", "0x1f", "1:30", "off", "8/255"])
def test_names_that_resemble_other_values_stay_text(name):
    assert parse_yaml(f"source: {name}", "a test") == {"source": name}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a: {x: 1}\nb: 2\na: {y: 1}", 'line 3.*duplicate key "a"\\.$'),
        (b"a:\n\tb: 1", "spaces, not tabs"),
        (b"a: \x81", "UTF-8"),
        (b"a: \x07", "UTF-8"),
        (b"", "key: value"),
        pytest.param(b"a: " + b"[" * 5000, "nests over 50 levels", id="deep"),
        pytest.param(b"a: " + b"x" * 1_000_000, "over 1 MB", id="large"),
        (b"a: &a [*a, *a, *a, *a, *a, *a, *a, *a]", "over a million values"),
        (b"a: !!python/name:os.getcwd", "not valid YAML"),
    ],
)
def test_bad_yaml_is_explained(tmp_path, content, message):
    (tmp_path / "a.yaml").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_yaml(tmp_path / "a.yaml")


def test_signatures_are_the_schema():
    made = build(Outer, {"eps": "8/255", "inner": {"mode": "Exact"}, "names": ["a"]}, "top")
    assert made == Outer(8 / 255, Inner(1, "exact"), ["a"])


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({}, "top.eps is missing"),
        ({"eps": 1, "inner": {"sise": 2}}, "In top.inner: Unknown key 'sise'. Did you mean 'size'"),
        ({"eps": 1, "inner": {"size": 2.5}}, "top.inner.size should be a valid integer"),
        ({"eps": 1, "inner": {"size": True}}, "top.inner.size must be a whole number"),
        ({"eps": 1, "inner": {"mode": "exakt"}}, "Did you mean 'exact'"),
        ({"eps": 1, "inner": 3}, "top.inner must hold"),
    ],
)
def test_mistakes_are_named(given, message):
    with pytest.raises(InputError, match=message):
        build(Outer, given, "top")


def test_base_then_overlay_then_assignments(tmp_path):
    (tmp_path / "mine.yaml").write_text("base: smoke\nclassifier: {epochs: 7}")
    changes = ["suites.mead.groups.linf-0.2.eps=8/255", "detectors.margin=", "seed=3"]
    settings = read_experiment(str(tmp_path / "mine.yaml"), ["bf16"], changes)
    assert settings["classifier"]["epochs"] == 7 and settings["classifier"]["batch_size"] == 32
    assert settings["trainer"] == {"precision": "bf16-mixed"} and settings["seed"] == 3
    assert settings["suites"]["mead"]["groups"]["linf-0.2"]["eps"] == "8/255"
    assert list(settings["detectors"]) == ["agree", "dss", "margin"]


@pytest.mark.parametrize("listed", ["[agree, dss]", "agree"])
def test_a_list_of_names_can_be_extended(tmp_path, listed):
    (tmp_path / "a.yaml").write_text(f"detectors: {listed}")
    (tmp_path / "b.yaml").write_text("base: a.yaml\ndetectors: {nss: {c: 2}}")
    settings = read_experiment(str(tmp_path / "b.yaml"), [], ["detectors.fs.bits=3"])
    assert {"agree", "nss", "fs"} <= settings["detectors"].keys()
