"""The LightningModules. Each works alone, with a datamodule from `advjury.datamodules`."""

from advjury.lightning_modules.base import Module
from advjury.lightning_modules.classifier import ClassifierModule
from advjury.lightning_modules.dss import DSSModule
from advjury.lightning_modules.eps import EPSModule
from advjury.lightning_modules.inpainter import InpainterModule
from advjury.lightning_modules.libre import LiBReModule
from advjury.lightning_modules.shallow import ShallowModule
from advjury.lightning_modules.witness import WitnessModule

__all__ = [
    "ClassifierModule",
    "DSSModule",
    "EPSModule",
    "InpainterModule",
    "LiBReModule",
    "Module",
    "ShallowModule",
    "WitnessModule",
]
