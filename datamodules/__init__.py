"""Lightning's view of a data set: its batches, and attacks made on the device batch by batch."""

from advjury.data.load_data import Data
from advjury.datamodules.attacked import AttackedDataModule
from advjury.datamodules.images import ImageDataModule

__all__ = ["AttackedDataModule", "Data", "ImageDataModule"]
