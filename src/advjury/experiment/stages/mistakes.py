"""The stage that collects a few of the guard's false alarms and missed attacks as images."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice, zip_longest

import torch
from torch import Tensor

from advjury.attacks import Group
from advjury.attacks.engine.running import Outcome
from advjury.detectors.jury import Jury
from advjury.distributed import ranks
from advjury.experiment.config.suites import adaptive_arms
from advjury.experiment.context import Context
from advjury.experiment.stage_record import Stage
from advjury.experiment.stages.features import FeatureJob, batch_size
from advjury.experiment.stages.fitted import FittedJury
from advjury.experiment.stages.guard import MadeGuard, conditions, rejected
from advjury.experiment.stages.score import OpenSuite
from advjury.guard import Guard
from advjury.reports.mistakes import Mistake, save_mistakes
from advjury.reports.pictures import to_bytes
from advjury.reports.run import grouped
from advjury.support.batches import AttackedBatch, ImageBatch
from advjury.support.budget_text import in_levels
from advjury.support.storage import fingerprint
from advjury.tables import ScoreTable

_MOST = 12  # of each kind
_MOST_PASSES = 500  # a longer attack is not made again for a picture
_IMAGES = "images.safetensors"


def open_mistakes(
    context: Context,
    fitted: FittedJury,
    jury: Jury,
    made: MadeGuard,
    suites: Sequence[OpenSuite],
    tables: Sequence[ScoreTable],
) -> Stage | None:
    """Open the stage for the guard that was `made` of this `jury`, before the evaluation's own.

    Args:
        tables: Rank zero's score tables, which need only be there when the stage runs.

    Returns:
        None for a run that was finished without this stage, since a finished run attacks no more.
    """
    runner, name = context.runner, made.summary["detector"]
    path = runner.folder.path
    older = ranks.on_root(lambda: (path / "evaluation").exists() > (path / "mistakes").exists())
    if older and all(job.stage.finished for suite in suites for job in suite.jobs):
        return None
    jobs = {
        (evaluation.suite.name, job.group.name): job
        for evaluation, judged, suite_jobs in suites
        if evaluation.split == "test" and evaluation.suite.protocol == "mead"
        for job in suite_jobs
        if name in judged.names and not adaptive_arms(job.data.suite)
    }

    def collect(stage: Stage) -> None:
        guard = Guard(context.classifier, jury, name, context.splits.preprocessing)
        guard.natural_scores = fitted.natural_scores(jury)[name]
        guard.false_alarm_rate = made.summary["false_alarm_rate"]
        scored = [(jobs[t.suite, t.group], t) for t in tables if (t.suite, t.group) in jobs]
        with runner.console.status(stage.name), jury.on(context.device):
            guard.to(context.device)
            found = list(islice(_false_alarms(context, guard, made), _MOST))
            found += _missed_attacks(context, guard, scored)
        save_mistakes(stage.folder / _IMAGES, found, guard.threshold)

    inputs = {"guard": next(s.result for s in runner.folder.stages if s.name == "guard")}
    inputs["features"] = fingerprint([[*key, job.stage.key] for key, job in jobs.items()])
    return runner.open(Stage(("mistakes",), {}, inputs, [_IMAGES], work=collect))


def _false_alarms(context: Context, guard: Guard, made: MadeGuard) -> Iterator[Mistake]:
    """Yield the rejected test images: clean, and after a harmless change that has more of them."""
    tested, size = context.splits["test"][: context.config.guard.images], batch_size(context)

    def alarms(condition: str) -> Iterator[Mistake]:
        known, change = made.rejections.get(condition), conditions(context)[condition]
        masks = rejected(context, guard, condition) if known is None else known.split(size)
        for batch, mask in zip(tested.batches(size), masks, strict=True):
            if mask.any():
                x = change(batch.images, batch.ids)[mask]
                sources = ImageBatch(batch.ids[mask], batch.labels[mask], batch.images[mask])
                yield from _judged(context, guard, sources, x, condition)

    measured = made.summary["measured"]
    clean, worst = measured[0], max(measured, key=lambda row: row["rejected"])
    shown = [clean] if worst is clean else [clean, worst]
    for row in shown:  # the counts say when to stop looking
        room = _MOST // len(shown) if row is clean else _MOST
        yield from islice(alarms(row["images"]), min(room, row["rejected"]))


def _missed_attacks(
    context: Context, guard: Guard, scored: Sequence[tuple[FeatureJob, ScoreTable]]
) -> Iterator[Mistake]:
    """Yield some attacks that the tables show as missed, if they still are when they are made again."""
    misses = [
        [(place, *miss) for miss in _misses(job, table, guard)]
        for place, (job, table) in enumerate(scored)
    ]
    misses.sort(key=lambda group: not (group and scored[group[0][0]][0].group.quantize))
    in_turn = islice(filter(None, chain(*zip_longest(*misses))), _MOST)
    for (place, arm), chosen in grouped(in_turn, lambda miss: miss[:2]).items():
        job, table = scored[place]
        alone = replace(job.group, arms={arm: job.group.arms[arm]}, _shared=None)
        cause = f"{table.suite}/{table.group}: {arm} ({in_levels(alone.budget)})"
        images, ids = job.data.selection("test"), [miss[2] for miss in chosen]
        wanted = torch.isin(images.ids, images.ids.new_tensor(ids))
        group = alone.seeded(context.config.seed)
        for attacked in _made_again(context, job, group, wanted):
            keep = attacked.fooled[:, 0]
            batch = ImageBatch(attacked.ids[keep], attacked.labels[keep], attacked.images[keep])
            judged = _judged(context, guard, batch, attacked.variants[keep, 0], cause)
            yield from (mistake for mistake in judged if not mistake.rejected)


def _made_again(
    context: Context, job: FeatureJob, group: Group, wanted: Tensor
) -> Iterator[AttackedBatch]:
    """Yield the job's `wanted` [N] images under a `group` of one arm, from the cache if it can."""
    classifier, images, missing = context.classifier, job.data.selection("test"), wanted.clone()
    cache = job.data.attacker.cache(classifier)
    # The cache knows only the whole batches that it was given.
    for rows in torch.arange(len(images), device=wanted.device).split(batch_size(context)):
        if not cache or not wanted[rows].any():
            continue
        batch, keep = images.batch(rows).to(context.device), wanted[rows].to(context.device)
        if stored := cache.stored(group, batch):
            known = {name: Outcome(x[keep], stalled[keep]) for name, (x, stalled) in stored.items()}
            batch = ImageBatch(batch.ids[keep], batch.labels[keep], batch.images[keep])
            yield group.attack(classifier, batch, known=known)
            missing[rows] = False
    if missing.any():
        yield group.attack(classifier, images.batch(missing.nonzero()[:, 0]).to(context.device))


def _misses(job: FeatureJob, table: ScoreTable, guard: Guard) -> list[tuple[str, int]]:
    """Return the shortest attack that was missed, and the image's id, for a group's first misses."""
    scores = table.versions(table.values[guard.detector])[1]
    passes = scores.new_tensor([arm.passes for arm in job.group.arms.values()])
    missed = table.fooled & table.correct[:, None] & (scores <= guard.threshold)
    shortest, columns = passes.where(missed, torch.inf).min(1)
    rows, arms = (shortest <= _MOST_PASSES).nonzero()[:_MOST, 0], list(job.group.arms)
    return [(arms[columns[row]], int(table.ids[row])) for row in rows]


def _judged(
    context: Context, guard: Guard, sources: ImageBatch, x: Tensor, cause: str
) -> Iterator[Mistake]:
    """Yield the guard's verdicts on versions `x` [N, C, H, W] of the `sources`, right or wrong."""
    verdict, names = guard(x), context.splits.label_names
    columns = (sources.ids, sources.labels, verdict.label, verdict.score, verdict.rejected)
    for image, *facts in zip(to_bytes(x), *(column.tolist() for column in columns), strict=True):
        number, label, predicted, score, is_rejected = facts
        label, predicted = (names.get(each, f"class {each}") for each in (label, predicted))
        yield Mistake(image.clone(), number, label, predicted, score, is_rejected, cause)
