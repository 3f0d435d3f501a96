"""The bundled detectors by kind. Stored files name kinds from here, never code."""

from advjury import detectors
from advjury.attacks.losses import LOSSES
from advjury.detectors import Detector

SHALLOW = tuple(f"shallow-{loss}" for loss in LOSSES)

CLASSES: dict[str, type[Detector]] = {
    "dss": detectors.DSS,
    "nss": detectors.NSS,
    "fs": detectors.FeatureSqueezing,
    "kdbu": detectors.KDBU,
    "lid": detectors.LID,
    "mahalanobis": detectors.Mahalanobis,
    "jtla": detectors.JTLA,
    "libre": detectors.LiBRe,
    "eps": detectors.EPS,
    "margin": detectors.Margin,
    "custom": detectors.Custom,
    "fusion": detectors.Fusion,
    **dict.fromkeys(SHALLOW, detectors.Shallow),
}

NETWORK_ARGUMENTS = {"dss": "inpainter"} | dict.fromkeys(("libre", "eps", *SHALLOW), "network")
"""For the kinds that hold a trained network: the argument that takes it."""
