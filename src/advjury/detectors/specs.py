"""A spec turns a kind and its settings into a detector, bundled or a user's, for runs and guards."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from torch import nn

from advjury.detectors.base import Detector, TrainedNetwork
from advjury.detectors.registry import CLASSES
from advjury.errors import require
from advjury.networks.loading.models import user_network
from advjury.support.code_hash import identify
from advjury.support.settings import arguments, build

OWN = "own"


def is_detector_class(thing: Any) -> bool:
    """Return whether `thing` is a subclass of `Detector`."""
    return isinstance(thing, type) and issubclass(thing, Detector)


@dataclass(frozen=True)
class Spec:
    """A spec is a kind of the registry with its settings, or the kind `own` for a user's detector.

    For that kind, `detector` is a ready object, or a class with its `init_args`.
    """

    kind: str
    settings: dict[str, Any]

    @property
    def cls(self) -> type[Detector]:
        """Return the class that describes the detector. A ready object needs no description."""
        if self.kind != OWN:
            return CLASSES[self.kind]
        return self.settings["detector"] if "init_args" in self.settings else Detector

    @property
    def arguments(self) -> dict[str, Any]:
        """Return the settings of `cls`."""
        return dict(self.settings.get("init_args") or {} if self.kind == OWN else self.settings)

    @property
    def trained_network(self) -> TrainedNetwork | None:
        """Return the network that has to be trained for the detector, unless it brings one."""
        return None if "network" in self.arguments else self.cls.trained_network

    @property
    def reference_split(self) -> str | None:
        return (self.settings["detector"] if self.kind == OWN else self.cls).reference_split

    @property
    def uses_user_code(self) -> bool:
        return self.kind == OWN or self.cls.wraps_code or "network" in self.settings

    @property
    def user_code(self) -> Any:
        """Return the user's class, object or import path, as `with_code` takes it."""
        return self.settings.get("detector", self.settings.get("network"))

    def checked(self, where: str) -> Self:
        """Return the spec with converted settings and their defaults, without a fusion's members."""
        given_settings, trained = self.arguments, self.cls.trained_network
        network = given_settings.pop("network", None) if trained and trained.pretrained else None
        supplied = (*([trained.argument] if trained else []), *["members"] * self.cls.takes_members)
        settings = arguments(self.cls, given_settings, where, supplied)
        added = self.cls.added_settings
        settings = {k: v for k, v in settings.items() if v is not None or k not in added}
        settings |= {} if network is None else {"network": network}
        return self._with(settings)

    def without_head(self) -> dict[str, Any]:
        """Return the settings that decide the detector's features."""
        return self._with(
            {k: v for k, v in self.arguments.items() if k not in self.cls.head_settings}
        ).settings

    def with_code(self, code: Any) -> Self:
        """Return a stored spec, with the caller's `code` in place of a name that is never imported."""
        if self.kind != OWN:
            return replace(self, settings=self.cls.with_code(self.settings, code))
        if is_detector_class(code) and "init_args" in self.settings:
            return replace(self, settings=self.settings | {"detector": code})
        ready = code if isinstance(code, Detector) else code()
        require(
            isinstance(ready, Detector),
            f"{code} is not an advjury Detector. Pass the detector that the guard was made with.",
        )
        return replace(self, settings={"detector": ready})

    def make(self, where: str, made: Mapping[str, Detector], network: nn.Module | None) -> Detector:
        """Return the unfitted detector, from those `made` before it and its trained `network`."""
        if self.cls is Detector:
            return copy.deepcopy(self.settings["detector"])
        settings, supplied = self.arguments, dict[str, Any]()
        if self.cls.takes_members:
            supplied["members"] = {name: made[name] for name in settings.pop("members")}
        if trained := self.cls.trained_network:
            network = _brought_network(settings.pop("network")) if network is None else network
            supplied[trained.argument] = network
        return build(self.cls, settings, where, **supplied)

    def code(self, detector: Any) -> list[str]:
        """Return a hash of the user's code that the features depend on, if there is any."""
        if not self.uses_user_code:
            return []
        if self.cls.wraps_code:
            return [detector.fingerprint()]
        return [identify(self.cls if "init_args" in self.settings else detector)]

    def _with(self, arguments: dict[str, Any]) -> Self:
        if self.kind != OWN:
            return replace(self, settings=arguments)
        if self.cls is Detector:  # a ready object
            return self
        return replace(self, settings=self.settings | {"init_args": arguments})


def _brought_network(network: Any) -> nn.Module:
    if isinstance(network, str):
        return user_network(network)
    return copy.deepcopy(network) if isinstance(network, nn.Module) else network()
