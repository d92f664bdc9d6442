import jax
import jax.numpy as jnp
from flax import struct

from learned_opt_base import Context, Tree, Wrapper
from learned_opt_base.arguments import Decay
from learned_opt_base.extend import builtin


class ParamEMASlots(struct.PyTreeNode):
    """The average, and for each leaf whether the current parameter is yet to be added to it.

    A wrapper further out may still change a step, so its result is added when the next one comes.
    """

    average: Tree
    is_behind: Tree


@builtin
class ParamEMA(Wrapper):
    """Keeps a moving average of the parameters for `eval_params` (Polyak and Juditsky 1992).

    It starts at `p`, is float32, and after each real step `a = decay * a + (1 - decay) * p`.

    Args:
        opt: The optimizer. Its steps are not changed.
        decay: The decay of the average.
    """

    decay: Decay = 0.999

    def init_slots(self, params: Tree, ctx: Context) -> ParamEMASlots:
        return _slots(params, is_behind=False)

    def transform_step(
        self, step: Tree, slots: ParamEMASlots, params: Tree, ctx: Context
    ) -> tuple[Tree, ParamEMASlots]:
        average = self.averaged_params(slots, params, ctx)
        # Unless the step waits for the average, XLA copies the parameters before overwriting them.
        step = ctx.map_leaves(lambda s, a: jnp.where(jnp.isnan(a), a, s), step, average)
        return step, _slots(average, is_behind=True)

    def before_set_params(self, slots: ParamEMASlots, params: Tree, ctx: Context) -> ParamEMASlots:
        return _slots(self.averaged_params(slots, params, ctx), is_behind=False)

    def averaged_params(self, slots: ParamEMASlots, params: Tree, ctx: Context) -> Tree:
        def catch_up(a: jax.Array, p: jax.Array, is_behind: jax.Array) -> jax.Array:
            return jnp.where(is_behind & (p != a), a + (1 - self.decay) * (p - a), a)

        return ctx.map_leaves(catch_up, slots.average, params, slots.is_behind)


def _slots(average: Tree, is_behind: bool) -> ParamEMASlots:
    return ParamEMASlots(average, jax.tree.map(lambda _: jnp.asarray(is_behind), average))
