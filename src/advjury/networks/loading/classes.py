"""This module knows a published model's class names, and which of them a class folder means."""

import difflib
import functools
import re
from collections.abc import Sequence
from typing import Any

from advjury.errors import LabelError
from advjury.networks.loading.models import import_timm

IMAGENET_CLASSES = 1000


def wordnet_id(name: str) -> str | None:
    """Return the WordNet id that a name such as `n01440764` or `n01440764-tench` starts with."""
    match = re.match(r"n\d{8}(?!\d)", name.lower())
    return match and match[0]


def imagenet_names(subset: str = "imagenet-1k") -> list[str]:
    """Return ImageNet's class names, such as `tench, Tinca tinca`, in the order of the logits."""
    return list(_imagenet(subset).label_descriptions())


def match_folders(folders: Sequence[str], names: Sequence[str]) -> dict[str, int] | None:
    """Return each folder's class among a model's `names`, or None if sorted order has to serve.

    A folder may have a class's name, one of its synonyms, its WordNet id or its number.
    """
    synonyms = [[_plain(part) for part in name.split(",")] for name in names]
    tables: list[dict[str, list[int]]] = [{}, {}, {}]  # the surest first
    for index, (name, aliases) in enumerate(zip(names, synonyms, strict=True)):
        spellings = [name], [_plain(name), aliases[0]], aliases[1:]
        for table, keys in zip(tables, spellings, strict=True):
            for key in dict.fromkeys(keys):
                table.setdefault(key, []).append(index)
    if _is_imagenet(synonyms):
        tables.append({key: [n] for n, key in enumerate(_imagenet("imagenet-1k").label_names())})
        tables.append({})
        for index, name in enumerate(imagenet_names()):
            for key in dict.fromkeys(map(_plain, [name, *name.split(",")])):
                tables[-1].setdefault(key, []).append(index)
    elif any(map(wordnet_id, folders)):
        lemmas = {_plain(name): n for n, name in enumerate(names)}
        known = _imagenet("imagenet-1k").label_descriptions(as_dict=True)
        tables.append({k: [lemmas[_plain(v)]] for k, v in known.items() if _plain(v) in lemmas})
    numbers = {int(folder) for folder in folders if folder.isdecimal()}
    if numbers and max(numbers) < len(names) and len(numbers) == len(folders):
        tables.append({_plain(folder): [int(folder)] for folder in folders})
    wanted = {folder: wordnet_id(folder) or _plain(folder) for folder in folders}
    matches = {
        folder: tables[0].get(folder)
        or next((table[key] for table in tables[1:] if key in table), [])
        for folder, key in wanted.items()
    }
    doubtful = [folder for folder, classes in matches.items() if len(classes) != 1]
    if not doubtful:
        return {folder: classes[0] for folder, classes in matches.items()}
    in_order = all(not found or place in found for place, found in enumerate(matches.values()))
    if (in_order and len(folders) == len(names)) or not any(matches.values()):
        return None

    def doubt(folder: str) -> str:
        if matches[folder]:
            return f"'{folder}' may be {' or '.join(map(str, matches[folder]))}"
        close = difflib.get_close_matches(wanted[folder], tables[1], n=1)
        return f"'{folder}' is none of them" + "".join(f" (is it '{name}'?)" for name in close)

    raise LabelError(
        f"Not every folder names one of the model's classes: {'; '.join(map(doubt, doubtful[:5]))}",
        "Rename the folders, or give each its class index as `data.class_names: {FOLDER: NUMBER}`.",
    )


def _plain(name: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", name.casefold().replace("'", "")))


def _is_imagenet(synonyms: list[list[str]]) -> bool:
    """Return whether these are ImageNet's classes, a few of which libraries spell differently."""
    if len(synonyms) != IMAGENET_CLASSES:
        return False
    classes = zip(synonyms, imagenet_names(), strict=True)
    alike = sum(aliases[0] == _plain(name.split(",")[0]) for aliases, name in classes)
    return alike > 0.9 * len(synonyms)


@functools.cache
def _imagenet(subset: str) -> Any:
    return import_timm().data.ImageNetInfo(subset)
