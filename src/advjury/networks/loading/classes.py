"""The names of a published model's classes, and which of them a class folder means."""

import difflib
import functools
import re
from collections.abc import Sequence
from typing import Any

from advjury.errors import InputError
from advjury.networks.loading.models import import_timm

IMAGENET_CLASSES = 1000


def wordnet_id(name: str) -> str | None:
    """The one that a name such as `n01440764` or `n01440764-tench` starts with."""
    found = re.match(r"n\d{8}(?!\d)", name.lower())
    return found and found[0]


def imagenet_names(subset: str = "imagenet-1k") -> list[str]:
    """In the order of the models' outputs, such as `tench, Tinca tinca`."""
    return list(_imagenet(subset).label_descriptions())


def match_folders(folders: Sequence[str], names: Sequence[str]) -> dict[str, int] | None:
    """Each folder's class among a model's `names`. None if their sorted order has to serve.

    A folder may have a class's name, one of its synonyms, its WordNet id or its number.
    """
    synonyms = [[_plain(part) for part in name.split(",")] for name in names]
    tables: list[dict[str, list[int]]] = [{}, {}, {}]  # the surest first
    for index, (name, own) in enumerate(zip(names, synonyms, strict=True)):
        for table, keys in zip(tables, ([name], [_plain(name), own[0]], own[1:]), strict=True):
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
    found = {
        folder: tables[0].get(folder) or next((own[key] for own in tables[1:] if key in own), [])
        for folder, key in wanted.items()
    }
    doubtful = [folder for folder, own in found.items() if len(own) != 1]
    if not doubtful:
        return {folder: own[0] for folder, own in found.items()}
    in_order = all(not own or place in own for place, own in enumerate(found.values()))
    if (in_order and len(folders) == len(names)) or not any(found.values()):
        return None

    def doubt(folder: str) -> str:
        if found[folder]:
            return f"'{folder}' may be {' or '.join(map(str, found[folder]))}"
        close = difflib.get_close_matches(wanted[folder], tables[1], n=1)
        return f"'{folder}' is none of them" + "".join(f" (is it '{own}'?)" for own in close)

    raise InputError(
        f"Not every folder names one of the model's classes: {'; '.join(map(doubt, doubtful[:5]))}. "
        "Rename them, or give all their numbers as `data.class_names: {FOLDER: NUMBER}`."
    )


def _plain(name: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", name.casefold().replace("'", "")))


def _is_imagenet(synonyms: list[list[str]]) -> bool:
    """Libraries spell a few of its classes differently."""
    if len(synonyms) != IMAGENET_CLASSES:
        return False
    pairs = zip(synonyms, imagenet_names(), strict=True)
    return sum(own[0] == _plain(name.split(",")[0]) for own, name in pairs) > 0.9 * len(synonyms)


@functools.cache
def _imagenet(subset: str) -> Any:
    return import_timm().data.ImageNetInfo(subset)
