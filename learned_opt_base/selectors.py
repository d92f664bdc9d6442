"""Selectors say which parameters a setting applies to."""

import contextlib
import difflib
import inspect
import re
import warnings
from collections.abc import Callable, Sequence
from typing import Annotated, Any, TypeAlias

import jax

from learned_opt_base import arguments
from learned_opt_base.objects.component import Component, builtin
from learned_opt_base.objects.pytree import Pytree, walk
from learned_opt_base.trees.paths import some_paths


def _expression(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError
    try:
        re.compile(value)
    except re.error as error:
        raise ValueError(f"{value!r} is no regular expression: {error}.") from None
    return value


def _selector(value: Any) -> Any:
    arguments.refuse_class(value)
    if isinstance(value, list | tuple):
        raise TypeError("Join several expressions with '|'.")
    if not callable(value):
        return value if isinstance(value, re.Pattern) else _expression(value)
    with contextlib.suppress(ValueError):  # Some functions have no signature.
        try:
            inspect.signature(value).bind("path", "leaf")
        except TypeError:
            raise TypeError("It is called for each leaf, as f(path, leaf).") from None
    return value


SELECTOR = arguments.Check(
    "a selector (a regular expression, a function of path and leaf, or Weights())", _selector
)
AnySelector: TypeAlias = str | re.Pattern[str] | Callable[[str, Any], bool]
Selector: TypeAlias = Annotated[AnySelector, SELECTOR]


def selector_pairs(value: arguments.Check) -> arguments.Check:
    """A list of `(selector, value)` pairs."""
    allowed = f"a pair of a selector and {value.allowed}"
    return arguments.sequence(arguments.pair(SELECTOR, value, allowed))


_AXIS = arguments.Check("an axis", arguments.integer(-64).convert)
OutAxes: TypeAlias = Annotated[
    Sequence[tuple[AnySelector, int | Sequence[int]]],
    selector_pairs(arguments.either(_AXIS, arguments.sequence(_AXIS))),
]

_NAME = arguments.instance_of(str, "a string")
_Names: TypeAlias = Annotated[
    str | Sequence[str],
    arguments.Check(
        "a string or a list of strings",
        lambda names: arguments.sequence(_NAME).convert(
            [names] if isinstance(names, str) else names
        ),
    ),
]


@builtin
class Weights(Component):
    """Selects kernels and embeddings, and leaves out biases and the scales of norms.

    Args:
        exclude_names: Last keys to leave out.
        exclude_modules: A leaf is left out if its path before the last key contains one of these.
        min_rank: The fewest axes that a selected leaf has.
    """

    exclude_names: _Names = ("b", "bias", "scale", "offset")
    exclude_modules: _Names = ()
    min_rank: arguments.Count = 2

    def __call__(self, path: str, leaf: Any) -> bool:
        module, _, name = path.rpartition("/")
        return (
            len(leaf.shape) >= self.min_rank
            and name not in self.exclude_names
            and not any(excluded in module for excluded in self.exclude_modules)
        )


@builtin
class OptionalPattern(Component):
    """A regular expression for configs that models share: matching nothing is only a warning.

    Args:
        expression: It must match a parameter's whole path.
    """

    expression: Annotated[str, arguments.Check("a regular expression", _expression)]

    def __call__(self, path: str, leaf: Any) -> bool:
        return matches(self.expression, path, leaf)


def matches(selector: AnySelector, path: str, leaf: jax.ShapeDtypeStruct | None) -> bool:
    if callable(selector):
        return bool(selector(path, leaf))
    return re.fullmatch(selector, path) is not None


def expression_of(selector: AnySelector) -> str | None:
    if isinstance(selector, OptionalPattern):
        return selector.expression
    return None if callable(selector) else re.compile(selector).pattern


def check_matches_something(selector: AnySelector, paths: Sequence[str], warn: bool) -> None:
    expression = expression_of(selector)
    is_optional = isinstance(selector, OptionalPattern)
    if expression is None or not paths or (is_optional and not warn):
        return
    if any(matches(selector, path, None) for path in paths):
        return
    nearest = difflib.get_close_matches(expression, paths, n=3, cutoff=0.3)
    message = (
        f"The pattern '{expression}' matches no parameter. It must match a whole path, such as "
        + some_paths(dict.fromkeys([*nearest, *paths]))
    )
    if not is_optional:
        raise ValueError(message)
    warnings.warn(message, stacklevel=2)


def check_fields(root: Pytree, paths: Sequence[str]) -> None:
    """Checks every `Selector` field in a nesting, even one that only `update` will read."""
    for node in walk(root):
        for name, check in getattr(node, "_checks", {}).items():
            if SELECTOR in (check, check.unless_none) and getattr(node, name) is not None:
                check_matches_something(getattr(node, name), paths, warn=False)


def warn_of_hidden(
    ordered: Sequence[AnySelector], paths: Sequence[str], specs: Sequence[Any]
) -> None:
    """Warns of each expression that matches only what earlier selectors take."""
    left = list(zip(paths, specs))
    for selector in ordered if len(ordered) > 1 else ():
        untaken = [leaf for leaf in left if not matches(selector, *leaf)]
        expression = expression_of(selector) if len(untaken) == len(left) else None
        if expression and any(matches(selector, path, None) for path in paths):
            warnings.warn(
                f"The pattern '{expression}' has no effect: earlier ones take every parameter "
                "that it matches",
                stacklevel=2,
            )
        left = untaken
