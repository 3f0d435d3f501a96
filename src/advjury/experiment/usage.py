"""Which images of each split an experiment uses."""

from advjury.data.copies import Usage, usage
from advjury.experiment.config.read import Config
from advjury.experiment.stages.fit import MOST_NATURALS

_LEAST = 256  # for the checks, guides and patterns that take a split's first images


def images_in_use(config: Config) -> Usage:
    """Return at least as many of each split's first images as the stages will read."""
    trainings = [t for t in (config.classifier, *config.trainings.values()) if t.trains]
    counts = [("calibration", None if trainings else _LEAST), ("test", _LEAST)]
    counts += [("train", training.length.images) for training in trainings]
    counts += [(evaluation.split, evaluation.suite.images) for evaluation in config.suites]
    counts += [(evaluation.split, evaluation.binarization) for evaluation in config.suites]
    if config.detectors.names:
        fitted = config.fitting.images and config.fitting.images * len(config.fitting.groups)
        counts += [("fit", fitted), ("fit", _LEAST), ("calibration", fitted)]
        counts += [("calibration", MOST_NATURALS), ("test", config.guard.images)]
    references = {entry.spec.reference_split for entry in config.detectors.entries.values()}
    return usage([*counts, *((split, config.reference_images) for split in references if split)])
