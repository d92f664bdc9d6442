"""A checkpoint's folder: what is in it, and how one save replaces another in a single step.

    learned_opt_base.json           the manifest: format version, schema, files and their sizes
    learned_opt_base-arrays-7/      the arrays, written by orbax; the number counts the saves

The manifest names the arrays that count, so a save takes effect when its manifest is renamed into
place. Nothing here deletes a name other than those in `_OWN_NAME`.
"""

import json
import os
import re
import shutil
from pathlib import Path
from typing import Any

FORMAT_VERSION = 1

_MANIFEST = "learned_opt_base.json"
_NEW_MANIFEST = "learned_opt_base.json-new"
_ARRAYS = "learned_opt_base-arrays-"
# Orbax adds a suffix to the name of a folder that it has not finished.
_OWN_NAME = re.compile(rf"learned_opt_base\.json(-new)?|{_ARRAYS}(\d+|new(\.orbax.*)?)")


class CheckpointFolder:
    """The folder at `path`. Only `commit` writes, and only one process may call it."""

    def __init__(self, path: str | os.PathLike[str]):
        if "://" in os.fspath(path):
            raise ValueError(f"A checkpoint needs a local or mounted folder, not the URL {path}.")
        self.path = Path(path).expanduser().absolute()

    def check_writable(self) -> None:
        """Raises unless the path is free, empty, or a checkpoint that this release may replace."""
        if not self.path.exists():
            return
        if (self.path / _MANIFEST).is_file():
            self._refuse_newer(self._parse_manifest())
        elif not self.path.is_dir() or not all(map(_is_own, self.path.iterdir())):
            raise FileExistsError(
                f"Cannot save to {self.path}: it exists, and is neither a checkpoint nor an "
                "empty folder. Nothing was changed."
            )

    def new_arrays(self) -> Path:
        """Where to write the arrays that `commit` will adopt."""
        return self._workplace() / f"{_ARRAYS}new"

    def commit(self, schema: Any) -> None:
        """Makes the new arrays the checkpoint, and only then deletes the old ones."""
        folder = self._workplace()
        numbers = (entry.name.removeprefix(_ARRAYS) for entry in folder.glob(f"{_ARRAYS}*"))
        latest = max((int(number) for number in numbers if number.isdecimal()), default=0)
        arrays = self.new_arrays().rename(folder / f"{_ARRAYS}{latest + 1}")
        contents = sorted(arrays.rglob("*"))
        sizes = {
            f.relative_to(arrays).as_posix(): f.stat().st_size for f in contents if f.is_file()
        }
        manifest = {
            "format_version": FORMAT_VERSION,
            "arrays": arrays.name,
            "files": sizes,
            "schema": schema,
        }
        (folder / _NEW_MANIFEST).write_text(json.dumps(manifest))
        _flush(*contents, arrays, folder / _NEW_MANIFEST, folder)
        (folder / _NEW_MANIFEST).replace(folder / _MANIFEST)
        _flush(folder)

        for entry in folder.iterdir():
            if _is_own(entry) and entry.name not in (_MANIFEST, arrays.name):
                # On NFS a reader can hold a file open. The next save tries again.
                shutil.rmtree(entry, ignore_errors=True)
        if folder != self.path:
            folder.rename(self.path.resolve())
            _flush(folder.parent)

    def read(self) -> tuple[Path, Any]:
        """The arrays' folder and the schema, once every file is known to be whole."""
        if not (self.path / _MANIFEST).is_file():
            cause = f"it holds no {_MANIFEST}" if self.path.exists() else "it does not exist"
            raise FileNotFoundError(f"There is no checkpoint at {self.path}: {cause}.")
        manifest = self._parse_manifest()
        self._refuse_newer(manifest)
        match manifest:
            case {"format_version": 1, "arrays": str(name), "files": dict(sizes), "schema": schema}:
                for file, size in sizes.items():
                    self._check_size(Path(name, file), size)
                return self.path / name, schema
        raise self.damaged(f"{_MANIFEST} is cut short or is not a manifest")

    def damaged(self, cause: str) -> ValueError:
        return ValueError(f"The checkpoint at {self.path} is damaged: {cause}.")

    def _workplace(self) -> Path:
        """A first save is built beside `path`, so that `path` never exists unfinished."""
        if self.path.exists():
            return self.path
        target = self.path.resolve()
        return target.with_name(f".{target.name}.learned_opt_base-new")

    def _parse_manifest(self) -> Any:
        try:
            return json.loads((self.path / _MANIFEST).read_bytes())
        except ValueError:
            return None

    def _refuse_newer(self, manifest: Any) -> None:
        match manifest:
            case {"format_version": int(version)} if version > FORMAT_VERSION:
                raise ValueError(
                    f"The checkpoint at {self.path} has format version {version}, and this release "
                    f"knows versions up to {FORMAT_VERSION}. Upgrade learned-opt-base."
                )

    def _check_size(self, file: Path, saved_size: int) -> None:
        if not (self.path / file).is_file():
            raise self.damaged(f"{file} is missing")
        if (size := (self.path / file).stat().st_size) != saved_size:
            raise self.damaged(f"{file} has {size} bytes, but was saved with {saved_size}")


def _is_own(entry: Path) -> bool:
    return _OWN_NAME.fullmatch(entry.name) is not None


def _flush(*paths: Path) -> None:
    """Waits for the disk, so that a power cut cannot keep a rename and lose what it points to."""
    if os.name != "posix":  # Windows cannot open a folder.
        return
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
