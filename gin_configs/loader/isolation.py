"""Gives `load` a blank gin to work in, and puts the program's own back afterwards.

gin keeps its state in private module variables and has no public way to save them. The registry
of configurables and constants stays shared, because a module registers only on its first import.
"""

import collections
import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import gin
from gin import config as gin_config

_ONE_LOAD_AT_A_TIME = threading.RLock()


class _BlankInThisThread(collections.UserDict[Any, Any]):
    """Other threads, such as a data loader's, go on seeing the program's own table."""

    def __init__(self, shared: Any) -> None:
        self._shared = shared
        self._own = {threading.get_ident(): dict[Any, Any]()}

    @property
    def data(self) -> dict[Any, Any]:  # type: ignore[override]
        return self._own.get(threading.get_ident(), self._shared)


@contextlib.contextmanager
def blank_gin() -> Iterator[None]:
    variables = vars(gin_config)
    with _ONE_LOAD_AT_A_TIME, gin.config_scope(None):
        tables = ("_CONFIG", "_OPERATIVE_CONFIG", "_SINGLETONS")
        blank = {name: _BlankInThisThread(variables[name]) for name in tables}
        replacements = {**blank, "_IMPORTS": set(), "_CONFIG_IS_LOCKED": False}
        saved = {name: variables[name] for name in replacements}
        try:
            variables.update(replacements)
            yield
        finally:
            variables.update(saved)
