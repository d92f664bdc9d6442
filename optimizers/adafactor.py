import jax
import jax.numpy as jnp
from flax import struct

from learned_opt_base import Context, LearningRate, MomentDtype, Tree, UpdateRule, zero_moments
from learned_opt_base.arguments import (
    Count,
    Decay,
    Flag,
    Fraction,
    NonNegative,
    Positive,
    PositiveCount,
    Scalar,
)
from learned_opt_base.extend import builtin
from learned_opt_base.numerics import (
    clip_factor,
    divide,
    moving_average,
    quick_norm,
    sqrt,
    sum_of_squares,
    zero_if_overflowing,
)

Moments = tuple[jax.Array, ...]


class AdafactorSlots(struct.PyTreeNode):
    """For each leaf the second moment, as `(row, column)` or `(full,)`; the momentum or None."""

    second_moment: Tree
    momentum: Tree


@builtin
class Adafactor(UpdateRule):
    """Adafactor (Shazeer and Stern 2018), with the defaults of Zhai et al. (2022).

    It keeps a large matrix's second moment as its means over rows and over columns.

        b = min(beta2_cap, 1 - (max(t - decay_offset, 0) + 1)**-decay_rate)
        r = b * r + (1 - b) * mean(g**2 + epsilon, largest axis)
        c = b * c + (1 - b) * mean(g**2 + epsilon, second largest axis)
        u = g / sqrt(r * c / mean(r))
        m = momentum * m + (1 - momentum) * u
        p -= learning_rate * m

    Args:
        learning_rate: A number, a `Schedule` or a function of the step.
        min_dim_size_to_factor: A leaf whose second largest axis is shorter keeps a full moment.
        decay_rate: How fast `b` approaches 1.
        decay_offset: The step at which it starts to.
        beta2_cap: The largest `b`.
        clipping_threshold: If not None, the largest root mean square of each leaf's `u`.
        momentum: The decay of `m`. None keeps no `m`, and steps along `u`.
        moment_dtype: What `m` is stored in: "float32", "bfloat16" or "int8".
        epsilon: Added to the squared gradient.
        multiply_by_parameter_scale: Whether `u` is multiplied by `max(rms(p), 1e-3)`.
    """

    learning_rate: LearningRate = 0.01
    min_dim_size_to_factor: PositiveCount = 32
    decay_rate: NonNegative = 0.8
    decay_offset: Count = 0
    beta2_cap: Fraction = 0.999
    clipping_threshold: Positive | None = None
    momentum: Decay | None = 0.9
    moment_dtype: MomentDtype = "bfloat16"
    epsilon: NonNegative = 1e-30
    multiply_by_parameter_scale: Flag = False

    def _factored_axes(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The largest axis and the second largest, or none."""
        axes = sorted(range(len(shape)), key=shape.__getitem__)[::-1][:2]
        return tuple(axes) if axes[1:] and shape[axes[1]] >= self.min_dim_size_to_factor else ()

    def init_slots(self, params: Tree, ctx: Context) -> AdafactorSlots:
        def zeros(p: jax.Array) -> Moments:
            shapes = [(*p.shape[:a], 1, *p.shape[a + 1 :]) for a in self._factored_axes(p.shape)]
            return tuple(jnp.zeros(shape, p.dtype) for shape in shapes) or (jnp.zeros_like(p),)

        momentum = None if self.momentum is None else zero_moments(params, self.moment_dtype)
        return AdafactorSlots(ctx.map_leaves(zeros, params), momentum)

    def _normalize(
        self, g: jax.Array, moments: Moments, p: jax.Array, b: Scalar, *copies: jax.Array
    ) -> tuple[jax.Array, Moments]:
        if axes := self._factored_axes(g.shape):
            means, fits = _means_of_squares(copies[:2], axes)
            r, c = moments = tuple(
                moving_average(v, mean + self.epsilon, b) for v, mean in zip(moments, means)
            )
            # In this order nothing underflows where a row or a column is zero.
            rows = fits * divide(sqrt(r.mean(axes[1], keepdims=True)), sqrt(r))
            columns = fits * divide(1.0, sqrt(c))
            u, length = g * rows * columns, _norm_of_product(copies[2], rows, columns, axes)
        else:
            g = zero_if_overflowing(g)
            moments = (moving_average(moments[0], g * g + self.epsilon, b),)
            u = divide(g, sqrt(moments[0]))
            length = quick_norm(u)
        if self.clipping_threshold is not None:
            u *= clip_factor(length / g.size**0.5, self.clipping_threshold)
        if self.multiply_by_parameter_scale:
            u *= jnp.maximum(quick_norm(p) / p.size**0.5, 1e-3)
        return u, moments

    def direction(
        self, slots: AdafactorSlots, grad: Tree, params: Tree, ctx: Context
    ) -> tuple[Tree, AdafactorSlots]:
        t = jnp.maximum(ctx.iteration - self.decay_offset, 0) + 1.0
        b = jnp.minimum(self.beta2_cap, 1 - t**-self.decay_rate)
        copies = [ctx.unshared(grad) for _ in range(3)]  # One for each reduction.
        results = ctx.map_leaves(
            lambda g, v, p, *copies: self._normalize(g, v, p, b, *copies),
            grad,
            slots.second_moment,
            params,
            *copies,
        )
        u, second_moment = ctx.unzip(results, 2)
        if (b1 := self.momentum) is None:
            return u, AdafactorSlots(second_moment, None)
        m = ctx.update_slots(lambda m, u: moving_average(m, u, b1), slots.momentum, u)
        return m, AdafactorSlots(second_moment, m)


# On a CPU, XLA writes an array that two passes share to memory. The helpers below spell such
# arrays differently, by exact factors of 2, so that each pass computes its own on the fly.


def _unshared_sum_of_squares(g: jax.Array, axis: int) -> jax.Array:
    """`sum_of_squares(g, [axis])`, without the `g * g` that the sum over another axis has."""
    return sum_of_squares(g + g, [axis]) / 4


def _overflowed(sums: Moments) -> jax.Array:
    """Whether `g**2` adds up to infinity. Undoubled, XLA would read `g` again for the total."""
    return jnp.isinf(sum((total + total).sum() for total in sums))


def _means_of_squares(copies: Moments, axes: tuple[int, ...]) -> tuple[Moments, jax.Array]:
    """The mean of `g**2` over each of two axes, and whether it fits. If not, they are zeros."""
    g = copies[0]
    sums = sum_of_squares(g, axes[:1]), _unshared_sum_of_squares(copies[1], axes[1])
    fits = ~_overflowed(sums)
    return tuple(jnp.where(fits, total, 0) / g.shape[a] for total, a in zip(sums, axes)), fits


def _norm_of_product(
    g: jax.Array, rows: jax.Array, columns: jax.Array, axes: tuple[int, ...]
) -> jax.Array:
    """`norm(g * rows * columns)`, without that product or the spread `columns` that is in it."""
    return 2 * quick_norm(quick_norm(g * (columns / 2), axes[:1]) * rows)
