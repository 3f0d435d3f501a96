"""Data sets, their splits, and attacks made on the device batch by batch."""

from advjury.datamodules.attacked import AttackedDataModule
from advjury.datamodules.classifiers import SavedClassifier
from advjury.datamodules.images import ImageDataModule
from advjury.datamodules.splits import Data

__all__ = ["AttackedDataModule", "Data", "ImageDataModule", "SavedClassifier"]
