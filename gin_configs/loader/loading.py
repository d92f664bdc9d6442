"""`load`: read the files, build the optimizer, and report the bindings that had no effect."""

import os
import warnings
from collections.abc import Iterable, Mapping

import optimizers  # noqa: F401  Registers the classes, so that files need not import them.
from gin_configs.loader.building import build
from gin_configs.loader.decoding import unify_line_ends
from gin_configs.loader.isolation import blank_gin
from gin_configs.loader.parsing import Reader
from gin_configs.loader.places import Source
from gin_configs.loader.unused import explain_unused, find_unused
from learned_opt_base import Optimizer


def load(*files: str | os.PathLike[str], bindings: Iterable[str] | None = ()) -> Optimizer:
    """Builds the optimizer that the macro `optimizer` names in gin files.

    The program's own gin bindings play no part, and gin is left as it was found.

    Args:
        files: Paths, or names of shipped files such as `"adamw.gin"`. Later files override
            earlier ones.
        bindings: Statements such as `"Adam.beta2 = 0.95"`, which override the files. One that
            nothing uses is an error, where in a file it is a warning.

    Raises:
        OSError: A file is missing or cannot be read.
        ValueError, TypeError: The configuration is wrong. The message says where and why.
    """
    paths = [_as_path(file) for file in files]
    entries = _as_entries(bindings)
    with blank_gin():
        reader = Reader()
        for path in paths:
            reader.read_file(path)
        for entry in entries:
            reader.read(Source(unify_line_ends(entry)))
        optimizer = build(reader.bindings)

        unused = [b for b in find_unused(reader.bindings) if b not in reader.used_by_own_file]
        if errors := [b for b in unused if b.place.source.path is None]:
            raise ValueError("\n".join(explain_unused(b, reader.bindings) for b in errors))
        messages = [explain_unused(binding, reader.bindings) for binding in unused]
    for message in messages:
        warnings.warn(message, stacklevel=2)
    return optimizer


def _as_path(file: object) -> str:
    if isinstance(file, str | os.PathLike):
        return os.fsdecode(file)
    advice = (
        " Write load(*files), or pass bindings=[...]." if isinstance(file, list | tuple) else ""
    )
    raise TypeError(f"load: a file must be a path or a shipped file's name, got {file!r}.{advice}")


def _as_entries(bindings: Iterable[str] | None) -> list[str]:
    if bindings is None or isinstance(bindings, str):
        return [bindings or ""]
    if isinstance(bindings, Iterable) and not isinstance(bindings, Mapping):
        entries = list(bindings)
        if all(isinstance(entry, str) for entry in entries):
            return entries
    raise TypeError(
        f'load: bindings must be strings such as "Adam.beta2 = 0.95", got {bindings!r}.'
    )
