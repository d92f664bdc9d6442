"""flax keeps its float8 statistics among the parameters, and gives new ones as their gradient."""

from typing import Any

import jax
import jax.numpy as jnp

from learned_opt_base.objects.pytree import Tree
from learned_opt_base.trees.paths import Layout

OVERWRITTEN = "_overwrite_with_gradient"


def statistics_among(layout: Layout) -> list[int]:
    return [
        index
        for index, path in enumerate(layout.paths)
        if OVERWRITTEN in path
        and OVERWRITTEN in path.split("/")
        and jnp.issubdtype(layout.params[index].dtype, jnp.floating)
    ]


def overwritten(old: jax.Array, new: jax.Array, is_gathering: Any, spoiled: Any) -> jax.Array:
    """The statistic itself holds the largest value of a group of calls, so it needs no slot."""
    return jnp.where(spoiled, old, jnp.where(is_gathering, jnp.maximum(old, new), new))


def without_their_slots(slots: Tree, layout: Layout) -> Tree:
    """A state from a release that trained the statistics has slots for them."""
    ends = [layout.keys[index] for index in statistics_among(layout)]

    def is_theirs(keys: Any, _: Any) -> bool:
        return any(keys[-len(end) :] == end for end in ends)

    if not ends:
        return slots
    return jax.tree.map_with_path(
        lambda keys, x: None if is_theirs(keys, x) and jax.tree.leaves(x) else x,
        slots,
        is_leaf=is_theirs,
        is_leaf_takes_path=True,
    )
