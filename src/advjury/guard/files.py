"""A guard's folder: `guard.json` and three safetensors files. docs/guard.md gives the format."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from advjury.detectors import Detector
from advjury.detectors.jury import Aggregate, Jury
from advjury.detectors.registry import CLASSES
from advjury.detectors.specs import OWN, Spec
from advjury.detectors.state import migrated
from advjury.errors import DamagedFileError, InputError, first_line, require, unknown
from advjury.networks import Classifier
from advjury.networks.habits import plain_tensors
from advjury.networks.loading.models import ModelSpec, given_network
from advjury.networks.loading.weights import check_weights
from advjury.support.image_files import Preprocessing
from advjury.support.imports import import_object
from advjury.support.randomness import Draws
from advjury.support.settings import build, plain
from advjury.support.storage import (
    PARTIAL_SUFFIX,
    file_hash,
    fingerprint,
    read_json,
    read_tensors,
    write_json,
    write_tensors,
    writing,
)

MANIFEST = "guard.json"
TENSOR_FILES = ("classifier.safetensors", "detectors.safetensors", "calibration.safetensors")


class Origin(NamedTuple):
    """What a guard's objects were made from, which saving it needs."""

    classifier: ModelSpec
    detectors: dict[str, dict[str, Any]]
    """Each one's `kind`, `sizes` and `settings`."""
    foreign: list[str]
    """The detectors that are a user's own code."""
    candidates: Mapping[str, Any]
    """The figures that the guard was chosen by."""
    rate: float
    """That at which its false alarms were measured."""


class Stored(NamedTuple):
    """What `read` found: `Guard`'s arguments, and its threshold's sources."""

    parts: tuple[Classifier, Jury, str, Preprocessing]
    natural_scores: Tensor
    rate: float
    measured: list[dict[str, Any]]
    class_names: dict[int, str]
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
        elif specs[name].uses_own_code:
            code[name] = specs[name].own_code
    write(folder, guard, Origin(spec, detectors, list(code), candidates, guard.false_alarm_rate))
    try:
        if code:
            read(folder, guard.classifier, code)
    except Exception as error:  # a user's detector can raise anything
        (folder / MANIFEST).unlink()
        raise InputError(
            f"A guard with {', '.join(code)} could not be loaded again ({first_line(error)}). "
            "Keep all that a detector learns in its buffers or parameters."
        ) from error


def check_vacant(folder: Path, replace: bool = False) -> None:
    """Refuse a `folder` that holds anything or, with `replace`, anything but a guard's own files."""
    allowed = {MANIFEST, *TENSOR_FILES} if replace else set()
    vacant = not folder.exists() or (
        folder.is_dir() and {own.name for own in folder.iterdir()} <= allowed
    )
    require(vacant, f"'{folder}' exists and would be overwritten. Name a new folder.")


def save(folder: Path, guard: Any, origin: Origin) -> None:
    """`write`, so that an earlier guard in `folder` stays whole until all new files are on disk."""
    check_vacant(folder, replace=True)
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(PARTIAL_SUFFIX, ".", folder) as scratch:
            write(Path(scratch), guard, origin)
            for name in (*TENSOR_FILES, MANIFEST):
                Path(scratch, name).replace(folder / name)


def write(folder: Path, guard: Any, origin: Origin) -> None:
    """Store a `Guard`, its manifest last."""
    jury, (spec, detectors, foreign, candidates, rate) = guard.jury, origin
    states = {
        f"{name}/{key}": tensor
        for name, detector in jury.detectors.items()
        for key, tensor in detector.own_state().items()
    }
    calibration = {"natural_scores": guard.natural_scores}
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
        "measured": guard.measured if guard.false_alarm_rate == rate else [],
        "candidates": candidates,
        "class_names": sorted(guard.class_names.items()),
        "shape": guard.shape,
        "preprocessing": guard.preprocessing.describe(),
        "classifier": dataclasses.asdict(spec),
        "detectors": detectors,
        "aggregates": aggregates,
        "files": {file: file_hash(folder / file) for file in TENSOR_FILES},
    }
    write_json(folder / MANIFEST, manifest | {"checksum": fingerprint(manifest)})


def read(folder: Path, model: Any, members: Mapping[str, Any]) -> Stored:
    """Check and rebuild a guard, with the caller's own `model` and `members`."""
    manifest = _manifest(folder)
    folder = folder if (folder / MANIFEST).is_file() else folder / "guard"
    weights, states, calibration = (read_tensors(folder / file)[0] for file in TENSOR_FILES)
    spec = build(ModelSpec, manifest["classifier"], "the guard's classifier")
    entries = manifest["detectors"]
    specs = {name: Spec(entry["kind"], entry["settings"]) for name, entry in entries.items()}
    for kind in {own.kind for own in specs.values()} - {*CLASSES, OWN}:
        raise InputError(f"This guard has a detector of kind '{kind}'. Upgrade advjury.")
    networks = [name for name, entry in entries.items() if entry.get("network_code")]
    foreign = [name for name, own in specs.items() if own.uses_own_code or name in networks]
    for name in members.keys() - foreign:
        raise InputError(f"{unknown('own detector', name, foreign)} The guard holds the others.")
    needs = ["`model=` (--model IMPORT_PATH)"] * (spec.architecture is None and model is None)
    needs += [
        f"`members={{'{n}': ...}}` (--member {n}=IMPORT_PATH)" for n in foreign if n not in members
    ]
    require(
        not needs,
        f"This guard uses your own code, which it does not store. Pass {' and '.join(needs)}.",
    )

    classifier = model
    if not isinstance(model, Classifier):
        classifier = spec.classifier(_network(spec, model, weights, folder / TENSOR_FILES[0]))
    made: dict[str, Detector] = {}
    for name, own in specs.items():
        state = {
            k.removeprefix(f"{name}/"): v for k, v in states.items() if k.rpartition("/")[0] == name
        }
        if own.uses_own_code:
            code = members[name]
            own = own.with_code(import_object(code) if isinstance(code, str) else code)
        sizes = entries[name]["sizes"]
        given: list[Any] = [
            sizes,
            classifier,
            state,
            *([members[name]] if name in networks else []),
        ]
        network = own.cls.blank_network(*given) if own.trained_network else None
        made[name] = own.make(f"the guard's {own.kind}", made, network)
        made[name].keep_tensors(state)
        blank = made[name].own_state()  # which leaves a fusion's members out
        state |= {k: v for k, v in migrated(state, made[name]).items() if k in blank}
        check_weights(blank, state, f"{folder / TENSOR_FILES[1]}, for {name}")
        made[name].load_state_dict(made[name].state_dict() | state)
    aggregates = {
        name: build(Aggregate, rule, f"the guard's {name}")
        for name, rule in manifest["aggregates"].items()
    }
    jury, shape = Jury(made, aggregates), tuple(manifest["shape"])

    if model is not None or foreign:
        device = classifier.normalize.mean.device
        for key, found in _probe(classifier, jury.to(device), foreign, shape, device).items():
            expected = calibration[key].to(device)
            tolerance = 0.02 * float(expected.abs().max())  # other hardware rounds differently
            require(
                found.shape == expected.shape and torch.allclose(found, expected, 0, tolerance),
                f"The {key.removeprefix('probe/')} that was passed does not give the outputs that "
                "the guard was calibrated with. Pass the same code, with the same settings.",
            )
    preprocessing = build(Preprocessing, manifest["preprocessing"], "the guard's preprocessing")
    parts = (classifier, jury, manifest["detector"], preprocessing)
    rate, names = manifest["false_alarm_rate"], dict(manifest.get("class_names", ()))
    origin = Origin(spec, entries, foreign, manifest.get("candidates", {}), rate)
    return Stored(parts, calibration["natural_scores"], rate, manifest["measured"], names, origin)


def _manifest(folder: Path) -> dict[str, Any]:
    homes = [home for home in (folder, folder / "guard") if (home / MANIFEST).is_file()]
    require(homes, f"'{folder}' holds no {MANIFEST}. Give the `guard` folder of a finished run.")
    manifest = read_json(homes[0] / MANIFEST)
    broken = [MANIFEST] if manifest.pop("checksum", None) != fingerprint(manifest) else []
    for file in () if broken else TENSOR_FILES:
        path = homes[0] / file
        if not path.is_file() or file_hash(path) != manifest["files"][file]:
            broken.append(file)
    if broken:
        raise DamagedFileError(
            f"'{homes[0] / broken[0]}' is missing, damaged or edited. Copy the whole guard again."
        )
    return manifest


def _network(spec: ModelSpec, model: Any, weights: dict[str, Tensor], source: Path) -> nn.Module:
    network = spec.network() if model is None else given_network(model, spec)
    check_weights(plain_tensors(network), weights, source)
    network.load_state_dict(network.state_dict() | weights)
    return network.cpu()


@torch.no_grad()
def _probe(
    classifier: Classifier,
    jury: Jury,
    foreign: list[str],
    shape: tuple[int, ...],
    device: torch.device,
) -> dict[str, Tensor]:
    """Outputs on fixed noise, which show whether the code that a caller passes is the right code."""
    x = Draws(torch.arange(4, device=device)).fork("probe").uniform(*shape)
    outputs = {}
    for name, own in ((name, jury.detectors[name]) for name in foreign):
        found = own(classifier, x) if name in jury.scorers else own.features(classifier, x)
        outputs[f"probe/detector {name}"] = found
    return {"probe/model": classifier(x).double()} | outputs
