"""Loading second models: a named witness, and the surrogates that transfer attacks are made on."""

from dataclasses import replace
from typing import Any

from advjury.attacks import Attack, FromFile, Suite
from advjury.data.checks import check_accuracy
from advjury.data.folders import FolderStore
from advjury.data.load_data import Splits
from advjury.data.load_model import LoadedModel, ModelConfig, load_model, model_settings
from advjury.data.sources import Sources
from advjury.errors import InputError, require
from advjury.networks import Classifier
from advjury.support.settings import build


def load_second_model(config: ModelConfig, splits: Splits, where: str) -> LoadedModel:
    """Load a model that takes the images as the classifier does, and check its accuracy."""
    try:
        sources = Sources.of(splits["calibration"][:4].floats, splits.sources.data_dir)
        model = load_model(config, sources)
        check_accuracy(config, model.classifier, splits)
    except InputError as error:
        raise error.within(where) from None
    return model


def with_surrogates(suite: Suite, splits: Splits) -> Suite:
    """Return `suite` with a classifier for each surrogate that is given as a name or as settings.

    Its `file` attacks learn the names of the data's files, and how those are read.
    """
    loaded: dict[str, Classifier] = {}

    def ready(arm: Attack) -> Attack:
        if isinstance(arm, FromFile) and not arm.knows_sources:
            store = splits.sources.unseen
            files = store.files if isinstance(store, FolderStore) else []
            arm = arm.for_sources(splits.preprocessing, files)
        given = arm.surrogate
        if given is None or isinstance(given, Classifier):
            return arm
        if repr(given) not in loaded:
            loaded[repr(given)] = _load(given, splits)
        return replace(arm, surrogate=loaded[repr(given)])

    return suite.with_arms(ready)


def _load(given: Any, splits: Splits) -> Classifier:
    settings = model_settings(given) if isinstance(given, str) else given
    model = load_second_model(build(ModelConfig, settings, "surrogate"), splits, "surrogate")
    require(
        model.spec.classes >= splits.classes,
        f"The surrogate has {model.spec.classes} classes, and the classifier {splits.classes}. Set "
        "`surrogate` to a model with the classifier's classes.",
    )
    return model.classifier
