"""Loading an experiment's classifier and images, and suiting its settings to them."""

from dataclasses import replace

from torch import nn

from advjury.data.checks import check_accuracy
from advjury.data.load_data import SplitNeeds, Splits, load_data
from advjury.data.load_model import LoadedModel, load_model
from advjury.data.surrogates import load_second_model, with_surrogates
from advjury.errors import Problems
from advjury.evaluation.metrics import conformal_rank
from advjury.experiment.config.read import Config
from advjury.experiment.config.suites import by_size, read_evaluations, read_fitting
from advjury.experiment.context import Setup
from advjury.experiment.dry_run import dry_run, guard_without_attacks
from advjury.experiment.stages.fit import MOST_NATURALS
from advjury.experiment.stages.train import accuracy_note, built_module
from advjury.lightning_modules import ClassifierModule
from advjury.networks.model_checks import copied
from advjury.networks.trainable_copy import Replica
from advjury.support.settings import build

_FEW_IMAGES = 50  # in the calibration split
_MOST_SMALL_PIXELS = 128 * 128


def prepare(config: Config) -> Setup:
    """Load all that `config` names, and try it out. Any problem is raised before anything is written."""
    section, sources, module = config.classifier, config.data.sources, None
    if section.trains:
        given = section.model.model  # a module of the caller's stays as it is
        copy = {"model": copied(given) or given} if isinstance(given, nn.Module) else {}
        module = build(ClassifierModule, section.arguments | copy, "classifier")
        splits = load_data(config.data, sources, module.load_model(sources))
        module.build(splits.shape, splits.classes, config.seed)
        model, accuracy = LoadedModel(module.frozen(), module.spec), []
    else:
        model = load_model(section.model, sources)
        splits = load_data(config.data, sources, model, _split_needs(config, model))
        accuracy = accuracy_note(check_accuracy(section.model, model.classifier, splits))

    problems, notes, named = Problems(), list(splits.notes), {}
    if config.detectors.names:
        with problems.noted():
            count = min(len(splits["calibration"]), MOST_NATURALS)
            conformal_rank(count, config.guard.false_alarm_rate)
    with problems.noted():
        config = _with_suites_for(config, splits, notes)
    for name, training in config.trainings.items():
        if training.model.given:
            with problems.noted():
                named[name] = load_second_model(training.model, splits, name)
    problems.report()

    networks: dict[str, nn.Module] = {}
    for name, training in config.trainings.items():
        if name in named:
            networks[name] = Replica(named[name].classifier, splits.shape, named[name].spec)
        else:
            networks[name] = built_module(training, splits, config.seed, model.classifier).network
    jury = config.detectors.assemble(networks)
    notes += dry_run(config, splits, model.classifier.cpu(), jury) + accuracy
    if config.detectors.names and not config.fitting.groups:
        config = replace(config, guard=guard_without_attacks(config, jury))
    return Setup(config, splits, model, module, named, jury, notes)


def _split_needs(config: Config, model: LoadedModel) -> SplitNeeds:
    """Return what the run needs of a small data set, given a classifier that is trained already."""
    trainings, rate = config.trainings.values(), config.guard.false_alarm_rate
    if model.trained_by_advjury or any(training.checkpoint for training in trainings):
        return SplitNeeds()  # these have met the default `train` split, which must stay as it is
    needed = {entry.spec.reference_split for entry in config.detectors.entries.values()}
    needed |= {*["train"] * bool(trainings), *["fit"] * bool(config.detectors.names)}
    # A user's own model may have been trained on that split too, so it is given up only where no
    # threshold could be set otherwise.
    least = _FEW_IMAGES * config.classifier.model.is_downloaded
    unneeded = {"train", "reference", "fit"} - needed
    return SplitNeeds(max(least, 1 / rate - 1 if rate > 0 else 0), unneeded)


def _with_suites_for(config: Config, splits: Splits, notes: list[str]) -> Config:
    """Return `config` with its suites sized for these images, and with their surrogates loaded."""
    fitting, suites, settings = config.fitting, config.suites, config.settings
    sections = [settings.get("fitting"), settings["suites"]]
    is_large = splits.shape[1] * splits.shape[2] > _MOST_SMALL_PIXELS
    if is_large and by_size(sections, "large") != sections:
        suites = read_evaluations(settings, config.detectors.listed, "large")
        fitting = read_fitting(settings, bool(config.detectors.names), "large")
        notes.append("The images are large, so the suites take their `large` values.")
    suites = [replace(e, suite=with_surrogates(e.suite, splits)) for e in suites]
    return replace(config, fitting=with_surrogates(fitting, splits), suites=suites)
