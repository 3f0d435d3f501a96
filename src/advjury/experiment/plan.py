"""Checking an experiment before anything is trained or written."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor

from advjury.attacks import Group, Suite, load_suite
from advjury.callbacks.writers import describe_arms
from advjury.datamodules.examining import check_overlap
from advjury.datamodules.sources import is_download
from advjury.datamodules.surrogates import with_surrogates
from advjury.detectors import Detector
from advjury.detectors.jury import Jury
from advjury.errors import InputError, Problems, first_line, require, unknown
from advjury.evaluation.metrics import conformal_rank
from advjury.evaluation.protocols import family
from advjury.experiment.config import Evaluation, by_size, evaluations, sound_part
from advjury.experiment.roster import Roster
from advjury.experiment.stages.aim import adaptive_arms, against_each
from advjury.experiment.stages.fit import MOST_NATURALS
from advjury.experiment.stages.guard import GuardSettings
from advjury.experiment.stages.sections import ClassifierSection, trainings
from advjury.experiment.trainer_settings import read_trainer
from advjury.guard.harmless import read_harmless
from advjury.networks import Classifier
from advjury.networks.habits import NO_GRADIENT
from advjury.support.limits import check_limit
from advjury.support.settings import build, plain

_FEW_IMAGES = 50  # in the calibration split


class Plan:
    """An experiment's settings as objects, with every name, file and combination checked."""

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
        self._rehearse()

    @property
    def _detects(self) -> bool:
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
            fitting: Any = by_size(experiment.fitting, size) if self._detects else False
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
            unneeded = {"train", "reference", *([] if self._detects else ["fit"])} - needed
            rate = (self.guard if self._has("guard") else GuardSettings).false_alarm_rate
            # A user's own model may have met it too, so that one's splits stay while they can.
            least = _FEW_IMAGES * self.classifier.saved.is_downloaded
            data.allow_sharing_out(unneeded, max(least, 1 / rate - 1 if rate > 0 else 0))
        self.classifier.first  # noqa: B018
        self.choices += data.choices
        if self._has("guard") and self._detects:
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

    def _check_adaptive(self, jury: Jury) -> None:
        require(
            not adaptive_arms(self.mixture),
            "`fitting` holds an adaptive attack, which needs a fitted detector. Use `harden`.",
        )
        for name, entry in self.roster.entries.items():
            require(
                entry.harden is None or jury.detectors[name].head.needs_attacks,
                f"detectors.{name} has no head to harden. Remove `harden`.",
            )
        for evaluation in self.evaluations:
            own, where = self.jury_of(evaluation, jury), f"In suites.{evaluation.suite.name}"
            for arm in adaptive_arms(evaluation.suite):
                require(
                    evaluation.suite.protocol == "mead" and not evaluation.leave_families_out,
                    f"{where}: '{arm.family}' needs detectors that are fitted once. Use "
                    "`protocol: mead`, without leave_families_out.",
                )
                if arm.against not in own.names:
                    raise InputError(f"{where}: {unknown('detector', arm.against, own.names)}")

    def _check_without_attacks(self, jury: Jury) -> None:
        if not self._detects:
            require(self.evaluations, "There is nothing to do. Name `detectors` or `suites`.")
        if self.mixture.groups or not self._detects:
            return
        own, remedy = self.fitted_once(jury), "Name a suite as `fitting`, or leave it out."
        lent = {
            part for name in own.detectors for part in own.members_of(name)
        }  # for their features
        judged = [name for name in self.roster.listed if name not in lent]
        judged += [name for e in self.evaluations for name in e.detectors or ()]
        judged += [
            self.guard.detector or "",
            *(n for a in own.aggregates for n in own.members_of(a)),
        ]
        for name in (name for name in own.names if name in judged):
            rule = own.aggregates.get(name)
            learns = (
                not rule.vetoes and rule.calibrated
                if rule
                else own.detectors[name].head.needs_attacks
            )
            require(not learns, f"{name} is fitted on attacks, and `fitting` is false. {remedy}")
        if self.guard.detector is None:
            listed = [name for name in self.roster.listed if name in own.names]
            inner = {part for name in listed for part in own.behind(name).names if part != name}
            outer = [name for name in listed if name not in inner]
            require(
                len(outer) == 1, "With no attacks to choose the guard by, set `guard.detector`."
            )
            self.guard = replace(self.guard, detector=outer[0])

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

    def _rehearse(self) -> None:
        """Put untrained networks together as the trained ones will be, to meet any error now."""
        data, given, classifier = self.experiment.data, self.classifier.given, self.classifier.first
        networks = {name: own.untrained(classifier) for name, own in self.trainings.items()}
        self.untrained = jury = self.roster.assemble(networks)
        x, problems = data["calibration"].batch(slice(2)).images, Problems()
        classifier.cpu().check(x)
        with problems.noted():
            self._check_adaptive(jury)
        with problems.noted():
            self._check_without_attacks(jury)
        with problems.noted():
            self._check_work(classifier.cpu(), x)
        needed = {"test", *["fit"] * self._detects} | (
            {"train"} if networks or given is None else set()
        )
        for name, detector in jury.members.items():
            with problems.noted():
                _try_out(name, detector, classifier, x)
                if split := detector.reference_split:
                    needed.add(split)
                    labels = data[split][: self.experiment.reference_images].given_labels
                    if labels is not None and (change := detector.adaptation(labels)):
                        self.choices.append(f"{name} {change}")
        problems.report()
        check_overlap(data, {"calibration", *needed})
        for own in (self.fitted_once(jury), *(self.jury_of(e, jury) for e in self.evaluations)):
            for name, aggregate in own.aggregates.items():
                least = 3 if aggregate.rule == "trimmed" else 1
                enough = len(own.members_of(name)) >= least
                require(enough, f"{name} needs {least} or more members. Add detectors beside it.")

    def _check_work(self, classifier: Classifier, x: Tensor) -> None:
        experiment, suites = self.experiment, [self.mixture, *(e.suite for e in self.evaluations)]
        count = min(experiment.batch_size, len(experiment.data["test"]))
        check_limit("batch_size × an image's values", count * x[0].numel(), 2**30)
        arms = (arm for suite in suites for group in suite.groups for arm in group.arms.values())
        if arm := next((arm for arm in arms if arm.needs_gradient), None):
            require(
                not classifier.check(x, gradients=True).detached,
                f"The model's outputs have no gradient, which '{arm.family}' needs. Look for "
                f"`no_grad`, `detach` or quantised layers. {NO_GRADIENT}",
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


@torch.no_grad()
def _try_out(name: str, detector: Detector, classifier: Classifier, x: Tensor) -> None:
    try:
        classifier.with_hidden(x, detector.hidden_layers(classifier, x))
        if detector.reference_split is None:
            detector.features(classifier, x)
    except InputError as error:
        raise error.within(f"detectors.{name}") from None
    except (RuntimeError, TypeError, ValueError, IndexError) as error:
        raise InputError(
            f"detectors.{name} fails on images {list(x.shape)}: {first_line(error)}. "
            "Check its code and its `input`."
        ) from error


def _outline(evaluation: Evaluation) -> dict[str, Any]:
    """A suite's settings, with each group as its budget."""
    settings = vars(evaluation) | vars(evaluation.suite)
    del settings["suite"]
    return settings | {"groups": {group.name: group.budget for group in evaluation.suite.groups}}
