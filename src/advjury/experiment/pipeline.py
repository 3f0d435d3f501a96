"""An experiment's stages, in order. Each has a file in `stages/`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from advjury.evaluation.results import Row
from advjury.experiment.estimate import estimate
from advjury.experiment.plan import Plan
from advjury.experiment.rehearsal import rehearse
from advjury.experiment.runner import running
from advjury.experiment.stages.aim import against_the_guard, aim
from advjury.experiment.stages.costs import Pace
from advjury.experiment.stages.evaluate import announce, evaluate
from advjury.experiment.stages.features import Features
from advjury.experiment.stages.fit import Fitting
from advjury.experiment.stages.guard import make_guard
from advjury.experiment.stages.score import Scoring
from advjury.experiment.stages.sections import trained_classifier
from advjury.support import ranks


class Pipeline(Plan):
    """Making one checks every setting and file. Nothing is written or trained before `run`."""

    def __init__(self, name: str, settings: Mapping[str, Any]) -> None:
        super().__init__(name, settings)
        self.untrained = rehearse(self)

    def run(self, out: Path, logger: str = "csv") -> list[Row]:
        """Run or resume in the folder `out`. Rank zero gets the rows of `results.csv`."""
        experiment, settings = self.experiment, self.resolved()
        with running(out, self.trainer, logger, settings, experiment.checkpoint_seconds) as runner:
            runner.folder.reuse(experiment.reuse or [])

            for choice in self.choices:
                runner.console.print(choice)
            classifier = trained_classifier(runner, self.classifier, self.planned_passes)
            features = Features(runner, experiment, classifier)
            pace = Pace(classifier, self.untrained, features.sample())
            far_along = (out / "guard").exists() or (out / "evaluation").exists()
            if ranks.rank() == 0 and not far_along:
                runner.console.print(estimate(self, pace, ranks.world_size()))

            trained = {name: own.run(runner, classifier) for name, own in self.trainings.items()}
            jury = self.roster.assemble(
                {n: own.module.network for n, own in self.trainings.items()}
            )

            for name in jury.members:
                features.prepare(jury.subset([name]), self.roster.entries[name], trained)

            fitting = Fitting(
                features, self.roster, self.fitted_once(jury), self.mixture, self.harmless
            )
            candidates, guard = self.candidates(jury), dict[str, Any]()
            if jury.detectors:
                fitting.run()
                guard = make_guard(fitting, candidates, self.guard, self.classifier.spec)

            suites = []
            for given in self.evaluations:
                evaluation, own = against_the_guard(
                    given, self.jury_of(given, jury), jury, candidates, guard.get("detector", "")
                )
                aimed, rate = aim(evaluation, own, fitting), self.guard.false_alarm_rate
                suites.append(Scoring(aimed, own, fitting, self.trainings, rate))
            rows = (
                evaluate(suites, pace, self.name, guard, settings)
                if suites
                else announce(runner, guard)
            )

            classifier.cpu()  # which frees its fast copy and its graphs
            return rows
