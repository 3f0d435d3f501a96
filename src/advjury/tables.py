"""These tables store detectors' features and scores, one table for each attack group."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from torch import Tensor

from advjury.errors import DamagedFileError
from advjury.support.budget_text import in_levels
from advjury.support.storage import read_tensors, write_tensors

Arm = dict[str, Any]

FOLDS = 5
"""Images that take turns have this many folds: by row under DSS's protocol, and otherwise by id."""


@dataclass
class FeatureTable:
    """A table holds N source images under one group's A attacks, with M noisy copies each (0 or 1).

    The versions of an image are always in the order clean, attacked, noisy.
    """

    group: str
    budget: str
    arms: list[Arm]
    """Each attack has a `name`, `attack`, `norm` and `eps`, and an adaptive one `against` and `steps`.
    `target`, `restarts`, `eot`, `surrogate` and `quantize` are there if they are in use."""
    ids: Tensor
    """Each source image has an id [N], its place in the data set."""
    correct: Tensor
    """This mask [N] is true where the clean image is classified correctly."""
    fooled: Tensor
    """This mask [N, A] is true where the attack fooled the classifier."""
    stalled: Tensor
    """This mask [N, A] is true where the attack met a zero or non-finite gradient."""
    harmless: Tensor
    """This mask [N, M] is true where the noise left the prediction as it was."""
    examples: Tensor
    """The first few images and their attacked versions are kept as uint8 [E, 1 + A, C, H, W]."""
    values: dict[str, Tensor]
    """Each detector's name maps to its features [N, 1 + A + M, F]."""

    def __len__(self) -> int:
        return len(self.ids)

    def versions(self, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Split `values` into the clean [N, 1, ...], attacked [N, A, ...] and noisy images'."""
        sizes = [1, self.fooled.shape[1], self.harmless.shape[1]]
        clean, attacked, noisy = values.split(sizes, 1)
        return clean, attacked, noisy

    def rows(self, keep: Tensor) -> Self:
        """Return the table of the images where `keep` [N] is true."""
        columns = ("ids", "correct", "fooled", "stalled", "harmless")
        return dataclasses.replace(
            self,
            values={name: value[keep] for name, value in self.values.items()},
            **{name: getattr(self, name)[keep] for name in columns},
        )

    def without_noise(self) -> Self:
        """Return the table of the clean and the attacked images alone."""
        values = {name: value[:, : 1 + self.fooled.shape[1]] for name, value in self.values.items()}
        return dataclasses.replace(self, values=values, harmless=self.harmless[:, :0])

    def as_natural(self) -> Self:
        """Return the table with its attacks, which were harmless changes, as its noisy copies."""
        empty, harmless = self.fooled[:, :0], self.fooled.new_ones(self.fooled.shape)
        return dataclasses.replace(self, arms=[], fooled=empty, stalled=empty, harmless=harmless)

    def save(self, path: Path) -> None:
        """Write the table as one safetensors file."""
        tensors = {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
        about = {name: value for name, value in vars(self).items() if name not in tensors}
        about["values"] = list(self.values)
        tensors |= {f"values/{name}": value for name, value in self.values.items()}
        write_tensors(path, tensors, about)

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Read a table that `save` wrote."""
        tensors, about = read_tensors(Path(path))
        try:
            about["values"] = {name: tensors.pop(f"values/{name}") for name in about["values"]}
            about.update(tensors)
            return cls(**about)
        except (KeyError, TypeError):
            raise DamagedFileError(
                f"'{path}' is not a {cls.__name__} file. Check the path."
            ) from None


@dataclass
class ScoreTable(FeatureTable):
    """This is a `FeatureTable` whose `values` are float64 scores [N, 1 + A + M].

    Metrics and reports read nothing else.
    """

    suite: str
    protocol: str
    keep_misclassified: bool
    detectors: dict[str, dict[str, Any]]
    """Each detector has `fitted_on`, as text; `fitted_here`, true if it learnt from some of this
    group's attacks; and the `threshold` that a guard with it has or, under DSS's protocol, the
    `false_alarm_rate`. A member has a `calibration`, the slope and intercept from score to log-odds,
    and an aggregate or fusion has `members`. Format 1 has only adaptive suites' thresholds.
    """
    dropped: int | None = None
    """This many misclassified images have no row. Format 1 does not say."""

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Read a table, with its budgets as people say them. Migrate one with `fitted_on` alone."""
        table = super().load(path)
        table.budget = in_levels(table.budget)
        for about in table.detectors.values():
            about["fitted_on"] = in_levels(about["fitted_on"])
            if "fitted_here" not in about:
                about["fitted_here"] = about["fitted_on"].startswith(("this attack", "part of"))
        return table

    @property
    def counted(self) -> Tensor:
        """Return the mask [N] of the images that count in the metrics."""
        return self.correct | self.keep_misclassified
