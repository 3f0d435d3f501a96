"""Bundled YAML: experiments, attack suites, single modules and overlays."""

from pathlib import Path

from advjury.errors import InputError, unknown

_ROOT = Path(__file__).parent


def bundled(*kinds: str) -> dict[str, Path]:
    """The bundled files of these kinds (the folders here), by name."""
    return {file.stem: file for kind in kinds for file in sorted((_ROOT / kind).glob("*.yaml"))}


def locate(name: str | Path, *kinds: str, beside: Path | None = None) -> Path:
    """The file that `name` stands for: a path (relative to `beside`) or a bundled name."""
    path = (beside or Path()) / Path(name).expanduser()
    files = bundled(*kinds)
    if path.is_file():
        return path
    if str(name) in files:
        return files[str(name)]
    if Path(name).suffix or len(Path(name).parts) > 1:
        meant = Path(name).stem
        hint = f", or write '{meant}' for the bundled one" if meant in files else ""
        raise InputError(f"There is no file '{path}'. Check the path{hint}.")
    raise unknown(kinds[0].removesuffix("s"), name, files)
