"""This package has the detectors of adversarial images, behind one interface."""

from advjury.detectors.base import Detector, TrainedNetwork
from advjury.detectors.custom import Custom
from advjury.detectors.dss import DSS
from advjury.detectors.eps import EPS
from advjury.detectors.fusion import Fusion
from advjury.detectors.jtla import JTLA
from advjury.detectors.kdbu import KDBU
from advjury.detectors.libre import LiBRe
from advjury.detectors.lid import LID
from advjury.detectors.mahalanobis import Mahalanobis
from advjury.detectors.margin import Margin
from advjury.detectors.mottle import Mottle
from advjury.detectors.novelty import Novelty
from advjury.detectors.nss import NSS
from advjury.detectors.observation import Observation
from advjury.detectors.opinion import Opinion
from advjury.detectors.shallow import Shallow
from advjury.detectors.squeezing import FeatureSqueezing
from advjury.detectors.witness import Witness

__all__ = [
    "DSS",
    "EPS",
    "JTLA",
    "KDBU",
    "LID",
    "NSS",
    "Custom",
    "Detector",
    "FeatureSqueezing",
    "Fusion",
    "LiBRe",
    "Mahalanobis",
    "Margin",
    "Mottle",
    "Novelty",
    "Observation",
    "Opinion",
    "Shallow",
    "TrainedNetwork",
    "Witness",
]
