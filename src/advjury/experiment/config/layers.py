"""An experiment's settings as one mapping: its file on its bases, under overlays and assignments."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from advjury import configs
from advjury.data.load_model import model_settings
from advjury.detectors import Detector
from advjury.errors import InputError, require
from advjury.support.settings import is_off, merge, replacement
from advjury.support.yaml_files import parse_yaml, read_yaml

_SHORT = {"data": lambda source: {"source": source}, "classifier": model_settings}


def read_experiment(
    source: str, overlays: Iterable[str] = (), assignments: Iterable[str] = ()
) -> dict[str, Any]:
    """Return an experiment's mapping, under its overlays and then its `KEY=VALUE` assignments."""
    return changed(_layered(configs.locate(source, "experiments")), overlays, assignments)


def changed(
    settings: dict[str, Any], overlays: Iterable[str | Path] = (), assignments: Iterable[str] = ()
) -> dict[str, Any]:
    """Return `settings` under the overlays, and then the `KEY=VALUE` assignments."""
    for overlay in overlays:
        settings = overlaid(settings, _layered(configs.locate(overlay, "overlays")))
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        require(equals and key, f"--set needs KEY=VALUE, as in classifier.epochs=3, not '{key}'.")
        key, value = key.strip(), parse_yaml(text, f"The value of {key}")
        if key in _SHORT and isinstance(value, str):
            ((inner, value),) = _SHORT[key](value).items()
            key = f"{key}.{inner}"
        settings = assigned(settings, key, value)
    return settings


def named_entries(section: Any, where: str, may_be_empty: bool = False) -> dict[str, Any]:
    """Return a mapping, or a list of names, as names and their settings. `false` removes an entry."""
    entries = as_entries(section)
    if not isinstance(entries, Mapping):
        raise InputError(f"{where} must list names, or map names to settings, not {section!r}.")
    kept: dict[str, Any] = {
        str(k): {} if v in (None, True) else v for k, v in entries.items() if not is_off(v)
    }
    require(kept or may_be_empty, f"{where} is empty. Name at least one.")
    for name, entry in kept.items():
        require(
            isinstance(entry, Mapping | str | Detector),
            f"{where}.{name} must hold `key: value` settings, not {entry!r}.",
        )
    return kept


def as_entries(section: Any) -> Any:
    """Return a name or a list of entries as a mapping, and anything else as it is."""
    section = [section] if isinstance(section, str) else section
    if not isinstance(section, list) or not all(isinstance(i, str | Mapping) for i in section):
        return section
    items = ({item: None} if isinstance(item, str) else item for item in section)
    return {name: entry for item in items for name, entry in item.items()}


def _layered(path: Path, children: tuple[Path, ...] = ()) -> dict[str, Any]:
    require(path.resolve() not in children, f"{path} is its own `base`. Change or remove `base`.")
    return with_bases(read_yaml(path), path.parent, (*children, path.resolve()))


def with_bases(
    given: Mapping[str, Any], beside: Path | None = None, children: tuple[Path, ...] = ()
) -> dict[str, Any]:
    """Return `given` on top of its `base`. A study describes one set-up, and so is not inherited."""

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
    """Return other experiments' published figures, for the suites that this one has too."""
    entries = named_entries(suites, "suites")
    names = {*entries}
    for name, entry in entries.items():
        if isinstance(entry, Mapping) and entry.get("transfer_from"):
            names.add(f"{name}-from-{entry['transfer_from']}")
    published: dict[str, Any] = {}
    for name, settings in lenders.items():
        theirs = (settings.get("study") or {}).get("published") or {}
        require(
            theirs,
            f"study.published names '{name}', which has no published figures. Name an experiment "
            "that has `study.published`.",
        )
        published = merge(published, {suite: theirs[suite] for suite in theirs if suite in names})
    return published


def overlaid(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Under `detectors` and `suites`, a mapping adds to the base's entries and a list replaces them."""
    named = {key: as_entries(base[key]) for key in ("detectors", "suites") if key in base}
    return merge(base | named, _spelt_out(changes))


def _spelt_out(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Expand `data` and `classifier` where they are just a source and a name."""
    short = (key for key in _SHORT if isinstance(settings.get(key), str | Path))
    return {**settings, **{key: _SHORT[key](str(settings[key])) for key in short}}


def assigned(settings: Any, key: str, value: Any, section: str = "") -> dict[str, Any]:
    """Return `settings` with `value` at the dotted `key`. Existing keys may hold dots themselves.

    `section` is the key that `settings` are under.
    """
    settings = {"base": settings} if isinstance(settings, str) else as_entries(settings)
    settings = dict(settings) if isinstance(settings, Mapping) else {}
    known = [name for name in map(str, settings) if f"{key}.".startswith(f"{name}.")]
    head = max(known, key=len, default=key.partition(".")[0])
    rest = key[len(head) + 1 :]
    if rest:
        return settings | {head: assigned(settings.get(head), rest, value, head)}
    return settings | {head: replacement(settings, head, value, section)}
