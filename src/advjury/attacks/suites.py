"""Suites: groups of attacks and the protocol that judges them, read from YAML."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from advjury import configs
from advjury.attacks.base import Attack
from advjury.attacks.gradient import BIM, FGSM, PGD
from advjury.attacks.groups import Group
from advjury.errors import InputError, require, unknown
from advjury.settings import build, merge, read_yaml

ATTACKS: dict[str, type[Attack]] = {attack.family: attack for attack in (FGSM, BIM, PGD)}


@dataclass(frozen=True)
class Suite:
    """Groups of attacks, and how they are judged. `load_suite` reads one."""

    name: str
    groups: tuple[Group, ...]
    protocol: Literal["mead", "dss"] = "mead"
    keep_misclassified: bool = True
    images: int | None = None


def load_suite(source: str | Path | Mapping[str, Any] | Suite, where: str = "suite") -> Suite:
    """A suite from a bundled name, a YAML file, or a mapping with the keys of such a file.

    A mapping may name another suite as its `base`, and then changes only the keys that it gives.
    """
    if isinstance(source, Suite):
        return source
    return build(_suite, _resolve(source, where), where)


def _resolve(source: Any, where: str, depth: int = 0) -> dict[str, Any]:
    require(depth < 10, f"In {where}: the suite is its own `base`. Name another one.")
    if isinstance(source, str | Path):
        path = configs.locate(source, "suites")
        return {"name": path.stem} | _resolve(read_yaml(path), where, depth + 1)
    if not isinstance(source, Mapping):
        raise InputError(f"{where} must be a suite's name, file or settings, not {source!r}.")
    own = {key: value for key, value in source.items() if key != "base"}
    return merge(_resolve(source["base"], where, depth + 1), own) if "base" in source else own


def _suite(
    groups: dict[str, Any],
    name: str = "suite",
    protocol: Literal["mead", "dss"] = "mead",
    keep_misclassified: bool | None = None,
    eps: float | None = None,
    only: list[str] | None = None,
    images: int | None = None,
) -> Suite:
    """The keys of a suite file; docs/configuration.md explains them."""
    for wanted in only or ():
        if wanted not in groups:
            raise unknown("group", wanted, groups)
    chosen = tuple(
        Group(group, _arms(arms, eps, f"groups.{group}"))
        for group, arms in groups.items()
        if only is None or group in only
    )
    require(chosen, "A suite needs at least one group. Add one under `groups`.")
    require(images is None or images > 0, "images must be at least 1, or left out for all.")
    for group in chosen:
        require(
            protocol != "dss" or len(group.arms) == 1,
            f"DSS's protocol takes one attack at a time, but group '{group.name}' has "
            f"{len(group.arms)}. Give each its own group.",
        )
    keep = protocol == "mead" if keep_misclassified is None else keep_misclassified
    return Suite(name, chosen, protocol, keep, images)


def _arms(entries: Any, eps: float | None, where: str) -> dict[str, Attack]:
    """A group's attacks by name. A list in place of a value makes one arm for each item."""
    named: list[tuple[str, Attack]] = []
    for entry in entries if isinstance(entries, list | tuple) else [entries]:
        if isinstance(entry, Attack):
            named.append((entry.family, entry))
            continue
        settings = {"attack": entry} if isinstance(entry, str) else entry
        if not isinstance(settings, Mapping) or "attack" not in settings:
            raise InputError(f"In {where}: each attack needs a name, as in `{{attack: pgd}}`.")
        varied = {key: value for key, value in settings.items() if isinstance(value, list)}
        for values in itertools.product(*varied.values()):
            chosen = {**settings, **dict(zip(varied, values, strict=True))}
            family = str(chosen.pop("attack")).lower()
            if family not in ATTACKS:
                raise InputError(f"In {where}: {unknown('attack', family, ATTACKS)}")
            stem = str(chosen.pop("name", family))
            suffixes = [str(chosen[key]) for key in varied if key in chosen]
            if eps is not None and _is_bounded(ATTACKS[family]):
                chosen.setdefault("eps", eps)
            named.append(("-".join([stem, *suffixes]), build(ATTACKS[family], chosen, where)))
    require(named, f"{where} has no attacks. Add one, as in `{{attack: pgd}}`.")

    seen: Counter[str] = Counter()
    arms = {}
    for name, attack in named:
        seen[name] += 1
        arms[name if seen[name] == 1 else f"{name}#{seen[name]}"] = attack
    return arms


def _is_bounded(attack: type[Attack]) -> bool:
    return any(f.name == "eps" and f.default is not None for f in dataclasses.fields(attack))
