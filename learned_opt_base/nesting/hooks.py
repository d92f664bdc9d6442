"""Marks the methods that a subclass may write, where they are defined."""

import inspect
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

_DECLARED: list[Callable[..., Any]] = []


def hook(default: F) -> F:
    _DECLARED.append(default)
    return default


def overrides(opt: object, name: str) -> bool:
    return getattr(type(opt), name) not in _DECLARED


def warn_of_foreign_hooks(cls: type) -> None:
    """Warns of each method that nothing calls, and that is a hook of another base."""
    own = {name: f for name, f in vars(cls).items() if inspect.isfunction(f) and f not in _DECLARED}
    called = {n for name, f in own.items() for n in f.__code__.co_names if n != name}
    for default in _DECLARED:
        base, _, name = default.__qualname__.rpartition(".")
        if name in own.keys() - called and not any(hasattr(b, name) for b in cls.__bases__):
            warnings.warn(
                f"The library never calls {cls.__name__}.{name}: that is a hook of {base}, and "
                f"{cls.__name__} is no {base}",
                stacklevel=2,
            )
