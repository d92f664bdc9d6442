"""Arithmetic whose values and derivatives stay finite at zero."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from learned_opt_base.objects.pytree import Tree, is_traced
from learned_opt_base.trees.sharding import varying_alike

T = TypeVar("T")


@jax.custom_jvp
def divide(x: Any, y: Any) -> jax.Array:
    """`x / y`, and for a finite `x`, 0 where `y` is 0."""
    return x / jnp.where(y == 0, jnp.inf, y)


@divide.defjvp
def _divide_jvp(primals: Any, tangents: Any) -> Any:
    # jax's own rule squares `y`, which underflows for the epsilons in use.
    (x, y), (dx, dy) = primals, tangents
    quotient = divide(x, y)
    dx, dy = (0 if d.dtype == jax.dtypes.float0 else d for d in (dx, dy))
    return quotient, divide(dx - quotient * dy, y)


@jax.custom_jvp
def sqrt(x: Any) -> jax.Array:
    """The square root, with derivative 0 at 0."""
    return jnp.sqrt(x)


@sqrt.defjvp
def _sqrt_jvp(primals: Any, tangents: Any) -> Any:
    root = sqrt(*primals)
    return root, tangents[0] * divide(0.5, root)


def nonzero(epsilon: Any, like: jax.Array, *, under_root: bool = False) -> jax.Array:
    """`epsilon`, raised above the gradients whose squares underflow, to add to a divisor."""
    floor = 1e4 * float(jnp.finfo(like.dtype).tiny)
    return jnp.maximum(epsilon, floor if under_root else floor**0.5)


def _below_one(decay: Any) -> jax.Array:
    """No check sees a traced decay, and 0.99999999 rounds to 1, which would average nothing."""
    return jnp.minimum(decay, 1 - float(jnp.finfo(jnp.result_type(decay, float)).epsneg))


def moving_average(old: Any, new: Any, decay: Any, *, square: bool = False) -> jax.Array:
    """`decay * old + (1 - decay) * new`. `square` averages `new**2`, which alone may overflow."""
    decay = _below_one(decay)
    return decay * old + ((1 - decay) * new * new if square else (1 - decay) * new)


def debias(decay: Any, steps: Any) -> jax.Array:
    """`1 / (1 - decay**steps)`: it makes up for the zero that a `moving_average` began at."""
    return 1 / (1 - _below_one(decay) ** steps)


def scale(tree: Tree, factor: Any) -> Tree:
    """Each leaf times one scalar, in the leaf's dtype."""
    factor_as = functools.cache(lambda dtype: jnp.asarray(factor, dtype))
    # Per-leaf code here calls `lax`, which traces several times faster than operators do.
    return jax.tree.map(lambda x: lax.mul(x, factor_as(x.dtype)), tree)


def sum_of_squares(x: Any, axes: Sequence[int] | None = None) -> jax.Array:
    """Over all of `x`, or over `axes`, which are then kept with length 1. At least in float32."""
    if not isinstance(x, jax.Array) or x.dtype != jnp.float32:
        x = jnp.abs(x) if jnp.iscomplexobj(x) else x
        x = jnp.asarray(x, jnp.promote_types(jnp.result_type(x), jnp.float32))
        x = abs(x) if jnp.iscomplexobj(x) else x
    if axes is None:
        return lax.reduce_sum(lax.mul(x, x), tuple(range(x.ndim)))
    return jnp.sum(x * x, axis=axes, keepdims=True)


def quick_norm(x: Any, axes: Sequence[int] | None = None) -> jax.Array:
    """`norm` in one pass. In float32 it is infinite above 1e19, and too small below 1e-17."""
    return sqrt(sum_of_squares(x, axes))


def _rescaling(quick: jax.Array) -> jax.Array:
    """A power of 2 that brings the squares behind this `quick_norm` into range."""
    big = jnp.asarray(2.0 ** (jnp.finfo(quick.dtype).maxexp // 2), quick.dtype)
    return jnp.where(jnp.isinf(quick), 1 / big, jnp.where(quick < big**-0.5, big, 1))


def norm(x: Any, axes: Sequence[int] | None = None, *, quick: Any = None) -> jax.Array:
    """The Euclidean norm at any scale. Given the `quick_norm` of `x`, it reads `x` only once."""
    factor = _rescaling(quick_norm(x, axes) if quick is None else quick)
    return quick_norm(x * factor, axes) / factor


def remeasure(quick: T, measure: Callable[[], T], floor: float = 0.0) -> T:
    """A tree of `quick_norm`s, or `measure()` if any is not finite or is below `floor`."""
    fits = [((x >= floor) & (x < jnp.inf)).all() for x in jax.tree.leaves(quick)]
    return branch(functools.reduce(jnp.logical_and, fits, jnp.bool(True)), lambda: quick, measure)


def zero_if_overflowing(g: jax.Array) -> jax.Array:
    """Zeros if the squares of `g` overflow. One infinite statistic would make later steps NaN."""
    return jnp.where(jnp.isinf(sum_of_squares(g)), 0, g)


def _total(scalars: Sequence[jax.Array]) -> jax.Array:
    dtype = jnp.result_type(jnp.float32, *{x.dtype for x in scalars})
    scalars = [x if x.dtype == dtype else x.astype(dtype) for x in scalars]
    return functools.reduce(lax.add, scalars, jnp.zeros((), dtype))


@jax.jit  # So that it is traced once for each shape.
def _add_squares(total: Any, x: Any, factor: Any = None) -> jax.Array:
    return total + sum_of_squares(x if factor is None else x * factor)


def global_norm(tree: Tree) -> jax.Array:
    """The Euclidean norm of all leaves together, at any scale, and nearly always in one pass."""
    leaves, zero = jax.tree.leaves(tree), jnp.zeros((), jnp.float32)
    quick = sqrt(functools.reduce(_add_squares, leaves, zero))

    def rescaled() -> jax.Array:
        # On a CPU, a factor that two leaves share is spread into a temporary of their shape.
        factor, *copies = lax.optimization_barrier([_rescaling(quick)] * (len(leaves) + 1))
        total = zero
        for x, copy in zip(leaves, copies):
            total = _add_squares(total, x, copy)
        return sqrt(total) / factor

    return remeasure(quick, rescaled, floor=1e-15)


def all_finite(tree: Tree) -> jax.Array:
    """Whether no leaf holds a NaN or an infinity."""
    return _total([_zero_if_finite(jnp.asarray(x)) for x in jax.tree.leaves(tree)]) == 0


def _zero_if_finite(x: jax.Array) -> jax.Array:
    """Unlike `isfinite(x).all()`, it needs no temporary on a CPU."""
    axes = tuple(range(x.ndim))
    if x.dtype == jnp.float16 and jax.default_backend() == "cpu":
        # There only a reduction of several arrays at once reads float16 without a copy.
        found = lax.reduce((jnp.isnan(x), jnp.isinf(x)), (False, False), _either, axes)
        return lax.bitwise_or(*found).astype(jnp.float32)
    x = x.astype(jnp.promote_types(x.dtype, jnp.float32))
    return lax.reduce_sum(lax.sub(x, x), axes)


def _either(a: Sequence[jax.Array], b: Sequence[jax.Array]) -> tuple[jax.Array, ...]:
    return tuple(map(lax.bitwise_or, a, b))


def clip_factor(length: jax.Array, limit: Any) -> jax.Array:
    """`min(1, limit / length)`. A NaN length gives NaN, and an infinite one 0."""
    within = length <= limit
    return jnp.where(within, 1, divide(jnp.where(within, 1, limit), length))


def branch(condition: Any, if_true: Callable[[], T], if_false: Callable[[], T]) -> T:
    """`lax.cond`, or a plain `if` outside `jit`, where `cond` would compile on every call."""
    if not is_traced(condition):
        return if_true() if condition else if_false()
    return lax.cond(condition, *varying_alike(condition, if_true, if_false))
