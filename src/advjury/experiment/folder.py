"""A run's folder, which keeps its stages' work and its results.

A stage is keyed by its settings and its inputs' hashes. Finished means skipped, unfinished means
resumed, and changed means moved to `superseded/` and redone, as is work that an earlier format got
wrong.

Beside the results, each trained network is kept under its section's name, as `last.ckpt`,
`previous.ckpt` and `weights.safetensors`. Fitted detectors are under `reference/`, `detectors/` and
`calibration/`, and tables under `features/` and `scores/`.
"""

import glob
import json
import os
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock
from rich.console import Console

from advjury.callbacks.checkpointing import stop_if_signalled
from advjury.distributed import ranks
from advjury.errors import InputError, require
from advjury.experiment.config.training import SECTIONS
from advjury.experiment.stage_record import (
    RECORD,
    Stage,
    belongs_to,
    changes_since,
    faulty_output,
    finishes,
    read_mapping,
    read_record,
)
from advjury.networks.precision import precision_key
from advjury.support.folder_changes import changing, is_unsettled, settle
from advjury.support.output_hash import as_before
from advjury.support.storage import (
    file_hash,
    fingerprint,
    inside,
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
_MANIFEST, _LOCK = "run.json", ".lock"
_RESERVED = (
    *RESULT_FILES,
    SPREAD_FILE,
    *(_MANIFEST, "superseded", "attacks", "guard", "evaluation", "scores", "features"),
    *SECTIONS,
    *("reference", "detectors", "calibration", "fit", "validate", "test", "predict"),
    *("hardening", "thresholds", "networks", "binarization", "mistakes", "patterns"),
)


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
        lock = filelock.FileLock(self.path / _LOCK, timeout=0)
        try:
            self.uid = ranks.on_root(lambda: self._claim(lock))
            yield
        finally:
            lock.release()

    def reuse(self, patterns: Sequence[str] | str) -> None:
        """Copy stages that these runs have finished with the same key. Paths start beside this run."""
        for pattern in [patterns] if isinstance(patterns, str) else patterns:
            whole = Path(glob.escape(str(self.path.resolve().parent)), Path(pattern).expanduser())
            # It may be absolute, or lead through a folder that a dry run has not made.
            matches = sorted(glob.glob(os.path.normpath(whole)))  # noqa: PTH207
            found = [Path(match).resolve() for match in matches if Path(match).is_dir()]
            if not found:
                self.console.print(f"reuse: no run matches '{pattern}'", style="dim")
            self.donors += [p for p in found if p not in (self.path.resolve(), *self.donors)]

    def open(self, stage: Stage) -> Stage:
        """Give `stage` a folder that holds work for its settings and inputs only."""
        stop_if_signalled()
        stage.folder = inside(self.path, Path(*map(safe_name, stage.place)))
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
        before, hashes = read_mapping(self.path / _MANIFEST), self._result_hashes(self.path)
        now = {"tables": listed, "files": hashes, "study": about.get("study")}
        if any(before.get(key) != value for key, value in now.items()):
            self._replace_results(files, {"tables": listed, **about})
        else:
            self._describe(self.path, {"tables": listed, **about})

    @staticmethod
    def _result_hashes(home: Path) -> dict[str, str]:
        paths = (home / name for name in RESULT_FILES)
        return {path.name: file_hash(path) for path in paths if path.is_file()}

    def _check_is_a_run(self) -> None:
        manifest = self.path / _MANIFEST
        records = (path for path in (manifest, *self.path.glob(f"*/{RECORD}")) if path.is_file())
        foreign = [name for name in _RESERVED if (self.path / name).exists()]
        require(
            not foreign or any(map(read_mapping, records)),
            f"'{self.path}' holds {', '.join(foreign)} but is not an advjury run. Choose another "
            "--out.",
        )

    def _claim(self, lock: filelock.BaseFileLock) -> str:
        self._check_is_a_run()
        manifest = self.path / _MANIFEST
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            _check_entries(self.path, [_LOCK])
            try:
                lock.acquire()
            except filelock.Timeout:
                raise InputError(
                    f"Another run is using '{self.path}'. Wait for it, or choose another --out."
                ) from None
            settle(self.path)
            _check_entries(self.path, [*_RESERVED, "wandb"])
        uid = read_mapping(manifest).get("id")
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
                if record := read_record(home / place):
                    candidates = [as_before(inputs, record["inputs"]) for inputs in candidates]
                    same = (
                        c for c in candidates if fingerprint(stage.settings, c) == record["key"]
                    )
                    stage.inputs = next(same, as_before(stage.inputs, record["inputs"]))
        outputs, seconds = self._prepare(stage)
        return stage.inputs, outputs, seconds

    def _prepare(self, stage: Stage) -> tuple[dict[str, str] | None, float]:
        record = read_record(stage.folder)
        unfinished = not finishes(record, stage)
        with writing(stage.folder):
            if not belongs_to(record, stage):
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
            if path := faulty_output(stage.folder, record):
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
            key = old["key"] if old else "unknown"
            kept = _vacant(Path(f"{shelf}-{key}" + "-flawed" * (key == stage.key)))
            kept.parent.mkdir(parents=True, exist_ok=True)
            stage.folder.rename(kept)
            cause = changes_since(old, stage) if old else f"its {RECORD} is missing or damaged"
            self.console.print(f"{stage.name}: redoing, because {cause}. The old work is in {kept}")
        earlier = Path(f"{shelf}-{stage.key}")
        record = read_record(earlier)
        if not belongs_to(record, stage):
            return None
        stage.folder.parent.mkdir(parents=True, exist_ok=True)
        earlier.replace(stage.folder)
        self.console.print(
            f"{stage.name}: restoring earlier work with these settings from the folder `superseded`"
        )
        return record

    def _borrow(self, stage: Stage) -> dict[str, Any] | None:
        for donor in self.donors:
            record, files = _finished_work(donor, stage.folder.relative_to(self.path), stage)
            if record is None:
                continue
            with changing(stage.folder) as draft:
                for name, content in files.items():
                    write_bytes(draft / name, content)
                write_json(draft / RECORD, record)
            if (kind := stage.name.split("/")[0]) not in self._skipped:
                self._skipped.add(kind)
                self.console.print(f"{kind}: reusing what {donor} finished", style="dim")
            return record
        return None

    def _retire_results(self) -> None:
        """Results must not outlive the stages that they came from."""
        if self._result_hashes(self.path):
            self._replace_results({}, {})

    def _replace_results(
        self, files: Mapping[str, Callable[[], str]], about: Mapping[str, Any]
    ) -> None:
        """Shelve the present result files, and write these and `run.json`, as one change."""
        present = self._result_hashes(self.path)
        shelf = _vacant(self.path / "superseded" / f"results-{next(iter(present.values()), '')}")
        with changing(self.path, removing=present) as draft, writing(self.path):
            for name in present:
                kept = draft / shelf.relative_to(self.path) / name
                write_bytes(kept, (self.path / name).read_bytes())
            for name, render in files.items():
                write_bytes(draft / name, render().encode())
            self._describe(draft, about)
        if present:
            self.console.print(f"The earlier results are now in {shelf}")

    def _describe(self, home: Path, about: Mapping[str, Any]) -> None:
        hashes = {"files": self._result_hashes(home)} if about else {}
        write_json(home / _MANIFEST, {"id": self.uid, **hashes, **about})


def _finished_work(
    run: Path, place: Path, stage: Stage
) -> tuple[dict[str, Any] | None, dict[str, bytes]]:
    """Return the record and files of `stage` at its `place` in another `run`, if they are whole."""
    with suppress(OSError, InputError):
        record = read_record(folder := inside(run, place))
        if record and finishes(record, stage) and not faulty_output(folder, record):
            return record, {name: (folder / name).read_bytes() for name in record["outputs"]}
    return None, {}


def _check_entries(home: Path, names: Iterable[str]) -> None:
    """Refuse what could lead a run out of its folder, and clear up after a kill.

    A link has to stay in the folder that holds it, since stages' folders are moved.
    """
    for path in (home / name for name in names):
        if path.is_symlink():
            if not _is_wandbs_link(path):
                inside(home, path.name)
        elif path.is_dir():
            if is_unsettled(path):
                settle(path)
            _check_entries(path, [entry.name for entry in path.iterdir()])
        else:
            require(
                path.is_file() or not path.exists(), f"'{path}' is not a regular file. Remove it."
            )


def _is_wandbs_link(path: Path) -> bool:
    """W&B links to its service's log, and to files that it was told to upload."""
    is_its = path.match("wandb/*/logs/debug-core.log") or path.match("wandb/*/files/*")
    return is_its and not path.is_dir()


def _vacant(wanted: Path) -> Path:
    """Return `wanted`, or a name like it that nothing has yet."""
    while os.path.lexists(wanted):
        wanted = wanted.with_name(f"{wanted.name}+")
    return wanted
