"""One `metrics.csv` for a stage, however often it is resumed."""

import csv
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import rank_zero_only

from advjury.support.sheets import csv_text
from advjury.support.storage import safe_name, write_bytes


class CsvLogger(Logger):
    """Lightning's CSVLogger starts a new file on each resume, and rewrites it in place."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder = folder
        self._rows: list[dict[str, Any]] | None = None
        self._saved_at = time.monotonic()

    @property
    def name(self) -> str:
        return ""

    @property
    def version(self) -> str:
        return ""

    @property
    def save_dir(self) -> str:
        return str(self.folder)

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """Log nothing, since the settings are in `stage.json`."""

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        if self._rows is None:
            self._rows = self._earlier_rows(step or 0)
        self._rows.append({"step": step or 0} | {k: float(v) for k, v in metrics.items()})

    def log_file(self, name: str, content: bytes) -> None:
        """Keep the latest file of this name."""
        write_bytes(self.folder.joinpath(*map(safe_name, name.split("/"))), content)

    def save(self) -> None:
        if time.monotonic() - self._saved_at > 5:  # Lightning asks after every row
            self.flush()

    def finalize(self, status: str) -> None:
        self.flush()

    def flush(self) -> None:
        """Write the file now."""
        if self._rows:
            write_bytes(self.folder / "metrics.csv", csv_text(self._rows).encode())
        self._saved_at = time.monotonic()

    def _earlier_rows(self, step: int) -> list[dict[str, Any]]:
        """Return what was logged before the checkpoint. Later steps are about to be repeated."""
        try:
            with (self.folder / "metrics.csv").open(newline="", encoding="utf-8") as file:
                rows = [row for row in csv.DictReader(file) if int(row["step"]) < step]
            return [
                {k: (int if k == "step" else float)(v) for k, v in r.items() if v} for r in rows
            ]
        except (OSError, ValueError, KeyError, TypeError, csv.Error):
            return []
