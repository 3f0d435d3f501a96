"""The `suites` and `fitting` sections."""

import dataclasses
import difflib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from advjury import configs
from advjury.attacks import Attack, Group, Suite, load_suite
from advjury.attacks.adaptive import Adaptive
from advjury.errors import Problems, require, unknown
from advjury.experiment.config.layers import as_entries, named_entries
from advjury.support.native_numbers import native
from advjury.support.settings import build, check_turned_off

_SINGLY = "one_at_a_time"


@dataclass(frozen=True)
class Evaluation:
    """An entry under `suites`: a suite, and what the experiment does with it.

    Args:
        guard_only: Unless `detectors` are named, an adaptive attack without `against` aims at the
            guard's detector alone, and not at each in turn.
        detectors: Evaluate only these detectors and their members; by default all.
        split: The images to attack. Use `calibration` while you tune settings, so that the test
            images stay unseen. The guard's false alarms are still counted on `test`.
        transfer_from: With `protocol: dss`, a group's name. This adds the suite `NAME-from-GROUP`,
            in which detectors that were fitted on that group are judged on the others.
        leave_families_out: With `protocol: mead`, add the suite `NAME-unseen`, in which detectors
            are fitted again for each group, without that group's kinds of attack.
        binarization: Run the binarization test (Zimmermann et al., 2022) on this many images. It
            checks that the adaptive attacks on the guard find an accepted adversarial image where
            one is known to exist.
    """

    suite: Suite
    detectors: list[str] | None = None
    split: Literal["test", "calibration"] = "test"
    transfer_from: str | None = None
    leave_families_out: bool = False
    binarization: int = 0
    guard_only: bool = False

    def __post_init__(self) -> None:
        dss = self.suite.protocol == "dss"
        require(dss or not self.transfer_from, "transfer_from needs a suite with `protocol: dss`.")
        require(not (dss and self.leave_families_out), "leave_families_out needs `protocol: mead`.")
        require(self.binarization >= 0, "binarization must be a number of images, or 0.")
        groups = [group.name for group in self.suite.groups]
        if self.transfer_from and self.transfer_from not in groups:
            raise unknown("group", self.transfer_from, groups)

    def describe(self) -> dict[str, Any]:
        """Return the settings, with each group as its budget."""
        settings = vars(self) | vars(self.suite)
        del settings["suite"]
        if not self.guard_only:  # an option that is off is no part of a stage's key
            del settings["guard_only"]
        return settings | {"groups": {group.name: group.budget for group in self.suite.groups}}


def read_fitting(
    settings: Mapping[str, Any], has_detectors: bool, size: str, is_8_bit: bool = False
) -> Suite:
    """Return the suite that heads are fitted on. On 8-bit images its attacks are 8-bit too."""
    section: Any = by_size(settings.get("fitting", "mixture"), size) if has_detectors else False
    return Suite("none", ()) if section is False else load_suite(section, "fitting", is_8_bit)


def read_evaluations(
    settings: Mapping[str, Any], detectors: Sequence[str], size: str, left_out: Collection[str] = ()
) -> list[Evaluation]:
    """Read `suites` for images of this `size`. An entry without `base` or `groups` is bundled."""
    section, found, problems = by_size(settings.get("suites", False), size), [], Problems()
    with problems.noted():
        check_turned_off(as_entries(section), "suite", configs.bundled("suites"))
    for name, entry in ({} if section is False else named_entries(section, "suites")).items():
        with problems.noted():
            found.append(_evaluation(name, entry))
    problems.report()
    names = [evaluation.suite.name for evaluation in found]
    distinct = len(set(names)) == len(names)
    require(distinct, f"Two suites share a name ({names}). Give each a `name`.")
    for place, evaluation in enumerate(found):
        kept = evaluation.detectors and [n for n in evaluation.detectors if n not in left_out]
        found[place] = replace(evaluation, detectors=kept or None)
    return [_against_each(evaluation, detectors) for evaluation in found]


def _evaluation(name: str, given: Any) -> Evaluation:
    keys = [f.name for f in dataclasses.fields(Evaluation) if f.name != "suite"]
    where, entry = f"suites.{name}", {"base": given} if isinstance(given, str) else dict(given)
    options = {key: entry.pop(key) for key in keys if key in entry}
    singly = native(entry.pop(_SINGLY, False))
    require(isinstance(singly, bool), f"{where}.{_SINGLY} must be true or false.")
    groups = entry.get("groups", {})
    only_removes = isinstance(groups, Mapping) and all(arms is False for arms in groups.values())
    if "base" in entry or not only_removes:
        entry.setdefault("name", name)
    else:
        entry["base"] = name
    for key in entry:
        close = difflib.get_close_matches(key, [*keys, _SINGLY], n=1, cutoff=0.8)
        require(not close, f"In {where}: {unknown('key', key, close)}")
    suite = load_suite(entry, where)
    return build(Evaluation, options, where, suite=_singly(suite) if singly else suite)


def by_size(section: Any, size: str) -> Any:
    """Return `section`, where each `{small: ..., large: ...}` has become its value for this `size`."""
    if isinstance(section, list):
        return [by_size(item, size) for item in section]
    if not isinstance(section, Mapping):
        return section
    if section.keys() == {"small", "large"} and not any(
        isinstance(v, Mapping) for v in section.values()
    ):
        return section[size]
    # Groups may have these names too.
    return {
        key: {n: by_size(group, size) for n, group in value.items()}
        if key == "groups" and isinstance(value, Mapping)
        else by_size(value, size)
        for key, value in section.items()
    }


def _singly(suite: Suite) -> Suite:
    """Return each arm as a group of its own. The attack cache knows an arm in any group."""
    groups = (
        replace(group, name=f"{group.name}-{name}", arms={name: arm})
        if len(group.arms) > 1
        else group
        for group in suite.groups
        for name, arm in group.arms.items()
    )
    return replace(suite, groups=tuple(groups))


def adaptive_arms(suite: Suite) -> list[Adaptive]:
    """Return the suite's attacks that know a detector."""
    arms = (arm for group in suite.groups for arm in group.arms.values())
    return [arm for arm in arms if isinstance(arm, Adaptive)]


def _against_each(evaluation: Evaluation, listed: Sequence[str]) -> Evaluation:
    """Give each detector a copy of the adaptive arms that name none, unless they await the guard."""
    if evaluation.guard_only and listed and not evaluation.detectors:
        return evaluation
    suite, detectors = evaluation.suite, evaluation.detectors or listed

    def expanded(group: Group) -> Group:
        arms: dict[str, Attack] = {}
        for name, arm in group.arms.items():
            if isinstance(arm, Adaptive) and arm.against is None:
                arms |= {f"{name} on {each}": replace(arm, against=each) for each in detectors}
            else:
                arms[name] = arm
        return replace(group, arms=arms)

    return replace(evaluation, suite=replace(suite, groups=tuple(map(expanded, suite.groups))))
