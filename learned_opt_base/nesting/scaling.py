"""A scaled gradient that is never written to memory.

XLA writes an array out if it enters a conditional, or, on a CPU, if several passes read it. So
each reader gets a product of its own, which the compiler folds into that reader's loop.
"""

import itertools
from typing import Any

import jax
import numpy as np

from learned_opt_base.numerics import scale
from learned_opt_base.objects.pytree import Tree, is_compiling


class Scalings:
    """What each scaled leaf of one call was made from."""

    def __init__(self) -> None:
        # By the id of a product: the product, which keeps that id alive, a leaf and its factor.
        self._origins: dict[int, tuple[jax.Array, jax.Array, Any]] = {}
        self._uses = itertools.count(1)

    def scale(self, grad: Tree, factor: Any, is_gated: bool) -> Tree:
        """A gate reduces the product as it is. Other readers do not, so it can compile faster."""
        pairs = [(x, factor) for x in jax.tree.leaves(grad)]
        if is_gated and is_compiling():
            return jax.tree.unflatten(jax.tree.structure(grad), self._multiply(pairs))
        scaled = scale(grad, factor)
        self._remember(jax.tree.leaves(scaled), pairs)
        return scaled

    def again(self, grad: Tree) -> Tree:
        """The same values, with each scaled leaf multiplied out anew."""
        known = [id(x) for x in jax.tree.leaves(grad) if id(x) in self._origins]
        if not known or not is_compiling():
            return grad
        anew = dict(zip(known, self._multiply([self._origins[key][1:] for key in known])))
        return jax.tree.map(lambda x: anew.get(id(x), x), grad)

    def _multiply(self, pairs: list[tuple[jax.Array, Any]]) -> list[jax.Array]:
        # XLA would merge equal products, and share one broadcast among leaves of a shape. So each
        # factor is multiplied by a hidden 1, from a vector whose length differs for each reader.
        ones = jax.lax.optimization_barrier([np.ones(next(self._uses), np.float32)] * len(pairs))
        products = [_times(*pair, one) for pair, one in zip(pairs, ones)]
        self._remember(products, pairs)
        return products

    def _remember(self, products: list[jax.Array], pairs: list[tuple[jax.Array, Any]]) -> None:
        self._origins |= {id(product): (product, *pair) for product, pair in zip(products, pairs)}


@jax.jit  # So that it is traced once for each shape.
def _times(x: jax.Array, factor: Any, ones: jax.Array) -> jax.Array:
    return scale(x, factor * ones[0])
