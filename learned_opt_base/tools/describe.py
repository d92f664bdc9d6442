"""What each parameter will get from an optimizer, worked out from shapes alone."""

import collections
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from learned_opt_base.nesting import tree_checks
from learned_opt_base.nesting.adapter import call_with_known, composable
from learned_opt_base.nesting.context import Context
from learned_opt_base.nesting.outermost import plan
from learned_opt_base.objects.pytree import Tree, is_array, walk
from learned_opt_base.optimizer import OPTIMIZER, Optimizer
from learned_opt_base.schedule import Schedule
from learned_opt_base.state import OptState
from learned_opt_base.tools.description import Description, Row, outline
from learned_opt_base.trees.paths import Layout, unbox

# Longer than any warm-up. No schedule is read, so its value shows nowhere.
_ANY_TOTAL = np.iinfo(np.int32).max


def describe(opt: Optimizer, params: Tree, num_steps: int | None = None) -> Description:
    """The nesting of `opt`, and each parameter's optimizer, rate multiplier, decay and state.

    It allocates nothing, and raises and warns as `init` would. Print the result, or leave it as
    the value of a notebook cell.

    Args:
        opt: Any optimizer.
        params: Arrays, or the `jax.ShapeDtypeStruct`s that `jax.eval_shape` returns.
        num_steps: If given, the schedules are checked against it.
    """
    opt = OPTIMIZER.apply("describe", "opt", opt)
    if num_steps is None and any(isinstance(node, Schedule) for node in walk(opt)):
        num_steps = _ANY_TOTAL
    specs, slots = _trace_init(opt, params, num_steps)
    layout = Layout(specs)
    treatments, _ = plan(composable(opt), Context(0, num_steps, None, None, {}, layout))

    # None collects what belongs to no one parameter.
    state_bytes: collections.Counter[int | None] = collections.Counter()
    for keys, size in slots:
        state_bytes[layout.owner(keys)] += size
    rows = tuple(
        Row(path, spec.shape, spec.dtype, treatment, state_bytes[index])
        for index, (path, spec, treatment) in enumerate(
            zip(layout.paths, layout.params, treatments)
        )
    )
    return Description(outline(opt), rows, state_bytes[None])


def _trace_init(
    opt: Optimizer, params: Tree, num_steps: int | None
) -> tuple[Tree, list[tuple[Any, int]]]:
    """The parameters' shapes, and the keys and the bytes of each array that `init` adds to them."""
    leaves, treedef = jax.tree.flatten(params)
    shapes = {
        index: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype)
        for index, leaf in enumerate(leaves)
        if isinstance(leaf, jax.ShapeDtypeStruct)
        or (is_array(leaf) and tree_checks.is_numeric(leaf))
    }
    slots = []

    def init(tracers: dict[int, jax.Array]) -> Tree:
        # What has no shape goes in as it is, so that a bad leaf is refused by its path.
        given = jax.tree.unflatten(treedef, [tracers.get(i, leaf) for i, leaf in enumerate(leaves)])
        adopted = tree_checks.adopt(given, "parameter")
        state = call_with_known(opt.init, adopted, num_steps=num_steps, key=jax.random.key(0))
        slots.extend(_added_arrays(opt, state))
        return unbox(adopted)

    return jax.eval_shape(init, shapes), slots


def _added_arrays(opt: Optimizer, state: Any) -> list[tuple[Any, int]]:
    if isinstance(state, OptState):
        flat = jax.tree.leaves_with_path(unbox(state.slots))
    else:
        flat = _less_once(jax.tree.leaves_with_path(unbox(state)), opt.get_params(state))
    arrays = [(keys, jnp.asarray(leaf)) for keys, leaf in flat if tree_checks.is_numeric(leaf)]
    return [(keys, array.size * array.dtype.itemsize) for keys, array in arrays]


def _less_once(flat: list[tuple[Any, Any]], params: Tree) -> list[tuple[Any, Any]]:
    """Drops each parameter once only: an average may start as the very same array."""
    pending = set(map(id, jax.tree.leaves(params)))
    kept = []
    for keys, leaf in flat:
        if id(leaf) in pending:
            pending.remove(id(leaf))
        else:
            kept.append((keys, leaf))
    return kept
