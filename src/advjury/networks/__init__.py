"""This package has networks in plain torch, and the wrapper that every classifier goes through."""

from advjury.networks.architectures import ARCHITECTURES, build_network
from advjury.networks.classifier import Classifier
from advjury.networks.diffusion_model import DiffusionModel
from advjury.networks.inpainter import Inpainter

__all__ = ["ARCHITECTURES", "Classifier", "DiffusionModel", "Inpainter", "build_network"]
