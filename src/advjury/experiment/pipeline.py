"""An experiment from start to end: check everything, then run the stages in order."""

import json
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch

from advjury import ranks
from advjury.attacks import load_suite
from advjury.callbacks.writers import describe_arms
from advjury.detectors.jury import Jury
from advjury.errors import InputError, require, unknown
from advjury.experiment.config import Evaluation, Experiment, evaluations
from advjury.experiment.context import Context, running
from advjury.experiment.costs import detector_costs, forecast
from advjury.experiment.features import Features
from advjury.experiment.fitting import Fitting
from advjury.experiment.publishing import Publisher
from advjury.experiment.roster import Roster
from advjury.experiment.scoring import Scoring
from advjury.experiment.training import MODULES, Training
from advjury.lightning_modules import ClassifierModule
from advjury.networks import Classifier
from advjury.settings import build
from advjury.storage import fingerprint, read_json, write_json

_COSTS = "costs.json"
_TIMED_IMAGES = 50


class Pipeline:
    """Making one checks every setting and file. Nothing is written or trained before `run`."""

    def __init__(self, name: str, settings: Mapping[str, Any]) -> None:
        self.name = name
        self.experiment = experiment = build(Experiment, settings, "")
        self.hardware = experiment.trainer.resolved()
        self.roster = Roster(experiment.detectors)
        self.evaluations = evaluations(experiment.suites)
        self.mixture = load_suite(experiment.fitting, "fitting")
        self.trainings = {section: Training(section, experiment) for section in MODULES}
        self._check()

    def run(self, out: Path, logger: str = "csv") -> None:
        """Run or resume in the folder `out`."""
        seconds = self.experiment.checkpoint_seconds
        with running(out, self.hardware, logger, self.resolved(), seconds) as context:
            classifier = self._classifier(context)
            trained = {s: self.trainings[s].run(context, classifier) for s in self.roster.stages}
            jury = self.roster.assemble({s: self.trainings[s].module.network for s in trained})

            features = Features(context, self.experiment, classifier, {})
            for name, detector in self._used(jury, "mead", "dss").members.items():
                entry = self.roster.entries[name]
                outside = detector.fingerprint() if entry.kind == "custom" else None  # type: ignore[operator]
                network = trained.get(entry.trained_by or "")
                features.versions[name] = fingerprint(entry.feature_settings, network, outside)
                features.prepare(name, detector)

            fitting = Fitting(features, self.roster, self._used(jury, "mead"), self.mixture)
            if fitting.jury.detectors:
                fitting.run()
            self._evaluate(context, jury, fitting)

    def resolved(self) -> dict[str, Any]:
        """The settings with their defaults, as plain values."""
        experiment = self.experiment
        resolved: dict[str, Any] = {"seed": experiment.seed, "batch_size": experiment.batch_size}
        resolved |= {"data": asdict(experiment.data), "trainer": asdict(self.hardware)}
        for section in ("classifier", *self.roster.stages):
            resolved[section] = self.trainings[section].settings()
        resolved["detectors"] = {
            name: entry.described for name, entry in self.roster.entries.items()
        }
        resolved["detectors"] |= {
            name: asdict(rule) for name, rule in self.roster.aggregates.items()
        }
        resolved["fitting"] = _outline(Evaluation(self.mixture))
        resolved["suites"] = {e.suite.name: _outline(e) for e in self.evaluations}
        return json.loads(json.dumps(resolved))

    def _check(self) -> None:
        """Put untrained networks together as the trained ones will be, to meet any error now."""
        data, training = self.experiment.data, self.trainings["classifier"]
        if training.saved.checkpoint:
            classifier = training.saved.load(data)
        else:
            classifier = Classifier(
                training.untrained(None), training.saved.mean, training.saved.std
            )
        x = data["calibration"].batch(slice(2)).images
        with torch.no_grad():
            classifier(x)
        networks = {s: self.trainings[s].untrained(classifier) for s in self.roster.stages}
        jury = self.roster.assemble(networks)

        needed = {"train"} if self.roster.stages or not training.saved.checkpoint else set()
        for detector in jury.members.values():
            classifier.with_hidden(x, detector.hidden_layers(classifier, x))
            needed |= {detector.reference_split} - {None}  # type: ignore[arg-type]
        groups = [group.name for group in self.mixture.groups]
        for name, entry in self.roster.entries.items():
            for group in set(entry.fit_on or ()) - set(groups):
                raise InputError(f"In detectors.{name}.fit_on: {unknown('group', group, groups)}")
        for evaluation in self.evaluations:
            where = f"suites.{evaluation.suite.name}"
            for name in set(evaluation.detectors or ()) - set(self.roster.names):
                raise InputError(f"In {where}: {unknown('detector', name, self.roster.names)}")
            own = self._jury_of(evaluation, jury)
            for name, aggregate in own.aggregates.items():
                least = 3 if aggregate.rule == "trimmed" else 1
                enough = len(own.members_of(name)) >= least
                require(enough, f"In {where}: {name} needs {least} or more members. Add detectors.")
            needed |= {evaluation.split} | (
                {"fit"} if evaluation.suite.protocol == "mead" else set()
            )
        for split in needed:
            data[split]

    def _classifier(self, context: Context) -> Classifier:
        training = self.trainings["classifier"]
        if training.saved.checkpoint:
            classifier = training.saved.load(self.experiment.data)
        else:
            training.run(context)
            assert isinstance(training.module, ClassifierModule)
            classifier = training.module.frozen(training.saved.compile)
        return classifier

    def _jury_of(self, evaluation: Evaluation, jury: Jury) -> Jury:
        return jury.subset(evaluation.detectors or self.roster.names)

    def _used(self, jury: Jury, *protocols: str) -> Jury:
        """The detectors that suites with these protocols evaluate."""
        chosen = (e for e in self.evaluations if e.suite.protocol in protocols)
        return jury.subset(name for e in chosen for name in e.detectors or self.roster.names)

    def _evaluate(self, context: Context, jury: Jury, fitting: Fitting) -> None:
        shallow = self.trainings["shallow"].attacks
        assert shallow is not None
        arms = describe_arms(shallow.groups[0])
        suites = [Scoring(e, self._jury_of(e, jury), fitting, arms) for e in self.evaluations]
        jobs = [suite.jobs() for suite in suites]
        classifier, resolved = fitting.features.classifier, self.resolved()
        batch = (
            self.experiment.data["calibration"].batch(slice(_TIMED_IMAGES)).to(self.hardware.device)
        )

        inputs = {
            "features": fingerprint([job.stage.key for own in jobs for job in own]),
            "fitted detectors": fingerprint(fitting.results),
        }
        settings = {section: resolved[section] for section in ("detectors", "suites")}
        stage = context.folder.open("evaluation", settings, inputs)
        for suite, own in zip(suites, jobs, strict=True):
            if ranks.rank() == 0 and (left := [job for job in own if not job.stage.finished]):
                size = forecast(left, suite.jury, batch, ranks.world_size())
                context.console.print(f"{suite.evaluation.suite.name}: {size}")

        def measure() -> None:
            costs = detector_costs([suite.jury for suite in suites], classifier, batch.images)
            write_json(
                stage.folder / _COSTS, {"costs": costs, "environment": self.hardware.describe()}
            )

        with ExitStack() as stack:
            loggers = [] if stage.finished else stack.enter_context(context.dashboards.open(stage))
            publisher = Publisher(context.folder, loggers)
            for suite, own in zip(suites, jobs, strict=True):
                for path in suite.run(own):
                    ranks.on_root(partial(publisher.add, path))
            if not stage.finished:
                ranks.on_root(measure)
            about = {"name": self.name, "settings": resolved} | read_json(stage.folder / _COSTS)
            ranks.on_root(partial(publisher.finish, about))
        if not stage.finished:
            context.folder.finish(stage, _COSTS)


def _outline(evaluation: Evaluation) -> dict[str, Any]:
    """A suite's settings, with each group as its budget."""
    suite = evaluation.suite
    groups = {group.name: group.budget for group in suite.groups}
    return {k: v for k, v in (vars(evaluation) | vars(suite)).items() if k != "suite"} | {
        "groups": groups
    }
