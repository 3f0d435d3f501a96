"""From an experiment's settings to a checked `Config`. No image is opened and no model loaded."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from advjury.attacks import Group, Suite
from advjury.callbacks.writers import describe_arms
from advjury.data.load_data import Data
from advjury.detectors.jury import Jury
from advjury.errors import InputError, Problems, require, unknown
from advjury.evaluation.protocols import family
from advjury.experiment.config.detectors import Roster
from advjury.experiment.config.opinion import OpinionSettings
from advjury.experiment.config.study import Study
from advjury.experiment.config.suites import Evaluation, by_size, read_evaluations, read_fitting
from advjury.experiment.config.trainer import TrainerSettings, read_trainer
from advjury.experiment.config.training import SECTIONS, Training, read_training, read_trainings
from advjury.guard.harmless import Harmless, read_harmless
from advjury.support.settings import arguments, build, plain

_CACHE_GIGABYTES = 2


@dataclass(frozen=True)
class GuardSettings:
    """A guard is the classifier with one detector and a threshold. This section chooses those two.

    Args:
        detector: The name of the detector that decides. By default the run chooses the one that
            catches most attacks on the calibration split, among them kinds of attack that it was
            not fitted on. The candidates are the detectors of the MEAD suites, or all if there is
            no such suite. `guard.json` lists their figures.
        false_alarm_rate: The share of clean images that the guard may reject.
        images: How many test images the guard's false alarms are counted on.
        keep_images: Save the guard even if one of your detectors stores images that it learnt from,
            which the guard's files then reveal.
    """

    detector: str | None = None
    false_alarm_rate: float = 0.05
    images: int = 500
    keep_images: bool = False

    def __post_init__(self) -> None:
        require(self.images >= 1, f"images must be at least 1, not {self.images}.")


@dataclass(frozen=True)
class Config:
    """An experiment's checked sections; docs/reference/experiments.md explains them.

    Args:
        settings: The mapping that all this was read from.
        trainings: The training sections that the detectors need, by name.
        data: The images, and how they are split.
        classifier: The model to protect: a trained one, or how to train one. One word, such as
            `timm/resnet18.a1_in1k`, names a published model and replaces any earlier one. The name
            of a checkpoint replaces only the weights.
        detectors: The detectors to fit and compare. Without any, the run measures the accuracy
            under attack and makes no guard. Here and under `fitting` and `suites`, a number or a
            list may be written as `{small: 200, large: 30}`, where `large` applies to images of
            more than 128×128 pixels.
        fitting: The attacks that detectors learn from; by default the suite `mixture`, and with
            `false` none. If the suite sets `images`, each of its groups attacks the next so many.
            Attacks on 8-bit images are rounded to 8 bits, unless the suite sets `quantize: false`.
        suites: The attacks that detectors are evaluated on. This key is required; `false` ends the
            run once the guard is made.
        harmless: Everyday changes to images, such as JPEG compression, that the guard should
            accept.
        guard: Which detector the guard uses, and how many clean images it may reject.
        trainer: The devices and the precision of training, and other arguments of Lightning's
            Trainer.
        opinion: The published network that the detector `opinion` uses.
        study: Published figures that the report shows beside the run's.
        seed: The seed of the initial weights, the order of batches and the attacks. The split has
            another, `data.seed`.
        reference_images: The most clean images that a detector may keep or summarise for
            comparison.
        batch_size: How many images each device attacks and scores at once. A GPU joins small
            batches.
        cache_attacks: Whether attacked images are kept, so that a new detector needs no new
            attacks. By default up to 2 GB are kept in the run's folder, under `attacks/`. `true`
            keeps all, a folder's path keeps all in that folder, and `false` keeps none.
        cache_gigabytes: Your own limit for the size of the attacked images that are kept.
        reuse: Folders or globs of other runs. Their finished stages are copied where settings and
            inputs match, without logs and training checkpoints. A relative path starts from the
            folder that holds this run's folder.
        checkpoint_seconds: How often training and evaluation save their progress within an epoch.
    """

    name: str
    settings: Mapping[str, Any]
    trainings: Mapping[str, Training]
    data: Data
    classifier: Training
    detectors: Roster
    fitting: Suite
    suites: list[Evaluation]
    harmless: Harmless
    guard: GuardSettings
    trainer: TrainerSettings
    opinion: OpinionSettings
    study: Study = field(default_factory=Study)
    seed: int = 0
    reference_images: int = 10_000
    batch_size: int = 100
    cache_attacks: bool | str | None = None
    cache_gigabytes: float | None = None
    reuse: list[str] | str | None = None
    checkpoint_seconds: float = 120

    @property
    def cache_limit(self) -> float:
        """Return the most bytes of attacked images to keep. Who asks for a cache gets all of them."""
        usual = _CACHE_GIGABYTES if self.cache_attacks is None else math.inf
        return 1e9 * (usual if self.cache_gigabytes is None else self.cache_gigabytes)

    def cache_folder(self, out: Path) -> Path | None:
        """Return where the run in the folder `out` keeps attacked images, if it does."""
        if self.cache_attacks is None or self.cache_attacks is True:
            return out / "attacks"
        return Path(self.cache_attacks) if self.cache_attacks else None

    def describe(self) -> dict[str, Any]:
        """Return the settings with their defaults, as plain values."""
        described: dict[str, Any] = {"seed": self.seed, "batch_size": self.batch_size}
        described["data"] = self.data.describe()
        described["trainer"] = asdict(self.trainer.hardware) | self.trainer.describe()
        for training in (self.classifier, *self.trainings.values()):
            described["/".join(training.place)] = training.describe()
        described["detectors"] = {name: e.described for name, e in self.detectors.entries.items()}
        described["detectors"] |= {n: a.describe() for n, a in self.detectors.aggregates.items()}
        if self.detectors.has_opinion:
            described["opinion"] = asdict(self.opinion)
        described["fitting"] = Evaluation(self.fitting).describe()
        described |= {"harmless": self.harmless.describe(), "guard": asdict(self.guard)}
        described["suites"] = {e.suite.name: e.describe() for e in self.suites}
        return plain(described)

    def jury_of(self, evaluation: Evaluation, jury: Jury) -> Jury:
        """Return the part of `jury` that a suite judges."""
        return jury.subset(evaluation.detectors or self.detectors.names)

    def fitted_once(self, jury: Jury) -> Jury:
        """Return the part of `jury` for MEAD suites and the guard. DSS's protocol fits its own heads."""
        suites = (e for e in self.suites if e.suite.protocol == "mead")
        names = [name for e in suites for name in e.detectors or self.detectors.names]
        if self.guard.detector:
            names += [self.guard.detector, *([] if names else jury.members_of(self.guard.detector))]
        return jury.subset(names or self.detectors.names)

    def candidates(self, jury: Jury) -> Jury:
        """Return the detectors among which the guard's is chosen.

        If a rule such as `mean-all` becomes the guard, it combines the detectors of the first MEAD
        suite that lists it.
        """
        candidates = self.fitted_once(jury)
        juries = [self.jury_of(e, jury) for e in self.suites if e.suite.protocol == "mead"]
        for name, rule in candidates.aggregates.items():
            home = next((judged for judged in juries if name in judged.aggregates), candidates)
            candidates.aggregates[name] = replace(rule, members=tuple(home.members_of(name)))
        return candidates


def read_config(name: str, settings: Mapping[str, Any], scope: str = "") -> Config:
    """Check each section, and list all problems together. `scope` is that of `TrainerSettings`."""
    problems = Problems()

    def read(reader: Any, *given: Any) -> Any:
        with problems.noted():
            return reader(*given)

    keys = [key.name for key in fields(Config)]
    sections, plain_keys = keys[: keys.index("study")], keys[keys.index("study") :]
    known = [*keys[keys.index("data") :], *SECTIONS, "repeat"]
    problems.found += [unknown("key", key, known) for key in settings if key not in known]
    if "suites" not in settings and not problems.found:  # a mistyped key may be that one
        problems.found.append(
            InputError(
                "suites is missing. Add the sets of attacks to test with, as in `suites: [mead]`."
            )
        )
    given = {key: value for key, value in settings.items() if key in plain_keys}
    values = read(arguments, Config, given, "", tuple(sections))
    if values and min(values["batch_size"], values["reference_images"]) < 1:
        problems.found.append(InputError("batch_size and reference_images must be at least 1."))
    if values and (values["cache_gigabytes"] or 0) < 0:
        problems.found.append(InputError("cache_gigabytes must not be negative."))

    data = settings.get("data")
    data = data if isinstance(data, Data) else read(build, Data, data, "data")
    data_dir = Path((data or Data).data_dir).expanduser()
    trainer = read(read_trainer, settings.get("trainer"), scope)
    harmless = read(read_harmless, settings.get("harmless"))
    guard = read(build, GuardSettings, settings.get("guard"), "guard")
    opinion = read(build, OpinionSettings, settings.get("opinion"), "opinion")
    detectors = read(Roster, by_size(settings.get("detectors"), "small"))
    trainings = detectors and read(read_trainings, settings, detectors, data_dir)
    listed, left_out = (detectors.listed, detectors.left_out) if detectors else ([], ())
    suites = read(read_evaluations, settings, listed, "small", left_out)
    fitting = read(read_fitting, settings, not detectors or bool(detectors.names), "small")
    module, section = SECTIONS["classifier"], settings.get("classifier")
    classifier = read(read_training, "classifier", module, section, data_dir)
    if None not in (detectors, guard, fitting, suites):
        _check_names(detectors, guard, fitting, suites, problems)
    for training in trainings.values() if trainings and trainer else ():
        read(trainer.check, training.new_module())
    problems.report()
    checked = trainings, data, classifier, detectors, fitting, suites, harmless, guard, trainer
    return Config(name, settings, *checked, opinion, **values)


def _check_names(
    detectors: Roster,
    guard: GuardSettings,
    fitting: Suite,
    suites: list[Evaluation],
    problems: Problems,
) -> None:
    """Check what the sections say of one another."""
    groups, found = [group.name for group in fitting.groups], problems.found
    for name, entry in detectors.entries.items():
        for group in set(entry.fit_on or ()) - set(groups):
            found.append(unknown("group", group, groups).within(f"detectors.{name}.fit_on"))
    for evaluation in suites:
        for name in (group.name for group in evaluation.suite.groups if not group.arms):
            problem = f"The attacks of '{name}' need a detector. Name one under `detectors`."
            found.append(InputError(problem))
        if evaluation.leave_families_out:
            with problems.noted():
                _check_leaving_out(detectors, fitting, evaluation.suite)
    named = {f"suites.{e.suite.name}": e.detectors or [] for e in suites}
    named["guard"] = [guard.detector] if guard.detector else []
    for where, names in named.items():
        for name in set(names) - set(detectors.names):
            found.append(unknown("detector", name, detectors.names).within(where))


def _check_leaving_out(detectors: Roster, fitting: Suite, suite: Suite) -> None:
    def families(groups: Iterable[Group]) -> set[str]:
        return {family(arm) for group in groups for arm in describe_arms(group)}

    for entry in detectors.entries.values():
        used = families(g for g in fitting.groups if g.name in (entry.fit_on or [g.name]))
        for group in suite.groups:
            require(
                used - families([group]) or not used,
                f"`leave_families_out` removes the kinds of attack in '{group.name}' from fitting, "
                "which leaves nothing to fit on. Add other attacks to `fitting` or `fit_on`.",
            )
