"""This module finds the true labels of a set of images: in its arrays, its folders or a file."""

import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from advjury.data import label_tables
from advjury.data.checks import check_accuracy
from advjury.data.folders import normal_name
from advjury.data.stores import UNKNOWN
from advjury.errors import DataWarning, InputError, LabelError, require
from advjury.exchange.victims import Victim
from advjury.networks.loading.classes import (
    IMAGENET_CLASSES,
    imagenet_names,
    match_folders,
    wordnet_id,
)
from advjury.support.image_sets import FileSet, ImageSet, names_arrays, read_labels
from advjury.support.pixel_arrays import class_indices

PREDICTED = "predicted"
FILE_ORDER = "alphabetical order, in which 10 comes before 2"
_FEWEST_CHECKED = 20  # a classifier may get all of fewer images wrong
_TABLE_REMEDY = "List each `file` with its `label` in a CSV file."
_OTHER_LABELS = f"give the labels as `--labels FILE`, or use `--labels {PREDICTED}`"


class Labels(NamedTuple):
    """These are a set's labels, and where they come from."""

    values: Tensor
    """A label [N] is `UNKNOWN` where the model's prediction has to stand in."""
    origin: str
    folders: Mapping[str, int] = {}
    """These class folders gave the labels."""

    @classmethod
    def unknown(cls, count: int) -> "Labels":
        """Return no labels for so many images."""
        return cls(torch.full((count,), UNKNOWN, device="cpu"), "the model's predictions")

    @property
    def complete(self) -> bool:
        """Return whether every image has a label."""
        return bool((self.values != UNKNOWN).all())


def clean_labels(images: ImageSet, victim: Victim, given: Any = None) -> Labels:
    """Return the labels of clean images, and refuse ones that the model's predictions contradict.

    `given` replaces the set's own: an array [N], a file of one, a table of files, or `predicted`.
    """
    if given is None:
        labels = stored_labels(images, victim, victim.class_folders)
    elif not isinstance(given, str | os.PathLike):
        labels = Labels(class_indices(given, images.count), f"those given{_order(images)}")
    elif given == PREDICTED:
        labels = Labels.unknown(images.count)
    else:
        labels = _labels_in(Path(given).expanduser(), images, victim)
    _check_range(labels, images, victim)
    if int((labels.values != UNKNOWN).sum()) >= _FEWEST_CHECKED:
        sample = victim.sample(images, labels.values)
        try:
            check_accuracy(victim.config, victim.classifier, sample)
        except LabelError as error:  # its remedies are an experiment's settings
            raise InputError(
                f"{error.finding}. The labels are {labels.origin}. Check that '{images.name}' "
                f"holds clean images for this model and its normalisation; or {_OTHER_LABELS}."
            ) from None
    return labels


def stored_labels(
    images: ImageSet, victim: Victim, known: Mapping[str, int], may_sort: bool = True
) -> Labels:
    """Return the labels of a set's arrays or class folders, as far as it has any.

    Args:
        known: The labels of class folders. Other folders are matched to the model's class names.
        may_sort: Folders without such names are the classes in sorted order, if there are as many.
    """
    if (stored := images.labels()) is not None:
        labels = Labels(stored, "those stored with the images")
    elif isinstance(images, FileSet):
        labels = _folder_labels(images, victim, known, may_sort)
    else:
        labels = Labels.unknown(images.count)
    _check_range(labels, images, victim)
    return labels


def _labels_in(path: Path, images: ImageSet, victim: Victim) -> Labels:
    """Return the labels of a file that the user names."""
    if names_arrays(path):
        return Labels(read_labels(path, images.count), f"those in '{path}'{_order(images)}")
    require(path.is_file(), f"There is no file of labels at '{path}'. Check the path.")
    if not isinstance(images, FileSet):
        raise InputError(
            f"The labels of an array must be an array too, but '{path}' is not one. Save them with "
            "`numpy.save`."
        )
    if labels := _table_labels(path, images, victim, victim.class_folders):
        return labels
    raise InputError(f"'{path}' does not label the files of '{images.name}'. {_TABLE_REMEDY}")


def _order(images: ImageSet) -> str:
    return f", for the files in {FILE_ORDER}" * isinstance(images, FileSet)


def _folder_labels(
    images: FileSet, victim: Victim, known: Mapping[str, int], may_sort: bool
) -> Labels:
    """Return the labels from the first level of folders that are classes. Splits may lie above it."""
    doubts = []
    for depth in range(max(name.count("/") for name in images.names)):
        paths = (name.split("/")[:-1] for name in images.names)
        homes = [normal_name(path[depth]) if len(path) > depth else None for path in paths]
        if 2 * homes.count(None) > len(homes):
            break
        folders = sorted(set(filter(None, homes)))
        try:
            order, origin = _matched(folders, victim, known), "the class folders' names"
        except LabelError as error:
            doubts.append(error.finding)
            continue
        if order is None and may_sort and len(folders) == victim.classes:
            order = {folder: label for label, folder in enumerate(folders)}
            origin = "the class folders in sorted order"
        if order is not None:
            values = [UNKNOWN if home is None else order[home] for home in homes]
            return Labels(torch.tensor(values, device="cpu"), origin, order)
    if doubts:
        raise InputError(f"In '{images.name}': {doubts[-1]}. Rename them, {_OTHER_LABELS}.")
    tables = label_tables.label_tables(images.root)
    for table in tables:
        if labels := _table_labels(table, images, victim, known):
            return labels
    if tables:
        message = f"The labels in '{tables[0]}' are not read. {_TABLE_REMEDY}"
        warnings.warn(message, DataWarning, stacklevel=2)
    return Labels.unknown(images.count)


def _table_labels(
    table: Path, images: FileSet, victim: Victim, known: Mapping[str, int]
) -> Labels | None:
    """Return the labels that a `table` gives as numbers or as class names, if it lists these files."""
    if not (names := label_tables.read_labels(table, images.files)):
        return None
    classes = sorted(set(names))
    numbered = {name: int(name) for name in classes if name.isdecimal()}
    order = _matched(classes, victim, numbered | dict(known))
    if order is None:
        stray = next(name for name in classes if name not in numbered and name not in known)
        raise InputError(
            f"In '{table}', the label '{stray}' is none of the model's classes. Write class "
            f"indices in the table, {_OTHER_LABELS}."
        )
    values = torch.tensor([order[name] for name in names], device="cpu")
    return Labels(values, f"those in '{table}'")


def _matched(
    folders: list[str], victim: Victim, known: Mapping[str, int]
) -> Mapping[str, int] | None:
    if known.keys() >= set(folders):
        return known
    names = [victim.class_names.get(label, "") for label in range(victim.classes)]
    if not any(names) and victim.classes == IMAGENET_CLASSES and all(map(wordnet_id, folders)):
        names = imagenet_names()
    return match_folders(folders, names)


def _check_range(labels: Labels, images: ImageSet, victim: Victim) -> None:
    largest = int(labels.values.max())
    require(
        largest < victim.classes,
        f"The labels of '{images.name}' go up to {largest}, but the model has {victim.classes} "
        "classes. Number them from 0, in the model's order.",
    )
