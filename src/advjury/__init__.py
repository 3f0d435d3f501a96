"""Train, combine and evaluate detectors of adversarial images."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from advjury.detectors.aggregation import agree, agree_log_odds, agree_weights
    from advjury.evaluation.accuracy import robust_accuracy
    from advjury.evaluation.metrics import mead
    from advjury.exchange.attack import attack
    from advjury.exchange.evaluate import evaluate
    from advjury.experiment.api import run
    from advjury.guard import Guard
    from advjury.networks import Classifier

__all__ = [
    "Classifier",
    "Guard",
    "agree",
    "agree_log_odds",
    "agree_weights",
    "attack",
    "evaluate",
    "mead",
    "robust_accuracy",
    "run",
]

# Resolved on first use, so that `advjury --help` does not wait for torch.
_HOMES = {
    "Classifier": "advjury.networks",
    "Guard": "advjury.guard",
    "run": "advjury.experiment.api",
    "attack": "advjury.exchange.attack",
    "evaluate": "advjury.exchange.evaluate",
    "agree": "advjury.detectors.aggregation",
    "agree_log_odds": "advjury.detectors.aggregation",
    "agree_weights": "advjury.detectors.aggregation",
    "robust_accuracy": "advjury.evaluation.accuracy",
    "mead": "advjury.evaluation.metrics",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    if name in ("attacks", "detectors"):
        return import_module(f"advjury.{name}")
    if name == "__version__":
        return import_module("importlib.metadata").version("advjury")
    raise AttributeError(f"module 'advjury' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
