"""A guard is `guard.json` and three safetensors files, as docs/reference/guard.md describes."""

import dataclasses
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from advjury.detectors import Detector
from advjury.detectors.jury import Aggregate, Jury
from advjury.detectors.registry import CLASSES
from advjury.detectors.specs import OWN, Spec
from advjury.detectors.state import migrated
from advjury.errors import DamagedFileError, InputError, first_line, require
from advjury.guard.harmless import Harmless
from advjury.guard.kept_scores import KeptScores
from advjury.networks import Classifier
from advjury.networks.loading.models import ModelSpec, given_network
from advjury.networks.loading.weights import check_weights
from advjury.networks.model_checks import plain_tensors
from advjury.support.folder_changes import changing, current, names_in
from advjury.support.image_files import Preprocessing, is_hidden
from advjury.support.imports import import_object
from advjury.support.outputs import Outputs
from advjury.support.private_paths import without_folders
from advjury.support.randomness import Draws
from advjury.support.settings import build, plain
from advjury.support.storage import (
    file_hash,
    fingerprint,
    inside,
    read_json,
    read_tensors,
    write_json,
    write_tensors,
)

MANIFEST = "guard.json"
TENSOR_FILES = ("classifier.safetensors", "detectors.safetensors", "calibration.safetensors")
FILES = (MANIFEST, *TENSOR_FILES)


class Origin(NamedTuple):
    """This is what a guard's objects were made from, which saving it needs."""

    classifier: ModelSpec
    detectors: dict[str, dict[str, Any]]
    """Each detector's name maps to its `kind`, `sizes` and `settings`."""
    foreign: list[str]
    """These detectors are a user's own code."""
    candidates: Mapping[str, Any]
    """The guard's detector was chosen by these figures."""
    rate: float
    """The guard's false alarms were measured at this false-alarm rate."""


class Stored(NamedTuple):
    """This is what `read` returns: `Guard`'s arguments, and the sources of its threshold."""

    parts: tuple[Classifier, Jury, str, Preprocessing]
    natural_scores: Tensor
    measured: list[dict[str, Any]]
    class_names: dict[int, str]
    harmless: Harmless
    kept: KeptScores
    origin: Origin


def create(
    folder: Path,
    guard: Any,
    spec: ModelSpec,
    specs: Mapping[str, Spec],
    candidates: Mapping[str, Any],
) -> None:
    """Store a new `Guard`, whose classifier `spec` describes and whose detectors have these `specs`."""
    detectors, code = {}, dict[str, Any]()
    for name, detector in guard.jury.detectors.items():
        sizes = detector.network_sizes() if specs[name].trained_network else []
        detectors[name] = plain(
            {"kind": specs[name].kind, "sizes": sizes, "settings": specs[name].settings}
        )
        if (network := detector.network_code()) is not None:
            detectors[name]["network_code"], code[name] = True, network
        elif specs[name].uses_user_code:
            code[name] = specs[name].user_code
    origin = Origin(spec, detectors, list(code), candidates, guard.false_alarm_rate)
    with changing(folder) as draft:
        write(draft, guard, origin)
        try:
            if code:
                read(draft, guard.classifier, code)
        except Exception as error:  # a user's detector can raise anything
            raise InputError(
                f"A guard with {', '.join(code)} could not be loaded again ({first_line(error)}). "
                "Keep all that a detector learns in its buffers or parameters."
            ) from error


def save(folder: Path, guard: Any, origin: Origin, outputs: Outputs | None = None) -> None:
    """Store a guard as one change: over a saved guard, or over what a command's `outputs` allow."""
    if outputs is None:
        names = {name for name in names_in(folder) if not is_hidden(name)}
        is_guard = MANIFEST in names and names <= set(FILES) and _is_manifest(folder)
        require(
            not folder.is_file() and (is_guard or not names),
            f"'{folder}' exists and would be overwritten. Name a new folder.",
        )
    with outputs.folder(folder) if outputs else changing(folder) as draft:
        write(draft, guard, origin)


def home_of(folder: Path) -> Path:
    """Return `folder` if it is a guard's, and otherwise the guard's folder in it."""
    homes = [home for home in (folder, folder / "guard") if current(home, MANIFEST).is_file()]
    require(homes, f"'{folder}' holds no {MANIFEST}. Give the `guard` folder of a finished run.")
    return folder if homes[0] == folder else inside(folder, "guard")


def checksum(folder: Path) -> str:
    """Return the checksum in a guard's manifest, which covers all its files. `read` checks it."""
    return str(read_json(current(home_of(folder), MANIFEST)).get("checksum"))


def _is_manifest(folder: Path) -> bool:
    with suppress(DamagedFileError):
        return "checksum" in read_json(current(folder, MANIFEST))
    return False


def write(folder: Path, guard: Any, origin: Origin) -> None:
    """Write the files of a `Guard` into an empty folder."""
    jury, (spec, detectors, foreign, candidates, rate) = guard.jury, origin
    states = {
        f"{name}/{key}": tensor
        for name, detector in jury.detectors.items()
        for key, tensor in detector.state_to_pass_on().items()
    }
    calibration = {"natural_scores": guard.natural_scores} | guard.kept.tensors()
    calibration |= _probe(guard.classifier, jury, foreign, guard.shape, guard.natural_scores.device)
    contents = (spec.weights(guard.classifier), states, calibration)
    for file, tensors in zip(TENSOR_FILES, contents, strict=True):
        write_tensors(folder / file, tensors, {})

    aggregates = {
        name: aggregate.describe() | {"members": jury.members_of(name)}
        for name, aggregate in jury.aggregates.items()
    }
    manifest = {
        "detector": guard.detector,
        "false_alarm_rate": guard.false_alarm_rate,
        "threshold": guard.threshold,
        "calibration_images": len(guard.natural_scores),
        "harmless": guard.harmless.amounts,
        "trade_off": guard.trade_off(),
        "measured": guard.measured if guard.false_alarm_rate == rate else [],
        "candidates": candidates,
        "class_names": sorted(guard.class_names.items()),
        "shape": guard.shape,
        "preprocessing": guard.preprocessing.describe(),
        # Whoever loads it passes the code, which is then made with its `init_args`.
        "classifier": without_folders(dataclasses.asdict(spec), keep="init_args"),
        "detectors": without_folders(detectors, keep="init_args"),
        "aggregates": aggregates,
        "files": {file: file_hash(folder / file) for file in TENSOR_FILES},
    }
    write_json(folder / MANIFEST, manifest | {"checksum": fingerprint(manifest)})


def read(folder: Path, model: Any, members: Mapping[str, Any]) -> Stored:
    """Check and rebuild a guard, with the caller's own `model` and `members`."""
    manifest = _checked_manifest(folder := home_of(folder))
    weights, states, calibration = (read_tensors(current(folder, f))[0] for f in TENSOR_FILES)
    model_spec = build(ModelSpec, manifest["classifier"], "the guard's classifier")
    entries = manifest["detectors"]
    specs = {name: Spec(entry["kind"], entry["settings"]) for name, entry in entries.items()}
    for kind in {spec.kind for spec in specs.values()} - {*CLASSES, OWN}:
        raise InputError(
            f"This guard has a detector of kind '{kind}', which this version does not know. "
            "Upgrade advjury."
        )
    networks = [name for name, entry in entries.items() if entry.get("network_code")]
    foreign = [name for name, spec in specs.items() if spec.uses_user_code or name in networks]
    for name in members.keys() - foreign:
        raise InputError(
            f"`members=` (--member) names '{name}', but is only for detectors that use your own "
            f"code. Those in this guard are: {', '.join(foreign) or 'none'}."
        )
    needs = ["`model=` (--model IMPORT_PATH)"] * (model is None and model_spec.architecture is None)
    missing = [name for name in foreign if name not in members]
    needs += [f"`members={{'{name}': ...}}` (--member {name}=IMPORT_PATH)" for name in missing]
    require(
        not needs,
        "This guard uses your own code, which is not stored in its folder. Pass "
        f"{' and '.join(needs)}.",
    )

    classifier = model
    if not isinstance(model, Classifier):
        network = model_spec.network() if model is None else given_network(model, model_spec)
        check_weights(plain_tensors(network), weights, folder / TENSOR_FILES[0])
        network.load_state_dict(network.state_dict() | weights)
        classifier = model_spec.classifier(network.cpu())
    detectors: dict[str, Detector] = {}
    for name, spec in specs.items():
        keys = (key for key in states if key.rpartition("/")[0] == name)
        state = {key.removeprefix(f"{name}/"): states[key] for key in keys}
        if spec.uses_user_code:
            code = members[name]
            spec = spec.with_code(import_object(code) if isinstance(code, str) else code)
        arguments: list[Any] = [entries[name]["sizes"], classifier, state]
        arguments += [members[name]] if name in networks else []
        blank_network = spec.cls.blank_network(*arguments) if spec.trained_network else None
        detector = detectors[name] = spec.make(f"the guard's {spec.kind}", detectors, blank_network)
        detector.keep_tensors(state)
        blank = detector.state_without_members()  # which leaves a fusion's members out
        state |= {key: tensor for key, tensor in migrated(state, detector).items() if key in blank}
        check_weights(blank, state, f"{folder / TENSOR_FILES[1]}, for {name}")
        detector.load_state_dict(detector.state_dict() | state)
    aggregates = {
        name: build(Aggregate, rule, f"the guard's {name}")
        for name, rule in manifest["aggregates"].items()
    }
    jury, shape = Jury(detectors, aggregates), tuple(manifest["shape"])

    if model is not None or foreign:
        device = classifier.normalize.mean.device
        for key, output in _probe(classifier, jury.to(device), foreign, shape, device).items():
            expected = calibration[key].to(device)
            tolerance = 0.02 * float(expected.abs().max())  # other hardware rounds differently
            require(
                output.shape == expected.shape and torch.allclose(output, expected, 0, tolerance),
                f"The {key.removeprefix('probe/')} that was passed does not give the outputs that "
                "the guard was calibrated with. Pass the same code, with the same settings.",
            )
    preprocessing = build(Preprocessing, manifest["preprocessing"], "the guard's preprocessing")
    parts = (classifier, jury, manifest["detector"], preprocessing)
    rate, names = manifest["false_alarm_rate"], dict(manifest.get("class_names", ()))
    origin = Origin(model_spec, entries, foreign, manifest.get("candidates", {}), rate)
    harmless = build(Harmless, manifest.get("harmless"), "the guard's harmless changes", added={})
    scores, kept = calibration["natural_scores"], KeptScores.read(calibration)
    return Stored(parts, scores, manifest["measured"], names, harmless, kept, origin)


def _checked_manifest(folder: Path) -> dict[str, Any]:
    problem = "is missing, damaged or edited. Copy the whole guard again."
    manifest = read_json(current(folder, MANIFEST))
    if manifest.pop("checksum", None) != fingerprint(manifest):
        raise DamagedFileError(f"'{folder / MANIFEST}' {problem}")
    for path in (current(folder, name) for name in TENSOR_FILES):
        if not path.is_file() or file_hash(path) != manifest["files"][path.name]:
            raise DamagedFileError(f"'{path}' {problem}")
    return manifest


@torch.no_grad()
def _probe(
    classifier: Classifier,
    jury: Jury,
    foreign: list[str],
    shape: tuple[int, ...],
    device: torch.device,
) -> dict[str, Tensor]:
    """Return outputs on fixed noise, which show whether a caller passes the right code."""
    x = Draws(torch.arange(4, device=device)).fork("probe").uniform(*shape)
    outputs = {}
    for name in foreign:
        function = jury.detectors[name] if name in jury.scorers else jury.detectors[name].features
        outputs[f"probe/detector {name}"] = function(classifier, x)
    return {"probe/model": classifier(x).double()} | outputs
