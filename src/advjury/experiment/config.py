"""An experiment's settings: read, layered and checked before anything runs."""

import dataclasses
import difflib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from advjury import configs
from advjury.attacks import Suite, load_suite
from advjury.datamodules import Data
from advjury.detectors import Detector
from advjury.errors import InputError, Problems, require, unknown
from advjury.reports.study import Study
from advjury.support.settings import build, merge
from advjury.support.yaml_files import parse_yaml, read_yaml

_SINGLY = "one_at_a_time"
_SHORT = {"data": "source", "classifier": "architecture"}


@dataclass(frozen=True)
class Experiment:
    """The top-level keys of an experiment file; docs/configuration.md explains them."""

    suites: Any
    detectors: Any = False
    seed: int = 0
    data: Data = field(default_factory=Data)
    classifier: dict[str, Any] | None = None
    shallow: dict[str, Any] | None = None
    inpainter: dict[str, Any] | None = None
    libre: dict[str, Any] | None = None
    score_network: dict[str, Any] | None = None
    witness: dict[str, Any] | None = None
    fitting: Any = "mixture"
    harmless: Any = None
    guard: dict[str, Any] | None = None
    reference_images: int = 10_000
    batch_size: int = 100
    cache_attacks: bool | str = False
    reuse: list[str] | str | None = None
    repeat: dict[str, Any] | None = None
    study: Study = field(default_factory=Study)
    checkpoint_seconds: float = 120
    trainer: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        sizes = (self.batch_size, self.reference_images)
        require(min(sizes) >= 1, "batch_size and reference_images must be at least 1.")


@dataclass(frozen=True)
class Evaluation:
    """An entry under `suites`: a suite, and what the experiment does with it."""

    suite: Suite
    detectors: list[str] | None = None
    split: Literal["test", "calibration"] = "test"
    transfer_from: str | None = None
    leave_families_out: bool = False
    binarization: int = 0

    def __post_init__(self) -> None:
        dss = self.suite.protocol == "dss"
        require(dss or not self.transfer_from, "transfer_from needs a suite with `protocol: dss`.")
        require(not (dss and self.leave_families_out), "leave_families_out needs `protocol: mead`.")
        require(self.binarization >= 0, "binarization must be a number of images, or 0.")
        groups = [group.name for group in self.suite.groups]
        if self.transfer_from and self.transfer_from not in groups:
            raise unknown("group", self.transfer_from, groups)


def sound_part(settings: Mapping[str, Any], problems: Problems) -> tuple[Experiment, set[str]]:
    """The experiment without those of its keys that have `problems`, and those keys."""
    with problems.noted():
        return build(Experiment, settings, ""), set()
    needed: dict[str, Any] = {"suites": False}
    sound = {}
    for key, value in settings.items():
        with suppress(InputError):
            build(Experiment, needed | {key: value}, "")
            sound[key] = value
    return build(Experiment, needed | sound, ""), (settings.keys() | needed) - sound.keys()


def read_experiment(
    source: str, overlays: Iterable[str] = (), assignments: Iterable[str] = ()
) -> dict[str, Any]:
    """An experiment's mapping, under its overlays and then its `KEY=VALUE` assignments."""
    return changed(_layered(configs.locate(source, "experiments")), overlays, assignments)


def changed(
    settings: dict[str, Any], overlays: Iterable[str | Path] = (), assignments: Iterable[str] = ()
) -> dict[str, Any]:
    """`settings` under the overlays, and then the `KEY=VALUE` assignments."""
    for overlay in overlays:
        settings = overlaid(settings, _layered(configs.locate(overlay, "overlays")))
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        require(equals and key, f"--set needs KEY=VALUE, as in classifier.epochs=3, not '{key}'.")
        key, value = key.strip(), parse_yaml(text, f"The value of {key}")
        if key in _SHORT and isinstance(value, str):
            key = f"{key}.{_SHORT[key]}"
        settings = assigned(settings, key, value)
    return settings


def evaluations(section: Any) -> list[Evaluation]:
    """The `suites` section. A name alone, or one without `base` or `groups`, is a bundled suite."""
    found, problems = list[Evaluation](), Problems()
    for name, entry in ({} if section is False else named_entries(section, "suites")).items():
        with problems.noted():
            found.append(_evaluation(name, entry))
    problems.report()
    names = [evaluation.suite.name for evaluation in found]
    require(
        len(set(names)) == len(names), f"Two suites share a name ({names}). Give each a `name`."
    )
    return found


def _evaluation(name: str, given: Any) -> Evaluation:
    own = [f.name for f in dataclasses.fields(Evaluation) if f.name != "suite"]
    where, entry = f"suites.{name}", {"base": given} if isinstance(given, str) else dict(given)
    options = {key: entry.pop(key) for key in own if key in entry}
    singly = entry.pop(_SINGLY, False)
    require(isinstance(singly, bool), f"{where}.{_SINGLY} must be true or false.")
    if "base" in entry or "groups" in entry:
        entry.setdefault("name", name)
    else:
        entry["base"] = name
    for key in entry:
        close = difflib.get_close_matches(key, [*own, _SINGLY], n=1, cutoff=0.8)
        require(not close, f"In {where}: {unknown('key', key, close)}")
    suite = load_suite(entry, where)
    return build(Evaluation, options, where, suite=_singly(suite) if singly else suite)


def by_size(section: Any, size: str) -> Any:
    """`section`, where each `{small: ..., large: ...}` has become its value for this `size`."""
    if isinstance(section, list):
        return [by_size(item, size) for item in section]
    if not isinstance(section, Mapping):
        return section
    if section.keys() == {"small", "large"} and not any(
        isinstance(v, Mapping) for v in section.values()
    ):
        return section[size]
    # Groups may have these names too.
    return {
        key: {n: by_size(own, size) for n, own in value.items()}
        if key == "groups" and isinstance(value, Mapping)
        else by_size(value, size)
        for key, value in section.items()
    }


def _singly(suite: Suite) -> Suite:
    """Each arm as a group of its own. The attack cache knows an arm in any group."""
    groups = (
        dataclasses.replace(group, name=f"{group.name}-{name}", arms={name: arm})
        if len(group.arms) > 1
        else group
        for group in suite.groups
        for name, arm in group.arms.items()
    )
    return dataclasses.replace(suite, groups=tuple(groups))


def named_entries(section: Any, where: str, may_be_empty: bool = False) -> dict[str, Any]:
    """A mapping, or a list of names, as names and their settings. `false` removes an entry."""
    entries = _as_mapping(section)
    if not isinstance(entries, Mapping):
        raise InputError(f"{where} must list names, or map names to settings, not {section!r}.")
    kept: dict[str, Any] = {
        str(k): {} if v in (None, True) else v for k, v in entries.items() if v is not False
    }
    require(kept or may_be_empty, f"{where} is empty. Name at least one.")
    for name, entry in kept.items():
        require(
            isinstance(entry, Mapping | str | Detector),
            f"{where}.{name} must hold `key: value` settings, not {entry!r}.",
        )
    return kept


def _as_mapping(section: Any) -> Any:
    section = [section] if isinstance(section, str) else section
    if not isinstance(section, list) or not all(isinstance(i, str | Mapping) for i in section):
        return section
    items = ({item: None} if isinstance(item, str) else item for item in section)
    return {name: entry for item in items for name, entry in item.items()}


def _layered(path: Path, children: tuple[Path, ...] = ()) -> dict[str, Any]:
    require(path.resolve() not in children, f"{path} is its own `base`. Name another one.")
    return with_bases(read_yaml(path), path.parent, (*children, path.resolve()))


def with_bases(
    given: Mapping[str, Any], beside: Path | None = None, children: tuple[Path, ...] = ()
) -> dict[str, Any]:
    """`given` on top of its `base`. A study describes one set-up, and so is not inherited."""

    def read(name: Any) -> dict[str, Any]:
        return _layered(configs.locate(str(name), "experiments", beside=beside), children)

    settings = _spelt_out(given)
    for section in ("detectors", "suites"):
        if isinstance(settings.get(section), str):
            settings[section] = [settings[section]]
    if "base" in settings:
        base = read(settings.pop("base"))
        base.pop("study", None)
        settings = overlaid(base, settings)
    study = settings.get("study")
    if isinstance(study, Mapping) and isinstance(names := study.get("published"), str | list):
        lenders = {str(name): read(name) for name in ([names] if isinstance(names, str) else names)}
        settings["study"] = {**study, "published": _published(lenders, settings.get("suites"))}
    return settings


def _published(lenders: Mapping[str, Any], suites: Any) -> dict[str, Any]:
    """Other experiments' published figures, for the suites that this one has too."""
    own = named_entries(suites, "suites")
    names = {*own}
    for name, entry in own.items():
        if isinstance(entry, Mapping) and entry.get("transfer_from"):
            names.add(f"{name}-from-{entry['transfer_from']}")
    published: dict[str, Any] = {}
    for name, settings in lenders.items():
        theirs = (settings.get("study") or {}).get("published") or {}
        require(theirs, f"study.published names '{name}', which has none. Name another.")
        published = merge(published, {suite: theirs[suite] for suite in theirs if suite in names})
    return published


def overlaid(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Under `detectors` and `suites`, a mapping adds to the base's entries and a list replaces them."""
    named = {key: _as_mapping(base[key]) for key in ("detectors", "suites") if key in base}
    return merge(base | named, _spelt_out(changes))


def _spelt_out(settings: Mapping[str, Any]) -> dict[str, Any]:
    """`data` and `classifier` may be just a source and a name."""
    short = (key for key in _SHORT if isinstance(settings.get(key), str | Path))
    return {**settings, **{key: {_SHORT[key]: str(settings[key])} for key in short}}


def assigned(settings: Any, key: str, value: Any) -> dict[str, Any]:
    """`settings` with `value` at the dotted `key`. Existing keys may hold dots themselves."""
    settings = {"base": settings} if isinstance(settings, str) else _as_mapping(settings)
    settings = dict(settings) if isinstance(settings, Mapping) else {}
    known = [name for name in map(str, settings) if f"{key}.".startswith(f"{name}.")]
    head = max(known, key=len, default=key.partition(".")[0])
    rest = key[len(head) + 1 :]
    return settings | {head: assigned(settings.get(head), rest, value) if rest else value}
