"""A stage, and the record `stage.json` that says what its folder holds."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from advjury.errors import DamagedFileError, InputError
from advjury.support.storage import (
    file_hash,
    fingerprint,
    inside,
    read_json,
    read_tensors,
    write_json,
)

RECORD = "stage.json"
_SOUND_FORMAT = 3
# These inputs are the results of feature stages, and so change with the detectors too.
_FEATURES_OF = ("calibration images", "calibration attacks", "natural images")
_KINDS: dict[str, Any] = {
    "key": str,
    "settings": dict,
    "inputs": dict,
    "outputs": dict | None,
    "seconds": int | float,
}


@dataclass
class Stage:
    """One step of a run, as it states itself. `Runner.run` does the rest.

    Args:
        place: The parts of its name, which is also its folder.
        settings, inputs: Plain values and hashes that decide its outcome, and so make its key. The
            input `precisions` lists those whose work will do, and is replaced by the one that has.
        files: What it leaves for later stages.
        together: The work that takes every rank, such as a Trainer's.
        work: What rank zero does after that. Tensors that it returns become the first file.
        old_flaw: Returns why work with this key can be wrong if it is from before format 3, or "".
    """

    place: tuple[str, ...]
    settings: Mapping[str, Any]
    inputs: Mapping[str, Any]
    files: Sequence[str] = ()
    together: Callable[["Stage"], object] | None = None
    work: Callable[["Stage"], Mapping[str, Tensor] | None] | None = None
    old_flaw: Callable[[], str] = str
    folder: Path = field(init=False)
    """Once it is open."""
    outputs: dict[str, str] | None = field(init=False, default=None)
    """Once it is finished: the hash of each file."""
    seconds: float = field(init=False, default=0.0)
    rehearsed: bool = field(init=False, default=False)
    """A dry run has passed over its work, so it has a `result` but no files."""

    @property
    def name(self) -> str:
        return "/".join(self.place)

    @property
    def key(self) -> str:
        return fingerprint(self.settings, self.inputs)

    @property
    def finished(self) -> bool:
        return self.outputs is not None

    @property
    def result(self) -> str:
        """Return what later stages list among their inputs."""
        assert self.outputs is not None
        return fingerprint(self.outputs)

    def tensors(self) -> dict[str, Tensor]:
        """Return what `work` returned, on whichever rank and in whichever run."""
        return {} if self.rehearsed else read_tensors(self.folder / self.files[0])[0]

    def load_into(self, module: nn.Module) -> None:
        """Give `module` the state that `work` returned."""
        if not self.rehearsed:
            module.load_state_dict(self.tensors())

    def save(self) -> None:
        names = ("name", "key", "settings", "inputs", "outputs", "seconds")
        write_json(self.folder / RECORD, {name: getattr(self, name) for name in names})


def read_mapping(path: Path, with_version: bool = False) -> dict[str, Any]:
    """Return what a JSON file of a run holds, or nothing if it is missing or damaged."""
    try:
        return read_json(path, with_version)
    except (FileNotFoundError, NotADirectoryError, DamagedFileError):
        return {}


def read_record(folder: Path) -> dict[str, Any] | None:
    """Return the folder's record, unless it is missing or is not what `Stage.save` wrote."""
    record = read_mapping(folder / RECORD, with_version=True)
    whole = all(isinstance(record.get(name, ...), kind) for name, kind in _KINDS.items())
    return record if whole and re.fullmatch("[0-9a-f]{16}", record["key"]) else None


def add_input(folder: Path, record: Mapping[str, Any], name: str, value: str) -> None:
    """Store the folder's `record` with one more input, so that its work stands for that `value`."""
    inputs = record["inputs"] | {name: value}
    key = fingerprint(record["settings"], inputs)
    write_json(folder / RECORD, {**record, "inputs": inputs, "key": key})


def belongs_to(record: Mapping[str, Any] | None, stage: Stage) -> bool:
    """Return whether `record` stands for sound work of `stage`, finished or not."""
    if record is None or record["key"] != stage.key:
        return False
    return record["format_version"] >= _SOUND_FORMAT or not stage.old_flaw()


def finishes(record: Mapping[str, Any] | None, stage: Stage) -> bool:
    """Return whether `record` says that the work of `stage` is done."""
    return record is not None and record["outputs"] is not None and belongs_to(record, stage)


def faulty_output(folder: Path, record: Mapping[str, Any]) -> Path | None:
    """Return the first output of a finished `record` that is not whole in its `folder`."""
    for name, expected in record["outputs"].items():
        with suppress(InputError):
            path = inside(folder, name)
            if path.name == name and path.is_file() and file_hash(path) == expected:
                continue
        return folder / name
    return None


def holds_unrounded_fitting(run: Path) -> bool:
    """Return whether a run's folder holds fitting features from before format 3 rounded them."""
    records = filter(None, map(read_record, run.glob("features/calibration/*")))
    old = (record for record in records if record["format_version"] < _SOUND_FORMAT)
    return any(not record["settings"].get("quantize") for record in old)


def changes_since(old: Mapping[str, Any], stage: Stage) -> str:
    """Return in words how `stage` differs from the record `old`."""
    if old["key"] == stage.key:
        return stage.old_flaw()
    before, after = _flat(old["settings"]), _flat(stage.settings)
    changes = [
        f"{key} changed from {before.get(key, 'nothing')} to {after.get(key, 'nothing')}"
        for key in before | after
        if before.get(key, ...) != after.get(key, ...)
    ]
    inputs = [
        k for k in {**old["inputs"], **stage.inputs} if old["inputs"].get(k) != stage.inputs.get(k)
    ]
    detectors = [key for key in inputs if key.startswith("detector ")]
    added = [key for key in detectors if key not in old["inputs"]]
    removed = [key for key in detectors if key not in stage.inputs]
    changes[:0] = [f"the {key} is {'new' if key in added else 'gone'}" for key in added + removed]
    for key in (key for key in inputs if key not in added + removed):
        if key not in _FEATURES_OF:
            changes.append(f"the {key} changed")
        elif not (added or removed):
            changes.append(f"the features of the {key} changed")
    return "; ".join(changes[:3]) + (f"; and {len(changes) - 3} more" if changes[3:] else "")


def _flat(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        nested = isinstance(value, Mapping) and value
        flat |= _flat(value, f"{prefix}{key}.") if nested else {prefix + key: value}
    return flat
