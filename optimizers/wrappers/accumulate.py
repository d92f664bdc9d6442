import difflib
import warnings
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from learned_opt_base import Admission, Context, Gate, Tree, zero_moments
from learned_opt_base.arguments import NON_NEGATIVE, PositiveCount
from learned_opt_base.extend import builtin
from learned_opt_base.numerics import divide


class AccumulateSlots(struct.PyTreeNode):
    """The calls so far in this group, their total weight, and their weighted mean gradient.

    The mean means nothing while the weight is 0.
    """

    calls: jax.Array
    weight: jax.Array
    mean: Tree


@builtin
class Accumulate(Gate):
    """Hands `opt` the weighted mean gradient on every `every`-th call. In between, nothing moves.

    `update` takes `weight=`, such as a microbatch's number of tokens. The default is 1. A gradient
    of weight 0 is ignored, even a NaN, and a group of total weight 0 takes no step.

    Args:
        opt: The optimizer. Its schedules count real steps, out of `num_steps // every`.
        every: The calls in a group.
    """

    every: PositiveCount

    def annotate(self, treatments: Tree, params: Tree, ctx: Context) -> Tree:
        self.refuse_examples(treatments, ctx)
        return treatments

    def check_keywords(self, kwargs: Mapping[str, Any]) -> None:
        NON_NEGATIVE.apply("Accumulate.update", "weight", kwargs.get("weight", 1.0))
        if "weight" not in kwargs:
            for name in difflib.get_close_matches("weight", kwargs, 1, cutoff=0.8):
                warnings.warn(f"Accumulate ignores {name}=. Did you mean weight=?", stacklevel=2)

    def inner_context(self, params: Tree, ctx: Context) -> Context:
        return ctx if ctx.num_steps is None else ctx.replace(num_steps=ctx.num_steps // self.every)

    def init_slots(self, params: Tree, ctx: Context) -> AccumulateSlots:
        return AccumulateSlots(jnp.zeros((), jnp.int32), jnp.zeros((), float), zero_moments(params))

    def admit(
        self, slots: AccumulateSlots, grad: Tree, params: Tree, ctx: Context
    ) -> tuple[Admission, AccumulateSlots]:
        weight = jnp.asarray(ctx.kwargs.get("weight", 1), slots.weight.dtype)
        weight = jnp.where(jnp.isfinite(weight) & (weight > 0), weight, 0)
        total = slots.weight + weight
        old_share, new_share = divide(slots.weight, total), divide(weight, total)

        def add(mean: jax.Array, g: jax.Array) -> jax.Array:
            old = jnp.where(slots.weight > 0, mean, 0) * old_share.astype(g.dtype)
            return old + jnp.where(weight > 0, g, 0) * new_share.astype(g.dtype)

        mean = ctx.update_slots(add, slots.mean, grad)
        is_due = slots.calls + 1 >= self.every
        kwargs = {"weight": total} if "weight" in ctx.kwargs else {}
        slots = AccumulateSlots(
            jnp.where(is_due, 0, slots.calls + 1), jnp.where(is_due, 0, total), mean
        )
        return Admission(is_due & (total > 0), mean, kwargs), slots
