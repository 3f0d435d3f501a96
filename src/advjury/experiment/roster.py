"""The `detectors` section: which detectors an experiment has, and how they are made."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from advjury import detectors as bundled
from advjury.attacks.losses import LOSSES
from advjury.detectors import Detector
from advjury.detectors.fusion import Fusion
from advjury.detectors.jury import Aggregate, Jury
from advjury.errors import InputError, require, unknown
from advjury.experiment.config import named_entries
from advjury.settings import arguments, build

SHALLOW = tuple(f"shallow-{loss}" for loss in LOSSES)

_CLASSES: dict[str, type[Detector]] = {
    "dss": bundled.DSS,
    "nss": bundled.NSS,
    "fs": bundled.FeatureSqueezing,
    "kdbu": bundled.KDBU,
    "lid": bundled.LID,
    "mahalanobis": bundled.Mahalanobis,
    "jtla": bundled.JTLA,
    "libre": bundled.LiBRe,
    "eps": bundled.EPS,
    "margin": bundled.Margin,
    "custom": bundled.Custom,
    **dict.fromkeys(SHALLOW, bundled.Shallow),
}
# The stage that trains a detector's network, and the argument that takes it.
_NETWORKS = {
    "dss": ("inpainter", "inpainter"),
    "libre": ("libre", "network"),
    "eps": ("score_network", "network"),
    **dict.fromkeys(SHALLOW, ("shallow", "network")),
}
_AGGREGATES = {
    "agree": Aggregate("agree", SHALLOW, calibrated=False),
    "agree-all": Aggregate("agree"),
    "agree-trimmed": Aggregate("trimmed"),
    "mean-all": Aggregate("mean"),
    "max-all": Aggregate("max"),
}
_PRESETS = {"cheap": ["margin", "nss", "mahalanobis", "fs"]}
_PRESETS["full"] = [*_PRESETS["cheap"], "dss"]
_KINDS = [*_CLASSES, *_AGGREGATES, "fusion"]


@dataclass(frozen=True)
class Entry:
    """A member or a fusion, with its checked settings."""

    kind: str
    settings: dict[str, Any]
    fit_on: list[str] | None
    """The groups of the fitting suite that its head learns from; None is all."""

    @property
    def trained_by(self) -> str | None:
        """The stage that trains its network."""
        return _NETWORKS[self.kind][0] if self.kind in _NETWORKS else None

    @property
    def described(self) -> dict[str, Any]:
        """Its settings, for a stage's key."""
        return {"kind": self.kind, **self.settings, "fit_on": self.fit_on}

    @property
    def feature_settings(self) -> dict[str, Any]:
        """Those that its features depend on, which the head's do not."""
        return {
            k: v for k, v in self.described.items() if k not in ("head", "c", "gamma", "fit_on")
        }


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
    def stages(self) -> list[str]:
        """The training stages that the detectors need."""
        return list(dict.fromkeys(e.trained_by for e in self.entries.values() if e.trained_by))

    def assemble(self, networks: Mapping[str, nn.Module]) -> Jury:
        """Unfitted detectors around the networks that these stages made."""
        made: dict[str, Detector] = {}
        for name, entry in self.entries.items():
            settings, supplied = dict(entry.settings), dict[str, Any]()
            if entry.kind == "fusion":
                supplied["members"] = {member: made[member] for member in settings.pop("members")}
            elif entry.trained_by:
                network = networks[entry.trained_by]
                if isinstance(network, nn.ModuleDict):
                    network = network[entry.kind.removeprefix("shallow-")]
                supplied[_NETWORKS[entry.kind][1]] = network
            factory = _CLASSES.get(entry.kind, Fusion)
            made[name] = build(factory, settings, f"detectors.{name}", **supplied)
        return Jury(made, dict(self.aggregates))

    def _add(self, name: str) -> None:
        if name in self.entries or name in self.aggregates:
            return
        where, given = f"detectors.{name}", self._given.get(name, {})
        settings = {"kind": given} if isinstance(given, str) else dict(given)
        kind = str(settings.pop("kind", self._kind(name, settings))).lower()
        if kind not in _KINDS:
            raise InputError(f"In detectors: {unknown('detector', kind, _KINDS)}")
        if kind in _AGGREGATES:
            self.aggregates[name] = build(self._aggregate, settings, where, kind=kind)
            return
        fit_on = settings.pop("fit_on", None)
        if kind == "fusion":
            members = settings.pop("members", "full")
            settings = arguments(Fusion, settings, where, ("members",))
            settings["members"] = self._members(members, where)
        else:
            supplied = _NETWORKS[kind][1:] if kind in _NETWORKS else ()
            settings = arguments(_CLASSES[kind], settings, where, supplied)
        self.entries[name] = Entry(kind, settings, [fit_on] if isinstance(fit_on, str) else fit_on)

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
        if isinstance(members, str):
            if members not in _PRESETS:
                raise InputError(f"In {where}: {unknown('preset', members, _PRESETS)}")
            members = _PRESETS[members]
        require(isinstance(members, list) and members, f"{where}.members must list detectors.")
        for member in members:
            require(member not in self._removed, f"{where} needs '{member}', which is turned off.")
            given = self._given.get(member, {})
            kind = given if isinstance(given, str) else given.get("kind", member)
            require(
                kind not in (*_AGGREGATES, "fusion"),
                f"'{member}' combines detectors itself, and cannot be a member. Name its members.",
            )
            self._add(member)
        return list(members)
