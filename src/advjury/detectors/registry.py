"""The bundled detectors and aggregates by kind. Stored files name kinds from here, never code."""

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
from advjury.detectors.nss import NSS
from advjury.detectors.shallow import SHALLOW
from advjury.detectors.squeezing import FeatureSqueezing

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
    "custom": Custom,
    "fusion": Fusion,
    **SHALLOW,
}

AGGREGATES = {
    "agree": Aggregate("agree", tuple(SHALLOW), calibrated=False),
    "agree-all": Aggregate("agree"),
    "agree-trimmed": Aggregate("trimmed"),
    "mean-all": Aggregate("mean"),
    "max-all": Aggregate("max"),
}

# Members, with their settings where the experiment does not list them itself.
# Non-local means would double the cheap preset's cost.
_CHEAP = {"margin": {}, "nss": {}, "mahalanobis": {}, "fs": {"squeezers": ["depth", "median"]}}
PRESETS: dict[str, dict[str, dict]] = {"cheap": _CHEAP, "full": _CHEAP | {"dss": {}}}
