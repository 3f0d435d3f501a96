"""A run's folder, and the stages in it.

A stage is keyed by its settings and its inputs' hashes. Finished means skipped, unfinished means
resumed, and changed means moved to `superseded/` and redone.
"""

import glob
import json
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import filelock
from rich.console import Console
from torch import Tensor

from advjury.callbacks.checkpointing import stop_if_signalled
from advjury.distributed import ranks
from advjury.errors import DamagedFileError, InputError, require
from advjury.experiment.config.training import SECTIONS
from advjury.networks.precision import precision_key
from advjury.support.output_hash import as_before
from advjury.support.storage import (
    PARTIAL_SUFFIX,
    file_hash,
    fingerprint,
    read_json,
    read_tensors,
    safe_name,
    write_bytes,
    write_json,
    writing,
)

RESULT_FILES = (
    "results.csv",
    "report.html",
    "timings.csv",
    "adaptive.csv",
    "accuracy.csv",
    "mistakes.html",
)
SPREAD_FILE = "spread.csv"
_RECORD = "stage.json"
_RESERVED = (
    *RESULT_FILES,
    SPREAD_FILE,
    *("run.json", "superseded", "attacks", "guard", "evaluation", "scores", "features"),
    *SECTIONS,
    *("reference", "detectors", "calibration", "fit", "validate", "test", "predict"),
    *("hardening", "thresholds", "networks", "binarization", "mistakes", "patterns"),
)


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
    """

    place: tuple[str, ...]
    settings: Mapping[str, Any]
    inputs: Mapping[str, Any]
    files: Sequence[str] = ()
    together: Callable[["Stage"], object] | None = None
    work: Callable[["Stage"], Mapping[str, Tensor] | None] | None = None
    folder: Path = field(init=False)
    """Once it is open."""
    outputs: dict[str, str] | None = field(init=False, default=None)
    """Once it is finished: the hash of each file."""
    seconds: float = field(init=False, default=0.0)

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
        return read_tensors(self.folder / self.files[0])[0]

    def save(self) -> None:
        names = ("name", "key", "settings", "inputs", "outputs", "seconds")
        write_json(self.folder / _RECORD, {name: getattr(self, name) for name in names})


class RunFolder:
    """Rank zero decides and writes; every rank must make the same calls, and learns the outcome."""

    def __init__(self, path: Path, console: Console) -> None:
        self.path, self.console = path, console
        self.uid = ""
        self.stages: list[Stage] = []
        self.donors: list[Path] = []
        self._skipped: set[str] = set()

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other runs out. The system drops the lock when the process ends, however it does."""
        lock = filelock.FileLock(self.path / ".lock", timeout=0)
        try:
            self.uid = ranks.on_root(lambda: self._claim(lock))
            yield
        finally:
            lock.release()

    def reuse(self, patterns: Sequence[str] | str) -> None:
        """Copy stages that these runs have finished with the same key. Paths start beside this run."""
        for pattern in [patterns] if isinstance(patterns, str) else patterns:
            whole = Path(glob.escape(str(self.path.resolve().parent)), Path(pattern).expanduser())
            matches = sorted(glob.glob(str(whole)))  # noqa: PTH207 (it may be absolute)
            found = [Path(match).resolve() for match in matches if Path(match).is_dir()]
            if not found:
                self.console.print(f"reuse: no run matches '{pattern}'", style="dim")
            self.donors += [p for p in found if p not in (self.path.resolve(), *self.donors)]

    def open(self, stage: Stage) -> Stage:
        """Give `stage` a folder that holds work for its settings and inputs only."""
        stop_if_signalled()
        stage.folder = self.path.joinpath(*map(safe_name, stage.place))
        stage.settings, stage.inputs = json.loads(json.dumps([stage.settings, stage.inputs]))
        stage.inputs, stage.outputs, stage.seconds = ranks.on_root(lambda: self._recall(stage))
        self.stages.append(stage)
        return stage

    def finish(self, stage: Stage, seconds: float) -> None:
        """Record that `stage` is done, with those of its files that it made."""

        def record() -> dict[str, str]:
            made = (name for name in stage.files if (stage.folder / name).exists())
            stage.outputs = {name: file_hash(stage.folder / name) for name in made}
            stage.seconds = round(seconds, 2)
            stage.save()
            return stage.outputs

        stage.outputs = ranks.on_root(record)

    def publish(
        self,
        tables: Sequence[Path],
        about: Mapping[str, Any],
        files: Mapping[str, Callable[[], str]],
    ) -> None:
        """Write the result `files`, unless they already stand for these score tables. Rank zero only."""
        listed = [path.relative_to(self.path).as_posix() for path in tables]
        before = _record(self.path / "run.json") or {}
        now = {"tables": listed, "files": self._result_hashes(), "study": about.get("study")}
        if any(before.get(key) != value for key, value in now.items()):
            with writing(self.path):
                self._retire_results()
            for name, render in files.items():
                write_bytes(self.path / name, render().encode())
        described = {"id": self.uid, "tables": listed, "files": self._result_hashes()}
        write_json(self.path / "run.json", described | dict(about))

    def _result_hashes(self) -> dict[str, str]:
        paths = (self.path / name for name in RESULT_FILES)
        return {path.name: file_hash(path) for path in paths if path.is_file()}

    def _claim(self, lock: filelock.BaseFileLock) -> str:
        manifest = self.path / "run.json"
        ours = _record(manifest) or any(map(_record, self.path.glob(f"*/{_RECORD}")))
        foreign = [name for name in _RESERVED if (self.path / name).exists()]
        require(
            ours or not foreign,
            f"'{self.path}' holds {', '.join(foreign)} but is no advjury run. Choose another --out.",
        )
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire()
            except filelock.Timeout:
                raise InputError(
                    f"Another run is using '{self.path}'. Wait for it, or choose another --out."
                ) from None
            for partial in self.path.rglob(f".*{PARTIAL_SUFFIX}"):  # left by a kill
                partial.unlink()
        uid = (_record(manifest) or {}).get("id")
        if uid is None:
            uid = uuid.uuid4().hex[:8]
            write_json(manifest, {"id": uid})
        return uid

    def _recall(self, stage: Stage) -> tuple[Mapping[str, Any], dict[str, str] | None, float]:
        """Rounding on another device must not hide this run's work, nor another's."""
        place, inputs = stage.folder.relative_to(self.path), dict(stage.inputs)
        precisions = inputs.pop("precisions", ["float32"])
        candidates = [inputs | precision_key(precision) for precision in precisions]
        stage.inputs = candidates[0]
        for home in reversed([self.path, *self.donors]):
            with suppress(OSError, InputError):  # another run's may be unreadable
                if record := _stage_record(home / place):
                    candidates = [as_before(inputs, record["inputs"]) for inputs in candidates]
                    same = (
                        c for c in candidates if fingerprint(stage.settings, c) == record["key"]
                    )
                    stage.inputs = next(same, as_before(stage.inputs, record["inputs"]))
        outputs, seconds = self._prepare(stage)
        return stage.inputs, outputs, seconds

    def _prepare(self, stage: Stage) -> tuple[dict[str, str] | None, float]:
        record = _stage_record(stage.folder)
        unfinished = not _finishes(record, stage)
        with writing(stage.folder):
            if record is None or record["key"] != stage.key:
                self._retire_results()
                record = self._replace(stage, record)
            if record is None or record["outputs"] is None:
                record = self._borrow(stage) or record
            if record is None:
                stage.save()
                return None, 0.0
            if record["outputs"] is None:
                self._retire_results()
                return None, 0.0
            for name, expected in record["outputs"].items():
                path = stage.folder / name
                if not path.is_file() or file_hash(path) != expected:
                    self.console.print(f"Warning: '{path}' is missing or damaged. Making it again.")
                    self._retire_results()
                    stage.save()
                    return None, 0.0
        kind = stage.name.split("/")[0]
        if kind not in self._skipped and not unfinished:
            self._skipped.add(kind)
            self.console.print(f"{kind}: skipping what is finished", style="dim")
        return record["outputs"], record["seconds"]

    def _replace(self, stage: Stage, old: dict[str, Any] | None) -> dict[str, Any] | None:
        """Move other work out of the stage's folder, and bring back its own if that was kept."""
        shelf = self.path / "superseded" / stage.folder.relative_to(self.path)
        if stage.folder.is_dir() and any(stage.folder.iterdir()):
            kept = _move(stage.folder, f"{shelf}-{old['key'] if old else 'unknown'}")
            cause = _changes(old, stage) if old else f"its {_RECORD} is missing or damaged"
            self.console.print(f"{stage.name}: redoing, because {cause}. The old work is in {kept}")
        earlier = Path(f"{shelf}-{stage.key}")
        record = _stage_record(earlier)
        if record is not None:
            stage.folder.parent.mkdir(parents=True, exist_ok=True)
            earlier.replace(stage.folder)
            self.console.print(f"{stage.name}: taking back earlier work with these settings")
        return record

    def _borrow(self, stage: Stage) -> dict[str, Any] | None:
        for donor in self.donors:
            source = donor / stage.folder.relative_to(self.path)
            record, files = _finished_work(source, stage)
            if record is None:
                continue
            for name, content in files.items():
                write_bytes(stage.folder / name, content)
            write_json(stage.folder / _RECORD, record)  # last, since it says "finished"
            if (kind := stage.name.split("/")[0]) not in self._skipped:
                self._skipped.add(kind)
                self.console.print(f"{kind}: reusing what {donor} finished", style="dim")
            return record
        return None

    def _retire_results(self) -> None:
        """Results must not outlive the stages that they came from."""
        present = [self.path / name for name in RESULT_FILES if (self.path / name).exists()]
        if present:
            shelf = self.path / "superseded" / f"results-{file_hash(present[0])}"
            for path in present:
                _move(path, shelf / path.name)
            write_json(self.path / "run.json", {"id": self.uid})
            self.console.print(f"The earlier results are now in {shelf}")


def holds_unrounded_fitting(path: Path) -> bool:
    """Return whether a run's folder holds fitting features from before format 3 rounded them."""
    for record in path.glob(f"features/calibration/*/{_RECORD}"):
        # `RunFolder` will name the fault of a damaged record.
        with suppress(OSError, ValueError, LookupError, TypeError):
            stored = json.loads(record.read_bytes())
            if stored["format_version"] < 3 and not stored["settings"]["quantize"]:
                return True
    return False


def _record(path: Path) -> dict[str, Any] | None:
    try:
        return read_json(path)
    except (FileNotFoundError, NotADirectoryError, DamagedFileError):
        return None


def _stage_record(folder: Path) -> dict[str, Any] | None:
    """Return the folder's record, unless it is missing or is not what `Stage.save` wrote."""
    record = _record(folder / _RECORD) or {}
    kinds: dict[str, Any] = {
        "settings": dict,
        "inputs": dict,
        "outputs": dict | None,
        "seconds": int | float,
    }
    whole = all(isinstance(record.get(name, ...), kind) for name, kind in kinds.items())
    return record if whole and isinstance(record.get("key"), str) else None


def _finishes(record: Mapping[str, Any] | None, stage: Stage) -> bool:
    record = record or {}
    return record.get("key") == stage.key and isinstance(record.get("outputs"), dict)


def _finished_work(folder: Path, stage: Stage) -> tuple[dict[str, Any] | None, dict[str, bytes]]:
    """Return the record and files of `stage` in another run's `folder`, if they are whole."""
    with suppress(OSError, InputError):
        record = read_json(folder / _RECORD)
        if _finishes(record, stage) and all(
            Path(name).name == name and file_hash(folder / name) == expected
            for name, expected in record["outputs"].items()
        ):
            return record, {name: (folder / name).read_bytes() for name in record["outputs"]}
    return None, {}


def _move(source: Path, wanted: Path | str) -> Path:
    """Rename without ever overwriting."""
    target = Path(wanted)
    while target.exists():
        target = target.with_name(f"{target.stem}+{target.suffix}")
    target.parent.mkdir(parents=True, exist_ok=True)
    return source.rename(target)


def _changes(old: Mapping[str, Any], stage: Stage) -> str:
    before, after = _flat(old["settings"]), _flat(stage.settings)
    changes = [
        f"{key} changed from {before.get(key, 'nothing')} to {after.get(key, 'nothing')}"
        for key in before | after
        if before.get(key, ...) != after.get(key, ...)
    ]
    inputs = [
        k for k in {**old["inputs"], **stage.inputs} if old["inputs"].get(k) != stage.inputs.get(k)
    ]
    changes += [f"the {key} changed" for key in inputs]
    return "; ".join(changes[:3]) + (f"; and {len(changes) - 3} more" if changes[3:] else "")


def _flat(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        nested = isinstance(value, Mapping) and value
        flat |= _flat(value, f"{prefix}{key}.") if nested else {prefix + key: value}
    return flat
