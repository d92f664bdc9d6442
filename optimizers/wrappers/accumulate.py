import difflib
import warnings
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from learned_opt_base import Admission, Context, Gate, Tree, zero_moments
from learned_opt_base.arguments import NON_NEGATIVE, PositiveCount
from learned_opt_base.extend import builtin
from learned_opt_base.numerics import divide, scale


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
    of weight 0 is ignored, even a NaN, and a group of total weight 0 takes no step. With
    `flush=True`, a call ends its group early.

    Args:
        opt: The optimizer. Its schedules count real steps, out of those taken and those that the
            calls left will give. That is `num_steps // every`, unless `every` changes.
        every: The calls in a group.
    """

    every: PositiveCount

    def annotate(self, treatments: Tree, params: Tree, ctx: Context) -> Tree:
        self.refuse_examples(treatments, ctx)
        left_over = isinstance(ctx.num_steps, int) and ctx.num_steps % self.every
        if left_over and ctx.kwargs.get("flush", False) is False:
            ctx.warn(
                f"Accumulate has {left_over} of {ctx.num_steps} calls left over, which would take "
                "no step. Pass flush=True to the last update, and to init to say that you will. "
                f"Or make num_steps a multiple of {self.every}"
            )
        return treatments

    def check_keywords(self, kwargs: Mapping[str, Any]) -> None:
        NON_NEGATIVE.apply("Accumulate.update", "weight", kwargs.get("weight", 1.0))
        flush = kwargs.get("flush", False)
        if np.shape(flush) or getattr(flush, "dtype", type(flush)) not in (bool, np.dtype(bool)):
            raise TypeError(f"Accumulate.update: flush must be True or False, got {flush!r}")
        for meant in {"weight", "flush"} - kwargs.keys():
            for name in difflib.get_close_matches(meant, kwargs, 1, cutoff=0.8):
                warnings.warn(f"Accumulate ignores {name}=. Did you mean {meant}=?", stacklevel=2)

    def calls_per_step(self) -> int:
        return self.every

    def is_gathering(self, slots: AccumulateSlots) -> jax.Array:
        return slots.calls > 0

    def inner_context(self, params: Tree, ctx: Context) -> Context:
        if ctx.num_steps is None:
            return ctx
        flushed = ctx.kwargs.get("flush") is True and ctx.num_steps % self.every > 0
        return ctx.replace(num_steps=ctx.num_steps // self.every + flushed)

    def steps_to_come(self, slots: AccumulateSlots, ctx: Context) -> jax.Array | None:
        if ctx.num_steps is None:
            return None
        gathered = jnp.where(self._ends_group(slots, ctx), self.every - 1, slots.calls)
        groups, rest = divmod(ctx.num_steps - ctx.iteration, self.every)
        return groups + (rest + gathered) // self.every

    def _ends_group(self, slots: AccumulateSlots, ctx: Context) -> jax.Array:
        return (slots.calls + 1 >= self.every) | ctx.kwargs.get("flush", False)

    def init_slots(self, params: Tree, ctx: Context) -> AccumulateSlots:
        return AccumulateSlots(jnp.zeros((), jnp.int32), jnp.zeros((), float), zero_moments(params))

    def after_carry_over(
        self, slots: AccumulateSlots, old: Self, old_ctx: Context, ctx: Context
    ) -> AccumulateSlots:
        # The mean still holds the scale of a LossScale inside, which may have come or gone.
        was, now = (c.inner_metrics().get("loss_scale") for c in (old_ctx, ctx))
        if was is None and now is None:
            return slots
        factor = (1 if now is None else now) / (1 if was is None else was)
        return slots.replace(mean=scale(slots.mean, factor))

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
        is_due = self._ends_group(slots, ctx)
        kwargs = {"weight": total} if "weight" in ctx.kwargs else {}
        slots = AccumulateSlots(
            jnp.where(is_due, 0, slots.calls + 1), jnp.where(is_due, 0, total), mean
        )
        return Admission(is_due & (total > 0), mean, kwargs), slots
