"""Loading the surrogate models that a suite's arms are made on."""

from dataclasses import replace
from typing import Any

from advjury.attacks import Attack, Suite
from advjury.datamodules.classifiers import SavedClassifier
from advjury.datamodules.splits import Data
from advjury.errors import InputError, require
from advjury.networks import Classifier
from advjury.support.settings import build


def with_surrogates(suite: Suite, data: Data) -> Suite:
    """`suite`, with a classifier for each surrogate that is given as a name or as settings."""
    loaded: dict[str, Classifier] = {}

    def ready(arm: Attack) -> Attack:
        given = arm.option("surrogate")
        if given is None or isinstance(given, Classifier):
            return arm
        if repr(given) not in loaded:
            loaded[repr(given)] = _load(given, data)
        return replace(arm, surrogate=loaded[repr(given)])

    groups = (
        replace(g, arms={name: ready(arm) for name, arm in g.arms.items()}) for g in suite.groups
    )
    return replace(suite, groups=tuple(groups))


def _load(given: Any, data: Data) -> Classifier:
    settings = {"architecture": given} if isinstance(given, str) else given
    saved = build(SavedClassifier, settings, "surrogate")
    try:
        classifier, spec = saved.load_beside(data)
        require(
            spec.classes >= data.classes,
            f"It has {spec.classes} classes, and the classifier {data.classes}. Name one with the same.",
        )
    except InputError as error:
        raise error.within("surrogate") from None
    return classifier
