from typing import Annotated

import jax
import jax.numpy as jnp
from flax import struct

from learned_opt_base import Admission, Context, Gate, Group, Optimizer, Tree, Wrapper
from learned_opt_base.arguments import PositiveCount, Scalar, number
from learned_opt_base.extend import builtin
from learned_opt_base.numerics import all_finite, scale
from optimizers.wrappers.accumulate import Accumulate
from optimizers.wrappers.monitor import Monitor
from optimizers.wrappers.weight_decay import WeightDecay

# The largest power of two whose reciprocal is a normal float32.
_LARGEST = 2.0**126
_Scale = Annotated[Scalar, number("a number in [1, 2**126]", lambda x: 1 <= x <= _LARGEST)]


class LossScaleSlots(struct.PyTreeNode):
    """The scale of the next gradient, and the good calls since it last changed."""

    scale: jax.Array
    good_calls: jax.Array


@builtin
class LossScale(Gate):
    """Dynamic loss scaling, which keeps float16 gradients from underflowing.

    Take the gradient of the loss times `metrics(state)["loss_scale"]`, and `opt` sees `g / scale`.
    A gradient with a NaN or an infinity is skipped, and halves the scale, down to 1. `loss=` is
    handed on as it is, so give the loss itself.

    Args:
        opt: The optimizer. Clipping and whatever else reads the gradient go in here.
        initial: The first scale.
        growth_interval: The good calls in a row after which the scale doubles.
    """

    initial: _Scale = 2.0**15
    growth_interval: PositiveCount = 2000

    guards_model_state = True
    takes_raw_grad = True

    def annotate(self, treatments: Tree, params: Tree, ctx: Context) -> Tree:
        if outer := next(filter(_needs_true_gradient, ctx.enclosing), None):
            name = type(outer).__name__
            ctx.warn(
                f"{name} stands outside a LossScale, so it gets the scaled gradient and its "
                f"overflows. Use one LossScale, around it: LossScale({name}(...))"
            )
        return treatments

    def init_slots(self, params: Tree, ctx: Context) -> LossScaleSlots:
        return LossScaleSlots(jnp.asarray(self.initial, jnp.float32), jnp.zeros((), jnp.int32))

    def admit(
        self, slots: LossScaleSlots, grad: Tree, params: Tree, ctx: Context
    ) -> tuple[Admission, LossScaleSlots]:
        is_finite = all_finite(grad)
        grows = slots.good_calls + 1 >= self.growth_interval
        factor = jnp.where(is_finite, jnp.where(grows, 2, 1), 0.5)
        new = LossScaleSlots(
            jnp.clip(slots.scale * factor, 1, _LARGEST),
            jnp.where(is_finite & ~grows, slots.good_calls + 1, 0),
        )
        return Admission(is_finite, grad), new

    def transform_admitted(self, grad: Tree, slots: LossScaleSlots, ctx: Context) -> Tree:
        return scale(grad, 1 / slots.scale)

    def report_metrics(self, slots: LossScaleSlots, ctx: Context) -> dict[str, jax.Array]:
        return {"loss_scale": slots.scale}


def _needs_true_gradient(outer: Optimizer) -> bool:
    match outer:
        case Accumulate() | Monitor():  # The scale is constant in a group, and Monitor undoes it.
            return False
        case WeightDecay():
            return outer.mode == "l2"
        case Group():
            return sum(member is not None for member in outer.members()) > 1
        case Gate():
            return True
    hooks = ("transform_grad", "prepare_grad")
    return any(getattr(type(outer), hook) is not getattr(Wrapper, hook) for hook in hooks)
