"""An experiment from start to end: check everything, then run the stages in order."""

import math
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from advjury.attacks import Group, load_suite
from advjury.callbacks.writers import describe_arms
from advjury.datamodules.cache import precision_key
from advjury.detectors.jury import Jury
from advjury.errors import InputError, require, unknown
from advjury.evaluation.protocols import family
from advjury.evaluation.results import Row
from advjury.experiment.config import Evaluation, Experiment, evaluations
from advjury.experiment.roster import Roster
from advjury.experiment.runner import Context, running
from advjury.experiment.stages.aim import adaptive_arms, against_each, aim
from advjury.experiment.stages.evaluate import evaluate
from advjury.experiment.stages.features import Features
from advjury.experiment.stages.fit import Fitting
from advjury.experiment.stages.guard import MOST_NATURALS, GuardSettings, guard_stage
from advjury.experiment.stages.score import Scoring
from advjury.experiment.stages.train import MODULES, Training
from advjury.guard.guard import conformal_rank
from advjury.lightning_modules import ClassifierModule
from advjury.networks import Classifier
from advjury.networks.precision import FallbackWarning
from advjury.support.settings import build, plain
from advjury.support.storage import fingerprint


class Pipeline:
    """Making one checks every setting and file. Nothing is written or trained before `run`."""

    def __init__(self, name: str, settings: Mapping[str, Any]) -> None:
        self.name = name
        self.experiment = experiment = build(Experiment, settings, "")
        self.hardware = experiment.trainer.resolved()
        self.roster = Roster(experiment.detectors)
        self.evaluations = [
            replace(e, suite=against_each(e.suite, e.detectors or self.roster.listed))
            for e in evaluations(experiment.suites)
        ]
        self.mixture = load_suite(experiment.fitting, "fitting")
        self.guard = build(GuardSettings, experiment.guard, "guard")
        self.trainings = {section: Training(section, experiment) for section in MODULES}
        self._check_names()
        saved, data = self.trainings["classifier"].saved, experiment.data
        self._given = saved.load(data) if saved.given else None
        self._accuracy = (
            math.nan if self._given is None else saved.check_accuracy(self._given, data)
        )
        self._rehearse()

    def run(self, out: Path, logger: str = "csv") -> list[Row]:
        """Run or resume in the folder `out`. Rank zero gets the rows of `results.csv`."""
        seconds = self.experiment.checkpoint_seconds
        with running(out, self.hardware, logger, self.resolved(), seconds) as context:
            context.folder.reuse(self.experiment.reuse or [])
            classifier = self._given or self._train_classifier(context)
            if not math.isnan(self._accuracy):  # unlabelled images have none
                context.console.print(f"Clean accuracy on calibration images: {self._accuracy:.1%}")
            self._place(classifier, context)
            trained = {s: self.trainings[s].run(context, classifier) for s in self.roster.stages}
            jury = self.roster.assemble({s: self.trainings[s].module.network for s in trained})

            features = Features(context, self.experiment, classifier, {})
            for name, detector in jury.members.items():
                entry = self.roster.entries[name]
                network = trained.get(entry.trained_by or "")
                features.versions[name] = fingerprint(entry.version(detector), network)
                features.prepare(name, detector)

            fitting = Fitting(features, self.roster, self._fitted_once(jury), self.mixture)
            fitting.run()
            spec = self.trainings["classifier"].saved.spec(self.experiment.data)
            guard = guard_stage(fitting, self._candidates(jury), self.guard, spec)

            suites = [self._scoring(e, self._jury_of(e, jury), fitting) for e in self.evaluations]
            about = {"name": self.name, "guard": guard, "study": asdict(self.experiment.study)}
            rows = evaluate(suites, about | {"settings": self.resolved()})
            classifier.cpu()  # which frees its fast copy and its graphs
            return rows

    def resolved(self) -> dict[str, Any]:
        """The settings with their defaults, as plain values."""
        experiment = self.experiment
        resolved: dict[str, Any] = {"seed": experiment.seed, "batch_size": experiment.batch_size}
        resolved |= {"data": experiment.data.describe(), "trainer": asdict(self.hardware)}
        for section in ("classifier", *self.roster.stages):
            resolved[section] = self.trainings[section].settings()
        resolved["detectors"] = {name: e.described for name, e in self.roster.entries.items()}
        resolved["detectors"] |= {name: asdict(a) for name, a in self.roster.aggregates.items()}
        resolved["fitting"] = _outline(Evaluation(self.mixture))
        resolved["guard"] = asdict(self.guard)
        resolved["suites"] = {e.suite.name: _outline(e) for e in self.evaluations}
        return plain(resolved)

    def _place(self, classifier: Classifier, context: Context) -> None:
        """Put the classifier on this rank's device for the whole run, and tell it what is ahead."""
        data, device = self.experiment.data, context.hardware.device
        classifier.to(device).precision = self.trainings["classifier"].saved.precision
        classifier.planned_passes = sum(
            min(len(data[e.split]), e.suite.images or math.inf) * arm.passes
            for e in self.evaluations
            for group in e.suite.groups
            for arm in group.arms.values()
        )
        with warnings.catch_warnings(
            record=True, action="always", category=FallbackWarning
        ) as said:
            rough = precision_key(classifier, data.shape)
        for warning in said:
            context.console.print(f"Warning: {warning.message}")
        if rough:
            context.console.print(f"Attacks search in {rough['precision']}; float32 judges them.")

    def _scoring(self, evaluation: Evaluation, jury: Jury, fitting: Fitting) -> Scoring:
        suite, thresholds = aim(evaluation.suite, jury, fitting, self.guard.false_alarm_rate)
        shallow = self.trainings["shallow"].all_attacks()
        return Scoring(
            replace(evaluation, suite=suite), jury, fitting, describe_arms(shallow), thresholds
        )

    def _check_adaptive(self, jury: Jury) -> None:
        require(
            not adaptive_arms(self.mixture),
            "`fitting` holds an adaptive attack, which needs a fitted detector. Use `harden`.",
        )
        for name, entry in self.roster.entries.items():
            require(
                entry.harden is None or jury.detectors[name].head.learns,
                f"detectors.{name} has no head to harden. Remove `harden`.",
            )
        for evaluation in self.evaluations:
            own, where = self._jury_of(evaluation, jury), f"In suites.{evaluation.suite.name}"
            known = [*own.detectors, *own.aggregates]
            for arm in adaptive_arms(evaluation.suite):
                require(
                    evaluation.suite.protocol == "mead" and not evaluation.leave_families_out,
                    f"{where}: '{arm.family}' needs detectors that are fitted once. Use "
                    "`protocol: mead`, without leave_families_out.",
                )
                if arm.against not in known:
                    raise InputError(f"{where}: {unknown('detector', arm.against, known)}")

    def _check_names(self) -> None:
        groups = [group.name for group in self.mixture.groups]
        for name, entry in self.roster.entries.items():
            for group in set(entry.fit_on or ()) - set(groups):
                raise InputError(f"In detectors.{name}.fit_on: {unknown('group', group, groups)}")
        covered = self.trainings["score_network"].arguments["steps"]
        for name, entry in self.roster.entries.items():
            require(
                entry.trained_by != "score_network" or entry.settings["steps"] <= covered,
                f"detectors.{name}.steps exceeds score_network.steps ({covered}). Raise that too.",
            )
        for evaluation in (e for e in self.evaluations if e.leave_families_out):
            self._check_leaving_out(evaluation)
        named = {f"suites.{e.suite.name}": e.detectors or [] for e in self.evaluations}
        named["guard"] = [self.guard.detector] if self.guard.detector else []
        for where, names in named.items():
            for name in set(names) - set(self.roster.names):
                raise InputError(f"In {where}: {unknown('detector', name, self.roster.names)}")

    def _check_leaving_out(self, evaluation: Evaluation) -> None:
        def families(groups: Iterable[Group]) -> set[str]:
            return {family(arm) for group in groups for arm in describe_arms(group)}

        for entry in self.roster.entries.values():
            used = families(g for g in self.mixture.groups if g.name in (entry.fit_on or [g.name]))
            for group in evaluation.suite.groups:
                require(
                    used - families([group]),
                    f"Leaving out the families of '{group.name}' leaves nothing to fit on. "
                    "Add other attacks to `fitting` or `fit_on`.",
                )

    def _rehearse(self) -> None:
        """Put untrained networks together as the trained ones will be, to meet any error now."""
        data, training = self.experiment.data, self.trainings["classifier"]
        saved = training.saved
        classifier = self._given or Classifier(training.untrained(None), saved.mean, saved.std)
        conformal_rank(min(len(data["calibration"]), MOST_NATURALS), self.guard.false_alarm_rate)
        networks = {s: self.trainings[s].untrained(classifier) for s in self.roster.stages}
        jury = self.roster.assemble(networks)
        self._check_adaptive(jury)

        needed = {"fit", "test"} | ({"train"} if networks or self._given is None else set())
        x = data["calibration"].batch(slice(2)).images
        with torch.no_grad():
            classifier.cpu()(x)
            for name, detector in jury.members.items():
                try:
                    classifier.with_hidden(x, detector.hidden_layers(classifier, x))
                    if detector.reference_split is None:
                        detector.features(classifier, x)
                    else:
                        needed.add(detector.reference_split)
                except InputError as error:
                    raise InputError(f"In detectors.{name}: {error}") from None
                except (RuntimeError, TypeError, ValueError, IndexError) as error:
                    cause = str(error).strip().partition("\n")[0]
                    raise InputError(
                        f"detectors.{name} fails on images {list(x.shape)}: {cause}. "
                        "Check its code and its `input`."
                    ) from error
        for split in sorted(needed):
            data[split]
        for own in (self._fitted_once(jury), *(self._jury_of(e, jury) for e in self.evaluations)):
            for name, aggregate in own.aggregates.items():
                least = 3 if aggregate.rule == "trimmed" else 1
                enough = len(own.members_of(name)) >= least
                require(enough, f"{name} needs {least} or more members. Add detectors beside it.")

    def _train_classifier(self, context: Context) -> Classifier:
        training = self.trainings["classifier"]
        training.run(context)
        assert isinstance(training.module, ClassifierModule)
        classifier = training.module.frozen(training.saved.compile)
        self._accuracy = training.saved.check_accuracy(classifier, self.experiment.data)
        return classifier

    def _jury_of(self, evaluation: Evaluation, jury: Jury) -> Jury:
        return jury.subset(evaluation.detectors or self.roster.names)

    def _fitted_once(self, jury: Jury) -> Jury:
        """The detectors of the MEAD suites and the guard. DSS's protocol fits its own heads."""
        suites = (e for e in self.evaluations if e.suite.protocol == "mead")
        names = [name for e in suites for name in e.detectors or self.roster.names]
        if self.guard.detector:
            names += [self.guard.detector, *([] if names else jury.members_of(self.guard.detector))]
        return jury.subset(names or self.roster.names)

    def _candidates(self, jury: Jury) -> Jury:
        """Those for the guard. An aggregate of all has the members of its first MEAD suite."""
        candidates = self._fitted_once(jury)
        suites = [self._jury_of(e, jury) for e in self.evaluations if e.suite.protocol == "mead"]
        for name, rule in candidates.aggregates.items():
            home = next((own for own in suites if name in own.aggregates), candidates)
            candidates.aggregates[name] = replace(rule, members=tuple(home.members_of(name)))
        return candidates


def _outline(evaluation: Evaluation) -> dict[str, Any]:
    """A suite's settings, with each group as its budget."""
    settings = vars(evaluation) | vars(evaluation.suite)
    del settings["suite"]
    return settings | {"groups": {group.name: group.budget for group in evaluation.suite.groups}}
