"""The stages that run detectors over images, on all devices."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from advjury.attacks import Group, Suite
from advjury.attacks.sharing import SharedSearches
from advjury.callbacks.writers import RowCollector, TableCollector
from advjury.datamodules import AttackedDataModule, ImageDataModule
from advjury.datamodules.attacked import classifier_inputs
from advjury.detectors.jury import Jury
from advjury.experiment.config import Experiment
from advjury.experiment.folder import Stage
from advjury.experiment.idling import Idling
from advjury.experiment.roster import Entry
from advjury.experiment.runner import Runner
from advjury.lightning_modules.evaluation import EvaluationModule
from advjury.networks import Classifier
from advjury.networks.layers import USUAL, layouts
from advjury.support.behaviour import SUFFIX, probes, sketch
from advjury.support.chunks import pass_size
from advjury.support.records import ImageBatch
from advjury.support.storage import fingerprint
from advjury.tables import FeatureTable

STATE, _FEATURES = "state.safetensors", "features.safetensors"
_TIMED_IMAGES = 50


@dataclass
class Features:
    """Makes feature tables for the detectors of one experiment."""

    runner: Runner
    experiment: Experiment
    classifier: Classifier
    versions: dict[str, str] = field(default_factory=dict)
    """By member: a hash of all that its features depend on, apart from the classifier."""
    behaviours: dict[str, list[int]] = field(default_factory=dict)
    """By member that is a user's own: a sketch of its features."""

    @property
    def batch_size(self) -> int:
        """On a GPU, as many of the experiment's batches as fill a pass under four attacks.

        It follows from the images' shape alone, so results do not depend on the card.
        """
        size = self.experiment.batch_size
        if self.runner.hardware.device.type == "cpu":
            return size
        return size * max(1, self._pass_size // (4 * size))

    @property
    def _pass_size(self) -> int:
        shape = self.experiment.data.shape
        return pass_size(torch.empty(0, *shape, device=self.runner.hardware.device))

    def sample(self) -> ImageBatch:
        """Enough images to time work on, on the device. A few would time a GPU's host."""
        count, device = self.batch_size, self.runner.hardware.device
        if device.type == "cpu":
            count = min(count, _TIMED_IMAGES, 2 * self._pass_size)
        return self.experiment.data["calibration"].batch(slice(count)).to(device)

    def prepare(self, jury: Jury, entry: Entry, trained: Mapping[str, str]) -> None:
        """Note the version of a jury's one member, and show it clean images if it needs any.

        `trained` has the result of each training section.
        """
        ((name, detector),), needs = jury.members.items(), entry.spec.trained_network
        self.versions[name] = fingerprint(entry.version(detector), needs and trained[needs.section])
        if detector.reference_split is not None:
            self._show_references(jury, entry)
        if entry.spec.uses_own_code or detector.network_code() is not None:
            self.behaviours[name] = self._sketch(jury, partial(detector.features, self.classifier))

    def behaviours_of(self, names: Iterable[str]) -> dict[str, list[int]]:
        """For the key of a stage that runs these members on images."""
        return {f"detector {n}{SUFFIX}": self.behaviours[n] for n in names if n in self.behaviours}

    def _sketch(self, jury: Jury, work: Callable[[Tensor], Tensor]) -> list[int]:
        device = self.runner.hardware.device
        with jury.on(device):
            return sketch(lambda: [work(probes(self.experiment.data.shape, device))], device)

    def _show_references(self, jury: Jury, entry: Entry) -> None:
        ((name, detector),) = jury.members.items()
        assert detector.reference_split is not None
        data = ImageDataModule(
            **self._selection(detector.reference_split, self.experiment.reference_images)
        )
        inputs = data.inputs("test") | classifier_inputs(self.classifier, data.images.shape)
        inputs[f"detector {name}"] = self.versions[name]
        rows: dict[str, Tensor] = {}

        def references(x: Tensor) -> Tensor:
            found = jury.reference(self.classifier, x, x.new_zeros(len(x), dtype=torch.long))
            return torch.cat([own.flatten().double() for own in found.values()])

        if entry.spec.uses_own_code:
            inputs[f"detector {name}{SUFFIX}"] = self._sketch(jury, references)
        x = probes(data.images.shape, self.runner.hardware.device)
        found = layouts(self.classifier, x, detector.hidden_layers(self.classifier, x))
        if any(layout != USUAL for layout in found):
            inputs["layers' pooling"] = found

        def collect(stage: Stage) -> None:
            self._test(stage, jury, data, collector := RowCollector())
            rows.update(collector.rows[""].join())

        def fit(stage: Stage) -> dict[str, Tensor]:
            jury.prepare(rows, rows["labels"])
            return detector.state_dict()

        stage = Stage(("reference", name), self._settings(), inputs, [STATE], collect, fit)
        detector.load_state_dict(self.runner.run(stage).tensors())
        self.versions[name] = fingerprint(self.versions[name], stage.result)

    def sharing(self, groups: Sequence[Group], split: str, images: int | None) -> Sequence[Group]:
        """`groups` of the same images. If those are one batch on a GPU, they share its passes."""
        data, device = self.experiment.data, self.runner.hardware.device
        count = min(len(data[split]), images or len(data[split]))
        if device.type == "cpu" or count > self.batch_size:
            return groups
        seeded = (group.seeded(self.experiment.seed).arms.values() for group in groups)
        shared = SharedSearches(seeded, self._pass_size // count)
        return [replace(group, _shared=shared) for group in groups]

    def open(
        self,
        name: tuple[str, ...],
        jury: Jury,
        group: Group,
        split: str,
        images: int | None,
        offset: int = 0,
        noise: bool = False,
    ) -> "FeatureJob":
        """The stage for this jury's features of `group` on part of a split."""
        cache = self.experiment.cache_attacks
        if cache is True:
            cache = str(self.runner.folder.path / "attacks")
        others = [str(donor / "attacks") for donor in self.runner.folder.donors]
        data = AttackedDataModule(
            self.classifier,
            Suite(group.name, (group,)),
            noise=noise,
            cache_dir=[cache, *others] if cache else None,
            test_offset=offset,
            **self._selection(split, images),
        )
        settings = group.describe() | {"noise": noise} | self._settings()
        inputs = data.inputs("test") | {f"detector {n}": self.versions[n] for n in jury.members}
        inputs |= self.behaviours_of(jury.members)
        collectors: list[TableCollector] = []  # until it is saved, since it holds the whole table

        def extract(stage: Stage) -> None:
            ids, seconds = data.selection("test").ids.tolist(), self.runner.checkpoint_seconds
            collectors.append(collector := TableCollector(group, ids[0], stage.folder, seconds))
            data.done = collector.resume()
            if not set(data.done) >= set(ids):
                self._test(stage, jury.subset(jury.members), data, collector)
            collector.finish()

        def save(stage: Stage) -> None:
            collectors.pop().save(stage.folder / _FEATURES)

        stage = Stage(("features", *name, group.name), settings, inputs, [_FEATURES], extract, save)
        return FeatureJob(self.runner.open(stage), data)

    def _test(
        self, stage: Stage, jury: Jury, data: ImageDataModule, collector: RowCollector
    ) -> None:
        module = EvaluationModule(self.classifier, jury)
        self.runner.trainer(stage, [collector, Idling()]).test(module, data, verbose=False)

    def _selection(self, split: str, images: int | None) -> dict[str, Any]:
        experiment = self.experiment
        sizes = {"eval_batch_size": self.batch_size, "test_images": images}
        return {"images": experiment.data, "test_split": split, "seed": experiment.seed} | sizes

    def _settings(self) -> dict[str, Any]:
        return {"seed": self.experiment.seed, "batch_size": self.experiment.batch_size}


@dataclass
class FeatureJob:
    """One group's attacks and features."""

    stage: Stage
    data: AttackedDataModule

    @property
    def group(self) -> Group:
        return self.data.suite.groups[0]

    def table(self) -> FeatureTable:
        """What the finished stage stored."""
        return FeatureTable.load(self.stage.folder / _FEATURES)
