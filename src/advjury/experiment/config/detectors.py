"""The `detectors` section: which detectors an experiment has."""

import inspect
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from torch import nn

from advjury.attacks import Group, load_suite
from advjury.attacks.adaptive import Adaptive, Target
from advjury.detectors import Detector
from advjury.detectors.jury import Aggregate, Jury
from advjury.detectors.registry import (
    AGGREGATES,
    CLASSES,
    FEW_PHOTOS,
    PRESETS,
    VETO_MEMBERS,
    VETO_SHARES,
)
from advjury.detectors.specs import OWN, Spec, is_detector_class
from advjury.errors import InputError, Problems, require, unknown
from advjury.experiment.config.layers import as_entries, named_entries
from advjury.support.imports import import_object
from advjury.support.settings import build, check_turned_off, is_off, plain
from advjury.support.storage import fingerprint

_KINDS = [*CLASSES, *AGGREGATES]


@dataclass(frozen=True)
class Hardening:
    """A detector's `harden` key.

    The examples of all rounds are repeated until they are about a third of the attacked examples.
    DSS's protocol fits the detector anew, without them.

    Args:
        attacks: The adaptive attacks to learn from, such as `{attack: selective, eps: 8/255}`.
        rounds: How often the detector is attacked and fitted again.
        images: How many new images of the fit split each round attacks.
    """

    attacks: Any
    rounds: int = 3
    images: int = 200

    def __post_init__(self) -> None:
        require(min(self.rounds, self.images) >= 1, "rounds and images must be at least 1.")
        self._arms()

    def group(self, name: str, detector: str, target: Target) -> Group:
        """Return the attacks, ready to run against `target`."""
        return Group(
            name, {n: arm.aimed_at(target) for n, arm in self.arms_against(detector).items()}
        )

    def arms_against(self, detector: str) -> dict[str, Adaptive]:
        """Return the attacks with this detector's name."""
        return {name: replace(arm, against=detector) for name, arm in self._arms().items()}

    def _arms(self) -> dict[str, Adaptive]:
        (group,) = load_suite({"groups": {"hardening": self.attacks}}, "attacks").groups
        arms = {name: arm for name, arm in group.arms.items() if isinstance(arm, Adaptive)}
        require(
            len(arms) == len(group.arms),
            "attacks must be adaptive (aimed at the detector), such as `selective`. Put ordinary "
            "ones under `fitting`.",
        )
        return arms


@dataclass(frozen=True)
class Entry:
    """A member or a fusion, with its checked settings."""

    spec: Spec
    fit_on: list[str] | None = None
    """The groups of the `fitting` suite that the detector learns from; by default all."""
    harden: Hardening | None = None
    """Attack the fitted detector adaptively, and fit it again on those images too."""
    training: Any = None
    """The training section of a network that has none at the experiment's top level."""

    @property
    def described(self) -> dict[str, Any]:
        """Return the settings as plain values, for a stage's key."""
        harden = {} if self.harden is None else {"harden": asdict(self.harden)}
        return plain(
            {"kind": self.spec.kind, **self.spec.settings, "fit_on": self.fit_on, **harden}
        )

    def version(self, detector: Detector) -> str:
        """Return a hash of the settings and outside code that its features depend on."""
        spec = self.spec
        return fingerprint(plain({"kind": spec.kind, **spec.without_head()}), *spec.code(detector))


class Roster:
    """The checked section. Members that a fusion or an aggregate names join with their defaults.

    A `false` that removes no entry is refused as misspelt, unless it names a bundled detector.

    Args:
        opinion: If false, the second opinion is left out, with the vetoes that need it.
        few_photos: There are too few to tune a witness, so the preset `attack-free` does without.
    """

    def __init__(self, section: Any, opinion: bool = True, few_photos: bool = False) -> None:
        self.entries: dict[str, Entry] = {}
        self.aggregates: dict[str, Aggregate] = {}
        section = section or {}
        self._given = named_entries(section, "detectors", may_be_empty=True)
        check_turned_off(section := as_entries(section), "detector", _KINDS)
        removed = {name for name, entry in section.items() if is_off(entry)}
        # An opinion that is turned off is left out of vetoes, as it is offline.
        self._opinion, self._removed = opinion and "opinion" not in removed, removed - {"opinion"}
        stand_in = {"attack-free": FEW_PHOTOS} if self._opinion and few_photos else {}
        self._presets = PRESETS | stand_in
        problems = Problems()
        for name in self._given:
            with problems.noted():
                self._add(name)
        problems.report()

    @property
    def names(self) -> list[str]:
        return [*self.entries, *self.aggregates]

    @property
    def listed(self) -> list[str]:
        """Return the detectors that the section names itself."""
        return [name for name in self._given if name in self.names]

    @property
    def left_out(self) -> set[str]:
        """Return the detectors that the section names, and that need a missing second opinion."""
        return self._given.keys() - self.names

    @property
    def has_opinion(self) -> bool:
        return any(entry.spec.kind == "opinion" for entry in self.entries.values())

    def assemble(self, networks: Mapping[str, nn.Module]) -> Jury:
        """Return unfitted detectors around the networks that these training sections made."""
        made: dict[str, Detector] = {}
        for name, entry in self.entries.items():
            needs = entry.spec.trained_network
            network = networks[needs.section].get_submodule(needs.part) if needs else None
            made[name] = entry.spec.make(f"detectors.{name}", made, network)
        return Jury(made, self.aggregates)

    def _add(self, name: str, default: Mapping[str, Any] | None = None) -> None:
        if name in self.entries or name in self.aggregates:
            return
        where, given = f"detectors.{name}", self._given.get(name, default or {})
        require("/" not in name, f"A detector's name may not hold a slash. Rename '{name}'.")
        if isinstance(given, Detector):
            require(
                not given.takes_members,
                f"In {where}: a fusion cannot be passed as an object. List the detectors that it "
                "combines under `detectors`, and give the fusion as {'kind': 'fusion', "
                "'members': [names]}.",
            )
            self.entries[name] = Entry(Spec(OWN, {"detector": given}))
            return
        settings = {"kind": given} if isinstance(given, str) else dict(given)
        is_code = name.lower() not in _KINDS and settings.keys() & {"detector", "direction"}
        kind = str(settings.pop("kind", "custom" if is_code else name)).lower()
        if kind not in _KINDS:
            raise InputError(f"In detectors: {unknown('detector', kind, _KINDS)}")
        if kind in AGGREGATES:
            read = self._veto if AGGREGATES[kind].vetoes else self._aggregate
            if aggregate := build(read, settings, where, kind=kind):
                self.aggregates[name] = aggregate
        elif kind != "opinion" or self._opinion:
            self.entries[name] = self._entry(kind, settings, where)

    def _entry(self, kind: str, settings: dict[str, Any], where: str) -> Entry:
        fit_on, harden = settings.pop("fit_on", None), settings.pop("harden", None)
        fit_on = [fit_on] if isinstance(fit_on, str) else fit_on
        require(
            fit_on is None or _are_names(fit_on),
            f"{where}.fit_on must list groups of `fitting` by name.",
        )
        harden = None if harden is None else build(Hardening, harden, f"{where}.harden")
        named: Any = settings.get("detector") if CLASSES[kind].wraps_code else None
        if is_detector_class(found := import_object(named) if isinstance(named, str) else named):
            require(
                settings.pop("direction", "higher") == "higher",
                f"In {where}: a Detector subclass takes no `direction`, as its higher score is "
                "always the suspicious one. Negate the score in your class.",
            )
            keys = settings.keys() & inspect.signature(found).parameters.keys()
            keys -= {"detector", "training"}
            if loose := {key: settings.pop(key) for key in sorted(keys)}:
                settings["init_args"] = loose | (settings.get("init_args") or {})
            entry = build(_own_class, settings | {"detector": found}, where)
            return replace(entry, fit_on=fit_on, harden=harden)
        if not CLASSES[kind].takes_members:
            return Entry(Spec(kind, settings).checked(where), fit_on, harden)
        members = settings.pop("members", CLASSES[kind].default_members)
        spec = Spec(kind, settings).checked(where)
        spec.settings["members"] = self._members(members, where)
        for member in spec.settings["members"]:
            problem = (
                f"In {where}: '{member}' has no features that another detector can be fitted on. "
                "Combine the two with `kind: veto`, which rejects an image if either does."
            )
            require(self.entries[member].spec.cls.lends_features, problem)
        return Entry(spec, fit_on, harden)

    def _aggregate(self, kind: str, members: list[str] | None = None) -> Aggregate:
        """Return an aggregate, which combines other detectors' probabilities.

        Args:
            members: The names of the detectors to combine. One that is not listed under `detectors`
                is added with its defaults.
        """
        default = AGGREGATES[kind]
        named = members or default.members
        chosen = tuple(self._members(list(named), "members")) if named else None
        raw = any(self.entries[name].spec.cls.gives_log_odds for name in chosen or ())
        return Aggregate(default.rule, chosen, default.calibrated or not raw)

    def _veto(
        self,
        kind: str,
        members: list[str] | str | None = None,
        shares: dict[str, float] | None = None,
        together: list[str] | None = None,
    ) -> Aggregate | None:
        """Return a veto, or None if too few members are left without the second opinion.

        Args:
            members: The names of the detectors that may each reject an image, or the preset
                `attack-free`. A `fusion` that is not listed under `detectors` takes the preset
                `witnessed`.
            shares: Each member's weight when the false alarms are divided among the members. By
                default a witness has 2, `novelty` 0.5, `mottle` 0.25 and any other detector 1.
            together: Members that vote as one, by the sum of their −log p (Fisher's method).
        """
        members = members or together or list(AGGREGATES[kind].members or ())
        names = self._members(members, "members", True)
        left_out = set(members) - set(names) if isinstance(members, list) else set()
        if left_out and len(names) < 2:
            return None
        for name in set(together or ()) - {*names, *left_out}:
            raise InputError(f"In together: {unknown('member', name, names)}")
        joined = tuple(name for name in names if name in (together or ()))
        require(
            len(set(names)) == len(names),
            "members lists a detector twice. To give it more of the false-alarm rate, use "
            "`shares`.",
        )
        for name in (shares or {}).keys() - names - left_out:
            raise InputError(f"In shares: {unknown('member', name, names)}")
        parts = [
            (shares or {}).get(n, VETO_SHARES.get(self.entries[n].spec.kind, 1)) for n in names
        ]
        require(all(0 < part < math.inf for part in parts), "shares must be above 0.")
        portions = tuple(part / sum(parts) for part in parts)
        return Aggregate(
            "veto", tuple(names), shares=portions, together=joined if joined[1:] else ()
        )

    def _members(self, members: Any, where: str, joined: bool = False) -> list[str]:
        """Add the members and return their names. Only if `joined` may one of them be a fusion."""
        defaults: Mapping[str, Any] = VETO_MEMBERS if joined else {}
        if isinstance(members, str):
            if members not in PRESETS:
                raise InputError(f"In {where}: {unknown('preset', members, PRESETS)}")
            members = list(defaults := self._presets[members])
        require(
            _are_names(members),
            f"{where}.members must list names. Give members their settings under `detectors`.",
        )
        for member in members:
            require(
                member not in self._removed,
                f"{where} needs '{member}', which is turned off. Turn it on under `detectors`, or "
                "list `members` without it.",
            )
            given = self._given.get(member, {})
            kind = str(given.get("kind", member) if isinstance(given, Mapping) else given).lower()
            require(
                kind not in AGGREGATES
                and (joined or not CLASSES.get(kind, Detector).takes_members),
                f"'{member}' combines detectors itself, and cannot be a member of another "
                "combination. List its own `members` instead.",
            )
            self._add(member, defaults.get(member))
        return [member for member in members if member in self.entries]


def _own_class(
    detector: Any, init_args: dict[str, Any] | None = None, training: Any = None
) -> Entry:
    """Return the entry of a user's subclass of `Detector`.

    Args:
        detector: The class, or its import path, such as `knn.py:KNN`.
        init_args: The arguments of the class.
        training: If the class has a `trained_network`: the keys of a training section for that
            network.
    """
    spec = Spec(OWN, {"detector": detector, "init_args": init_args})
    return Entry(spec.checked("init_args"), training=training)


def _are_names(given: Any) -> bool:
    return isinstance(given, list) and bool(given) and all(isinstance(name, str) for name in given)
