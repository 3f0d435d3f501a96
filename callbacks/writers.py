"""Gathering each image's outputs from all ranks, and writing them on rank zero."""

import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from advjury.attacks import Group
from advjury.attacks.adaptive import Adaptive
from advjury.distributed import ranks
from advjury.distributed.signals import Interrupted
from advjury.errors import DamagedFileError
from advjury.reports.pictures import to_bytes
from advjury.support.image_ids import Numbering
from advjury.support.sheets import csv_text
from advjury.support.storage import read_tensors, write_bytes, write_tensors
from advjury.tables import FeatureTable

_EXAMPLES = 3
_PARTS = "rows-*.safetensors"


class RowCollector(Callback):
    """Keeps the per-image columns that `test_step` or `predict_step` returns."""

    def __init__(self) -> None:
        self.rows, self._numbered = ranks.GroupedRows(), Numbering()

    def on_test_batch_end(
        self, trainer: Trainer, module: Any, outputs: Any, batch: Any, batch_idx: int, *args: Any
    ) -> None:
        ids = self._numbered(trainer, batch, *args).ids
        self.rows[getattr(batch, "group", "")].add(ids, outputs)

    on_predict_batch_end = on_test_batch_end  # type: ignore[assignment]


class TableCollector(RowCollector):
    """Makes a `table` of one group from what `EvaluationModule` finds, and from earlier tries.

    Each rank keeps its new rows in `folder` every so many `seconds`, and when it is stopped.
    """

    table: FeatureTable

    def __init__(self, group: Group, first_id: int, folder: Path, seconds: float) -> None:
        super().__init__()
        self.group, self.first_id, self.folder, self.seconds = group, first_id, folder, seconds
        self._examples: dict[str, Tensor] = {}
        self._unsaved: list[dict[str, Tensor]] = []
        self._saved_at = time.monotonic()

    def resume(self) -> list[int]:
        """Take in the rows that were kept, and return their ids. Every rank must call this."""

        def read() -> list[int]:
            ids = []
            for path in self.folder.glob(_PARTS):
                with suppress(DamagedFileError):  # those images are done again
                    rows = read_tensors(path)[0]
                    if "examples" in rows:
                        self._examples["examples"] = rows.pop("examples")
                    self.rows[self.group.name].add(rows["ids"], rows)
                    ids += rows["ids"].tolist()
            return ids

        return ranks.on_root(read)

    def on_test_batch_end(
        self, trainer: Trainer, module: Any, outputs: Any, batch: Any, batch_idx: int, *args: Any
    ) -> None:
        super().on_test_batch_end(trainer, module, outputs, batch, batch_idx)
        self._unsaved.append(
            {name: column.cpu() for name, column in (outputs | {"ids": batch.ids}).items()}
        )
        if self._unsaved[-1]["ids"][0] == self.first_id:
            versions = [batch.images[:_EXAMPLES, None], batch.variants[:_EXAMPLES]]
            self._examples["examples"] = to_bytes(torch.cat(versions, 1))
        if time.monotonic() - self._saved_at >= self.seconds:
            self._keep()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: Any) -> None:
        if isinstance(exception, Interrupted):
            self._keep()

    def _keep(self) -> None:
        if parts := self._unsaved:
            rows = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
            name = _PARTS.replace("*", f"{int(rows['ids'][0])}-{ranks.rank()}")
            write_tensors(self.folder / name, rows | self._examples, {})
        self._unsaved, self._saved_at = [], time.monotonic()

    def save(self, path: Path) -> None:
        """Write the table, and then remove the kept rows. Rank zero only."""
        self.table.save(path)
        for part in self.folder.glob(_PARTS):
            part.unlink()

    def finish(self) -> None:
        """Make the table. Every rank must call this."""
        rows = self.rows[self.group.name].join()
        names = [key for key in rows if key.startswith("values/")]
        values = {name.removeprefix("values/"): rows.pop(name) for name in names}
        self.table = FeatureTable(
            self.group.name,
            self.group.budget,
            describe_arms(self.group),
            examples=self._examples.get("examples", torch.empty(0)),  # only rank zero needs them
            values=values,
            **rows,
        )


class PredictionWriter(RowCollector):
    """Writes a CSV row for each image or, on attacked data, for each version of each image."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path = path

    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        suite = getattr(getattr(trainer, "datamodule", None), "suite", None)
        arms = {group.name: ["clean", *group.arms] for group in suite.groups} if suite else {}
        if attacker := getattr(pl_module, "_attacker", None):  # it puts all groups side by side
            arms[""] = [
                "clean",
                *(f"{g.name}/{arm}" for g in attacker.suite.groups for arm in g.arms),
            ]
        lines = []
        for group, rows in self.rows.join().items():
            columns = {name: column.tolist() for name, column in rows.items()}
            for row, image in enumerate(columns.pop("ids")):
                values = {name: column[row] for name, column in columns.items()}
                if not any(isinstance(value, list) for value in values.values()):
                    lines.append({"id": image} | values)
                    continue
                for version, attack in enumerate(arms[group]):
                    cells = {name: value[version] for name, value in values.items()}
                    lines.append({"id": image, "cell": group, "attack": attack} | cells)
        ranks.on_root(lambda: write_bytes(self.path, csv_text(lines).encode()))


def describe_arms(group: Group) -> list[dict[str, Any]]:
    """Return a group's attacks as tables record them."""
    arms = []
    for name, arm in group.arms.items():
        arms.append({"name": name, "attack": arm.family, "norm": arm.ball[0], "eps": arm.ball[1]})
        options = ("target", "restarts", "eot", "surrogate")
        arms[-1] |= {key: arm.describe()[key] for key in options if key in arm.options}
        if group.quantize:
            arms[-1]["quantize"] = True
        if isinstance(arm, Adaptive):
            settings = arm.describe()
            arms[-1] |= {
                "against": arm.against,
                "steps": settings.get("steps", settings.get("queries")),
            }
            if "further_steps" in settings:
                arms[-1]["steps"] += settings["further_steps"]
    return arms
