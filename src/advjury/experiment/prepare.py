"""Loading an experiment's classifier and images, and suiting its settings to them."""

from dataclasses import replace
from pathlib import Path

from torch import nn

from advjury.attacks.rounding import is_8_bit, is_coarse
from advjury.data.checks import check_accuracy
from advjury.data.load_data import Splits, load_data
from advjury.data.load_model import LoadedModel, load_model
from advjury.data.split_sizes import SplitNeeds
from advjury.data.surrogates import load_second_model, with_surrogates
from advjury.errors import InputError, Problems, require
from advjury.evaluation.metrics import conformal_rank
from advjury.experiment.config.detectors import Entry, Roster
from advjury.experiment.config.read import Config
from advjury.experiment.config.suites import by_size, read_evaluations, read_fitting
from advjury.experiment.config.training import read_trainings
from advjury.experiment.context import Setup
from advjury.experiment.dry_run import dry_run, guard_without_attacks
from advjury.experiment.stage_record import holds_unrounded_fitting
from advjury.experiment.stages.fit import MOST_NATURALS
from advjury.experiment.stages.train import accuracy_note, built_module
from advjury.experiment.usage import images_in_use
from advjury.guard.harmless import read_harmless
from advjury.lightning_modules import ClassifierModule
from advjury.networks import Classifier
from advjury.networks.model_checks import copied
from advjury.networks.published_encoder import PublishedEncoder
from advjury.networks.trainable_copy import Replica
from advjury.support.settings import build

_FEW_IMAGES = 50  # in the calibration split
_FEW_FOR_A_WITNESS = 2000  # training photos; one tuned on 600 was worse than the second opinion
_MOST_SMALL_PIXELS = 128 * 128


def prepare(config: Config, out: Path | None = None) -> Setup:
    """Load all that `config` names, and try it out. Any problem is raised before anything is written.

    `out` is the run's folder. A fit that an earlier format made there on unrounded attacks stays in
    use if all of them are coarse. Otherwise it is made again on 8-bit images, as in a new folder.
    """
    section, sources, module = config.classifier, config.data.sources, None
    if section.trains:
        given = section.model.model  # a module of the caller's stays as it is
        copy = {"model": copied(given) or given} if isinstance(given, nn.Module) else {}
        module = build(ClassifierModule, section.arguments | copy, "classifier")
        splits = load_data(
            config.data, sources, module.load_model(sources), _split_needs(config, None), used={}
        )
        module.build(splits.shape, splits.classes, config.seed)
        model, accuracy = LoadedModel(module.frozen(), module.spec), []
    else:
        model = load_model(section.model, sources)
        splits = load_data(config.data, sources, model, _split_needs(config, model), used={})
        accuracy = accuracy_note(check_accuracy(section.model, model.classifier, splits))

    problems, notes, named = Problems(), list(splits.notes), {}
    are_photos = splits.shape[1] * splits.shape[2] > _MOST_SMALL_PIXELS
    eight_bits = is_8_bit(splits["calibration"].batch(slice(8)).images)
    # On photos and on few images, the fitting has to be done again in any case.
    if eight_bits and out and not (are_photos or splits.pooled) and holds_unrounded_fitting(out):
        groups = read_fitting(config.settings, bool(config.detectors.names), "small").groups
        eight_bits = any(g.quantize or not all(map(is_coarse, g.arms.values())) for g in groups)
    opinion = None
    with problems.noted():
        config, opinion = _with_detectors_for(config, splits, model.classifier, are_photos, notes)
        config = _with_suites_for(config, splits, are_photos, eight_bits, notes)
        splits = splits.compared(images_in_use(config))
    notes += splits.copies_note
    if config.detectors.names:
        with problems.noted():
            _check_calibration(splits, config.guard.false_alarm_rate)
    published = {"opinion": opinion} if opinion else {}
    on_cpu = config.trainer.hardware.accelerator == "cpu"
    for name, training in config.trainings.items():
        if training.published:
            with problems.noted():
                published[name] = training.published.load(splits.shape, on_cpu)
        elif training.model.given:
            with problems.noted():
                named[name] = load_second_model(training.model, splits, name)
    problems.report()

    networks = dict[str, nn.Module](published)
    for name, training in config.trainings.items():
        if name in named:
            networks[name] = Replica(named[name].classifier, splits.shape, named[name].spec)
        elif name not in published:
            networks[name] = built_module(training, splits, config.seed, model.classifier).network
    jury = config.detectors.assemble(networks)
    notes += dry_run(config, splits, model.classifier.cpu(), jury) + accuracy
    if config.detectors.names and not config.fitting.groups:
        config = replace(config, guard=guard_without_attacks(config, jury))
    return Setup(config, splits, model, module, named, published, eight_bits, jury, notes)


def _check_calibration(splits: Splits, false_alarm_rate: float) -> None:
    count = min(len(splits["calibration"]), MOST_NATURALS)
    try:
        conformal_rank(count, false_alarm_rate)
    except InputError as error:
        raise InputError(" ".join([str(error), *splits.copies_note])) from None


def _split_needs(config: Config, model: LoadedModel | None) -> SplitNeeds:
    """Return what the run needs of a small data set. `model` is None if the run trains its own."""
    trainings, rate = config.trainings.values(), config.guard.false_alarm_rate
    needed = {entry.spec.reference_split for entry in config.detectors.entries.values()}
    unneeded = {"reference", *["train"] * (not trainings)} - needed
    # Without detectors there is no threshold, and the images are best left to `test`.
    needs = SplitNeeds(0, unneeded | (set() if config.detectors.names else {"fit"}), may_pool=True)
    if not model or model.trained_by_advjury or any(training.checkpoint for training in trainings):
        return needs  # these meet the default `train` split, which must stay as it is
    # A user's own model may have been trained on that split too, so it gives up only as many images
    # as it does where no threshold could be set otherwise.
    published = config.classifier.model.is_downloaded
    least = max(_FEW_IMAGES * published, 1 / rate - 1 if rate > 0 else 0)
    return needs._replace(min_calibration_images=least, train_is_unseen=published)


def _with_detectors_for(
    config: Config, splits: Splits, classifier: Classifier, are_photos: bool, notes: list[str]
) -> tuple[Config, PublishedEncoder | None]:
    """Return `config` with the detectors that these images allow, and any second opinion's network."""
    section = by_size(config.settings.get("detectors"), "large" if are_photos else "small")
    witness = config.trainings.get("witness")
    tuned = witness is not None and witness.trains and not witness.model.given
    few_photos = are_photos and tuned and len(splits.images["train"]) < _FEW_FOR_A_WITNESS
    # `read_config` took the images to be small, and the second opinion to be at hand.
    detectors = Roster(section, few_photos=few_photos) if are_photos else config.detectors
    network = None
    if detectors.has_opinion and (are_photos or not config.opinion.photos_only):
        try:
            network = config.opinion.download(classifier, splits)
            notes.append(
                f"The second opinion is timm/{network.name}, at {network.side} px: a pretrained "
                "network that checks the classifier's answers."
            )
        except InputError as error:
            if config.opinion.architecture:
                raise error.within("opinion") from None
            notes.append(
                f"The run goes on without a second opinion (the `opinion` detector): {error}"
            )
    if detectors.has_opinion and network is None:
        detectors = Roster(section, opinion=False)
    named = config.guard.detector
    require(
        named not in detectors.left_out and (detectors.names or not detectors.left_out),
        f"{named or 'Every detector'} needs the second opinion, a pretrained network that could "
        "not be downloaded or is left out for images this small. Check the internet connection "
        "and the `opinion` settings, or name another detector.",
    )
    if _trained(detectors) != _trained(config.detectors):
        data_dir = Path(config.data.data_dir).expanduser()
        config = replace(config, trainings=read_trainings(config.settings, detectors, data_dir))
    return replace(config, detectors=detectors), network


def _trained(detectors: Roster) -> dict[str, Entry]:
    """Return the detectors that need a training section."""
    needs = {name: entry.spec.trained_network for name, entry in detectors.entries.items()}
    return {name: detectors.entries[name] for name, need in needs.items() if need and need.module}


def _with_suites_for(
    config: Config, splits: Splits, are_photos: bool, eight_bits: bool, notes: list[str]
) -> Config:
    """Return `config` with suites and harmless changes for these images, and surrogates loaded."""
    settings, size = config.settings, "large" if are_photos else "small"
    sections = [settings.get("detectors"), settings.get("fitting"), settings["suites"]]
    if are_photos and by_size(sections, "large") != sections:
        notes.append(
            "The images are large, so settings with `small` and `large` variants take their "
            "`large` values."
        )
    fitting = read_fitting(settings, bool(config.detectors.names), size, eight_bits)
    suites = read_evaluations(settings, config.detectors.listed, size, config.detectors.left_out)
    suites = [replace(e, suite=with_surrogates(e.suite, splits)) for e in suites]
    harmless = read_harmless(settings.get("harmless"), are_photos)
    return replace(
        config, fitting=with_surrogates(fitting, splits), suites=suites, harmless=harmless
    )
