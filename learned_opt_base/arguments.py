"""Argument types that check themselves: annotate a field with one, as in `beta: Decay = 0.9`."""

import dataclasses
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Annotated, Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from learned_opt_base.objects.pytree import is_array, is_traced

Scalar: TypeAlias = float | jax.Array


@dataclasses.dataclass(frozen=True)
class Check:
    """What an argument may be.

    Attributes:
        allowed: Completes "... must be" in the error.
        convert: Returns the value to keep. It raises `TypeError` for the wrong kind of value and
            `ValueError` for a wrong value of the right kind, with an optional hint as the message.
        unless_none: For an optional argument, the check of the values other than None.
    """

    allowed: str
    convert: Callable[[Any], Any]
    unless_none: "Check | None" = None

    def apply(self, owner: str, name: str, value: Any) -> Any:
        try:
            return self.convert(value)
        except (TypeError, ValueError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            hint = f". {error}" if str(error) else ""
            raise kind(f"{owner}: {name} must be {self.allowed}, got {value!r}{hint}") from None


def refuse_class(value: Any) -> None:
    if isinstance(value, type):
        name = value.__name__
        raise TypeError(f"That is a class, not an instance: write {name}(), or @{name}() in gin.")


def _real(value: Any) -> Any:
    """A Python float, or a floating jax scalar."""
    if isinstance(value, str):
        try:
            float(value)
        except ValueError:
            raise TypeError from None
        raise TypeError(f"Write the number without quotes: {value.strip()}")
    if is_array(value):
        if value.shape != ():
            raise TypeError("To run several values at once, build the optimizer under jax.vmap.")
        if not any(jnp.issubdtype(value.dtype, kind) for kind in (jnp.floating, jnp.integer)):
            raise TypeError
        if not isinstance(value, jax.Array):
            return float(value)
        return value if jnp.issubdtype(value.dtype, jnp.floating) else value.astype(float)
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError
    return float(value)


def number(allowed: str, accepts: Callable[[float], bool]) -> Check:
    """A float, which becomes a leaf. Only a concrete value can be put to `accepts`."""

    def convert(value: Any) -> Any:
        value = _real(value)
        if not is_traced(value) and not accepts(float(value)):
            raise ValueError
        return value

    return Check(allowed, convert)


def integer(minimum: int, *, traceable: bool = False) -> Check:
    """An int, which is static. `1e4` counts, since configs often write lengths so."""

    def convert(value: Any) -> Any:
        real = _real(value)
        if is_traced(real):
            if traceable:
                return value
            raise TypeError("It decides what is compiled, so it cannot be traced.")
        if not float(real).is_integer() or real < minimum:
            raise ValueError
        return int(value)

    return Check(f"an integer >= {minimum}", convert)


def one_of(*choices: str) -> Check:
    def convert(value: Any) -> str:
        if not isinstance(value, str) or value not in choices:
            raise ValueError
        return value

    return Check(f"one of {', '.join(map(repr, choices))}", convert)


def instance_of(cls: Any, allowed: str) -> Check:
    def convert(value: Any) -> Any:
        refuse_class(value)
        if not isinstance(value, cls):
            raise TypeError
        return value

    return Check(allowed, convert)


def optional(check: Check) -> Check:
    return Check(
        f"{check.allowed}, or None", lambda x: None if x is None else check.convert(x), check
    )


def either(first: Check, second: Check) -> Check:
    """`second` for a list, a tuple or an array with axes, and `first` for anything else."""

    def convert(value: Any) -> Any:
        is_sequence = isinstance(value, list | tuple) or (is_array(value) and value.ndim > 0)
        return (second if is_sequence else first).convert(value)

    return Check(f"{first.allowed}, or {second.allowed}", convert)


def _items(value: Any) -> Sequence[Any]:
    if is_array(value) and value.ndim > 0:
        return list(value if is_traced(value) else np.asarray(value))
    if isinstance(value, set | frozenset):
        return sorted(value)
    if not isinstance(value, list | tuple | range):
        raise TypeError
    return value


def sequence(item: Check) -> Check:
    return Check(
        f"a list, each entry {item.allowed}", lambda x: tuple(map(item.convert, _items(x)))
    )


def pair(first: Check, second: Check, allowed: str) -> Check:
    def convert(value: Any) -> tuple[Any, Any]:
        if not isinstance(value, list | tuple) or len(value) != 2:
            raise TypeError(f"{value!r} is not a pair.")
        return first.convert(value[0]), second.convert(value[1])

    return Check(allowed, convert)


def _flag(value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError
    return bool(value)


def _plain_float(value: Any) -> Any:
    if not isinstance(value, str | numbers.Real):
        return value
    if math.isnan(value := _real(value)):
        raise ValueError
    return value


# For a field annotated plain `float`: an int becomes a leaf like any other value of it.
PLAIN_FLOAT = Check("a number", _plain_float)
NON_NEGATIVE = number("a finite number >= 0", lambda x: 0 <= x < math.inf)

NonNegative: TypeAlias = Annotated[Scalar, NON_NEGATIVE]
Positive: TypeAlias = Annotated[Scalar, number("a number > 0", lambda x: x > 0)]
Decay: TypeAlias = Annotated[Scalar, number("a number in [0, 1)", lambda x: 0 <= x < 1)]
Fraction: TypeAlias = Annotated[Scalar, number("a number in [0, 1]", lambda x: 0 <= x <= 1)]
Count: TypeAlias = Annotated[int, integer(0)]
PositiveCount: TypeAlias = Annotated[int, integer(1)]
Flag: TypeAlias = Annotated[bool, Check("True or False", _flag)]
