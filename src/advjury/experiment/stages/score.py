"""The stages that turn a suite's features into score tables."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import joblib
from torch import Tensor

from advjury.callbacks.writers import describe_arms
from advjury.detectors.jury import Jury
from advjury.evaluation import protocols
from advjury.evaluation.protocols import Arm, family
from advjury.experiment.config import Evaluation
from advjury.experiment.folder import Stage
from advjury.experiment.stages.features import FeatureJob
from advjury.experiment.stages.fit import Fitting
from advjury.experiment.stages.train import Training
from advjury.support.storage import fingerprint
from advjury.tables import FeatureTable, ScoreTable

_SCORES = "scores.safetensors"
_UNKNOWN: Arm = {}  # a checkpoint does not say which attacks it learnt from

Scored = tuple[Jury, FeatureTable, Mapping[str, Tensor]]


@dataclass
class Scoring:
    """One suite of an experiment, with the studies that reuse its features."""

    evaluation: Evaluation
    jury: Jury
    fitting: Fitting
    trainings: Mapping[str, Training]
    rate: float
    """Of false alarms, which sets the thresholds."""

    @cached_property
    def thresholds(self) -> dict[str, float]:
        """By detector, under MEAD's protocol."""
        return self.fitting.thresholds(self.jury, self.rate)

    def jobs(self) -> list[FeatureJob]:
        """A feature stage for each group."""
        suite, split = self.evaluation.suite, self.evaluation.split
        open_stage = partial(self.fitting.features.open, ("suites", suite.name), self.jury)
        noise = suite.protocol == "dss"
        groups = self.fitting.features.sharing(suite.groups, split, suite.images)
        return [open_stage(group, split, suite.images, noise=noise) for group in groups]

    def run(self, jobs: Sequence[FeatureJob]) -> Iterator[Path]:
        """Finish each group in turn, and yield its score table's file."""
        evaluation, name = self.evaluation, self.evaluation.suite.name
        for job in jobs:
            self.fitting.features.runner.run(job.stage)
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
        juries: dict[frozenset[str], Jury] = {}

        def without(first: int) -> Jury:
            """Those for later groups are fitted beside it, one for each core."""
            if left_out[first] not in juries:
                missing = [own for own in dict.fromkeys(left_out[first:]) if own not in juries]
                ahead = missing[: joblib.cpu_count()]
                juries.update(zip(ahead, self.fitting.without(self.jury.names, ahead), strict=True))
            return juries[left_out[first]]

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
        runner, rules = self.fitting.features.runner, self.evaluation.suite
        entries = self.fitting.roster.entries
        settings: dict[str, Any] = {
            "protocol": rules.protocol,
            "keep_misclassified": rules.keep_misclassified,
            "detectors": {name: entries[name].described for name in self.jury.detectors},
            "aggregates": {name: rule.describe() for name, rule in self.jury.aggregates.items()},
        }
        settings["false_alarm_rate"] = self.rate
        versions = [self.fitting.features.versions[name] for name in self.jury.members]
        inputs = {"features": job.stage.result, "detectors": fingerprint(versions)}
        split = self.evaluation.split
        note = "" if split == "test" else f"; on the {split} split"
        if source is not None:
            inputs["fitting features"] = source.stage.result
        elif self.jury.detectors:
            inputs["natural images"] = self.fitting.naturals.stage.result
            inputs |= {
                f"detector {name}": self.fitting.results[name] for name in self.jury.detectors
            }

        def write(stage: Stage) -> None:
            jury, features, scores = work()
            about = {name: self._about(jury, name, features, source, left_out) for name in scores}
            if source is None and scores:
                same = jury is self.jury
                thresholds = self.thresholds if same else self.fitting.thresholds(jury, self.rate)
            for name, own in about.items():
                own |= (
                    {"false_alarm_rate": self.rate} if source else {"threshold": thresholds[name]}
                )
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
        return runner.run(stage).folder / _SCORES

    def _about(
        self,
        jury: Jury,
        name: str,
        table: FeatureTable,
        source: FeatureJob | None,
        left_out: frozenset[str],
    ) -> dict[str, Any]:
        def trained_on(name: str) -> list[Arm]:
            needs = self.fitting.roster.entries[name].spec.trained_network
            if not (needs and (training := self.trainings[needs.section]).attacks):
                return []
            return [_UNKNOWN] if training.checkpoint else describe_arms(training.attacks.all)

        def learnt(name: str) -> list[Arm]:
            members = jury.members_of(name)
            if name in jury.aggregates:
                return [arm for member in members for arm in learnt(member)]
            if jury.detectors[name].gives_log_odds:
                return trained_on(name)
            if source is not None:
                return describe_arms(source.group)
            own = [arm for arm in self.fitting.arms(name) if family(arm) not in left_out]
            before = [arm for part in (name, *members) for arm in trained_on(part)]
            return own + before + jury.detectors[name].reference_attacks()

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
    """Return how the attacks that a detector learnt from relate to a group's, as tables store it."""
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
