"""Finds the file that an argument of `load` or an `include` names."""

import contextlib
import importlib.util
import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from gin_configs.loader.names import suggest

_SHIPPED = Path(__file__).parents[1]


def find_file(name: str, including: str | None) -> str:
    """Looks beside the `including` file, in the working directory, at ours, then in packages."""
    folders = [Path()]
    if including is not None:
        folders = [Path(including).parent, Path(including).resolve().parent, *folders]
    for path in _candidates(name, folders):
        # Not `isfile`, so that a pipe from the shell's `<(...)` can be read.
        if os.path.exists(path) and not os.path.isdir(path):
            return str(path)
    raise _not_found(name, folders)


def _candidates(name: str, folders: list[Path]) -> Iterator[Path]:
    # An accent is one character or two, depending on the system that named the file.
    spellings = [name, *(unicodedata.normalize(form, name) for form in ("NFC", "NFD"))]
    for folder in folders:
        for spelling in dict.fromkeys(spellings):
            yield folder / os.path.expanduser(spelling)
    path = Path(name)
    if path.parent in (Path(), Path(_SHIPPED.name)) and not name.startswith("."):
        yield _SHIPPED / path.name
    yield from (folder / path.name for folder in _package_folders(path.parent))


def _package_folders(folder: Path) -> list[Path]:
    """gin reads `a/b/c.gin` as the file `c.gin` of the Python package `a.b`."""
    package = ".".join(folder.parts)
    if all(part.isidentifier() for part in package.split(".")):
        with contextlib.suppress(ImportError, ValueError):
            if spec := importlib.util.find_spec(package):
                return [Path(location) for location in spec.submodule_search_locations or ()]
    return []


def _not_found(name: str, folders: list[Path]) -> OSError:
    if name and any(os.path.isdir(folder / name) for folder in folders):
        return IsADirectoryError(f"`{name}` is a folder. Name a gin file in it.")
    neighbours = {
        path.name for near in _candidates(name, folders) for path in _gin_files(near.parent)
    }
    shipped = sorted(path.name for path in _gin_files(_SHIPPED))
    # The extension that all candidates share would make any two short names look alike.
    stem = Path(name).name.partition(".")[0]
    alike = [file for file in neighbours if suggest(stem, [file.partition(".")[0]])]
    advice = suggest(name, [name.removesuffix(Path(name).name) + file for file in alike])
    if not advice and Path(name).name in shipped:
        advice = f"Did you mean `{_SHIPPED.name}/{Path(name).name}`?"
    searched = dict.fromkeys(str((folder / name).parent.absolute()) for folder in folders)
    return FileNotFoundError(
        f"There is no gin file `{name}` (looked in {', '.join(searched)}). "
        + (advice or f"The shipped files are {', '.join(shipped)}.")
    )


def _gin_files(folder: Path) -> list[Path]:
    try:
        # Notepad saves `run.gin` as `run.gin.txt`.
        return [path for path in folder.iterdir() if ".gin" in path.name.lower()]
    except (OSError, ValueError):
        return []
