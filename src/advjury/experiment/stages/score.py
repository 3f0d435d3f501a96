"""The stages that turn a suite's features into score tables."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import joblib
from torch import Tensor

from advjury.callbacks.writers import describe_arms
from advjury.detectors.jury import Jury
from advjury.evaluation import protocols
from advjury.evaluation.protocols import Arm, family
from advjury.experiment.config.suites import Evaluation
from advjury.experiment.context import Context
from advjury.experiment.stage_record import Stage
from advjury.experiment.stages.features import FeatureJob, open_features, sharing_passes
from advjury.experiment.stages.fit import refit_without
from advjury.experiment.stages.fitted import FittedJury
from advjury.support.storage import fingerprint
from advjury.tables import FeatureTable, ScoreTable

_SCORES = "scores.safetensors"
_UNKNOWN: Arm = {}  # a checkpoint does not say which attacks it learnt from

Scored = tuple[Jury, FeatureTable, Mapping[str, Tensor]]


class OpenSuite(NamedTuple):
    """A suite with the jury that it judges, and a feature stage for each of its groups."""

    evaluation: Evaluation
    jury: Jury
    jobs: list[FeatureJob]


def open_suite(
    context: Context, fitted: FittedJury, evaluation: Evaluation, jury: Jury
) -> OpenSuite:
    """Open the suite's feature stages, so that it is known which are finished."""
    suite, split = evaluation.suite, evaluation.split
    open_job = partial(open_features, context, fitted.versions, ("suites", suite.name), jury)
    groups = sharing_passes(context, suite.groups, split, suite.images)
    dss, jobs = suite.protocol == "dss", list[FeatureJob]()
    for group in groups:
        # Under DSS's protocol the clean images are a third of each group's work.
        first = jobs[0] if dss and jobs else None
        jobs.append(open_job(group, split, suite.images, noise=dss, first=first))
    return OpenSuite(evaluation, jury, jobs)


@dataclass(frozen=True)
class Scoring:
    """Scores one suite, and the studies that reuse its features."""

    context: Context
    fitted: FittedJury
    evaluation: Evaluation
    jury: Jury

    @cached_property
    def thresholds(self) -> dict[str, float]:
        """Return each detector's threshold under MEAD's protocol."""
        return self.fitted.thresholds(self.jury, self.context.config.guard.false_alarm_rate)

    @cached_property
    def refitted(self) -> dict[frozenset[str], FittedJury]:
        """Return the juries that were fitted again so far, by the attack families left out."""
        return {}

    def run(self, jobs: Sequence[FeatureJob]) -> Iterator[Path]:
        """Finish each group in turn, and yield its score table's file."""
        evaluation, name = self.evaluation, self.evaluation.suite.name
        for job in jobs:
            self.context.runner.run(job.stage)
            if evaluation.suite.protocol == "dss":
                yield self._stage(name, job, partial(self._folds, job, job), source=job)
            else:
                yield self._stage(name, job, partial(self._fixed, job, lambda: self.jury))

        if not self.jury.detectors:
            return
        for source in (job for job in jobs if job.group.name == evaluation.transfer_from):
            for job in (job for job in jobs if job is not source):
                work = partial(self._folds, job, source)
                yield self._stage(f"{name}-from-{source.group.name}", job, work, source=source)

        left_out = [frozenset(map(family, describe_arms(job.group))) for job in jobs]
        juries = self.refitted

        def without(first: int) -> Jury:
            """Return a group's jury. The juries of later groups are fitted beside it, one a core."""
            if left_out[first] not in juries:
                missing = [each for each in dict.fromkeys(left_out[first:]) if each not in juries]
                ahead = missing[: joblib.cpu_count()]
                refitted = refit_without(self.context, self.fitted, self.jury.names, ahead)
                juries.update(zip(ahead, refitted, strict=True))
            return juries[left_out[first]].jury

        for index, job in enumerate(jobs) if evaluation.leave_families_out else ():
            work = partial(self._fixed, job, partial(without, index))
            yield self._stage(f"{name}-unseen", job, work, left_out=left_out[index])

    def _fixed(self, job: FeatureJob, fitted: Callable[[], Jury]) -> Scored:
        jury, table = fitted(), job.table()
        return jury, table, jury.score(table.values)

    def _folds(self, job: FeatureJob, source: FeatureJob) -> Scored:
        keep = self.evaluation.suite.keep_misclassified
        table, fitting = (t.rows(t.correct | keep) for t in (job.table(), source.table()))
        return self.jury, table, protocols.cross_validate(self.jury, table, fitting)

    def _stage(
        self,
        suite: str,
        job: FeatureJob,
        work: Callable[[], Scored],
        source: FeatureJob | None = None,
        left_out: frozenset[str] = frozenset(),
    ) -> Path:
        config, fitted, rules = self.context.config, self.fitted, self.evaluation.suite
        entries, rate = config.detectors.entries, config.guard.false_alarm_rate
        settings: dict[str, Any] = {
            "protocol": rules.protocol,
            "keep_misclassified": rules.keep_misclassified,
            "detectors": {name: entries[name].described for name in self.jury.detectors},
            "aggregates": {name: rule.describe() for name, rule in self.jury.aggregates.items()},
        }
        settings["false_alarm_rate"] = rate
        versions = [fitted.versions[name].hash for name in self.jury.members]
        inputs = {"features": job.stage.result, "detectors": fingerprint(versions)}
        split = self.evaluation.split
        note = "" if split == "test" else f"; on the {split} split"
        if source is not None:
            inputs["fitting features"] = source.stage.result
        elif self.jury.detectors:
            inputs["natural images"] = fitted.naturals.result
            inputs |= {f"detector {name}": fitted.hashes[name] for name in self.jury.detectors}

        def write(stage: Stage) -> None:
            jury, features, scores = work()
            about = {name: self._about(jury, name, features, source, left_out) for name in scores}
            if source is None and scores:
                same = jury is self.jury
                thresholds = (
                    self.thresholds if same else self.refitted[left_out].thresholds(jury, rate)
                )
            for name, facts in about.items():
                facts |= {"false_alarm_rate": rate} if source else {"threshold": thresholds[name]}
            table = ScoreTable(
                **vars(replace(features, values=dict(scores), budget=features.budget + note)),
                suite=suite,
                protocol=rules.protocol,
                keep_misclassified=rules.keep_misclassified,
                detectors=about,
                dropped=len(job.data.selection("test")) - len(features),
            )
            table.save(stage.folder / _SCORES)

        stage = Stage(("scores", suite, job.group.name), settings, inputs, [_SCORES], work=write)
        return self.context.runner.run(stage).folder / _SCORES

    def _about(
        self,
        jury: Jury,
        name: str,
        table: FeatureTable,
        source: FeatureJob | None,
        left_out: frozenset[str],
    ) -> dict[str, Any]:
        config = self.context.config

        def trained_on(name: str) -> list[Arm]:
            needs = config.detectors.entries[name].spec.trained_network
            training = config.trainings.get(needs.section) if needs else None
            if training is None or not training.curriculum:
                return []
            return [_UNKNOWN] if training.checkpoint else describe_arms(training.curriculum.all)

        def learnt(name: str) -> list[Arm]:
            members = jury.members_of(name)
            if name in jury.aggregates:
                return [arm for member in members for arm in learnt(member)]
            if jury.detectors[name].gives_log_odds:
                return trained_on(name)
            if source is not None:
                return describe_arms(source.group)
            by_head = [arm for arm in self.fitted.arms(name) if family(arm) not in left_out]
            before = [arm for part in (name, *members) for arm in trained_on(part)]
            return by_head + before + jury.detectors[name].reference_attacks()

        about = _relation(table.arms, learnt(name))
        scorers = jury.names if source else jury.scorers
        if members := [member for member in jury.members_of(name) if member in scorers]:
            about["members"] = members
        if name in jury.detectors:
            folded = source is not None  # each fold's head already gives log-odds
            about["calibration"] = (
                [1.0, 0.0] if folded else jury.detectors[name].calibration.tolist()
            )
        return about


def _relation(tested: Sequence[Arm], fitted: Sequence[Arm]) -> dict[str, Any]:
    """Return how the attacks that a detector learnt from relate to a group's, as tables store it.

    `related attacks` are of the same family, but have another budget. `unknown attacks` are those
    of a network from a checkpoint. Calibration does not count as learning, since it changes no
    member's ranking.
    """
    if _UNKNOWN in fitted or not fitted:
        return {"fitted_on": "unknown attacks" if fitted else "no attack", "fitted_here": False}
    group, known = (
        {(arm["attack"], arm["norm"], arm["eps"]) for arm in arms} for arms in (tested, fitted)
    )
    if group & known:
        relation = "this attack" if group <= known else "part of this group"
    else:
        related = set(map(family, tested)) & set(map(family, fitted))
        relation = "related attacks" if related else "other attacks"
    attack, norm, eps = next(iter(known))
    parts = (attack, norm and f"L{norm}", eps and f"{eps:.4g}")
    attacks = f"a mixture of {len(known)}" if len(known) > 1 else " ".join(filter(None, parts))
    return {"fitted_on": f"{relation} ({attacks})", "fitted_here": bool(group & known)}
