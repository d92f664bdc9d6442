"""The paths that users give, as local folders or as the URLs that orbax takes."""

import contextlib
import os
import re
from pathlib import Path
from typing import Any

from etils import epath

# `pathlib` shortens "gs://bucket" to "gs:/bucket". A scheme of one letter is a drive of Windows.
_URL = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]+:/|.*://")


def is_url(path: str | os.PathLike[str]) -> bool:
    return _URL.match(os.fspath(path)) is not None


def local_folder(path: str | os.PathLike[str]) -> Path:
    if is_url(path):
        raise ValueError(
            f"save and restore need a local or mounted folder, not the URL {path}. "
            "For a bucket, use CheckpointManager."
        )
    return Path(path).expanduser().absolute()


def locate(path: str | os.PathLike[str]) -> epath.Path:
    """A local folder or a URL, spelled so that orbax takes it for what it is."""
    if not is_url(path):
        folder = local_folder(path)
        # `epath` reads "/gs/run" as "gs://run". It leaves alone "/../gs/run", the same folder.
        return epath.Path(f"/..{folder}" if is_url(epath.Path(folder)) else folder)
    with contextlib.suppress(KeyError):  # An unknown scheme.
        if "://" in os.fspath(url := epath.Path(path)):
            return url
    raise ValueError(
        f"{path} is not a URL that orbax takes. Give one such as 'gs://bucket/run', and as a "
        "string, since pathlib drops a slash."
    )


def finished_steps(directory: epath.Path) -> dict[int, epath.Path]:
    """The folder of each step that a manager has finished writing, oldest first."""
    import orbax.checkpoint as ocp

    # gcsfs keeps a bucket's listing for ever, which would hide the steps of every other process.
    backend: Any = getattr(directory, "_backend", None)
    if is_url(directory) and hasattr(backend, "fs"):
        backend.fs(directory).invalidate_cache()
    found = ocp.path.step.standard_name_format().find_all(directory)
    return dict(sorted((entry.step, entry.path) for entry in found))
