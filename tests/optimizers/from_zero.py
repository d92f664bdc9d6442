import jax
import jax.numpy as jnp

from tests.helpers import run


def from_zero(opt, grads):
    """Where the gradients along the leading axis take parameters that start at zero."""
    return run(opt, jax.tree.map(lambda g: jnp.zeros_like(g[0]), grads), grads).params
