"""The `detectors` section: which detectors an experiment has, and how they are made."""

import copy
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from torch import nn

from advjury.detectors import Custom, Detector, Fusion
from advjury.detectors.jury import Aggregate, Jury
from advjury.detectors.registry import CLASSES, NETWORK_ARGUMENTS, SHALLOW
from advjury.errors import InputError, require, unknown
from advjury.experiment.config import named_entries
from advjury.experiment.hardening import Hardening
from advjury.networks.loading.models import own_network
from advjury.support.identity import identify
from advjury.support.settings import arguments, build, plain
from advjury.support.storage import fingerprint

# The stage that trains a detector's network.
_STAGES = {"dss": "inpainter", "libre": "libre", "eps": "score_network"}
_STAGES |= dict.fromkeys(SHALLOW, "shallow")
_AGGREGATES = {
    "agree": Aggregate("agree", SHALLOW, calibrated=False),
    "agree-all": Aggregate("agree"),
    "agree-trimmed": Aggregate("trimmed"),
    "mean-all": Aggregate("mean"),
    "max-all": Aggregate("max"),
}
_PRESETS = {"cheap": ["margin", "nss", "mahalanobis", "fs"]}
_PRESETS["full"] = [*_PRESETS["cheap"], "dss"]
# For members that the experiment does not list itself. Non-local means doubles the cheap preset's cost.
_PRESET_SETTINGS = {"fs": {"squeezers": ["depth", "median"]}}
_KINDS = [*CLASSES, *_AGGREGATES]
_OF_THE_HEAD = ("head", "c", "gamma", "fit_on", "harden")


@dataclass(frozen=True)
class Entry:
    """A member or a fusion, with its checked settings. Kind `own` is a ready `Detector` object."""

    kind: str
    settings: dict[str, Any]
    fit_on: list[str] | None = None
    """The groups of the fitting suite that its head learns from; None is all."""
    harden: Hardening | None = None

    @property
    def trained_by(self) -> str | None:
        """The stage that trains its network, unless it brings one."""
        return None if "network" in self.settings else _STAGES.get(self.kind)

    @property
    def described(self) -> dict[str, Any]:
        """Its settings as plain values, for a stage's key."""
        harden = {} if self.harden is None else {"harden": asdict(self.harden)}
        return plain({"kind": self.kind, **self.settings, "fit_on": self.fit_on, **harden})

    def version(self, detector: Detector) -> str:
        """A hash of the settings and outside code that its features depend on."""
        settings = {k: v for k, v in self.described.items() if k not in _OF_THE_HEAD}
        if isinstance(detector, Custom):
            return fingerprint(settings, detector.fingerprint())
        if self.kind == "own" or "network" in self.settings:
            return fingerprint(settings, identify(detector))
        return fingerprint(settings)


class Roster:
    """Members that a fusion or an aggregate names join with their default settings."""

    def __init__(self, section: Any) -> None:
        self.entries: dict[str, Entry] = {}
        self.aggregates: dict[str, Aggregate] = {}
        self._given = named_entries(section, "detectors")
        self._removed = [k for k in section if isinstance(section, Mapping) and section[k] is False]
        for name in self._given:
            self._add(name)

    @property
    def names(self) -> list[str]:
        return [*self.entries, *self.aggregates]

    @property
    def listed(self) -> list[str]:
        """Those that the section names itself."""
        return list(self._given)

    @property
    def stages(self) -> list[str]:
        """The training stages that the detectors need."""
        return list(dict.fromkeys(e.trained_by for e in self.entries.values() if e.trained_by))

    def assemble(self, networks: Mapping[str, nn.Module]) -> Jury:
        """Unfitted detectors around the networks that these stages made."""
        made: dict[str, Detector] = {}
        for name, entry in self.entries.items():
            settings, supplied = dict(entry.settings), dict[str, Any]()
            if entry.kind == "own":
                made[name] = copy.deepcopy(settings["detector"])
                continue
            if entry.kind == "fusion":
                supplied["members"] = {member: made[member] for member in settings.pop("members")}
            elif "network" in settings:
                given = settings.pop("network")
                made_here = isinstance(given, str)
                supplied["network"] = own_network(given) if made_here else copy.deepcopy(given)
            elif entry.trained_by:
                network = networks[entry.trained_by]
                if isinstance(network, nn.ModuleDict):
                    network = network[entry.kind.removeprefix("shallow-")]
                supplied[NETWORK_ARGUMENTS[entry.kind]] = network
            made[name] = build(CLASSES[entry.kind], settings, f"detectors.{name}", **supplied)
        return Jury(made, dict(self.aggregates))

    def _add(self, name: str, default: Mapping[str, Any] | None = None) -> None:
        if name in self.entries or name in self.aggregates:
            return
        where, given = f"detectors.{name}", self._given.get(name, default or {})
        require("/" not in name, f"A detector's name may not hold a slash. Rename '{name}'.")
        if isinstance(given, Detector):
            require(
                not isinstance(given, Fusion),
                f"In {where}: list a fusion's members beside it, and give it as "
                "{'kind': 'fusion', 'members': [names]}.",
            )
            self.entries[name] = Entry("own", {"detector": given})
            return
        settings = {"kind": given} if isinstance(given, str) else dict(given)
        kind = str(settings.pop("kind", self._kind(name, settings))).lower()
        if kind not in _KINDS:
            raise InputError(f"In detectors: {unknown('detector', kind, _KINDS)}")
        if kind in _AGGREGATES:
            self.aggregates[name] = build(self._aggregate, settings, where, kind=kind)
            return
        fit_on = settings.pop("fit_on", None)
        fit_on = [fit_on] if isinstance(fit_on, str) else fit_on
        require(fit_on is None or _are_names(fit_on), f"{where}.fit_on must list groups by name.")
        harden = settings.pop("harden", None)
        harden = None if harden is None else build(Hardening, harden, f"{where}.harden")
        if kind == "fusion":
            members = settings.pop("members", "full")
            settings = arguments(Fusion, settings, where, ("members",))
            settings["members"] = self._members(members, where)
        else:
            network = settings.pop("network", None) if kind == "eps" else None
            supplied = (NETWORK_ARGUMENTS[kind],) if kind in NETWORK_ARGUMENTS else ()
            settings = arguments(CLASSES[kind], settings, where, supplied)
            settings |= {} if network is None else {"network": network}
        self.entries[name] = Entry(kind, settings, fit_on, harden)

    def _kind(self, name: str, settings: Mapping[str, Any]) -> str:
        own = name.lower() not in _KINDS and settings.keys() & {"detector", "direction"}
        return "custom" if own else name

    def _aggregate(self, kind: str, members: list[str] | None = None) -> Aggregate:
        default = _AGGREGATES[kind]
        named = members or default.members
        chosen = tuple(self._members(list(named), "members")) if named else None
        return Aggregate(
            default.rule, chosen, default.calibrated or not set(chosen or ()) <= {*SHALLOW}
        )

    def _members(self, members: Any, where: str) -> list[str]:
        defaults = _PRESET_SETTINGS if isinstance(members, str) else {}
        if isinstance(members, str):
            if members not in _PRESETS:
                raise InputError(f"In {where}: {unknown('preset', members, _PRESETS)}")
            members = _PRESETS[members]
        require(
            _are_names(members),
            f"{where}.members must list names. Give members their settings under `detectors`.",
        )
        for member in members:
            require(member not in self._removed, f"{where} needs '{member}', which is turned off.")
            given = self._given.get(member, {})
            kind = given.get("kind", member) if isinstance(given, Mapping) else given
            require(
                kind not in (*_AGGREGATES, "fusion"),
                f"'{member}' combines detectors itself, and cannot be a member. Name its members.",
            )
            self._add(member, defaults.get(member))
        return list(members)


def _are_names(given: Any) -> bool:
    return isinstance(given, list) and bool(given) and all(isinstance(name, str) for name in given)
