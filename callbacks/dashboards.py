"""Logging pictures and tables to whichever loggers a run has."""

import io
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from lightning.fabric.loggers import Logger
from lightning.pytorch.loggers import TensorBoardLogger, WandbLogger
from PIL import Image
from torch import Tensor

from advjury.callbacks.csv_logger import CsvLogger
from advjury.reports.pictures import image_grid


def log_images(loggers: Iterable[Logger], name: str, rows: Tensor, step: int) -> None:
    """Log images [rows, columns, C, H, W] as one picture. Call this on rank zero only."""
    log_picture(loggers, name, image_grid(rows), step)


def log_picture(loggers: Iterable[Logger], name: str, picture: Image.Image, step: int) -> None:
    """Log a picture. Call this on rank zero only."""
    for logger in loggers:
        if isinstance(logger, WandbLogger):
            logger.log_image(name, [picture], step=step)
        elif isinstance(logger, TensorBoardLogger):
            logger.experiment.add_image(name, np.asarray(picture), step, dataformats="HWC")
        elif isinstance(logger, CsvLogger):
            png = io.BytesIO()
            picture.save(png, "PNG")
            logger.log_file(f"{name}.png", png.getvalue())


def log_table(loggers: Iterable[Logger], name: str, rows: Sequence[dict[str, Any]]) -> None:
    """Log rows that share their keys. Call this on rank zero only."""
    columns, cells = list(rows[0]), [list(row.values()) for row in rows]
    for logger in loggers:
        if isinstance(logger, WandbLogger):
            logger.log_table(name, columns=columns, data=cells)
        elif isinstance(logger, TensorBoardLogger):
            # An indented block, so that Markdown leaves users' names alone.
            lines = ("    " + "\t".join(map(str, line)) for line in (columns, *cells))
            logger.experiment.add_text(name, "\n".join(lines))
