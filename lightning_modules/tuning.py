"""What the modules that tune a copy of the classifier share."""

from pathlib import Path
from typing import Any, Self

from advjury.datamodules.cache import behaviours
from advjury.errors import require
from advjury.lightning_modules.base import Module
from advjury.networks import Classifier


class Tuning(Module):
    """Its network starts as the classifier's, which a checkpoint does not describe."""

    def inputs(self) -> dict[str, Any]:
        if not self._given:
            return {}
        own = behaviours(self.classifier, self._built_for[0]) if self._built_for else {}
        return {"classifier": self.classifier.fingerprint(), **own}

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls,
        checkpoint_path: str | Path,
        map_location: Any = None,
        classifier: Classifier | None = None,
        **changes: Any,
    ) -> Self:
        """As for the other modules, but `classifier` must lend its architecture."""
        name = cls.__name__.removesuffix("Module")
        require(
            classifier is not None, f"{name} needs `classifier=`, the one that it was tuned from."
        )
        return super().load_from_checkpoint(
            checkpoint_path, map_location, classifier=classifier, **changes
        )
