"""Gathering each image's outputs from all ranks, and writing them on rank zero."""

from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from advjury.attacks import Group
from advjury.attacks.adaptive import Adaptive
from advjury.evaluation.tables import FeatureTable
from advjury.reports.pictures import to_bytes
from advjury.support import ranks
from advjury.support.records import AttackedBatch
from advjury.support.sheets import csv_text
from advjury.support.storage import write_bytes

_EXAMPLES = 3


class RowCollector(Callback):
    """Keeps the per-image columns that `test_step` or `predict_step` returns."""

    def __init__(self) -> None:
        self.rows = ranks.GroupedRows()

    def on_test_batch_end(
        self, trainer: Trainer, module: Any, outputs: Any, batch: Any, batch_idx: int, *args: Any
    ) -> None:
        self.rows[getattr(batch, "group", "")].add(batch.ids, outputs)

    on_predict_batch_end = on_test_batch_end  # type: ignore[assignment]


class TableCollector(RowCollector):
    """Makes a `table` of what `EvaluationModule` found on one group."""

    table: FeatureTable

    def __init__(self, group: Group) -> None:
        super().__init__()
        self.group = group
        self._examples: Tensor | None = None

    def on_test_batch_start(
        self, trainer: Trainer, module: Any, batch: AttackedBatch, batch_idx: int, *args: Any
    ) -> None:
        if batch_idx == 0:
            versions = [batch.images[:_EXAMPLES, None], batch.variants[:_EXAMPLES]]
            self._examples = to_bytes(torch.cat(versions, 1))

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert self._examples is not None
        rows = self.rows.pop(self.group.name).join()
        names = [key for key in rows if key.startswith("values/")]
        values = {name.removeprefix("values/"): rows.pop(name) for name in names}
        self.table = FeatureTable(
            self.group.name,
            self.group.budget,
            describe_arms(self.group),
            examples=self._examples,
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
        lines = []
        for group, rows in self.rows.join().items():
            columns = {name: column.tolist() for name, column in rows.items()}
            for row, image in enumerate(columns.pop("ids")):
                values = {name: column[row] for name, column in columns.items()}
                if not any(isinstance(value, list) for value in values.values()):
                    lines.append({"id": image} | values)
                    continue
                for version, attack in enumerate(arms[group]):
                    own = {name: value[version] for name, value in values.items()}
                    lines.append({"id": image, "cell": group, "attack": attack} | own)
        ranks.on_root(lambda: write_bytes(self.path, csv_text(lines).encode()))


def describe_arms(group: Group) -> list[dict[str, Any]]:
    """A group's attacks as tables record them."""
    arms = []
    for name, arm in group.arms.items():
        arms.append({"name": name, "attack": arm.family, "norm": arm.ball[0], "eps": arm.ball[1]})
        if isinstance(arm, Adaptive):
            own = arm.describe()
            arms[-1] |= {"against": arm.against, "steps": own.get("steps", own.get("queries"))}
    return arms
