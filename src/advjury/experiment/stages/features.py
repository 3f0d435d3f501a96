"""The stages that run detectors over images, on all devices."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from advjury.attacks import Group, Suite
from advjury.attacks.sharing import SharedSearches
from advjury.callbacks.writers import RowCollector, TableWriter
from advjury.datamodules import AttackedDataModule, ImageDataModule
from advjury.datamodules.attacked import classifier_inputs
from advjury.detectors import Detector
from advjury.evaluation.tables import FeatureTable
from advjury.experiment.config import Experiment
from advjury.experiment.folder import Stage
from advjury.experiment.runner import Context
from advjury.lightning_modules.evaluation import EvaluationModule
from advjury.networks import Classifier
from advjury.support import ranks
from advjury.support.chunks import pass_size
from advjury.support.storage import fingerprint, read_tensors, write_tensors

STATE, _FEATURES = "state.safetensors", "features.safetensors"


@dataclass
class Features:
    """Makes feature tables for the detectors of one experiment."""

    context: Context
    experiment: Experiment
    classifier: Classifier
    versions: dict[str, str]
    """By member: a hash of all that its features depend on, apart from the classifier."""

    @property
    def batch_size(self) -> int:
        """On a GPU, as many of the experiment's batches as fill a pass under four attacks.

        It follows from the images' shape alone, so results do not depend on the card.
        """
        size = self.experiment.batch_size
        if self.context.hardware.device.type == "cpu":
            return size
        return size * max(1, self._pass_size // (4 * size))

    @property
    def _pass_size(self) -> int:
        shape = self.experiment.data.shape
        return pass_size(torch.empty(0, *shape, device=self.context.hardware.device))

    def prepare(self, name: str, detector: Detector) -> None:
        """Show a detector the clean images that it compares with, if it needs any."""
        if detector.reference_split is None:
            return
        data = ImageDataModule(
            **self._selection(detector.reference_split, self.experiment.reference_images)
        )
        inputs = data.inputs("test") | classifier_inputs(self.classifier, data.images.shape)
        inputs[f"detector {name}"] = self.versions[name]
        stage = self.context.folder.open(("reference", name), self._settings(), inputs)
        if not stage.finished:
            collector = RowCollector()
            module = EvaluationModule(self.classifier, {name: detector})
            self.context.trainer(stage, [collector]).test(module, data, verbose=False)
            rows = collector.rows[""].join()

            def fit() -> None:
                own = {k.removeprefix(f"{name}/"): v for k, v in rows.items() if "/" in k}
                with torch.no_grad():
                    detector.prepare(own, rows["labels"])
                write_tensors(stage.folder / STATE, detector.state_dict(), {})

            ranks.on_root(fit)
            self.context.folder.finish(stage, STATE)
        detector.load_state_dict(read_tensors(stage.folder / STATE)[0])
        self.versions[name] = fingerprint(self.versions[name], stage.result)

    def sharing(self, groups: Sequence[Group], split: str, images: int | None) -> Sequence[Group]:
        """`groups` of the same images. If those are one batch on a GPU, they share its passes."""
        data, device = self.experiment.data, self.context.hardware.device
        count = min(len(data[split]), images or len(data[split]))
        if device.type == "cpu" or count > self.batch_size:
            return groups
        seeded = (group.seeded(self.experiment.seed).arms.values() for group in groups)
        shared = SharedSearches(seeded, self._pass_size // count)
        return [replace(group, _shared=shared) for group in groups]

    def open(
        self,
        name: tuple[str, ...],
        members: Mapping[str, Detector],
        group: Group,
        split: str,
        images: int | None,
        offset: int = 0,
        noise: bool = False,
    ) -> "FeatureJob":
        """The stage for these members' features of `group` on part of a split."""
        cache = self.experiment.cache_attacks
        if cache is True:
            cache = str(self.context.folder.path / "attacks")
        others = [str(donor / "attacks") for donor in self.context.folder.donors]
        data = AttackedDataModule(
            self.classifier,
            Suite(group.name, (group,)),
            noise=noise,
            cache_dir=[cache, *others] if cache else None,
            test_offset=offset,
            **self._selection(split, images),
        )
        settings = group.describe() | {"noise": noise} | self._settings()
        inputs = data.inputs("test") | {f"detector {n}": self.versions[n] for n in members}
        stage = self.context.folder.open(("features", *name, group.name), settings, inputs)
        return FeatureJob(self.context, stage, EvaluationModule(self.classifier, members), data)

    def _selection(self, split: str, images: int | None) -> dict[str, Any]:
        experiment = self.experiment
        sizes = {"eval_batch_size": self.batch_size, "test_images": images}
        return {"images": experiment.data, "test_split": split, "seed": experiment.seed} | sizes

    def _settings(self) -> dict[str, Any]:
        return {"seed": self.experiment.seed, "batch_size": self.experiment.batch_size}


@dataclass
class FeatureJob:
    """One group's attacks and features."""

    context: Context
    stage: Stage
    module: EvaluationModule
    data: AttackedDataModule

    @property
    def group(self) -> Group:
        return self.data.suite.groups[0]

    def run(self) -> str:
        """Attack and extract, unless that is done, and return the stage's result."""
        if not self.stage.finished:
            self.stage.restart_clock()
            writer = TableWriter(self.stage.folder / _FEATURES, self.group)
            self.context.trainer(self.stage, [writer]).test(self.module, self.data, verbose=False)
            self.context.folder.finish(self.stage, _FEATURES)
        return self.stage.result

    def table(self) -> FeatureTable:
        """What `run` stored."""
        return FeatureTable.load(self.stage.folder / _FEATURES)
