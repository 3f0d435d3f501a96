"""The manual as a site: its generated pages are complete, and its build is strict."""

import json
import re
import socket

import pytest
from bs4 import BeautifulSoup
from markdown import markdown
from mkdocs.commands.build import build
from mkdocs.config import load_config
from mkdocs.exceptions import Abort

import advjury
from advjury.attacks import load_suite
from advjury.attacks.suites import ATTACKS
from advjury.detectors.registry import AGGREGATES, CLASSES
from advjury.errors import InputError
from advjury.experiment.config.detectors import Roster
from advjury.experiment.config.read import read_config
from advjury.experiment.config.training import SECTIONS
from generators import GENERATED
from generators.keys import key_table, keys_of
from tests.helpers import ROOT, command

STRAY = {"qqqq": 1}  # like no real key, so that the refusal lists them all


def sections_of(page):
    """The generated text under each heading."""
    parts = re.split(r"^#+ (.*)$", GENERATED[f"reference/{page}.md"](), flags=re.MULTILINE)
    return dict(zip(parts[1::2], parts[2::2], strict=True))


def accepted(read, *arguments):
    """The names that `read` offers in place of the stray one."""
    with pytest.raises(InputError) as refusal:
        read(*arguments)
    offered = re.search(r"'qqqq'\. Choose from: (.*)\.$", str(refusal.value), re.MULTILINE)
    return set(offered[1].split(", ")) - {"none"}


@pytest.fixture(scope="module")
def listed():
    """A function that returns the keys under these headings of the page of settings."""
    sections = sections_of("settings")

    def keys(*headings):
        found = [[text for title, text in sections.items() if h in title] for h in headings]
        assert all(found), headings
        text = "".join(texts[0] for texts in found)
        return set(re.findall(r"^\| \[?`([\w-]+)`", text, re.MULTILINE))

    return keys


def test_every_key_of_an_experiment_file_is_listed(listed):
    def keys(settings):
        return accepted(read_config, "stray", {"suites": False} | settings)

    assert listed("The top level") == keys(STRAY) | {"base"}
    for section in ("data", "guard", "opinion", "study", "harmless"):
        assert listed(f"`{section}`") == keys({section: STRAY})
    text = sections_of("settings")["`trainer`"]
    assert all(f"`{key}`" in text for key in keys({"trainer": STRAY}))
    for section in SECTIONS:
        known = keys({section: STRAY})
        assert listed(f"`{section}`", "Training sections") <= known
        assert known <= listed(f"`{section}`", "Training sections", "A trained classifier")
    assert listed("A suite") >= accepted(load_suite, STRAY) | {"base"}


def test_every_detector_and_attack_is_listed_with_its_keys(listed):
    for kind in (*CLASSES, *AGGREGATES):
        heading = "`shallow-ace`" if kind.startswith("shallow") else f"Detector `{kind}`"
        assert listed(heading) - {"members", "network"} == accepted(Roster, {kind: STRAY}) - {
            "members"
        }
    for name in ATTACKS:
        known = accepted(load_suite, {"groups": {"one": {"attack": name} | STRAY}})
        assert listed("Attacks", f"Attack `{name}`") == known | {"attack", "name"}


def test_every_bundled_file_is_listed(listed):
    for folder in ("experiments", "suites", "overlays", "modules"):
        files = (ROOT / "configs" / folder).glob("*.yaml")
        assert listed(f"Bundled {folder}") == {file.stem for file in files}


def test_every_command_and_flag_is_listed(capsys):
    def printed_help(*words):
        assert command(*words, "--help") == 0
        return capsys.readouterr().out

    sections = sections_of("commands")
    commands = re.findall(r"^    (\w+)", printed_help(), re.MULTILINE)
    assert {"run", "fit"} <= set(commands)
    for name in commands:
        (text,) = (text for title, text in sections.items() if f"{name}`" in title)
        for flag in re.findall(r"^  (--[\w.-]+)", printed_help(name), re.MULTILINE):
            assert flag in text or flag.endswith(".help")


@pytest.mark.parametrize("page", ["settings", "commands"])
def test_every_key_and_flag_has_a_description(page):
    rows = GENERATED[f"reference/{page}.md"]().splitlines()
    assert not [row for row in rows if row.endswith("|  |")]


def test_every_public_name_is_listed():
    sections = sections_of("classes")
    for package in (advjury, advjury.attacks, advjury.detectors):
        assert all(f"`{package.__name__}.{name}`" in sections for name in package.__all__)
    assert "false_alarm_rate: float | None = None" in sections["`Guard.load`"]


def test_a_docstring_is_shown_as_it_is_written():
    def reader(mean: list[float], std: float = 8 / 255, flip: bool = False):
        """Read.

        Args:
            mean, std: Shapes [N, C](x) and [N][A], <group>, *a*, |b|, z_k_ & `c | [d]`.
        """

    page = BeautifulSoup(markdown(key_table(keys_of(reader)), extensions=["tables"]), "html.parser")
    text = "Shapes [N, C](x) and [N][A], <group>, *a*, |b|, z_k_ & c | [d]."
    assert [[cell.text for cell in row("td")] for row in page.tbody("tr")] == [
        ["mean", "list (number)", "required", text],
        ["std", "number", "8/255", text],
        ["flip", "boolean", "false", ""],
    ]


def built(site, **changes):
    build(load_config(str(ROOT / "mkdocs.yml"), site_dir=str(site), **changes))
    return site


def built_from(pages, folder):
    """A site with the manual's settings, but of these pages."""
    (folder / "docs").mkdir()
    for name, text in ({"../CHANGELOG.md": "[Home](docs/index.md)"} | pages).items():
        (folder / "docs" / name).write_text(text, encoding="utf-8")
    return built(folder / "site", docs_dir=str(folder / "docs"), nav=["index.md", "CHANGELOG.md"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pages", "complaint"),
    [
        ({"index.md": "[A link](gone.md)"}, "gone.md"),
        ({"index.md": "[A link](../CHANGELOG.md#gone)"}, "#gone"),
        ({"index.md": "# Home", "stray.md": "# Stray"}, "stray.md"),
    ],
)
def test_the_build_fails_for_a_broken_link_or_a_page_outside_the_nav(
    pages, complaint, tmp_path, caplog
):
    with pytest.raises(Abort, match="1 warnings in strict mode"):
        built_from(pages, tmp_path)
    assert complaint in caplog.text


@pytest.mark.slow
def test_anchors_are_those_of_github(tmp_path):
    titles = ["The `score_network`: A & B", "L∞ or größer?", "Upgrade", "Upgrade"]
    site = built_from({"index.md": "\n".join(f"## {title}" for title in titles)}, tmp_path)
    page = BeautifulSoup((site / "index.html").read_bytes(), "html.parser")
    anchors = ["the-score_network-a--b", "l-or-größer", "upgrade", "upgrade-1"]
    assert [heading["id"] for heading in page("h2")] == anchors


@pytest.mark.slow
def test_the_site_builds_offline_can_be_searched_and_loads_only_its_own_files(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("It used the network."))
    site = built(tmp_path)
    index = json.loads((site / "search/search_index.json").read_bytes())
    found = {entry["location"] for entry in index["docs"] if "false_alarm_rate" in entry["text"]}
    assert {"reference/settings.html#guard", "reference/classes.html#advjuryguard"} <= found
    loads_from_a_host = re.compile(r"""(<link[^>]* href=|\bsrc=|url\(|@import )["']?(https?:)?//""")
    files = [*site.rglob("*.html"), *site.rglob("*.css")]
    assert not [file for file in files if loads_from_a_host.search(file.read_text("utf-8"))]
