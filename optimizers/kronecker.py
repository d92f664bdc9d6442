"""What Shampoo and SOAP share: one square matrix for each axis of a leaf."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from learned_opt_base.arguments import Scalar
from learned_opt_base.numerics import divide

# None for an axis that is not preconditioned.
Factors = tuple[jax.Array | None, ...]

# An accelerator's default keeps three digits, too few for small eigenvalues.
PRECISION = jax.lax.Precision.HIGHEST


def zero_factors(x: jax.Array, max_dim: int) -> Factors:
    return tuple(jnp.zeros((n, n), x.dtype) if 1 < n <= max_dim else None for n in x.shape)


def average_statistics(statistics: Factors, g: jax.Array, decay: Scalar) -> Factors:
    """Averages in `G @ G.T`, with `G` the gradient unfolded along each axis in turn."""

    def average(axis: int, old: jax.Array) -> jax.Array:
        others = [other for other in range(g.ndim) if other != axis]
        square = jnp.tensordot(g, g, (others, others), precision=PRECISION)
        return (decay * old + (1 - decay) * square).astype(old.dtype)

    return tuple(None if old is None else average(axis, old) for axis, old in enumerate(statistics))


def multiply(x: jax.Array, factors: Factors, transpose: bool = False) -> jax.Array:
    """Multiplies each axis by its factor: `L.T @ x @ R` for a matrix, or `L @ x @ R.T`."""
    for axis, factor in enumerate(factors):
        if factor is not None:
            product = jnp.tensordot(x, factor, ([axis], [int(transpose)]), precision=PRECISION)
            x = jnp.moveaxis(product, -1, axis)
    return x


def for_decomposing(statistic: jax.Array) -> jax.Array:
    """Scaled so that no square overflows. Eigenvectors have no derivative where eigenvalues tie."""
    statistic = jax.lax.stop_gradient(statistic)
    return divide(statistic, jnp.max(jnp.diagonal(statistic)))


def decompose(f: Callable[[jax.Array], jax.Array], matrix: jax.Array) -> jax.Array:
    """`f(matrix)`, for a LAPACK routine. Batches of those can deadlock a CPU's thread pool."""
    if jax.default_backend() == "cpu":
        f = jax.custom_batching.sequential_vmap(f)
    return f(jax.lax.stop_gradient(matrix))


def eigenvectors(statistic: jax.Array) -> jax.Array:
    """As columns, the largest eigenvalue's first."""
    return decompose(lambda x: jnp.linalg.eigh(x).eigenvectors, for_decomposing(statistic))[:, ::-1]
