import jax
import jax.numpy as jnp

from learned_opt_base import Context, HiddenWeights, Rate, Selector, Tree, Wrapper
from learned_opt_base.extend import builtin, misfit, unbound
from learned_opt_base.numerics import divide, norm
from optimizers.matrices.doubts import warn_of_stacks
from optimizers.wrappers.schedule_free import warn_if_schedule_free_inside


@builtin
class Hyperball(Wrapper):
    """Keeps each selected matrix at its norm, in place of weight decay (Wen et al. 2026).

        q = p - rate * norm(p) * step / norm(step)
        p = q * norm(p) / norm(q)

    So the rate is the share of its norm that a matrix moves by. A zero step moves nothing. A matrix
    at zero takes the step of `opt` as it is, and keeps the norm that this gives it.

    Args:
        opt: Gives the direction and the rate, which includes the scales of any `ScaleRate` in it.
        mask: The leaves to keep at their norms, or None for all. The others take the step of `opt`.
    """

    mask: Selector | None = unbound(HiddenWeights)

    def validate(self) -> None:
        warn_if_schedule_free_inside(self)
        if any(rate is None for rate in self.learning_rates()):
            raise misfit(
                self,
                "it needs the learning rate of opt, which an optax optimizer or one with its own "
                "update does not show. Use a built-in rule or an UpdateRule",
                "opt",
            )

    def annotate(self, treatments: Tree, params: Tree, ctx: Context) -> Tree:
        selected = ctx.select(self.mask, params)
        kept = ctx.map_whole(lambda p, keep: p if keep else None, params, selected)
        warn_of_stacks("Hyperball", kept, ctx)
        return ctx.map_whole(
            lambda t, keep: t.replace(optimizer=f"{t.optimizer} in Hyperball") if keep else t,
            treatments,
            selected,
        )

    def transform_step(
        self, step: Tree, slots: None, params: Tree, ctx: Context
    ) -> tuple[Tree, None]:
        selected = ctx.select(self.mask, params)
        return ctx.map_leaves(_step_on_sphere, step, params, ctx.rates, selected), slots


def _step_on_sphere(step: jax.Array, p: jax.Array, rate: Rate, is_selected: bool) -> jax.Array:
    if not is_selected:
        return step
    radius, length = norm(p), norm(step)
    q = p - rate.value * radius * divide(step, length)
    reached = norm(q)
    # A step straight to the centre has no nearest point on the sphere.
    on_sphere = jnp.where((length == 0) | (reached == 0), 0, p - q * divide(radius, reached))
    return jnp.where(radius == 0, step, on_sphere)
