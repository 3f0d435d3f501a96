"""From a kind and its settings to a detector. Runs and guards, bundled and own, all go this way."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from torch import nn

from advjury.detectors.base import Detector
from advjury.detectors.description import TrainedNetwork
from advjury.detectors.registry import CLASSES
from advjury.errors import require
from advjury.networks.loading.models import own_network
from advjury.support.identity import identify
from advjury.support.settings import arguments, build

OWN = "own"


def is_detector_class(thing: Any) -> bool:
    """Whether `thing` is a subclass of `Detector`."""
    return isinstance(thing, type) and issubclass(thing, Detector)


@dataclass(frozen=True)
class Spec:
    """A kind of the registry with its settings, or the kind `own`.

    That one's `detector` is a ready object, or a class with its `init_args`.
    """

    kind: str
    settings: dict[str, Any]

    @property
    def cls(self) -> type[Detector]:
        """The class that describes it. A ready object needs no description."""
        if self.kind != OWN:
            return CLASSES[self.kind]
        return self.settings["detector"] if "init_args" in self.settings else Detector

    @property
    def arguments(self) -> dict[str, Any]:
        """The settings of `cls`."""
        return dict(self.settings.get("init_args") or {} if self.kind == OWN else self.settings)

    @property
    def trained_network(self) -> TrainedNetwork | None:
        """The network that has to be trained for it, unless it brings one."""
        return None if "network" in self.arguments else self.cls.trained_network

    @property
    def reference_split(self) -> str | None:
        return (self.settings["detector"] if self.kind == OWN else self.cls).reference_split

    @property
    def uses_own_code(self) -> bool:
        return self.kind == OWN or self.cls.wraps_code or "network" in self.settings

    @property
    def own_code(self) -> Any:
        """What `with_code` takes."""
        return self.settings.get("detector", self.settings.get("network"))

    def checked(self, where: str) -> Self:
        """With every setting converted, and with the defaults. A fusion's members are left out."""
        given, needs = self.arguments, self.cls.trained_network
        network = given.pop("network", None) if needs and needs.pretrained else None
        supplied = (*([needs.argument] if needs else []), *["members"] * self.cls.takes_members)
        settings = arguments(self.cls, given, where, supplied)
        settings |= {} if network is None else {"network": network}
        return self._with(settings)

    def without_head(self) -> dict[str, Any]:
        """The settings that decide its features."""
        return self._with(
            {k: v for k, v in self.arguments.items() if k not in self.cls.head_settings}
        ).settings

    def with_code(self, code: Any) -> Self:
        """A stored spec, with the caller's `code` in place of the name that is never acted on."""
        if self.kind != OWN:
            return replace(self, settings=self.cls.with_code(self.settings, code))
        if is_detector_class(code) and "init_args" in self.settings:
            return replace(self, settings=self.settings | {"detector": code})
        ready = code if isinstance(code, Detector) else code()
        require(isinstance(ready, Detector), f"{code} is no advjury Detector. Pass the right one.")
        return replace(self, settings={"detector": ready})

    def make(self, where: str, made: Mapping[str, Detector], network: nn.Module | None) -> Detector:
        """The unfitted detector, from those `made` before it and from its `trained_network`."""
        if self.cls is Detector:
            return copy.deepcopy(self.settings["detector"])
        settings, supplied = self.arguments, dict[str, Any]()
        if self.cls.takes_members:
            supplied["members"] = {name: made[name] for name in settings.pop("members")}
        if needs := self.cls.trained_network:
            supplied[needs.argument] = _own(settings.pop("network")) if network is None else network
        return build(self.cls, settings, where, **supplied)

    def code(self, detector: Any) -> list[str]:
        """A hash of the outside code that its features depend on, if there is any."""
        if not self.uses_own_code:
            return []
        if self.cls.wraps_code:
            return [detector.fingerprint()]
        return [identify(self.cls if "init_args" in self.settings else detector)]

    def _with(self, arguments: dict[str, Any]) -> Self:
        if self.kind != OWN:
            return replace(self, settings=arguments)
        made = self.cls is Detector
        return self if made else replace(self, settings=self.settings | {"init_args": arguments})


def _own(network: Any) -> nn.Module:
    if isinstance(network, str):
        return own_network(network)
    return copy.deepcopy(network) if isinstance(network, nn.Module) else network()
