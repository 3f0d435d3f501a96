"""A suite holds groups of attacks and the protocol that judges them, and is read from YAML."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Literal

from advjury import configs
from advjury.attacks.adaptive import AdaptiveSquare
from advjury.attacks.apgd import APGD
from advjury.attacks.autoattack import AutoAttack
from advjury.attacks.base import Attack
from advjury.attacks.carlini_wagner import CarliniWagner
from advjury.attacks.custom import Custom, as_attack
from advjury.attacks.deepfool import DeepFool
from advjury.attacks.fab import FAB
from advjury.attacks.from_file import FromFile
from advjury.attacks.groups import Group
from advjury.attacks.hop_skip_jump import HopSkipJump
from advjury.attacks.joint import JointPGD
from advjury.attacks.patch import Patch
from advjury.attacks.penalised import Penalised, PenalisedCW, PenalisedSquare
from advjury.attacks.pgd import BIM, FGSM, PGD
from advjury.attacks.selective import FeatureMatching, OrthogonalPGD, SelectivePGD
from advjury.attacks.sparse import SparseL0
from advjury.attacks.spatial import Spatial
from advjury.attacks.square import Square
from advjury.attacks.transfer import DIFGSM, MIFGSM, TIFGSM
from advjury.attacks.universal import Universal
from advjury.errors import InputError, Problems, require, unknown
from advjury.support.imports import import_object
from advjury.support.native_numbers import all_native
from advjury.support.settings import build, check_turned_off, is_off, merge, plain
from advjury.support.yaml_files import read_yaml

# A suite's `eps` reaches the first kind only.
_TAKING_EPS: tuple[type[Attack], ...] = (FGSM, BIM, PGD, APGD, FAB, Square, AutoAttack)
_TAKING_EPS += (MIFGSM, DIFGSM, TIFGSM, Universal)
_TAKING_EPS += (Penalised, SelectivePGD, OrthogonalPGD, FeatureMatching, JointPGD, AdaptiveSquare)
_TAKING_EPS += (PenalisedSquare, PenalisedCW)
_OTHERS: tuple[type[Attack], ...] = (DeepFool, CarliniWagner, HopSkipJump, Spatial, FromFile)
_OTHERS += (Patch, SparseL0)
ATTACKS = {attack.family: attack for attack in _TAKING_EPS + _OTHERS}
_MOST_ARMS = 1000
_PENALTY_KEYS = ("alpha", "against", "draws")  # the rest of a suite's `penalised` is for PGD


@dataclass(frozen=True)
class Suite:
    """A suite holds groups of attacks, and says how they are judged. `load_suite` reads one."""

    name: str
    groups: tuple[Group, ...]
    protocol: Literal["mead", "dss"] = "mead"
    keep_misclassified: bool = True
    images: int | None = None

    def with_arms(self, change: Callable[[Attack], Attack]) -> "Suite":
        """Return the suite with `change(arm)` in place of each arm."""
        groups = (
            replace(group, arms={name: change(arm) for name, arm in group.arms.items()})
            for group in self.groups
        )
        return replace(self, groups=tuple(groups))


def load_suite(
    source: str | Path | Mapping[str, Any] | Suite, where: str = "suite", quantize: bool = False
) -> Suite:
    """Return a suite from a bundled name, a YAML file, or a mapping with the keys of such a file.

    A mapping may name another suite as its `base`, and then changes only the keys that it gives.
    `quantize` applies unless the suite has that key.

    Args:
        where: What error messages call the suite.
    """
    if isinstance(source, Suite):
        return source
    return build(_suite, {"quantize": quantize} | _resolve(source, where), where)


def _resolve(source: Any, where: str, depth: int = 0, beside: Path | None = None) -> dict[str, Any]:
    require(depth < 10, f"In {where}: the suite is its own `base`. Change or remove `base`.")
    if isinstance(source, str | Path):
        path = configs.locate(source, "suites", beside=beside)
        return {"name": path.stem} | _resolve(read_yaml(path), where, depth + 1, path.parent)
    if not isinstance(source, Mapping):
        raise InputError(f"{where} must be a suite's name, file or settings, not {source!r}.")
    settings = {key: value for key, value in source.items() if key != "base"}
    if beside and isinstance(settings.get("groups"), Mapping):
        groups = settings["groups"].items()
        settings["groups"] = {name: _anchored(arms, beside) for name, arms in groups}
    if "base" not in source:
        return settings
    base = _resolve(source["base"], where, depth + 1, beside)
    if isinstance(settings.get("groups"), Mapping) and isinstance(base.get("groups"), Mapping):
        for name, arms in settings["groups"].items():
            if isinstance(arms, Mapping) and "attack" in arms and name in base["groups"]:
                base["groups"] = {**base["groups"], name: None}  # a new attack inherits no settings
    return merge(base, settings)


def _anchored(entry: Any, folder: Path) -> Any:
    """Return `entry`, with the paths of its image files taken from the suite's folder."""
    if isinstance(entry, list):
        return [_anchored(arm, folder) for arm in entry]
    if isinstance(entry, Mapping) and "attacks" in entry:
        return {**entry, "attacks": _anchored(entry["attacks"], folder)}
    if not isinstance(entry, Mapping) or not isinstance(entry.get("path"), str | list):
        return entry
    given = entry["path"]
    names = given if isinstance(given, list) else [given]
    paths = [folder / Path(str(name)).expanduser() for name in names]
    return {**entry, "path": paths if isinstance(given, list) else paths[0]}


def _suite(
    groups: dict[str, Any],
    name: str = "suite",
    protocol: Literal["mead", "dss"] = "mead",
    keep_misclassified: bool | None = None,
    eps: float | None = None,
    only: list[str] | None = None,
    images: int | None = None,
    quantize: bool = False,
    penalised: dict[str, Any] | None = None,
    target: int | str | None = None,
    surrogate: Any = None,
) -> Suite:
    """Build a suite from the keys of its file, which docs/reference/attacks.md explains.

    Args:
        groups: Each group's name, with one attack or a list of attacks. With a `base`, `false`
            removes one of its groups, a mapping without `attack` changes only those keys of the
            group, and anything else replaces the group.
        name: What the results call the suite. A file's name is its default.
        protocol: How detectors are judged. With `mead`, an image counts as caught only if all of a
            group's successful attacks on it are. With `dss`, each group has one attack, and
            detectors are fitted for each group by cross-validation.
        keep_misclassified: Whether clean images that the classifier gets wrong take part. By
            default they do under `mead`, and not under `dss`.
        eps: The budget of every attack that gives none. It does not apply to `deepfool`, `cw`,
            `hop`, `spatial`, `patch`, `l0`, `file` or your own functions.
        only: Keep only the groups with these names.
        images: The most images to attack; by default all of the split.
        quantize: Round attacked images to 8 bits, within the budget, before their success is
            judged.
        penalised: Settings for every `penalised` attack of the suite, such as `{alpha: 0.1}`.
            `penalised-square` and `penalised-cw` take `alpha`, `against` and `draws` from them.
        target, surrogate: The attacks' setting of that name, for every attack that gives none.
    """
    for wanted in only or ():
        if wanted not in groups:
            raise unknown("group", wanted, groups)
    check_turned_off(groups, "group")
    keys = ["name", *(field.name for field in fields(Penalised) if not field.name.startswith("_"))]
    for key in (penalised or {}).keys() - keys:
        raise unknown("key", key, keys).within("penalised")
    chosen, problems = list[Group](), Problems()
    for key, entries in groups.items():
        if not is_off(entries) and (only is None or key in only):
            with problems.noted():
                arms = by_name(read_arms(entries, eps, penalised or {}, f"groups.{key}"))
                arms = {name: _with_options(arm, target, surrogate) for name, arm in arms.items()}
                chosen.append(Group(key, arms, quantize))
    problems.report()
    require(chosen, "A suite needs at least one group of attacks. Add one under `groups`.")
    require(images is None or images > 0, "images must be at least 1, or left out for all.")
    for group in chosen:
        require(
            protocol != "dss" or len(group.arms) == 1,
            f"`protocol: dss` takes one attack at a time, but group '{group.name}' has "
            f"{len(group.arms)}. Give each its own group.",
        )
    keep = protocol == "mead" if keep_misclassified is None else keep_misclassified
    return Suite(name, tuple(chosen), protocol, keep, images)


def read_arms(
    entries: Any, eps: float | None, penalised: dict[str, Any], where: str
) -> list[tuple[str, Attack]]:
    """Return a group's named attacks. A list in place of a value makes one arm for each item."""
    if isinstance(entries, Mapping) and "attacks" in entries:
        entries, group_eps = build(_with_budget, entries, where)
        eps = eps if group_eps is None else group_eps
    named: list[tuple[str, Attack]] = []
    for entry in entries if isinstance(entries, list | tuple) else [entries]:
        if callable(entry):
            attack = as_attack(entry)
            named.append((attack.family, attack))
            continue
        settings = {"attack": entry} if isinstance(entry, str) else entry
        if not isinstance(settings, Mapping) or "attack" not in settings:
            raise InputError(f"In {where}: each attack needs a name, as in `{{attack: pgd}}`.")
        if settings["attack"] == Penalised.family:
            settings = {**penalised, **settings}
        elif settings["attack"] in (PenalisedSquare.family, PenalisedCW.family):
            settings = {**{k: v for k, v in penalised.items() if k in _PENALTY_KEYS}, **settings}
        settings = {k: v if k == "init_args" else all_native(v) for k, v in settings.items()}
        varied = {key: value for key, value in settings.items() if isinstance(value, list)}
        for key, choices in varied.items():
            require(choices, f"In {where}: `{key}` is an empty list. Give it a value.")
        require(
            len(named) + math.prod(map(len, varied.values())) <= _MOST_ARMS,
            f"{where} has over {_MOST_ARMS:,} attacks, one for each combination of the listed "
            "values. Shorten the lists.",
        )
        for values in itertools.product(*varied.values()):
            chosen = {**settings, **dict(zip(varied, values, strict=True))}
            stem = chosen.pop("name", None)
            suffixes = [_label(chosen[key]) for key in varied if key in chosen and key != "attack"]
            attack = _arm(chosen, eps, where)
            named.append(("-".join([str(stem or attack.family), *suffixes]), attack))
    require(named, f"{where} has no attacks. Add one, as in `{{attack: pgd}}`.")
    return named


def by_name(named: list[tuple[str, Attack]]) -> dict[str, Attack]:
    """Return the attacks by name. One whose name is taken gets a number, as in `pgd#2`."""
    name_counts: Counter[str] = Counter()
    arms = {}
    for name, attack in named:
        name_counts[name] += 1
        arms[name if name_counts[name] == 1 else f"{name}#{name_counts[name]}"] = attack
    return arms


def _with_options(arm: Attack, target: Any, surrogate: Any) -> Attack:
    """Return `arm` with the suite's `target` and `surrogate`, where it sets none itself."""
    given = {"target": target, "surrogate": surrogate}
    missing = {k: v for k, v in given.items() if v is not None and k not in arm.options}
    return replace(arm, **missing) if missing else arm


def _with_budget(attacks: Any, eps: float | None = None) -> tuple[Any, float | None]:
    """Return the keys of a group that gives all its attacks one budget.

    Args:
        attacks: The group's attacks.
        eps: The budget of those that give none, in place of the suite's.
    """
    return attacks, eps


def _arm(settings: dict[str, Any], eps: float | None, where: str) -> Attack:
    kind = settings.pop("attack")
    attack: Any = ATTACKS.get(str(kind).strip().lower())
    if callable(kind) or "." in str(kind):
        attack = import_object(kind) if isinstance(kind, str) else kind
        subclass = isinstance(attack, type) and issubclass(attack, Attack)
        named = subclass and hasattr(attack, "family")
        keys = {field.name for field in fields(attack)} if named else set()
        if not named or not keys >= settings.keys() - {"init_args"}:
            return build(Custom, settings, where, function=kind)
        # Built like a bundled one, so that the budget in the tables is the one that it runs at.
        settings = (settings.pop("init_args", None) or {}) | settings
        if eps is not None and "eps" in keys:
            settings.setdefault("eps", eps)
    if attack is None:
        raise InputError(f"In {where}: {unknown('attack', kind, ATTACKS)}")
    if eps is not None and attack in _TAKING_EPS:
        settings.setdefault("eps", eps)
    return build(attack, settings, where)


def _label(value: Any) -> str:
    if isinstance(value, Mapping):  # a surrogate
        return Path(str(value.get("checkpoint") or value.get("architecture") or "own")).stem
    # Reports show the names of arms, and must not show a user's folders.
    is_path = isinstance(value, Path) or (isinstance(value, str) and Path(value).is_absolute())
    return Path(value).stem if is_path else str(plain(value))
