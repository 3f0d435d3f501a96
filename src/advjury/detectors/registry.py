"""The registry lists the bundled detectors and aggregates. Stored files name its kinds, never code."""

from advjury.detectors.base import Detector
from advjury.detectors.custom import Custom
from advjury.detectors.dss import DSS
from advjury.detectors.eps import EPS
from advjury.detectors.fusion import Fusion
from advjury.detectors.jtla import JTLA
from advjury.detectors.jury import Aggregate
from advjury.detectors.kdbu import KDBU
from advjury.detectors.libre import LiBRe
from advjury.detectors.lid import LID
from advjury.detectors.mahalanobis import Mahalanobis
from advjury.detectors.margin import Margin
from advjury.detectors.mottle import Mottle
from advjury.detectors.novelty import Novelty
from advjury.detectors.nss import NSS
from advjury.detectors.opinion import Opinion
from advjury.detectors.shallow import SHALLOW
from advjury.detectors.squeezing import FeatureSqueezing
from advjury.detectors.witness import Witness

CLASSES: dict[str, type[Detector]] = {
    "dss": DSS,
    "nss": NSS,
    "fs": FeatureSqueezing,
    "kdbu": KDBU,
    "lid": LID,
    "mahalanobis": Mahalanobis,
    "jtla": JTLA,
    "libre": LiBRe,
    "eps": EPS,
    "margin": Margin,
    "mottle": Mottle,
    "custom": Custom,
    "fusion": Fusion,
    "witness": Witness,
    "opinion": Opinion,
    "novelty": Novelty,
    **SHALLOW,
}

AGGREGATES = {
    "agree": Aggregate("agree", tuple(SHALLOW), calibrated=False),
    "agree-all": Aggregate("agree"),
    "agree-trimmed": Aggregate("trimmed"),
    "mean-all": Aggregate("mean"),
    "max-all": Aggregate("max"),
    "veto": Aggregate("veto", ("witness", "fusion", "novelty")),
}

# Members, with their settings where the experiment does not list them itself.
# Non-local means would double the cheap preset's cost.
_CHEAP = {"margin": {}, "nss": {}, "mahalanobis": {}, "fs": {"squeezers": ["depth", "median"]}}
_ONE_PASS: dict[str, dict] = {"margin": {}, "nss": {}, "mahalanobis": {}, "witness": {}}
PRESETS: dict[str, dict[str, dict]] = {
    "cheap": _CHEAP,
    "full": _CHEAP | {"dss": {}},
    "witnessed": _ONE_PASS,
    "attack-free": {"witness": {}, "novelty": {}},
}
FEW_PHOTOS: dict[str, dict] = {
    "opinion": {},
    "fs": {"squeezers": ["zoom"]},
    "novelty": {"members": ["margin", "nss", "mahalanobis", "fs"]},
    "mottle": {},
}
"""This stands in for the preset `attack-free` where there are too few photos to tune a witness."""
VETO_MEMBERS: dict[str, dict] = {"fusion": {"members": "witnessed"}}
"""A veto's members get these settings where the experiment does not list them."""
VETO_SHARES = {"witness": 2.0, "novelty": 0.5, "mottle": 0.25}
"""Any other kind has a share of 1. The witness holds against an attacker who knows the guard."""
