"""The evaluation stores these records of DSS's loops for the report."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

from torch import Tensor

from advjury.errors import DamagedFileError
from advjury.support.storage import read_tensors, write_tensors


class Drift(NamedTuple):
    """This holds a group's mean distance from the input after each loop, by space and kind of image."""

    suite: str
    group: str
    counts: dict[str, int]
    distances: dict[str, dict[str, list[float]]]


class Trace(NamedTuple):
    """A trace follows one image and an attacked version of it through the loops."""

    group: str
    attack: str
    states: Tensor
    """These uint8 images [2, 1 + loops, C, H, W] are the input and then each loop's result."""
    kept: Tensor
    """This mask [2, loops, C, H, W] is false where a loop disrupted the image."""


@dataclass
class Trajectories:
    """These are one DSS detector's drifts and traces. Distances are in the norm `norm`."""

    detector: str
    norm: str
    drifts: list[Drift]
    traces: list[Trace]

    def save(self, path: Path) -> None:
        """Write the trajectories as one safetensors file."""
        tensors: dict[str, Tensor] = {}
        for index, trace in enumerate(self.traces):
            tensors |= {f"{index}/states": trace.states, f"{index}/kept": trace.kept}
        names = [(trace.group, trace.attack) for trace in self.traces]
        write_tensors(path, tensors, vars(self) | {"traces": names})

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read the trajectories that `save` wrote."""
        tensors, about = read_tensors(path)
        try:
            drifts = [Drift(*fields) for fields in about["drifts"]]
            traces = [
                Trace(group, attack, tensors[f"{index}/states"], tensors[f"{index}/kept"])
                for index, (group, attack) in enumerate(about["traces"])
            ]
            return cls(about["detector"], about["norm"], drifts, traces)
        except (KeyError, TypeError):
            raise DamagedFileError(
                f"'{path}' holds no trajectories. Run the experiment again."
            ) from None
