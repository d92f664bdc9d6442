"""`carry_over`: a state for another optimizer, or for other parameters, that goes on from this."""

import warnings
from typing import Any

import jax

from learned_opt_base.nesting import tree_checks
from learned_opt_base.nesting.adapter import call_with_known, composable
from learned_opt_base.nesting.outermost import check_origin, start
from learned_opt_base.objects.pytree import Tree
from learned_opt_base.optimizer import OPTIMIZER, Optimizer
from learned_opt_base.state import CarriedState, OptState
from learned_opt_base.tools.changing.clocks import open_state
from learned_opt_base.tools.changing.lineage import Lineage
from learned_opt_base.tools.changing.transfer import Transfer
from learned_opt_base.trees import sharding
from learned_opt_base.trees.memory import in_place_of
from learned_opt_base.trees.paths import unbox


def carry_over(
    old_opt: Optimizer,
    state: OptState,
    new_opt: Optimizer,
    params: Tree = None,
    num_steps: int | jax.Array | None = None,
) -> OptState:
    """A state for `new_opt` that goes on from `state`. It works under `jit`.

    A leaf keeps its slots where its path and the kind of rule or wrapper are the same, however the
    nesting around them changed. They are converted if `moment_dtype` did, and a leaf that grew
    keeps them for its leading part. Every other slot starts as `init` would start it. Schedules go
    on, but a leaf that begins to train gets a new optimizer's bias correction. It warns of what a
    rule remembered and cannot keep.

    Args:
        old_opt: The optimizer that `state` is of.
        state: From its `init` or `update`, or those of `to_optax(old_opt)`.
        new_opt: The optimizer to go on with.
        params: The parameters to go on from, if they change. A state from `to_optax` needs them.
        num_steps: The calls in the whole run, those so far included, if that changes.
    """
    old_opt = OPTIMIZER.apply("carry_over", "old_opt", old_opt)
    new_opt = OPTIMIZER.apply("carry_over", "new_opt", new_opt)
    old = open_state("carry_over", old_opt, state)
    is_bare = state.params is None
    if is_bare and params is None and jax.tree.leaves(state.slots):
        raise ValueError("This state holds no parameters: call carry_over(..., params=params)")
    total = state.num_steps if num_steps is None else num_steps
    fresh = _fresh_state(new_opt, state.params if params is None else params, state, total)
    if is_bare:
        old = open_state("carry_over", old_opt, state.replace(params=fresh.params))
    else:
        check_origin(old.given, state)
    if params is not None and not is_bare:
        old.fold(lambda node: setattr(node, "own", node.opt._before_set_params(node)))

    new = open_state("carry_over", new_opt, fresh)
    lineage = Lineage(old, new)
    calls = lineage.set_clocks()
    if num_steps is None and total is not None and calls.steps is not old.ctx.iteration:
        # With its gates gone, the count of calls is that of the real steps.
        left = calls.node.ctx.num_steps - calls.steps
        fresh = fresh.replace(num_steps=calls.steps + left * calls.calls_per_step)
    transfer = Transfer(lineage, is_moved=params is not None, knows_shapes=not is_bare)
    slots = in_place_of(fresh.slots, new.fold(transfer.slots_for))
    result = fresh.replace(
        params=None if is_bare else fresh.params, iteration=calls.steps, slots=slots
    )
    if starts := transfer.starts():
        result = CarriedState(**vars(result), starts=starts)
    for loss in transfer.losses():
        warnings.warn(f"carry_over: {loss}", stacklevel=2)
    return sharding.replicate_unplaced(tree_checks.without_shared_buffers(result), new.layout)


def _fresh_state(opt: Optimizer, params: Tree, state: OptState, total: Any) -> Any:
    key, total = jax.random.key(0), unbox(total)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*calls left over")  # They are counted from the start.
        if state.params is None:
            params = tree_checks.adopt(params, "parameter")
            return start(composable(opt), params, None, total, key, {})
        return call_with_known(opt.init, params, state.state, num_steps=total, key=key)
