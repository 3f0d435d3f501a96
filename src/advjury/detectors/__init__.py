"""Detectors of adversarial images, behind one interface."""

from advjury.detectors.base import Detector
from advjury.detectors.dss import DSS
from advjury.detectors.observation import Observation
from advjury.detectors.shallow import Shallow

__all__ = ["DSS", "Detector", "Observation", "Shallow"]
