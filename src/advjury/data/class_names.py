"""Which of a classifier's classes each class folder is."""

import copy
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from advjury.data.folders import FolderStore, normal_name
from advjury.data.load_model import LoadedModel
from advjury.data.sources import Sources
from advjury.data.stores import Store, predict
from advjury.errors import DataWarning, require
from advjury.networks.loading.classes import (
    IMAGENET_CLASSES,
    imagenet_names,
    match_folders,
    wordnet_id,
)


def label_folders(sources: Sources, order: Sequence[str] | Mapping[str, int] | None) -> Sources:
    """Return `sources` with the class folders numbered by `order`, or else as ImageFolder does."""
    names, named = sources.class_folders, isinstance(order, Mapping)
    require(
        names or order is None,
        "class_names needs class folders, and this source has none. Leave `data.class_names` out.",
    )
    if order is None:
        if len(names) < 2:  # one folder is a wrapper, and says nothing about classes
            return sources
        order = names
    if not isinstance(order, Mapping):
        named = bool(order) and normal_name(order[-1]) not in names  # it goes on beyond them
        listed = Counter(map(normal_name, order))
        twice = [name for name in names if listed[name] > 1]
        require(
            not twice,
            f"class_names lists the folders {', '.join(twice[:5])} twice. Give one of the two "
            "classes another name, in the list and as a folder.",
        )
        order = {name: index for index, name in enumerate(order)}
    indices = {normal_name(name): index for name, index in order.items()}
    valid = all(isinstance(index, int) and index >= 0 for index in indices.values())
    require(valid, "class_names must map each folder's name to a class index from 0.")
    missing = [name for name in names if name not in indices]
    require(not missing, f"class_names lacks the folders {', '.join(missing[:5])}. Add them.")

    def labelled(store: Store) -> Store:
        if isinstance(store, FolderStore) and store.names:
            store = copy.copy(store)
            store.known_labels = torch.tensor([indices[name] for name in store.names], device="cpu")
        return store

    train = sources.train and labelled(sources.train)
    return replace(sources, train=train, unseen=labelled(sources.unseen), named=named)


def match_to_model(sources: Sources, model: LoadedModel) -> tuple[Sources, Sequence[str], str]:
    """Number the class folders by what their names mean to `model`.

    Return the new sources, the names of the model's classes and, after a match, a note for the user.
    """
    folders, names, classes = sources.class_folders, model.class_names, model.spec.classes
    if len(folders) < 2:
        return sources, names, ""
    if not names and classes == IMAGENET_CLASSES and all(map(wordnet_id, folders)):
        # WordNet ids need no names of the model's, unless it was tuned on just these folders.
        predicted = predict(model.classifier, sources.sample(16, model.preferred))
        tuned = len(folders) < classes and (predicted < len(folders)).double().mean() > 0.5
        names = () if tuned else imagenet_names()
    if not (order := names and match_folders(folders, names)):
        return (_too_few(sources, classes) if len(folders) < classes else sources), names, ""
    first = order[folders[0]]
    note = (
        f"The {len(folders):,} class folders are matched to the model's {classes:,} classes by "
        f"name: {folders[0]} is {first} ({names[first]}), and so on."
    )
    return label_folders(sources, order), names, note


def _too_few(sources: Sources, classes: int) -> Sources:
    """Warn that class folders are missing. If empty ones make them up, count those too."""
    found = sources.class_folders
    every = sorted({*found, *(name for store in sources.folders for name in store.classes)})
    message = f"There are {len(found)} class folders for a classifier of {classes} classes, so "
    message += f"they are taken as its classes 0 to {len(found) - 1}."
    if len(every) == classes:
        sources, empty = label_folders(sources, every), sorted(set(every) - set(found))
        message = f"The folders {', '.join(empty[:5])} hold no images, and are counted as classes."
    warnings.warn(f"{message} If that is wrong, set `data.class_names`.", DataWarning, stacklevel=4)
    return sources
