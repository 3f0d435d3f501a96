"""Reading an experiment's settings, and suiting them to its classifier and images."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import asdict, replace
from typing import Any

from advjury.attacks import Group, Suite, load_suite
from advjury.callbacks.writers import describe_arms
from advjury.datamodules.sources import is_download
from advjury.datamodules.surrogates import with_surrogates
from advjury.detectors.jury import Jury
from advjury.errors import InputError, Problems, require, unknown
from advjury.evaluation.metrics import conformal_rank
from advjury.evaluation.protocols import family
from advjury.experiment.config import Evaluation, by_size, evaluations, sound_part
from advjury.experiment.roster import Roster
from advjury.experiment.stages.aim import against_each
from advjury.experiment.stages.fit import MOST_NATURALS
from advjury.experiment.stages.guard import GuardSettings
from advjury.experiment.stages.sections import ClassifierSection, trainings
from advjury.experiment.trainer_settings import read_trainer
from advjury.guard.harmless import read_harmless
from advjury.support.settings import build, plain

_FEW_IMAGES = 50  # in the calibration split


class Plan:
    """An experiment's settings as objects, with every name and file checked."""

    def __init__(self, name: str, settings: Mapping[str, Any]) -> None:
        self.name, problems = name, Problems()
        self.experiment, faulty = sound_part(settings, problems)
        experiment = self.experiment
        self.choices: list[str] = []
        """What the run chose to suit the model and the images, to tell the user."""
        with problems.noted():
            self.trainer = read_trainer(experiment.trainer)
            self.hardware = self.trainer.hardware
        with problems.noted():
            self.harmless = read_harmless(experiment.harmless)
        with problems.noted():
            self.guard = build(GuardSettings, experiment.guard, "guard")
        with problems.noted():
            if not faulty & {"detectors"}:
                self.roster = Roster(experiment.detectors)
                self.trainings = trainings(experiment, self.roster)
                """By section: those that the detectors need."""
        self._read_suites("small", problems)
        if self._has("roster", "guard", "mixture", "evaluations"):
            self._check_names(problems)
        with problems.noted():
            self.classifier = ClassifierSection(experiment)
            # Nothing is downloaded for a run that cannot start.
            ready = not problems.found or not (
                self.classifier.trains or is_download(experiment.data.source)
            )
            if ready and not faulty & {"data", "classifier"}:
                self._meet_the_data(problems)
        for training in self.trainings.values() if self._has("trainings", "trainer") else ():
            with problems.noted():
                self.trainer.check(training.module)
        problems.report()

    @property
    def detects(self) -> bool:
        """Whether it has detectors, which is assumed where their section is faulty."""
        return not self._has("roster") or bool(self.roster.names)

    def _has(self, *parts: str) -> bool:
        """Whether these were read without a problem."""
        return all(hasattr(self, part) for part in parts)

    def _read_suites(self, size: str, problems: Problems) -> None:
        experiment, listed = self.experiment, self.roster.listed if self._has("roster") else []
        with problems.noted():
            self.evaluations = [
                replace(e, suite=against_each(e.suite, e.detectors or listed))
                for e in evaluations(by_size(experiment.suites, size))
            ]
        with problems.noted():
            fitting: Any = by_size(experiment.fitting, size) if self.detects else False
            self.mixture = Suite("none", ()) if fitting is False else load_suite(fitting, "fitting")

    def _meet_the_data(self, problems: Problems) -> None:
        """Load the classifier, and suit the splits and the suites to the images."""
        experiment, data = self.experiment, self.experiment.data
        needed = {"train", "reference"}
        if self._has("trainings"):
            splits = {entry.spec.reference_split for entry in self.roster.entries.values()}
            needed = (needed & splits) | ({"train"} if self.trainings else set())
        # What advjury has trained has met the default `train` split, which must then stay as it is.
        own = (t.checkpoint for t in self.trainings.values()) if self._has("trainings") else ()
        if not (self.classifier.trains or self.classifier.saved.is_ours(data) or any(own)):
            unneeded = {"train", "reference", *([] if self.detects else ["fit"])} - needed
            rate = (self.guard if self._has("guard") else GuardSettings).false_alarm_rate
            # A user's own model may have been trained on that split too, so it is given up only
            # where no threshold could be set otherwise.
            least = _FEW_IMAGES * self.classifier.saved.is_downloaded
            data.allow_sharing_out(unneeded, max(least, 1 / rate - 1 if rate > 0 else 0))
        self.classifier.first  # noqa: B018
        self.choices += data.choices
        if self._has("guard") and self.detects:
            with problems.noted():
                count = min(len(data["calibration"]), MOST_NATURALS)
                conformal_rank(count, self.guard.false_alarm_rate)
        sections = [experiment.fitting, experiment.suites]
        if data.is_large and by_size(sections, "large") != sections:
            self._read_suites("large", problems)
            self.choices.append("The images are large, so the suites take their `large` values.")
        if self._has("mixture", "evaluations"):
            self.mixture = with_surrogates(self.mixture, data)
            self.evaluations = [
                replace(e, suite=with_surrogates(e.suite, data)) for e in self.evaluations
            ]

    @property
    def planned_passes(self) -> float:
        """Roughly what the suites' attacks take, in forward passes."""
        return sum(
            min(len(self.experiment.data[e.split]), e.suite.images or math.inf) * arm.passes
            for e in self.evaluations
            for group in e.suite.groups
            for arm in group.arms.values()
        )

    def resolved(self) -> dict[str, Any]:
        """The settings with their defaults, as plain values."""
        experiment = self.experiment
        resolved: dict[str, Any] = {"seed": experiment.seed, "batch_size": experiment.batch_size}
        resolved["data"] = experiment.data.describe()
        resolved["trainer"] = asdict(self.hardware) | self.trainer.describe()
        for training in (self.classifier, *self.trainings.values()):
            resolved["/".join(training.place)] = training.settings()
        resolved["detectors"] = {name: e.described for name, e in self.roster.entries.items()}
        resolved["detectors"] |= {name: a.describe() for name, a in self.roster.aggregates.items()}
        resolved["fitting"] = _outline(Evaluation(self.mixture))
        resolved["harmless"] = asdict(self.harmless)
        resolved["guard"] = asdict(self.guard)
        resolved["suites"] = {e.suite.name: _outline(e) for e in self.evaluations}
        return plain(resolved)

    def _check_names(self, problems: Problems) -> None:
        groups = [group.name for group in self.mixture.groups]
        for name, entry in self.roster.entries.items():
            for group in set(entry.fit_on or ()) - set(groups):
                problems.found.append(
                    unknown("group", group, groups).within(f"detectors.{name}.fit_on")
                )
        for evaluation in self.evaluations:
            for empty in (group for group in evaluation.suite.groups if not group.arms):
                problem = (
                    f"The attacks of '{empty.name}' need a detector. Name one under `detectors`."
                )
                problems.found.append(InputError(problem))
        for evaluation in (e for e in self.evaluations if e.leave_families_out):
            with problems.noted():
                self._check_leaving_out(evaluation)
        named = {f"suites.{e.suite.name}": e.detectors or [] for e in self.evaluations}
        named["guard"] = [self.guard.detector] if self.guard.detector else []
        for where, names in named.items():
            for name in set(names) - set(self.roster.names):
                problems.found.append(unknown("detector", name, self.roster.names).within(where))

    def _check_leaving_out(self, evaluation: Evaluation) -> None:
        def families(groups: Iterable[Group]) -> set[str]:
            return {family(arm) for group in groups for arm in describe_arms(group)}

        for entry in self.roster.entries.values():
            used = families(g for g in self.mixture.groups if g.name in (entry.fit_on or [g.name]))
            for group in evaluation.suite.groups:
                require(
                    used - families([group]) or not used,
                    f"Leaving out the families of '{group.name}' leaves nothing to fit on. "
                    "Add other attacks to `fitting` or `fit_on`.",
                )

    def jury_of(self, evaluation: Evaluation, jury: Jury) -> Jury:
        """The detectors that a suite judges."""
        return jury.subset(evaluation.detectors or self.roster.names)

    def fitted_once(self, jury: Jury) -> Jury:
        """The detectors of the MEAD suites and the guard. DSS's protocol fits its own heads."""
        suites = (e for e in self.evaluations if e.suite.protocol == "mead")
        names = [name for e in suites for name in e.detectors or self.roster.names]
        if self.guard.detector:
            names += [self.guard.detector, *([] if names else jury.members_of(self.guard.detector))]
        return jury.subset(names or self.roster.names)

    def candidates(self, jury: Jury) -> Jury:
        """Those for the guard. An aggregate of all has the members of its first MEAD suite."""
        candidates = self.fitted_once(jury)
        suites = [self.jury_of(e, jury) for e in self.evaluations if e.suite.protocol == "mead"]
        for name, rule in candidates.aggregates.items():
            home = next((own for own in suites if name in own.aggregates), candidates)
            candidates.aggregates[name] = replace(rule, members=tuple(home.members_of(name)))
        return candidates


def _outline(evaluation: Evaluation) -> dict[str, Any]:
    """A suite's settings, with each group as its budget."""
    settings = vars(evaluation) | vars(evaluation.suite)
    del settings["suite"]
    return settings | {"groups": {group.name: group.budget for group in evaluation.suite.groups}}
