"""This module exports a guard as one `.pt2` or `.onnx` file, which runs without advjury."""

import importlib
import importlib.util
import io
import json
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from advjury.errors import InputError, first_line, require
from advjury.guard.export_graph import Work, on_the_cpu, parts, traced, verdicts
from advjury.guard.guard import Guard
from advjury.support.outputs import Outputs
from advjury.support.randomness import Draws

OUTPUTS = ["label", "score", "rejected"]
_TOLERANCE = 0.01  # of the spread of natural scores
_CHECKED_AT_ONCE = 16


class Agreement(NamedTuple):
    """This says how an exported file compared with its guard."""

    images: int
    largest_difference: float
    """No image's two scores differ by more than this."""


def export(
    guard: Guard, path: Path, images: Tensor | None = None, outputs: Outputs | None = None
) -> Agreement:
    """Write `path`, once its content has given the guard's verdicts on probes and on `images`.

    Labels and rejections must equal the guard's. A score may differ by 1% of the sum of the clean
    scores' standard deviation and its own distance from the threshold.
    """
    kind, guard = check_name(path), on_the_cpu(guard)
    about = json.dumps(description(guard), ensure_ascii=False)
    try:
        content, run = _FORMATS[kind](verdicts(guard), guard.shape, about, OUTPUTS)
    except Exception as error:  # tracers and converters raise errors of many kinds
        raise _refusal(guard, kind, error) from error
    x = _probes(guard.shape) if images is None else torch.cat([_probes(guard.shape), images.cpu()])
    difference = max(_compare(guard, run, part) for part in (x[:1], *x.split(_CHECKED_AT_ONCE)))
    (outputs or Outputs("export")).write({path: content})
    return Agreement(len(x), difference)


def check_name(path: Path) -> str:
    """Return the format that `path` asks for, if its libraries are installed."""
    kind = path.suffix.lower()
    require(kind in _FORMATS, f"'{path}' must end in .pt2 or .onnx, which chooses the format.")
    require(not path.is_dir(), f"'{path}' is a folder. Name a file.")
    for library in ("onnx", "onnxscript", "onnxruntime") if kind == ".onnx" else ():
        require(
            importlib.util.find_spec(library),
            f"ONNX files need {library}. In advjury's source folder, run `pip install -e "
            "'.[onnx]'`.",
        )
    return kind


def description(guard: Guard) -> dict[str, Any]:
    """Return what the exported file's user has to know. The file holds it too."""
    return {
        "input": instructions(guard),
        "preprocessing": guard.preprocessing.describe(),
        "outputs": OUTPUTS,
        "detector": guard.detector,
        "threshold": guard.threshold,
        "false_alarm_rate": guard.false_alarm_rate,
        "class_names": guard.class_names,
    }


def instructions(guard: Guard) -> str:
    """Return a few sentences on how images must be preprocessed."""
    preprocessing = guard.preprocessing
    channels, height, width = preprocessing.shape
    size, crop, fill = f"{height}×{width}", preprocessing.crop, preprocessing.fill or 0
    larger = "×".join(str(int(side / crop + 1e-6)) for side in (height, width))
    centre = f", and centred on {size} of the colour {fill}"
    kept = centre if crop > 1 else f", and its central {size} are kept"
    resizing = {
        "crop": f"scaled until it just covers {larger}{kept}",
        "stretch": f"stretched to {size}",
        "squash": f"stretched to {larger}" + kept * (crop != 1),
        "border": f"scaled to fit into {larger}{centre}",
    }[preprocessing.resize]
    colours = {1: "grey", 3: "RGB"}.get(channels, f"{channels} channels")
    return (
        f"float32 [N, {channels}, {height}, {width}], {colours}, in [0, 1] and not normalised. "
        f"Turn each image upright by its EXIF tag. One that is not {size} is {resizing} "
        f"({preprocessing.interpolation}, antialiased as in Pillow)."
    )


def _pt2(work: Work, shape: tuple[int, ...], about: str, names: Any) -> tuple[bytes, Work]:
    file = io.BytesIO()
    with _quiet():
        torch.export.save(traced(work, shape, False), file, extra_files={"advjury.json": about})
        return file.getvalue(), torch.export.load(io.BytesIO(file.getvalue())).module()


def _onnx(work: Work, shape: tuple[int, ...], about: str, names: Any) -> tuple[bytes, Work]:
    with _quiet():
        program = torch.onnx.export(
            traced(work, shape, True),
            output_names=names,
            dynamic_shapes=({0: "batch"},),
            dynamo=True,
            verbose=False,
            optimize=False,  # its rules drop `+ 1e-8` as if it were `+ 0`, and divisions then fail
        )
        assert program is not None
        optimizer = importlib.import_module("onnxscript.optimizer")
        for step in (optimizer.inline, optimizer.fold_constants, optimizer.remove_unused_nodes):
            step(program.model)
    program.model.metadata_props["advjury"] = about
    for node in program.model.graph.all_nodes():  # their stack traces hold this machine's paths
        node.metadata_props.clear()
    content = program.model_proto.SerializeToString()
    runtime = importlib.import_module("onnxruntime")
    options = runtime.SessionOptions()
    options.log_severity_level = 4
    session = runtime.InferenceSession(content, options, ["CPUExecutionProvider"])
    return content, lambda x: tuple(map(torch.from_numpy, session.run(None, {"images": x.numpy()})))


_FORMATS: dict[str, Callable[..., tuple[bytes, Work]]] = {".pt2": _pt2, ".onnx": _onnx}


def _refusal(guard: Guard, kind: str, error: Exception) -> InputError:
    """Return an error that names the first part that cannot be exported by itself."""
    culprit, remedy = "the guard", "Use `advjury serve`"
    for name, work in parts(guard).items():
        if not _exports(kind, work, guard):
            culprit = name
            if kind != ".pt2" and _exports(".pt2", work, guard):
                remedy = "Export to .pt2, use `advjury serve`"
            if name != "the classifier":
                remedy += ", or make a guard without it, such as `fusion: {members: cheap}`"
            break
    while error.__cause__ is not None and isinstance(error.__cause__, Exception):
        error = error.__cause__
    return InputError(f"A {kind} file cannot hold {culprit} ({first_line(error)[:140]}). {remedy}.")


def _exports(kind: str, work: Work, guard: Guard) -> bool:
    try:
        return bool(_FORMATS[kind](work, guard.shape, "", None))
    except Exception:
        return False


def _probes(shape: tuple[int, ...]) -> Tensor:
    """Return test images: blobs with and without noise, flat and saturated ones, and one of NaN."""
    draws, images = Draws(torch.arange(3, device="cpu")).fork("export"), []
    for side in (3, 8):
        blobs = F.interpolate(
            draws.fork(side).uniform(shape[0], side, side), shape[1:], mode="bilinear"
        )
        images += [blobs, (blobs + 0.03 * draws.signs(*shape)).clamp(0, 1)]
    flat = [torch.full_like(blobs[:1], value) for value in (0, 128 / 255, 1, torch.nan)]
    return torch.cat([*images, blobs[:1].round(), *flat])


@torch.no_grad()
def _compare(guard: Guard, run: Work, x: Tensor) -> float:
    """Return the largest difference in scores, or raise if it is more than rounding explains."""
    verdict, remedy = guard(x), "Nothing is written. Try the other format, or `advjury serve`."
    try:
        label, score, rejected = run(x.contiguous(memory_format=torch.channels_last))
    except Exception as error:  # each runtime has errors of its own
        raise InputError(
            f"The export fails on {len(x)} images ({first_line(error)}). {remedy}"
        ) from None
    difference = torch.where(score == verdict.score, 0, (score - verdict.score).abs())
    scale = guard.natural_scores.std() + (verdict.score - guard.threshold).abs().nan_to_num(0, 0, 0)
    on_the_threshold = (verdict.score - guard.threshold).abs() <= difference
    same = (label == verdict.label) & ((rejected == verdict.rejected) | on_the_threshold)
    differing = int((~(same & (difference <= _TOLERANCE * scale))).sum())
    require(
        not differing,
        f"The export differs from the guard on {differing} of {len(x)} images, by up to "
        f"{difference.max():.3g} in score. {remedy}",
    )
    return float(difference.max())


@contextmanager
def _quiet() -> Iterator[None]:
    """Silence the exporters, which log whole graphs that say nothing to the guard's user."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)
