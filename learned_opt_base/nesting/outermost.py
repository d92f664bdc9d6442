"""What only the outermost optimizer does: check the trees, hide leaves, subtract the step."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from learned_opt_base import arguments, selectors
from learned_opt_base.nesting import tree_checks
from learned_opt_base.nesting.context import Context
from learned_opt_base.objects.component import runs_no_user_code
from learned_opt_base.objects.pytree import Tree, is_compiling, is_traced, walk
from learned_opt_base.optimizer import Optimizer
from learned_opt_base.precision.rounding import HALF_PRECISION
from learned_opt_base.precision.storage import cast, compute_dtype, store
from learned_opt_base.state import OptState
from learned_opt_base.trees import sharding
from learned_opt_base.trees.paths import Layout, unbox

if TYPE_CHECKING:
    from learned_opt_base.nesting.protocol import Composable, Outcome
    from learned_opt_base.nesting.treatment import Treatment

_NUM_STEPS = arguments.optional(arguments.integer(0, traceable=True))


def context_of(state: OptState) -> Context:
    iteration, num_steps = unbox((state.iteration, state.num_steps))
    return Context(iteration, num_steps, None, state.state, {}, Layout(state.params))


def plan(opt: Composable, ctx: Context) -> tuple[list[Treatment | None], Tree]:
    """Each leaf's treatment, and the parameters with None for all that do not train.

    A leaf that is frozen anywhere in the nesting is hidden from all of it.
    """
    layout = ctx._layout
    treatments = opt._plan(tree_checks.trainable(layout), ctx)
    trained = layout.map(lambda _, param: param, treatments, layout.whole)
    tree_checks.check_trainable_dtypes(layout, trained)
    return layout.flatten(treatments), trained


def start(
    opt: Composable,
    params: Tree,
    model_state: Tree,
    num_steps: Any,
    key: Any,
    kwargs: dict[str, Any],
) -> OptState:
    """The first state, around these very arrays."""
    num_steps = _NUM_STEPS.apply(f"{type(opt).__name__}.init", "num_steps", num_steps)
    layout = Layout(params)
    ctx = Context(jnp.zeros((), jnp.int32), num_steps, key, model_state, kwargs, layout)
    selectors.check_fields(opt, layout.known_paths)
    slots = opt._start(plan(opt, ctx.replace(_warn=True))[1], ctx)
    slots = tree_checks.without_shared_buffers(slots, (params, model_state, key, kwargs, opt))
    slots = layout.box_slots(sharding.place(slots, layout))
    total = None if num_steps is None else jnp.array(num_steps, jnp.int32)
    state = OptState(params, model_state, jnp.zeros((), jnp.int32), total, slots)
    return sharding.replicate_unplaced(state, layout)


def advance(
    opt: Composable,
    state: OptState,
    grad: Tree,
    model_state: Tree,
    key: Any,
    kwargs: dict[str, Any],
    as_updates: bool,
) -> tuple[list[Any], OptState]:
    """One call of `update`.

    Returns:
        For each leaf the new parameter (with `as_updates`, what to add to it), or None if it does
        not train; and the new state without its parameters.
    """
    if not isinstance(state, OptState):
        raise TypeError(
            f"{type(opt).__name__}.update takes the OptState from init, then the gradient; "
            f"got {type(state).__name__} as the state"
        )
    for node in walk(opt) if kwargs else ():
        if hasattr(node, "check_keywords"):
            node.check_keywords(kwargs)
    inputs = (state, grad, model_state, key, kwargs)
    # A user's code runs as it is called, so that `print`, breakpoints and `if` work in it.
    if runs_no_user_code(opt) and all(map(tree_checks.is_numeric, jax.tree.leaves(inputs))):
        if not is_compiling():
            return _advance_compiled(opt, *inputs, as_updates)
        # So `1 - beta` is the same whether `opt` is a constant of the `jit` or an argument.
        opt = jax.tree.map(jnp.asarray, opt)
    result = _advance(opt, *inputs, as_updates)
    if any(map(is_traced, jax.tree.leaves(result[0]))):
        return result
    return tree_checks.without_shared_buffers(result, (grad, state.params))


def _advance(
    opt: Composable,
    state: OptState,
    grad: Tree,
    model_state: Tree,
    key: Any,
    kwargs: dict[str, Any],
    as_updates: bool,
) -> tuple[list[Any], OptState]:
    model_state = tree_checks.next_model_state(state.state, model_state, state.iteration)
    old_slots, slots_treedef = jax.tree.flatten(state.slots)
    moved, slots, spoiled = sharding.with_auto_axes(
        _move,
        (opt, state.replace(state=model_state), grad, key, kwargs, as_updates),
        like=(jax.tree.leaves(state.params), old_slots, np.False_),
    )
    if opt._is_gated() and model_state is not state.state and jax.tree.leaves(state.state):
        model_state = jax.tree.map(lambda a, b: jnp.where(spoiled, a, b), state.state, model_state)
    return moved, OptState(
        None,
        model_state,
        state.iteration + 1,
        state.num_steps,
        jax.tree.unflatten(slots_treedef, slots),
    )


_advance_compiled = jax.jit(_advance, static_argnums=6)


def _move(
    opt: Composable, state: OptState, grad: Tree, key: Any, kwargs: dict[str, Any], as_updates: bool
) -> tuple[list[Any], list[Any], jax.Array]:
    ctx = context_of(state).replace(key=key, kwargs=kwargs)
    layout, slots = ctx._layout, unbox(state.slots)
    treatments, params = plan(opt, ctx)
    grad = tree_checks.gradients(layout, grad, treatments)
    # Rounding noise follows real steps, so that a skipped call leaves no trace in later ones.
    counts = layout.map(lambda _: ctx.iteration, params)
    if opt._is_gated() and any(param.dtype in HALF_PRECISION for param in layout.params):
        counts = layout.map(lambda rate: rate.iteration, opt._rates(slots, params, ctx))

    def apply(param: jax.Array, step: Any, count: Any, path: str) -> jax.Array:
        dtype = compute_dtype(param.dtype)
        if step is None:
            return jnp.zeros_like(param, dtype) if as_updates else param
        if as_updates and param.dtype == dtype:
            return -cast(step, dtype)
        new = store(jax.lax.sub(cast(param, dtype), cast(step, dtype)), param.dtype, count, path)
        return new.astype(dtype) - param.astype(dtype) if as_updates else new

    def finish(outcome: Outcome) -> tuple[list[Any], list[Any], jax.Array]:
        moved = layout.flatten(layout.map(apply, params, outcome.step, counts, ctx.paths))
        return moved, jax.tree.leaves(outcome.slots), jnp.asarray(outcome.spoiled)

    try:
        moved, new_slots, spoiled = opt._step(slots, grad, params, ctx, finish)
    except (AttributeError, TypeError, ValueError):
        _check_origin(opt, slots, params, ctx)
        raise
    return (
        [
            new if new is None else sharding.keep_sharding(new, p)
            for new, p in zip(moved, layout.params)
        ],
        list(map(sharding.keep_sharding, new_slots, jax.tree.leaves(slots))),
        spoiled,
    )


def _check_origin(opt: Composable, slots: Tree, params: Tree, ctx: Context) -> None:
    """Explains a failed step, if the slots are not the ones that `opt` starts with."""
    try:
        expected = jax.eval_shape(lambda: opt._start(params, ctx))
    except Exception:  # `init` may have had a key or keywords that `update` lacks.
        return
    # Not `!=`, which takes two dataclasses with equally many fields for the same.
    if str(jax.tree.structure(expected)) != str(jax.tree.structure(slots)):
        nesting = ", ".join(
            type(node).__name__ for node in walk(opt) if isinstance(node, Optimizer)
        )
        raise ValueError(
            f"This state does not come from the init of this optimizer ({nesting}) for these "
            "parameters. A change during a run must leave the same slots for the same leaves"
        )
