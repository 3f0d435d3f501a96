"""This module finds the clean source and the label of each attacked image that `evaluate` is given."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from advjury.attacks import norms
from advjury.data.stores import UNKNOWN, predict, spread
from advjury.errors import DataWarning, InputError, require
from advjury.exchange.labels import FILE_ORDER, Labels, stored_labels
from advjury.exchange.victims import Victim
from advjury.support.image_sets import (
    ArraySet,
    FileSet,
    ImageSet,
    numbers_in,
    repeated,
    sources_by_name,
)
from advjury.support.pair_check import PairCheck

Pairing = Literal["check", "trust", "none"]
_PAIRS_AT_ONCE, _COMPARED_LABELS = 32, 64
_LABELS_NEEDED = "a `labels` array, a `labels.csv`, or a folder for each class"


@dataclass(frozen=True, eq=False)
class AttackedSet:
    """These are attacked images, with what is known of their origin.

    Args:
        labels: Their labels [N], which are `UNKNOWN` where the source's prediction stands in.
        sources: The row [N] of each one's clean image, or None if they have none.
        largest: The largest perturbation in each norm.
    """

    images: ImageSet
    labels: Tensor
    sources: Tensor | None = None
    largest: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Pairer:
    """This pairs sets of attacked images with the `clean` ones.

    Args:
        rounded: The attacked images will be judged in 8 bits.
        uses_labels: Paired images' own labels count, because the user has given none.
    """

    victim: Victim
    clean: ImageSet
    labels: Labels
    pairing: Pairing
    rounded: bool
    uses_labels: bool

    def sets_of(self, images: ImageSet) -> list[AttackedSet]:
        """Return `images` as one set or, if they are a folder for each attack, as several."""
        self._check_shape(images)
        if self.pairing == "none":
            return [self._unpaired(images, "--pairing is none")]
        sources = self._sources(images)
        if isinstance(sources, str):
            return [self._unpaired(images, sources)]
        twins = repeated(sources)
        if (twins or None in sources) and (folders := self._attack_folders(images)):
            return [found for folder in folders for found in self.sets_of(folder)]
        if twins:
            both = " and ".join(map(images.row_name, twins[:2]))
            return [self._unpaired(images, f"{both} have the same clean image")]
        if lost := [row for row, source in enumerate(sources) if source is None]:
            cause = f"{len(lost):,} of its {images.count:,} images, such as "
            cause += f"{images.row_name(lost[0])}, match no single clean image by name or id"
            return [self._unpaired(images, cause)]
        return [self._paired(images, torch.tensor(sources, device="cpu"))]

    def _sources(self, images: ImageSet) -> Sequence[int | None] | str:
        """Return the clean row of each image, or why there can be none."""
        clean = self.clean
        if isinstance(images, FileSet) and isinstance(clean, FileSet):
            return sources_by_name(images.names, clean.names)
        ids = numbers_in(images.names) if isinstance(images, FileSet) else images.ids
        if ids is not None:
            rows = {source: row for row, source in enumerate(clean.ids or range(clean.count))}
            return [None if source is None else rows.get(source) for source in ids]
        if images.count == clean.count:
            return range(clean.count)
        return (
            f"it has {images.count:,} images for {clean.count:,} clean ones, and no `ids` that say "
            "which rows they were made from"
        )

    def _paired(self, images: ImageSet, sources: Tensor) -> AttackedSet:
        objection, largest = self._compared(images, sources)
        if objection:
            return self._refuted(images, sources, objection)
        labels, given = self.labels.values[sources], Labels.unknown(images.count).values
        # Class folders that pair by name say nothing new, unless the clean images have none.
        by_name = isinstance(images, FileSet) and isinstance(self.clean, FileSet)
        if self.uses_labels and not (by_name and self.labels.complete):
            given = self._labels_of(images, may_sort=False).values
        differing = ((labels != given) & (labels != UNKNOWN) & (given != UNKNOWN)).nonzero()[:, 0]
        if len(differing):
            raise InputError(
                f"In '{images.name}', {len(differing):,} labels differ from the clean images', as "
                f"for {images.row_name(int(differing[0]))}. If those labels are targets or "
                "predictions, give the true ones as `--labels FILE`. If the attacks were made on "
                "other clean images, add `--pairing none`."
            )
        if not largest["inf"]:
            message = (
                f"The images of '{images.name}' are the clean ones, unchanged. If the file holds "
                "several arrays, name the attacked one as FILE:KEY."
            )
            warnings.warn(message, DataWarning, stacklevel=2)
        return AttackedSet(images, labels.where(labels != UNKNOWN, given), sources, largest)

    def _refuted(self, images: ImageSet, sources: Tensor, objection: str) -> AttackedSet:
        """Return `images` without pairs if their labels came along with them, and else refuse."""
        given = self._labels_of(images, may_sort=False)
        # Labels in the clean images' order would be as wrong as the pairs.
        if given.complete and not self._agree(given.values, sources):
            return self._unpaired(images, objection)
        by_position = isinstance(images, ArraySet) and isinstance(self.clean, FileSet)
        kept = FILE_ORDER if by_position else "order and names"
        raise InputError(
            f"The images of '{images.name}' do not pair with those of '{self.clean.name}': "
            f"{objection}. Keep the clean images' {kept}. If the attacks were made on other images "
            "and have labels, add `--pairing none`; if the pairs are right, `--pairing trust`."
        )

    def _compared(self, images: ImageSet, sources: Tensor) -> tuple[str, dict[str, float]]:
        """Return what speaks against the pairs, if anything, and their largest distances."""
        shaping, largest = self.victim.shaping, {"inf": 0.0, "2": 0.0}
        check = (
            PairCheck(images.batches(shaping), images.count) if self.pairing == "check" else None
        )
        pieces = max(1, images.count // _PAIRS_AT_ONCE)
        for part in torch.arange(images.count, device="cpu").tensor_split(pieces):
            x, rows = self.clean.read(sources[part].tolist(), shaping), part.tolist()
            if check and (objection := check.objection(x, rows, images.row_name)):
                return objection, {}
            changes = images.read(rows, shaping, self.rounded) - x
            for norm, size in largest.items():
                largest[norm] = max(size, float(norms.size(changes, norm).max()))
        return "", largest

    def _agree(self, given: Tensor, sources: Tensor) -> bool:
        """Return whether the labels `given` [N] are mostly the classes of their clean `sources` [N]."""
        rows = spread(len(given), _COMPARED_LABELS)
        expected = self.labels.values[sources[rows]]
        if (expected == UNKNOWN).any():
            x = self.clean.read(sources[rows].tolist(), self.victim.shaping)
            expected = predict(self.victim.classifier, x)
        return bool((given[rows] == expected).double().mean() >= 0.5)

    def _unpaired(self, images: ImageSet, cause: str) -> AttackedSet:
        labels = self._labels_of(images, may_sort=not self.labels.folders)
        require(
            labels.complete,
            f"'{images.name}' does not pair with '{self.clean.name}': {cause}. Without pairs, the "
            f"attacked images need their true labels, as {_LABELS_NEEDED}.",
        )
        if self.pairing != "none":
            message = f"'{images.name}' is judged by its own labels and without pairs: {cause}."
            warnings.warn(message, DataWarning, stacklevel=2)
        return AttackedSet(images, labels.values)

    def _labels_of(self, images: ImageSet, may_sort: bool) -> Labels:
        return stored_labels(images, self.victim, self.labels.folders, may_sort)

    def _attack_folders(self, images: ImageSet) -> list[FileSet]:
        """Return the folders in `images`, if they are no classes and each has clean images' names."""
        folders = images.by_folder() if isinstance(images, FileSet) else []
        classes = {*self.labels.folders, *self.victim.class_names.values()}
        classes |= set(map(str, range(self.victim.classes)))
        if all(folder.root.name in classes for folder in folders):
            return []
        return folders if all(set(self._sources(folder)) != {None} for folder in folders) else []

    def _check_shape(self, images: ImageSet) -> None:
        shapes: list[Sequence[int]] = [self.victim.shaping.shape]
        shapes += [self.clean.shape] if isinstance(self.clean, ArraySet) else []
        if isinstance(images, ArraySet):
            require(
                any(map(images.has_shape, shapes)),
                f"'{images.name}' holds images of shape {list(images.shape)}, and the guard takes "
                f"{list(shapes[0])}. Check that the attacks were made on the guard's classifier.",
            )
