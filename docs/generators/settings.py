"""The page of settings, from the classes and functions that read an experiment file."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path
from typing import Any

from advjury import configs
from advjury.attacks import Attack, Custom
from advjury.attacks.suites import ATTACKS, _suite, _with_budget
from advjury.data.load_data import Data
from advjury.data.load_model import ModelConfig
from advjury.detectors import Detector
from advjury.detectors.jury import Aggregate
from advjury.detectors.registry import AGGREGATES, CLASSES, PRESETS
from advjury.experiment.config.detectors import Entry, Hardening, Roster, _own_class
from advjury.experiment.config.opinion import OpinionSettings
from advjury.experiment.config.read import Config, GuardSettings
from advjury.experiment.config.study import Study
from advjury.experiment.config.suites import _SINGLY, Evaluation
from advjury.experiment.config.trainer import _IN_RUNS
from advjury.experiment.config.training import SECTIONS, Length, _FineTuning
from advjury.experiment.hardware import Hardware
from advjury.guard.harmless import FOR_PHOTOS, Harmless
from advjury.support.imports import import_object
from generators.docstrings import description
from generators.keys import Key, default_text, key_table, keys_of
from generators.markup import joined, names, prose, table

# These keys are taken out of a mapping before any class sees it, so no signature has them.
_BASE = Key("base", "text", "", "A file, or the name of a bundled one, whose settings apply first.")
_REPEAT = Key(
    "repeat",
    "mapping",
    "",
    "Dotted keys, each with a list of values, as in `seed: [0, 1, 2]`. "
    "The experiment is run once for each place in the lists.",
)
_KIND = Key("kind", "text", "the entry's name", "One of the kinds below.")
_ATTACK = Key("attack", "text", "required", "One of the names below, or your code's import path.")
_ATTACK_NAME = Key("name", "text", "as `attack`", "What the results call this attack.")
_ONE_AT_A_TIME = Key(
    _SINGLY, "boolean", "`false`", "Make each attack a group of its own, `GROUP-ATTACK`."
)

_RULES = {
    "agree": "Combines the probabilities of other detectors, its members, by AGREE.",
    "trimmed": "Combines its members' probabilities by AGREE, without the lowest and the highest.",
    "mean": "Gives the mean of its members' probabilities.",
    "max": "Gives the highest of its members' probabilities.",
    "veto": "Rejects an image if any of its members finds the image suspicious enough.",
}
_BUNDLED = {
    "experiments": "Run one with `advjury run NAME`, or start from it with `base: NAME`.",
    "suites": "Name one under `suites` or `fitting`, or start from it with `base: NAME`.",
    "overlays": "`advjury run --overlay NAME` applies one on top of an experiment's settings.",
    "modules": "`advjury fit --config NAME` trains one LightningModule with these settings.",
}


def settings_page() -> str:
    """Return every key of an experiment file, and the bundled files."""
    parts = _sections(), _training(), _detectors(), _suites(), _attacks(), _bundled_files()
    return joined(itertools.chain(*parts))


def _sections() -> Iterator[str]:
    keys = keys_of(Config)
    order = [key.name for key in keys]
    sections, plain = keys[order.index("data") : order.index("seed")], keys[order.index("seed") :]
    yield "## The top level"
    yield "These keys each open a section of the file:"
    rows = [(f"[`{key.name}`](#{key.name})", key.meaning) for key in sections]
    for name in (name for name in SECTIONS if name not in order):
        rows.append((f"[`{name}`](#{name})", "How a network that a detector needs is trained."))
    yield table(["Section", "Meaning"], rows)
    yield "These keys stand alone:"
    yield key_table([_BASE, *plain, _REPEAT])

    yield from ("## `data`", description(Data), key_table(keys_of(Data)))
    yield from ("## `guard`", description(GuardSettings), key_table(keys_of(GuardSettings)))
    yield from ("## `harmless`", description(Harmless))
    yield (
        "The defaults apply to photos. For other images a change is off until you name it. "
        "`false` turns a change off, and any other key names a change of your own: "
        "a function's import path, or a folder of examples."
    )
    yield key_table(
        key._replace(default=default_text(FOR_PHOTOS.amounts[key.name]))
        for key in keys_of(Harmless, ["added"])
    )
    yield from ("## `opinion`", description(OpinionSettings), key_table(keys_of(OpinionSettings)))
    yield from ("## `study`", description(Study), key_table(keys_of(Study)))
    yield from ("## `trainer`", description(Hardware), key_table(keys_of(Hardware)))
    yield f"These arguments go to Lightning's `Trainer` for training: {names(_IN_RUNS)}."


def _training() -> Iterator[str]:
    yield "## Training sections"
    yield f"Each of {names(SECTIONS)} says how one network is trained. All of them take these keys:"
    yield key_table(keys_of(Length))
    for name, module in SECTIONS.items():
        kind: Any = import_object(module) if isinstance(module, str) else module
        keys = keys_of(kind, ["classifier", "attacks"])
        yield f"### `{name}`"
        yield f"This section's module is `{kind.__name__}`. {description(kind)}"
        yield key_table(keys + (keys_of(kind.curriculum) if kind.curriculum else []))
        if kind.published:
            yield from (description(kind.published), key_table(keys_of(kind.published)))
        if kind.may_be_named or name == "classifier":
            yield "To use a network that is trained already, [name it](#a-trained-classifier)."
    yield from ("### A trained classifier", description(ModelConfig))
    yield key_table(keys_of(ModelConfig) + keys_of(_FineTuning))


def _detectors() -> Iterator[str]:
    yield "## `detectors`"
    yield (
        "This section is a list of kinds, or a mapping from names to settings. An entry takes the "
        "keys of its kind, and `kind`. Unless it only combines its members' scores, it also takes "
        "`fit_on` and `harden`."
    )
    yield key_table([_KIND, *keys_of(Entry, ["spec", "training"])])
    yield from ("`harden` holds these keys:", key_table(keys_of(Hardening)))
    yield "Where a kind takes `members`, give a list of detectors' names or one of these presets:"
    yield table(["Preset", "Members"], ([f"`{n}`", names(kinds)] for n, kinds in PRESETS.items()))
    kinds_by_text = defaultdict(list)
    for name, kind in CLASSES.items():
        kinds_by_text[_detector(kind)].append(name)
    for name, aggregate in AGGREGATES.items():
        kinds_by_text[_aggregate(aggregate)].append(name)
    for text, kinds in kinds_by_text.items():
        yield from (f"### Detector {names(kinds)}", text)
    yield "### A subclass of `Detector`"
    yield "An entry whose `detector` is such a class takes these keys, or its arguments directly:"
    yield key_table(keys_of(_own_class))


def _detector(kind: type[Detector]) -> str:
    trained, keys = kind.trained_network, []
    for key in keys_of(kind):
        if trained and key.name == trained.argument:  # a run supplies it, unless the user may
            keys += [key._replace(name="network", default="")] if trained.pretrained else []
        elif kind.takes_members and key.name == "members":
            keys.append(key._replace(type="list or preset", default=f"`{kind.default_members}`"))
        else:
            keys.append(key)
    section = (
        trained and f"The section [`{trained.section}`](#{trained.section}) sets up its network."
    )
    return joined([description(kind), section or "", key_table(keys) or "It has no settings."])


def _aggregate(aggregate: Aggregate) -> str:
    default = names(aggregate.members or ()) or "all that combine no others"
    keys = keys_of(Roster._veto if aggregate.vetoes else Roster._aggregate, ["kind"])
    keys = [key._replace(default=default) if key.name == "members" else key for key in keys]
    paper = (
        "" if aggregate.calibrated else "As in the paper, the default members are not calibrated."
    )
    return joined([_RULES[aggregate.rule], paper, key_table(keys)])


def _suites() -> Iterator[str]:
    yield "## `suites`"
    yield (
        "This section is a list of [bundled suites](#bundled-suites), or a mapping from names to "
        "settings. An entry takes [a suite's keys](#a-suite), and these:"
    )
    yield key_table([*keys_of(Evaluation, ["suite"]), _ONE_AT_A_TIME])
    yield "## `fitting`"
    yield "This section is a suite's name, a suite's file, [a suite's keys](#a-suite) or `false`."
    yield "## A suite"
    yield "A suite is a set of named groups. A group is a list of attacks that all run on each image."
    yield key_table([_BASE, *keys_of(_suite)])
    yield "A group with a budget of its own is a mapping with these keys:"
    yield key_table(keys_of(_with_budget))


def _attacks() -> Iterator[str]:
    yield "## Attacks"
    yield (
        "In a group, an attack is a name, or a mapping such as `{attack: pgd, steps: 20}`. A list "
        "in place of a value makes one attack for each item. Every attack has these keys:"
    )
    yield key_table([_ATTACK, _ATTACK_NAME, *keys_of(Attack)])
    shared = [field.name for field in fields(Attack)]
    for name, kind in sorted(ATTACKS.items()):
        yield from (f"### Attack `{name}`", description(kind), key_table(keys_of(kind, shared)))
    yield from ("### An attack of your own", description(Custom))
    function, *rest = keys_of(Custom, shared)
    yield key_table([function._replace(name="attack"), *rest])


def _bundled_files() -> Iterator[str]:
    for folder, use in _BUNDLED.items():
        yield from (f"## Bundled {folder}", f"The files are in `configs/{folder}/`. {use}")
        files = configs.bundled(folder).items()
        yield table(["Name", "What it is"], ([f"`{n}`", _opening_comment(f)] for n, f in files))


def _opening_comment(file: Path) -> str:
    lines = file.read_text(encoding="utf-8").splitlines()
    comment = itertools.takewhile(lambda line: line.startswith("#"), lines)
    return prose(" ".join(line.removeprefix("#") for line in comment))
