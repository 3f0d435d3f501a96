"""This module copies a `.pt2` file without anything in it that could run code.

`torch.export.load` unpickles parts of the file, loads its compiled libraries, evaluates its sizes as
Python, and pastes its names into source code. So it gets a new archive, of known parts alone, in
which all text has been checked.
"""

import ast
import io
import json
import pickle
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from advjury.errors import InputError

# The parts in which torch 2.6 and later keep a graph and its tensors.
_RAW = r"archive_format|archive_version|byteorder|version|\.data/version"
_RAW += r"|data/weights/weight_\d+|data/constants/tensor_\d+"
_JSON = r"models/model\.json|serialized_exported_program\.json"
_JSON += r"|data/(weights|constants)/model_\w+_config\.json"
_TENSORS = r"data/(weights|constants)/model\.pt|serialized_(state_dict|constants)\.pt"
_EXAMPLES = r"data/sample_inputs/model\.pt|serialized_example_inputs\.pt"

_NAME = re.compile(r"(?!(.*\.)?__\w+__(\.|$))[\w .@/+-]*")
_OPERATOR = re.compile(
    r"torch\.ops\.(aten|prims|torchvision|quantized\w*)\.(?!from_file|save|_print)\w+\.\w+"
    r"|torch\.ops\.higher_order\.(cond|while_loop|wrap_with_(autocast|set_grad_enabled))"
    r"|(_operator|math)\.[a-z]\w*|torch\._?sym_[a-z]+"  # torch itself allows only arithmetic here
)
_FORMULA_NAME = re.compile(r"[A-Z]\w*|[a-z]{1,3}\d+|floor|ceiling|true|false|oo|int_oo")
_FORMULA_TEXT = re.compile(r"[a-z]{1,3}\d+|[-+.\de]+")
_ARITHMETIC = (ast.Expression, ast.Call, ast.keyword, ast.Load, ast.BinOp, ast.UnaryOp, ast.Compare)
_SIGNS = (ast.operator, ast.unaryop, ast.cmpop)


def plain_copy(path: Path) -> io.BytesIO:
    """Return an archive with the file's graph and tensors. Refuse one that needs more than those."""
    copy = io.BytesIO()
    with zipfile.ZipFile(path) as original, zipfile.ZipFile(copy, "w") as archive:
        for name in dict.fromkeys(original.namelist()):
            if _is_part(name, _RAW):
                archive.writestr(name, original.read(name))
            elif _is_part(name, _EXAMPLES):  # only the guards use them, and those are code
                archive.writestr(name, b"")
            elif _is_part(name, _TENSORS):
                archive.writestr(name, _plain_tensors(original.read(name), path))
            elif _is_part(name, _JSON):
                content = json.loads(original.read(name), object_hook=_without_code)
                for fault in _faults(content):
                    raise _refusal(path, ascii(fault)[:80])
                archive.writestr(name, json.dumps(content))
    copy.seek(0)
    return copy


def _is_part(name: str, pattern: str) -> bool:
    return bool(re.fullmatch(f"([^/]+/)?({pattern})", name))


def _refusal(path: Path, what: str) -> InputError:
    return InputError(
        f"'{path}' holds more than tensors and torch's own operators ({what}), and could run code "
        "when loaded. If you trust it, set `allow_pickle: true`, or load it in your own code."
    )


def _plain_tensors(content: bytes, path: Path) -> bytes:
    saved = io.BytesIO()
    try:
        if content:
            torch.save(torch.load(io.BytesIO(content), "cpu", weights_only=True), saved)
    except pickle.UnpicklingError:
        raise _refusal(path, "Python objects") from None
    return saved.getvalue()


def _without_code(entry: dict[str, Any]) -> dict[str, Any]:
    """Drop guards and notes, which a network runs without. Only its layers' names are of use."""
    if isinstance(entry.get("guards_code"), list):
        entry["guards_code"] = []
    if isinstance(notes := entry.get("metadata"), dict) and entry.keys() & {"target", "graph"}:
        entry["metadata"] = {key: notes[key] for key in notes.keys() & {"nn_module_stack"}}
    return entry


def _faults(value: Any, key: str = "") -> Iterator[str]:
    """Yield the texts in a JSON `value` that are not what its `key` should hold."""
    if isinstance(value, dict):
        if value.get("use_pickle") or value.get("type") == "collections.defaultdict":
            yield "Python objects"
        for name, inner in value.items():
            if key != "range_constraints":  # its formulas are only compared
                yield from _faults(name)
            yield from _faults(inner, name)
    elif isinstance(value, list):
        for inner in value:
            yield from _faults(inner, key)
    elif isinstance(value, str):
        if key in ("in_spec", "out_spec", "context") and value.lstrip().startswith(("[", "{", '"')):
            yield from _faults(json.loads(value))  # JSON within JSON
        elif not _is_harmless(value, key):
            yield value


def _is_harmless(text: str, key: str) -> bool:
    match key:
        case "as_string" | "as_strings":  # an operator's argument, which is quoted
            return True
        case "target" | "as_operator":
            return key == "target" and bool(_OPERATOR.fullmatch(text))
        case "path_name":
            return bool(re.fullmatch(r"(weight|tensor)_\d+", text))
        case "expr_str":
            return all(map(_is_arithmetic, ast.walk(ast.parse(text, mode="eval"))))
        case "nn_module_stack":  # a layer's name is pasted between double quotes
            return text.isprintable() and not re.search(r'["\\]', text)
    return bool(_NAME.fullmatch(text))


def _is_arithmetic(node: ast.AST) -> bool:
    if isinstance(node, ast.Name):
        return bool(_FORMULA_NAME.fullmatch(node.id))
    if isinstance(node, ast.Constant):
        return isinstance(node.value, int | float) or bool(_FORMULA_TEXT.fullmatch(str(node.value)))
    return isinstance(node, _ARITHMETIC + _SIGNS)
