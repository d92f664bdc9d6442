"""The dataclasses that optimizers return, and the tools that read them."""

from typing import Any, TypeVar

import jax
import numpy as np
from flax import struct

from learned_opt_base.objects.pytree import Tree
from learned_opt_base.trees.paths import unbox

T = TypeVar("T")

MOST_CALLS = 2**31 - 1


def counted(count: jax.Array) -> jax.Array:
    """One more, up to the largest int32."""
    return jax.tree.map(lambda n: n + (n < MOST_CALLS), count)


class OptState(struct.PyTreeNode):
    """The state of every built-in optimizer, however it is nested.

    Attributes:
        params: The parameters, stored once.
        state: The model's own state, such as batch statistics.
        iteration: The number of `update` calls so far, as int32.
        num_steps: The number of calls that `init` was told to expect, as int32, or None.
        slots: What the optimizer remembers, such as `AdamSlots`.
    """

    params: Tree
    state: Tree
    iteration: jax.Array
    num_steps: jax.Array | None
    slots: Tree


class CarriedState(OptState):
    """The state from `carry_over`, once some leaves have begun to train later than the run.

    Attributes:
        starts: For each group of such leaves, the real step at which they began, by path. A
            group's name is the number of its rule in the nesting, a dot, and a number of its own.
    """

    starts: dict[str, dict[str, jax.Array]]


class StatelessState(struct.PyTreeNode):
    """A state for a direct subclass of `Optimizer` that remembers nothing."""

    params: Tree
    state: Tree


class WrapperSlots(struct.PyTreeNode):
    """A wrapper's own slots, beside those of the optimizer that it contains."""

    own: Tree
    inner: Tree


class GateSlots(struct.PyTreeNode):
    """The slots behind a `Gate`, and the number of steps that it has let through."""

    steps: jax.Array
    inner: Tree


class GroupSlots(struct.PyTreeNode):
    """The slots of optimizers that stand side by side, in their order, less the frozen groups."""

    members: tuple[Tree, ...]


class AdapterSlots(struct.PyTreeNode):
    """The state of a contained optimizer that has its own `update`, less the parameters."""

    state: Tree


def find_states(state: Tree, cls: type[T]) -> list[T]:
    """Every instance of `cls` in `state` at any depth, outermost first."""
    found: list[T] = []

    def collect(node: Any) -> bool:
        if isinstance(node, cls):
            found.append(node)
        return False

    jax.tree.leaves(state, is_leaf=collect)
    return found


def _real_steps(slots: Tree, calls: jax.Array) -> jax.Array:
    match slots:
        case GateSlots(steps=steps, inner=inner) | OptState(iteration=steps, slots=inner):
            return _real_steps(inner, steps)
        case WrapperSlots(inner=inner) | AdapterSlots(state=inner):
            return _real_steps(inner, calls)
        case GroupSlots(members=members) if members:
            return _real_steps(members[0], calls)
    return calls


def get_count(state: Tree, jittable: bool = False) -> Any:
    """The real steps that the innermost optimizer has taken: the first, where there are several.

    Args:
        state: An optimizer's state, or a tree that holds one.
        jittable: Return an array, which works under `jit`, in place of an int.
    """
    state = unbox(state)
    if held := find_states(state, OptState):
        count = _real_steps(held[0].slots, held[0].iteration)
    elif hasattr(state, "iteration"):
        count = state.iteration
    else:
        raise TypeError(f"get_count: {type(state).__name__} holds no OptState and no `iteration`")
    # Under `pmap` every device has the same count.
    return count if jittable else int(np.asarray(count).flat[0])
