"""This module attacks a set of images and saves the results, as `advjury attack` does."""

import hashlib
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from advjury.attacks import Attack, FromFile, Group, StalledAttackWarning, Suite, norms
from advjury.attacks.adaptive import Adaptive
from advjury.attacks.engine.running import predict
from advjury.data.stores import UNKNOWN, spread
from advjury.data.surrogates import with_surrogates
from advjury.detectors.attack_target import MOST_GUIDES
from advjury.errors import require
from advjury.evaluation.results import counted
from advjury.exchange.attack_choice import budget_of, folders_of, read_attacks
from advjury.exchange.attack_folder import TABLE, AttackFolder, Row, check_apart, png_names
from advjury.exchange.labels import clean_labels
from advjury.exchange.tables import attack_summary
from advjury.exchange.victims import Victim, load_victim
from advjury.guard import Guard
from advjury.networks.model_checks import NO_GRADIENT
from advjury.reports.terminal import plain_console, print_table
from advjury.support.batches import AttackedBatch, ImageBatch
from advjury.support.devices import best_device, check_device
from advjury.support.image_sets import FileSet, ImageSet, open_images
from advjury.support.progress import Bar
from advjury.support.settings import plain
from advjury.support.storage import fingerprint, read_tensors, write_tensors

_CPU_BATCH = 64


def attack(
    model: Any,
    images: Any,
    out: str | Path,
    attack: Any = None,
    *,
    eps: float | str | None = None,
    suite: Any = None,
    settings: Mapping[str, Any] | None = None,
    labels: Any = None,
    device: str | torch.device | None = None,
    batch_size: int | None = None,
    data_dir: str | Path | None = None,
    force: bool = False,
) -> list[Row]:
    """Attack images, and save them as PNG files with `attacks.csv`. The same call again resumes.

    Return a row for each attack, with its `folder` and `budget`, and the counts `images`, `correct`
    before the attack, `fooled` as saved, and `stalled`. An adaptive attack adds `evaded`.

    A universal attack learns its pattern on the images that it attacks, so it does better on them
    than on others.

    Args:
        model: A `Guard` or its folder, a published model's name, an experiment file, the settings
            of `classifier:`, or an `nn.Module` that takes pixels in [0, 1].
        images: Files and folders, a `.npy`, `.npz` or `.pt` file, an array, or `(images, labels)`.
        out: The output folder, which may not lie in a folder of the originals.
        attack: A name, an `Attack` or a list of them; `pgd` by default.
        eps: The largest change that the attack may make, such as 8/255.
        suite: Instead of `attack`: a suite's name, file or settings.
        settings: Other settings of the attack, such as `{"steps": 50}`, or with `suite` the keys of
            that suite.
        labels: An array, a file or `predicted`, in place of the images' own labels.
        device: By default a `Guard`'s own, and otherwise a GPU if there is one.
        batch_size: How many images are attacked and saved at once.
        data_dir: Where checkpoints are looked for.
        force: Replace other files, and the results of other settings.
    """
    require(batch_size is None or batch_size >= 1, "The batch size must be at least 1.")
    chosen, folder = read_attacks(attack, suite, eps, settings or {}), Path(out).expanduser()
    clean = open_images(images)
    check_apart(folder, images)
    names = png_names(clean)[: chosen.images]
    if device is None:
        device = model.natural_scores.device if isinstance(model, Guard) else best_device()
    check_device(device)
    console = plain_console()
    with console.status("Checking the model and the images"):
        victim = load_victim(model, clean, data_dir)
        victim.check_shape(clean)
        require(
            victim.shaping.channels <= 4,
            f"PNG files cannot hold {victim.shaping.channels} channels. Attack the tensors in "
            "Python instead, with `advjury.attacks`.",
        )
        (victim.guard or victim.classifier).to(device)
        pixels = _checked_pixels(clean, victim)
        found = clean_labels(clean, victim, labels)
        job = _Job(victim, clean, found.values, names, torch.device(device))
        groups = job.ready(chosen)

    described = {
        "model": fingerprint(victim.classifier.fingerprint(), victim.code),
        "detector": job.judge and fingerprint(job.judge.natural_scores, job.judge.threshold),
        "images": fingerprint(pixels, names),
        "labels": fingerprint(found.values),
        "settings": fingerprint(plain([[group.name, group.describe()] for group in groups])),
    }
    output, homes = AttackFolder(folder, described, clean.files, force), folders_of(chosen)
    with output.claimed(_joined(home, name) for arms in homes for home in arms for name in names):
        size = "×".join(map(str, victim.shaping.shape[:0:-1]))
        console.print(
            f"Attacking {counted(len(names), 'image')} at {size} pixels, on {job.device}. "
            f"The labels are {found.origin}."
        )
        with Bar("attack", console, len(groups) * len(names)) as bar:
            for number, group in enumerate(groups):
                for done in job.attack_all(output, number, group, homes[number], batch_size):
                    bar.show(number * len(names) + done)
        output.write_table(output.rows(len(groups), len(names)))
        summary = _summary(output.rows(len(groups), len(names)), folder)
    print_table(console, attack_summary(summary))
    console.print(f"\nImages:  {folder}\nTable:   {folder / TABLE}")
    if stalled := sum(row["stalled"] for row in summary):
        message = (
            f"{counted(stalled, 'attack')} failed after zero or non-finite gradients. That is not "
            "robustness: try an attack without gradients."
        )
        warnings.warn(message, StalledAttackWarning, stacklevel=2)
    return summary


@dataclass(eq=False)
class _Job:
    """This attacks the first of the `clean` images, one for each of the output `names`."""

    victim: Victim
    clean: ImageSet
    labels: Tensor
    names: list[str]
    device: torch.device
    judge: Guard | None = None
    """This guard's verdicts are recorded, because an attack knows it."""

    def ready(self, suite: Suite) -> Sequence[Group]:
        """Return the groups with their surrogates loaded and their adaptive attacks aimed."""
        classifier, guard = self.victim.classifier, self.victim.guard
        arms = [arm for group in suite.groups for arm in group.arms.values()]
        x = self.batch(range(1)).images
        for arm in (arm for arm in arms if arm.needs_gradient and arm.surrogate is None):
            require(
                not classifier.check(x, gradients=True, random=arm.eot > 1).detached,
                f"The model's outputs have no gradient, which '{arm.family}' needs. {NO_GRADIENT}",
            )
        classifier.planned_passes = len(self.names) * sum(arm.passes for arm in arms)
        targets = {}
        for arm in (arm for arm in arms if isinstance(arm, Adaptive)):
            require(
                guard,
                f"The attack '{arm.family}' needs a detector. Name a guard's folder as the model.",
            )
            if guard and arm.against not in targets:
                guides = self.batch(spread(len(self.names), MOST_GUIDES)).images
                targets[arm.against], self.judge = guard.as_target(arm.against, guides), guard

        def aimed(arm: Attack) -> Attack:
            if isinstance(arm, FromFile):
                files = self.clean.files if isinstance(self.clean, FileSet) else []
                return arm.for_sources(self.victim.shaping, files)
            return arm.aimed_at(targets[arm.against]) if isinstance(arm, Adaptive) else arm

        suite = suite.with_arms(aimed)
        if any(arm.surrogate is not None for arm in arms):
            suite = with_surrogates(suite, self.victim.sample(self.clean, self.labels))
        return suite.groups

    def batch(self, rows: Sequence[int]) -> ImageBatch:
        """Return these images on the device, with predictions where they have no labels."""
        ids = torch.tensor(rows, device="cpu")
        x = self.clean.read(rows, self.victim.shaping).to(self.device)
        y = self.labels[ids].to(self.device)
        if (y == UNKNOWN).any():
            y = y.where(y != UNKNOWN, predict(self.victim.classifier, x).argmax(1))
        return ImageBatch(ids.to(self.device), y, x)

    def attack_all(
        self, output: AttackFolder, number: int, group: Group, homes: list[str], size: int | None
    ) -> Iterator[int]:
        """Attack and save the batches that are not done, and yield the images done after each."""
        if size is None:
            size = self.victim.classifier.pass_size(self.batch(range(1)).images)
            size = min(2 * size, _CPU_BATCH) if self.device.type == "cpu" else size
        start = 0
        while start < len(self.names):
            count, done = output.recorded(number, start)
            rows = range(start, min(start + (count or size), len(self.names)))
            if not done:
                group = self._with_patterns(group, output.place(f"patterns-{number}.safetensors"))
                attacked = group.attack(self.victim.classifier, self.batch(rows))
                levels = (255 * attacked.variants).round().byte()
                output.save(number, start, levels, self._rows(group, homes, attacked, levels))
            yield (start := rows.stop)

    def _with_patterns(self, group: Group, path: Path) -> Group:
        """Return `group` with its universal patterns, which are learnt once and kept for a resume."""
        if not group.unfitted:
            return group
        if not path.is_file():
            batch = self.batch(spread(len(self.names), group.examples))
            write_tensors(path, group.learn_patterns(self.victim.classifier, batch), {})
        return group.with_patterns(read_tensors(path)[0])

    def _rows(
        self, group: Group, homes: list[str], attacked: AttackedBatch, levels: Tensor
    ) -> list[Row]:
        """Return a row of the table for each of the saved `levels` [N, A, C, H, W]."""
        x, y, ids = attacked.images, attacked.labels, attacked.ids.tolist()
        files = self.clean.names if isinstance(self.clean, FileSet) else range(self.clean.count)
        by_arm = []
        for place, (name, arm) in enumerate(group.arms.items()):
            saved, targets = attacked.variants[:, place], arm.targets_for(x, y, attacked.logits)
            columns: dict[str, Any] = {
                "file": [_joined(homes[place], self.names[row]) for row in ids],
                "original": [files[row] for row in ids],
                "attack": [homes[place] or name] * len(ids),
                "label": y.tolist(),
                "clean_prediction": attacked.logits.argmax(1).tolist(),
                "prediction": attacked.variant_logits[:, place].argmax(1).tolist(),
                "target": [""] * len(ids) if targets is None else targets.tolist(),
                "success": attacked.fooled[:, place].tolist(),
            }
            if self.judge is not None:
                columns["rejected"] = self.judge(saved).rejected.tolist()
            for norm in ("inf", "2", "1"):
                sizes = norms.size(saved - x, norm).tolist()
                columns[f"l{norm}"] = [float(f"{size:.6g}") for size in sizes]
            columns["l0"] = (levels[:, place] != (255 * x).round()).any(1).sum((1, 2)).tolist()
            columns["stalled"] = (attacked.stalled & ~attacked.fooled)[:, place].tolist()
            columns["budget"] = [budget_of(arm)] * len(ids)
            cells = zip(*columns.values(), strict=True)
            by_arm.append([dict(zip(columns, row, strict=True)) for row in cells])
        return [row for rows in zip(*by_arm, strict=True) for row in rows]


def _checked_pixels(clean: ImageSet, victim: Victim) -> str:
    """Return a hash of all images. Reading them now finds a bad one before any is attacked."""
    digest = hashlib.sha256()
    for x in clean.batches(victim.shaping):
        digest.update(x.contiguous().numpy().data)
    return digest.hexdigest()


def _joined(folder: str, name: str) -> str:
    return f"{folder}/{name}" if folder else name


def _summary(batches: Iterable[list[Row]], out: Path) -> list[Row]:
    counts: dict[tuple[str, str], Counter[str]] = {}
    for row in (row for rows in batches for row in rows):
        tally = {"images": 1, "correct": row["label"] == row["clean_prediction"]}
        tally |= {"fooled": row["success"], "stalled": row["stalled"]}
        if "rejected" in row:
            tally["evaded"] = row["success"] and not row["rejected"]
        totals = counts.setdefault((row["attack"], row["budget"]), Counter())
        totals.update({key: int(value) for key, value in tally.items()})
    return [
        {"attack": name, "folder": str(out / name if len(counts) > 1 else out), "budget": budget}
        | dict(totals)
        for (name, budget), totals in counts.items()
    ]
