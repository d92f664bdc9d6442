"""The manifest: what a checkpoint says that it holds, and where in a folder to find it.

path/                                   from `save`
    learned_opt_base.json
    learned_opt_base-arrays-7/          written by orbax; the number counts the saves
directory/300/                          a step of a `CheckpointManager`
    manifest/learned_opt_base.json
    arrays/
"""

import dataclasses
import json
import os
import zlib
from typing import Any

from etils import epath

from learned_opt_base.checkpoint.schema import Keys, Schema

FORMAT_VERSION = 2

MANIFEST = "learned_opt_base.json"
STEP_MANIFEST_FOLDER = "manifest"
STEP_ARRAYS = "arrays"


class DamagedCheckpointError(ValueError):
    """A checkpoint's files do not hold what was saved."""


def damaged(path: os.PathLike[str], cause: str) -> DamagedCheckpointError:
    return DamagedCheckpointError(f"The checkpoint at {path} is damaged: {cause}.")


@dataclasses.dataclass(frozen=True)
class Manifest:
    """The contents of `learned_opt_base.json`.

    Attributes:
        checksums: One for each stored array, by its name. None in format 1.
        arrays: The name of the arrays' folder.
        files: The size of each file in it. A step has none: its manifest is written beside them.
    """

    schema: Schema
    checksums: dict[str, int] | None
    arrays: str = STEP_ARRAYS
    files: dict[str, int] = dataclasses.field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        fields = {
            "format_version": FORMAT_VERSION,
            "arrays": self.arrays,
            "files": self.files,
            "schema": list(self.schema.items()),
            "checksums": self.checksums,
        }
        return fields | {"manifest_checksum": _checksum(fields)}


def array_names(schema: Schema) -> dict[Keys, str]:
    """The name that each path's array is stored under: its position."""
    return {keys: str(position) for position, keys in enumerate(schema)}


def find_manifest(path: epath.Path) -> epath.Path | None:
    places = path / MANIFEST, path / STEP_MANIFEST_FOLDER / MANIFEST
    return next((file for file in places if file.exists()), None)


def read_manifest(path: epath.Path) -> Manifest:
    """The manifest of the checkpoint at `path`, once it and the sizes of the files are checked."""
    if (file := find_manifest(path)) is None:
        cause = f"it holds no {MANIFEST}" if path.exists() else "it does not exist"
        raise FileNotFoundError(f"There is no checkpoint at {path}: {cause}.")
    fields = _parse(file)
    _refuse_newer(path, fields)
    match fields:
        case {"format_version": 2, "manifest_checksum": checksum}:
            del fields["manifest_checksum"]
            if checksum != _checksum(fields):
                raise damaged(path, f"{MANIFEST} does not match its checksum")
        case {"format_version": 1, "arrays": str(), "files": dict(), "schema": list(), **rest} if (
            not rest
        ):
            pass
        case _:
            raise damaged(path, f"{MANIFEST} is cut short or is not a manifest")
    for name, size in fields["files"].items():
        _check_size(path, f"{fields['arrays']}/{name}", size)
    schema = {tuple(keys): description for keys, description in fields["schema"]}
    return Manifest(schema, fields.get("checksums"), fields["arrays"], fields["files"])


def check_replaceable(path: epath.Path) -> None:
    """A checkpoint may be replaced even if it is damaged, but not if a newer release wrote it."""
    _refuse_newer(path, _parse(path / MANIFEST))


def _checksum(fields: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(fields, sort_keys=True).encode())


def _parse(file: epath.Path) -> Any:
    try:
        return json.loads(file.read_bytes())
    except ValueError:
        return None


def _refuse_newer(path: epath.Path, fields: Any) -> None:
    match fields:
        case {"format_version": int(version)} if version > FORMAT_VERSION:
            raise ValueError(
                f"The checkpoint at {path} has format version {version}, and this release "
                f"knows versions up to {FORMAT_VERSION}. Upgrade learned-opt-base."
            )


def _check_size(path: epath.Path, file: str, saved_size: int) -> None:
    if not (path / file).exists():
        raise damaged(path, f"{file} is missing")
    if (size := (path / file).stat().length) != saved_size:
        raise damaged(path, f"{file} has {size} bytes, but was saved with {saved_size}")
