"""The folder that `save` writes, and how one save replaces another in a single step.

The manifest names the arrays that count, so a save takes effect when its manifest is renamed into
place. Nothing here deletes a name other than those in `_OWN_NAME`.
"""

import contextlib
import dataclasses
import json
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from learned_opt_base.checkpoint.locations import local_folder, locate
from learned_opt_base.checkpoint.lock import LOCK, busy, locked
from learned_opt_base.checkpoint.manifest import MANIFEST, Manifest, check_replaceable

_NEW_MANIFEST = f"{MANIFEST}-new"
_ARRAYS = "learned_opt_base-arrays-"
# Orbax adds a suffix to the name of a folder that it has not finished.
_OWN_NAME = re.compile(rf"learned_opt_base\.(json(-new)?|lock)|{_ARRAYS}(\d+|new(\.orbax.*)?)")


class CheckpointFolder:
    """The folder at `path`. One process calls `commit`, within its `claim`."""

    def __init__(self, path: str | os.PathLike[str]):
        self.path = local_folder(path)

    @contextlib.contextmanager
    def claim(self) -> Iterator[None]:
        """Keeps other saves out. Raises unless the path is free, empty, or a checkpoint."""
        if (self.path / MANIFEST).is_file():
            check_replaceable(locate(self.path))
        elif self.path.exists() and not (
            self.path.is_dir() and all(map(_is_own, self.path.iterdir()))
        ):
            raise FileExistsError(
                f"Cannot save to {self.path}: it exists, and is neither a checkpoint nor an "
                "empty folder. Nothing was changed."
            )
        workplace = self._workplace()
        with locked(workplace, self.path):
            if workplace != self._workplace():  # Another first save has just finished.
                shutil.rmtree(workplace, ignore_errors=True)
                raise busy(self.path)
            yield

    def new_arrays(self) -> Path:
        """Where to write the arrays that `commit` will adopt."""
        return self._workplace() / f"{_ARRAYS}new"

    def commit(self, manifest: Manifest) -> None:
        """Makes the new arrays the checkpoint, and only then deletes the old ones."""
        folder = self._workplace()
        numbers = (entry.name.removeprefix(_ARRAYS) for entry in folder.glob(f"{_ARRAYS}*"))
        latest = max((int(number) for number in numbers if number.isdecimal()), default=0)
        arrays = self.new_arrays().rename(folder / f"{_ARRAYS}{latest + 1}")
        # Orbax needs only that this file exists, but writes the absolute path in it.
        (arrays / "commit_success.txt").write_bytes(b"")
        contents = sorted(arrays.rglob("*"))
        sizes = {
            f.relative_to(arrays).as_posix(): f.stat().st_size for f in contents if f.is_file()
        }
        manifest = dataclasses.replace(manifest, arrays=arrays.name, files=sizes)
        (folder / _NEW_MANIFEST).write_text(json.dumps(manifest.to_json()))
        _flush(*contents, arrays, folder / _NEW_MANIFEST, folder)
        (folder / _NEW_MANIFEST).replace(folder / MANIFEST)
        _flush(folder)

        for entry in folder.iterdir():
            if _is_own(entry) and entry.name not in (MANIFEST, LOCK, arrays.name):
                # On NFS a reader can hold a file open. The next save tries again.
                shutil.rmtree(entry, ignore_errors=True)
        if folder != self.path:
            folder.rename(self.path.resolve())
            _flush(folder.parent)

    def _workplace(self) -> Path:
        """A first save is built beside `path`, so that `path` never exists unfinished."""
        if self.path.exists():
            return self.path
        target = self.path.resolve()
        return target.with_name(f".{target.name}.learned_opt_base-new")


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
