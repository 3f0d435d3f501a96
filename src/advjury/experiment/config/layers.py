"""An experiment's settings as one mapping: its file on its bases, under overlays and assignments."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from advjury import configs
from advjury.data.load_model import ModelConfig, model_settings
from advjury.detectors import Detector
from advjury.errors import InputError, require
from advjury.networks.loading.hubs import is_published
from advjury.support.settings import is_off, merge, replacement
from advjury.support.yaml_files import parse_yaml, read_yaml

_SHORT = {"data": lambda source: {"source": source}, "classifier": model_settings}
_OF_ONE_MODEL = {key.name for key in fields(ModelConfig)} - {"compile", "precision", "min_accuracy"}


def read_experiment(
    source: str, overlays: Iterable[str] = (), assignments: Iterable[str] = ()
) -> dict[str, Any]:
    """Return an experiment's mapping, under its overlays and then its `KEY=VALUE` assignments."""
    return changed(_layered(configs.locate(source, "experiments")), overlays, assignments)


def changed(
    settings: dict[str, Any], overlays: Iterable[str | Path] = (), assignments: Iterable[str] = ()
) -> dict[str, Any]:
    """Return `settings` under the overlays, and then the `KEY=VALUE` assignments."""
    settings = _spelt_out(settings)
    for overlay in overlays:
        settings = overlaid(settings, _layered(configs.locate(overlay, "overlays")))
    parsed = [_parsed(assignment) for assignment in assignments]
    named = {key for key, _ in parsed}
    for key, word in parsed:
        named |= {f"{key}.{inner}" for inner in _SHORT[key](word)} if _is_word(key, word) else set()
    for key, value in parsed:
        section = _with_word(settings, key, value, named) if _is_word(key, value) else value
        settings = assigned(settings, key, section)
    return settings


def _parsed(assignment: str) -> tuple[str, Any]:
    key, equals, text = assignment.partition("=")
    require(equals and key, f"--set needs KEY=VALUE, as in classifier.epochs=3, not '{key}'.")
    return key.strip(), parse_yaml(text, f"The value of {key.strip()}")


def _is_word(key: str, value: Any) -> bool:
    """Return whether `value` is just a source for `data`, or just a name for `classifier`."""
    return key in _SHORT and isinstance(value, str | Path)


def _with_word(
    settings: Mapping[str, Any], key: str, word: str | Path, named: Collection[str] = ()
) -> dict[str, Any]:
    """Return the section `key` with what one `word` names, and without what that replaces.

    The dotted keys in `named` are set together with the word, so they are meant to go with it.
    """
    section = dict(settings[key]) if isinstance(settings.get(key), Mapping) else {}
    ((inner, value),) = _SHORT[key](str(word)).items()
    earlier = {name for name in section if f"{key}.{name}" not in named}
    dropped, partner = set[str](), None
    if key == "data":
        partner = "train_source"
    elif inner != "checkpoint":  # new weights keep their network
        dropped = {"model", "architecture"}
        if value.lower().endswith(".pt2") or (inner == "architecture" and is_published(value)):
            dropped |= _OF_ONE_MODEL & earlier
        else:
            dropped |= {"init_args"} & earlier if inner == "architecture" else set()
            partner = "checkpoint"
    require(
        partner not in earlier or section[partner] is None,
        f"The experiment sets `{key}.{partner}`, which might not suit '{word}'. Set both, as "
        f"in `--set {key}={word} {key}.{partner}=...` (null for none). In a file, give the "
        f"section `{key}` both `{inner}` and `{partner}`.",
    )
    return {name: kept for name, kept in section.items() if name not in dropped} | {inner: value}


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

    settings = dict(given)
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
    base = _spelt_out(base)
    named = {key: as_entries(base[key]) for key in ("detectors", "suites") if key in base}
    words = {k: _with_word(base, k, value) for k, value in changes.items() if _is_word(k, value)}
    return merge(base | named, changes) | words


def _spelt_out(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Expand `data` and `classifier` where they are just a source and a name."""
    return {k: _with_word({}, k, v) if _is_word(k, v) else v for k, v in settings.items()}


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
