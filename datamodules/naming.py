"""Which of a classifier's classes each class folder is, and what those classes are called."""

import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from advjury.datamodules.folders import FolderStore, label_folders
from advjury.errors import DataWarning
from advjury.networks.loading.classes import (
    IMAGENET_CLASSES,
    imagenet_names,
    match_folders,
    wordnet_id,
)


class Naming(NamedTuple):
    """What is known of a classifier's classes by name."""

    names: Sequence[str] = ()
    """The model's own, in the order of its outputs."""
    matched: str = ""
    """A sentence for the user, if the folders are numbered by those names."""


def folder_names(stores: Sequence[FolderStore]) -> dict[int, str]:
    """By label, the name of its class folder."""
    return {
        label: name
        for store in stores
        if store.known_labels is not None
        for label, name in zip(store.known_labels.tolist(), store.names, strict=True)
    }


def number_by_name(
    stores: Sequence[FolderStore], classes: int, known: Naming, sample: Callable[[], Tensor]
) -> Naming:
    """Number the class folders by what their names mean to a model of so many `classes`.

    WordNet ids need no names of the model's, unless its predictions [N] on a `sample` show that it
    was tuned on just these folders.
    """
    folders, names = sorted({name for store in stores for name in store.names}), known.names
    if len(folders) < 2:
        return known
    if not names and classes == IMAGENET_CLASSES and all(map(wordnet_id, folders)):
        if len(folders) < classes and (sample() < len(folders)).double().mean() > 0.5:
            return known
        names = imagenet_names()
    if not (order := names and match_folders(folders, names)):
        return known._replace(names=names)
    label_folders([*stores], order)
    first = order[folders[0]]
    return Naming(
        names,
        f"The {len(folders):,} class folders are matched to the model's {classes:,} classes by "
        f"name: {folders[0]} is {first} ({names[first]}), and so on.",
    )


def warn_if_fewer(stores: Sequence[FolderStore], classes: int) -> None:
    """Sorted folders are the model's classes only if none is missing. Empty ones may make them up."""
    found = len(folder_names(stores))
    if not 0 < found < classes:
        return
    every = sorted({name for store in stores for name in (*store.classes, *store.names)})
    message = f"There are {found} class folders for a classifier of {classes} classes, so they "
    message += f"are taken as its classes 0 to {found - 1}."
    if len(every) == classes:
        label_folders([*stores], every)
        empty = sorted(set(every) - set(folder_names(stores).values()))
        message = f"The folders {', '.join(empty[:5])} hold no images, and are counted as classes."
    warnings.warn(f"{message} If that is wrong, set `data.class_names`.", DataWarning, stacklevel=3)
