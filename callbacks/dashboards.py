"""Logging pictures and tables to whichever loggers a run has."""

import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from lightning.fabric.loggers import Logger
from lightning.pytorch import loggers as pytorch_loggers
from lightning.pytorch.loggers import TensorBoardLogger, WandbLogger
from PIL import Image
from torch import Tensor

from advjury.callbacks.csv_logger import CsvLogger
from advjury.reports.pictures import image_grid


class Prefixed(pytorch_loggers.Logger):
    """One stage's view of a logger that many share: every name starts with `prefix`."""

    def __init__(self, logger: Logger, prefix: str) -> None:
        super().__init__()
        self.logger, self.prefix = logger, prefix

    @property
    def name(self) -> str | None:
        return self.logger.name

    @property
    def version(self) -> int | str | None:
        return self.logger.version

    @property
    def experiment(self) -> Any:
        return getattr(self.logger, "experiment", None)

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        self.logger.log_metrics({self.prefix + k: v for k, v in metrics.items()}, step)

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        self.logger.log_hyperparams({self.prefix + k: v for k, v in params.items()})

    def save(self) -> None:
        self.logger.save()

    def finalize(self, status: str) -> None:
        self.logger.finalize(status)


def log_images(loggers: Iterable[Logger], name: str, rows: Tensor, step: int) -> None:
    """Log images [rows, columns, C, H, W] as one picture. Call this on rank zero only."""
    log_picture(loggers, name, image_grid(rows), step)


def log_picture(loggers: Iterable[Logger], name: str, picture: Image.Image, step: int) -> None:
    """Log a picture. Call this on rank zero only."""
    for logger, key in _named(loggers, name):
        if isinstance(logger, WandbLogger):
            logger.log_image(key, [picture], step=step)
        elif isinstance(logger, TensorBoardLogger):
            logger.experiment.add_image(key, np.asarray(picture), step, dataformats="HWC")
        elif isinstance(logger, CsvLogger):
            png = io.BytesIO()
            picture.save(png, "PNG")
            logger.log_file(f"{key}.png", png.getvalue())


def log_table(loggers: Iterable[Logger], name: str, rows: Sequence[dict[str, Any]]) -> None:
    """Log rows that share their keys. Call this on rank zero only."""
    columns, cells = list(rows[0]), [list(row.values()) for row in rows]
    for logger, key in _named(loggers, name):
        if isinstance(logger, WandbLogger):
            logger.log_table(key, columns=columns, data=cells)
        elif isinstance(logger, TensorBoardLogger):
            # An indented block, so that Markdown leaves users' names alone.
            lines = ("    " + "\t".join(map(str, line)) for line in (columns, *cells))
            logger.experiment.add_text(key, "\n".join(lines))


def _named(loggers: Iterable[Logger], name: str) -> Iterator[tuple[Logger, str]]:
    for logger in loggers:
        yield (
            (logger.logger, logger.prefix + name)
            if isinstance(logger, Prefixed)
            else (logger, name)
        )
