"""The stages that run detectors over images, on all devices."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from advjury.attacks import Group, Suite
from advjury.attacks.engine.shared_search import SharedSearches
from advjury.callbacks.writers import RowCollector, TableCollector
from advjury.datamodules import AttackedDataModule, ImageDataModule, old_flaws
from advjury.datamodules.attacked import classifier_inputs
from advjury.detectors.jury import Jury
from advjury.distributed import ranks
from advjury.experiment.context import Context
from advjury.experiment.idling import Idling
from advjury.experiment.stage_record import Stage
from advjury.experiment.stages.patterns import with_patterns
from advjury.lightning_modules.evaluation import EvaluationModule
from advjury.networks.layers import USUAL, layouts
from advjury.support.batches import ImageBatch
from advjury.support.chunks import pass_size
from advjury.support.output_hash import SUFFIX, probes, sketch
from advjury.support.storage import fingerprint
from advjury.tables import FeatureTable

STATE, _FEATURES = "state.safetensors", "features.safetensors"
_TIMED_IMAGES = 50


class Version(NamedTuple):
    """What a stage's key holds of one member of the jury."""

    hash: str  # of all that its features depend on, apart from the classifier
    sketch: list[int] | None = None  # of its features, if they come from a user's code


@dataclass(frozen=True)
class FeatureJob:
    """The stage that makes one group's attacks and features."""

    stage: Stage
    data: AttackedDataModule

    @property
    def group(self) -> Group:
        return self.data.suite.groups[0]

    def table(self) -> FeatureTable:
        """Return what the finished stage stored."""
        return FeatureTable.load(self.stage.folder / _FEATURES)


def batch_size(context: Context) -> int:
    """Return the experiment's batch size or, on a GPU, a multiple that fills a pass under four attacks.

    It follows from the images' shape alone, so results do not depend on the card.
    """
    size = context.config.batch_size
    fitting = 1 if context.device.type == "cpu" else _pass_size(context) // (4 * size)
    return size * max(1, fitting)


def sample_batch(context: Context) -> ImageBatch:
    """Return enough images to time work on, on the device. A few would time a GPU's host."""
    count = batch_size(context)
    if context.device.type == "cpu":
        count = min(count, _TIMED_IMAGES, _pass_size(context))
    return context.splits["calibration"].batch(slice(count)).to(context.device)


def prepare_members(
    context: Context, jury: Jury, weight_hashes: Mapping[str, str]
) -> dict[str, Version]:
    """Show clean images to the members that compare with some, and return each member's version."""
    versions = {}
    for name, member in jury.members.items():
        entry, alone = context.config.detectors.entries[name], jury.subset([name])
        needs, numbers = entry.spec.trained_network, None
        version = fingerprint(entry.version(member), needs and weight_hashes[needs.section])
        if member.reference_split is not None:
            version = fingerprint(version, _show_references(context, alone, version))
        if entry.spec.uses_user_code or member.network_code() is not None:
            numbers = _sketch(context, alone, partial(member.features, context.classifier))
        versions[name] = Version(version, numbers)
    return versions


def _show_references(context: Context, jury: Jury, version: str) -> str:
    """Run the reference stage of a jury's one member, and return the stage's result."""
    ((name, detector),) = jury.members.items()
    config, classifier, shape = context.config, context.classifier, context.splits.shape
    split = str(detector.reference_split)
    data = ImageDataModule(**_selection(context, split, config.reference_images))
    inputs = data.inputs("test") | classifier_inputs(classifier, shape)
    inputs[f"detector {name}"] = version
    rows: dict[str, Tensor] = {}

    def references(x: Tensor) -> Tensor:
        found = jury.reference(classifier, x, x.new_zeros(len(x), dtype=torch.long))
        return torch.cat([column.flatten().double() for column in found.values()])

    if config.detectors.entries[name].spec.uses_user_code:
        inputs[f"detector {name}{SUFFIX}"] = _sketch(context, jury, references)
    x = probes(shape, context.device)
    found = layouts(classifier, x, detector.hidden_layers(classifier, x))
    if any(layout != USUAL for layout in found):
        inputs["layers' pooling"] = found

    def collect(stage: Stage) -> None:
        _test(context, stage, jury, data, collector := RowCollector())
        rows.update(collector.rows[""].join())

    def fit(stage: Stage) -> dict[str, Tensor]:
        jury.prepare(rows, rows["labels"])
        return detector.state_dict()

    def old_flaw() -> str:
        sample = data.selection("test")[: old_flaws.SAMPLED].floats
        return data.old_flaw("test") or old_flaws.in_logits(classifier, sample)

    settings = {"seed": config.seed, "batch_size": config.batch_size}
    stage = Stage(("reference", name), settings, inputs, [STATE], collect, fit, old_flaw)
    context.runner.run(stage).load_into(detector)
    return stage.result


def sharing_passes(
    context: Context, groups: Sequence[Group], split: str, images: int | None
) -> Sequence[Group]:
    """Return `groups` of the same images. If those are one batch on a GPU, they share its passes."""
    count = len(context.splits[split][:images])
    if context.device.type == "cpu" or count > batch_size(context):
        return groups
    seeded = (group.seeded(context.config.seed).arms.values() for group in groups)
    shared = SharedSearches(seeded, _pass_size(context) // count)
    return [replace(group, _shared=shared) for group in groups]


def open_features(
    context: Context,
    versions: Mapping[str, Version],
    place: tuple[str, ...],
    jury: Jury,
    group: Group,
    split: str,
    images: int | None,
    offset: int = 0,
    noise: bool = False,
    first: FeatureJob | None = None,
) -> FeatureJob:
    """Open the stage for this jury's features of `group`, on so many `images` of a split.

    Args:
        first: A job of the same jury and images that runs before, and lends its clean features.
    """
    config, runner = context.config, context.runner
    group = with_patterns(context, place, group, split)
    cache = config.cache_folder(runner.folder.path)
    others = [str(donor / "attacks") for donor in runner.folder.donors]
    data = AttackedDataModule(
        context.classifier,
        Suite(group.name, (group,)),
        noise=noise,
        cache_dir=[str(cache), *others] if cache else None,
        test_offset=offset,
        **_selection(context, split, images),
    )
    data.attacker.cache_limit = config.cache_limit
    settings = group.describe() | {"noise": noise, "seed": config.seed}
    settings["batch_size"] = config.batch_size
    inputs = data.inputs("test") | {f"detector {n}": versions[n].hash for n in jury.members}
    sketches = {f"detector {name}{SUFFIX}": versions[name].sketch for name in jury.members}
    inputs |= {key: numbers for key, numbers in sketches.items() if numbers is not None}
    collectors: list[TableCollector] = []  # until it is saved, since it holds the whole table

    def extract(stage: Stage) -> None:
        ids, seconds = data.selection("test").ids.tolist(), runner.checkpoint_seconds
        collectors.append(collector := TableCollector(group, ids[0], stage.folder, seconds))
        data.done = collector.resume()
        if not set(data.done) >= set(ids):
            earlier = ranks.on_root(first.table) if first else None
            _test(context, stage, jury.subset(jury.members), data, collector, earlier)
        collector.finish()
        if data.attacker.cache_overflowed:
            runner.console.print(
                f"{stage.name}: '{cache}' has no room for these attacked images, so the attacks "
                "will run again if you add a detector. Raise `cache_gigabytes` to avoid that.",
                style="dim",
            )

    def save(stage: Stage) -> None:
        collectors.pop().save(stage.folder / _FEATURES)

    stage = Stage(("features", *place, group.name), settings, inputs, [_FEATURES], extract, save)
    stage.old_flaw = partial(data.old_flaw, "test")
    return FeatureJob(runner.open(stage), data)


def _test(
    context: Context,
    stage: Stage,
    jury: Jury,
    data: ImageDataModule,
    collector: RowCollector,
    earlier: FeatureTable | None = None,
) -> None:
    module = EvaluationModule(context.classifier, jury, earlier)
    context.runner.trainer(stage, [collector, Idling()]).test(module, data, verbose=False)


def _selection(context: Context, split: str, images: int | None) -> dict[str, Any]:
    sizes = {"eval_batch_size": batch_size(context), "test_images": images}
    return context.setup.datamodule_arguments() | {"test_split": split} | sizes


def _sketch(context: Context, jury: Jury, work: Callable[[Tensor], Tensor]) -> list[int]:
    with jury.on(device := context.device):
        return sketch(lambda: [work(probes(context.splits.shape, device))], device)


def _pass_size(context: Context) -> int:
    return pass_size(torch.empty(0, *context.splits.shape, device=context.device))
