"""Features that a run has stored, as the batches of a Trainer."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from lightning.pytorch import LightningDataModule
from torch.utils.data import DataLoader

from advjury.tables import FeatureTable


class TableDataModule(LightningDataModule):
    """Yields each `FeatureTable` whole, so that nothing is attacked or extracted again."""

    def __init__(self, tables: Sequence[FeatureTable]) -> None:
        super().__init__()
        # Rows are gathered in the order of their groups' names, and a table may be listed twice.
        self.tables = [replace(t, group=f"{n:04} {t.group}") for n, t in enumerate(tables)]

    def train_dataloader(self) -> Any:
        return DataLoader(self.tables, batch_size=None)  # type: ignore[arg-type]

    val_dataloader = train_dataloader
