import jax
import jax.numpy as jnp
from flax import struct

from learned_opt_base import Context, LearningRate, Tree, UpdateRule, zero_moments
from learned_opt_base.arguments import Decay, NonNegative, PositiveCount
from learned_opt_base.extend import builtin
from learned_opt_base.numerics import branch, divide, sqrt, zero_if_overflowing
from optimizers.matrices import kronecker
from optimizers.matrices.kronecker import PRECISION, Factors


class SOAPSlots(struct.PyTreeNode):
    """Adam's moments, the second in the rotated space; for each axis, statistics and a basis."""

    first_moment: Tree
    second_moment: Tree
    statistics: Tree
    bases: Tree


def _refine(bases: Factors, statistics: Factors, v: jax.Array) -> tuple[Factors, jax.Array]:
    """One power iteration, with `v` reordered to stay with the eigenvectors that it belongs to."""
    refined = list(bases)
    for axis, (basis, statistic) in enumerate(zip(bases, statistics)):
        if basis is not None and statistic is not None:
            image = jnp.matmul(kronecker.for_decomposing(statistic), basis, precision=PRECISION)
            order = jnp.argsort(-jnp.sum(basis * image, axis=0))
            refined[axis] = kronecker.orthonormalize(image[:, order])
            v = jnp.take(v, order, axis)
    return tuple(refined), v


@builtin
class SOAP(UpdateRule):
    """SOAP (Vyas et al. 2024): Adam in the eigenbasis of Shampoo's statistics. For a matrix:

        L = beta2 * L + (1 - beta2) * g @ g.T    # Q_L: its eigenvectors
        R = beta2 * R + (1 - beta2) * g.T @ g    # Q_R: its eigenvectors
        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * (Q_L.T @ g @ Q_R)**2
        p -= learning_rate * Q_L @ (Q_L.T @ m @ Q_R / (sqrt(v) + epsilon)) @ Q_R.T

    `m` and `v` are debiased as in `Adam`, which is also what vectors and scalars get.

    Args:
        learning_rate: A number, a `Schedule` or a function of the step.
        beta1: The decay of `m`.
        beta2: The decay of `v` and of the statistics.
        epsilon: Added to the root.
        precondition_every: The bases come from the first gradient, and are refined by one power
            iteration after every this many steps.
        max_dim: Longer axes are not rotated.
    """

    learning_rate: LearningRate = 3e-3
    beta1: Decay = 0.95
    beta2: Decay = 0.95
    epsilon: NonNegative = 1e-8
    precondition_every: PositiveCount = 10
    max_dim: PositiveCount = 4096

    def init_slots(self, params: Tree, ctx: Context) -> SOAPSlots:
        def zero_factors(p: jax.Array) -> Factors:
            is_vector = sum(length > 1 for length in p.shape) < 2
            return kronecker.zero_factors(p, 0 if is_vector else self.max_dim)

        zeros = ctx.map_leaves(zero_factors, params)
        return SOAPSlots(zero_moments(params), zero_moments(params), zeros, zeros)

    def direction(
        self, slots: SOAPSlots, grad: Tree, params: Tree, ctx: Context
    ) -> tuple[Tree, SOAPSlots]:
        b1, b2, t = self.beta1, self.beta2, ctx.iteration + 1.0
        grad = ctx.map_leaves(zero_if_overflowing, grad)
        is_first = ctx.iteration == 0
        statistics = ctx.map_leaves(
            lambda s, g: kronecker.average_statistics(s, g, b2), slots.statistics, grad
        )
        bases = branch(
            is_first,
            lambda: ctx.map_leaves(lambda s: jax.tree.map(kronecker.eigenvectors, s), statistics),
            lambda: slots.bases,
        )
        rotated = ctx.map_leaves(kronecker.multiply, grad, bases)
        m = ctx.update_slots(lambda m, g: b1 * m + (1 - b1) * g, slots.first_moment, grad)
        v = ctx.update_slots(lambda v, g: b2 * v + (1 - b2) * g * g, slots.second_moment, rotated)

        def rotated_adam(m: jax.Array, v: jax.Array, basis: Factors) -> jax.Array:
            m = kronecker.multiply(m, basis)
            if jax.tree.leaves(basis):
                # In its own eigenbasis the first gradient is zero in most places, but for rounding
                # errors, which Adam would turn into whole steps.
                noise = 3 * jnp.finfo(m.dtype).eps ** 0.5 * jnp.abs(m).max()
                m = jnp.where(is_first & (jnp.abs(m) < noise), 0, m)
            d = divide(m / (1 - b1**t), sqrt(v / (1 - b2**t)) + self.epsilon)
            return kronecker.multiply(d, basis, transpose=True)

        direction = ctx.map_leaves(rotated_adam, m, v, bases)
        bases, v = branch(
            (ctx.iteration + 1) % self.precondition_every == 0,
            lambda: ctx.unzip(ctx.map_leaves(_refine, bases, statistics, v), 2),
            lambda: (bases, v),
        )
        return direction, SOAPSlots(m, v, statistics, bases)
