import jax
import jax.numpy as jnp

from learned_opt_base import Context, Tree, Wrapper
from learned_opt_base.arguments import Positive
from learned_opt_base.extend import builtin
from learned_opt_base.numerics import clip_factor, global_norm


@builtin
class PerExampleClip(Wrapper):
    """Clips each example's gradient by its norm over all leaves, and hands on their mean.

    This is the clipping of private training (Abadi et al. 2016). It adds no noise. Gradients come
    with one more leading axis, the examples. An example with a NaN or an infinity counts as zeros.

    Args:
        opt: The optimizer that sees the mean.
        max_norm: The largest norm of one example.
    """

    max_norm: Positive = 1.0

    def annotate(self, treatments: Tree, params: Tree, ctx: Context) -> Tree:
        return ctx.map_whole(lambda treatment: treatment.replace(per_example=True), treatments)

    def prepare_grad(
        self, slots: None, grad: Tree, params: Tree, ctx: Context
    ) -> tuple[Tree, None]:
        def clip(example: Tree) -> Tree:
            length = global_norm(example)
            is_finite = jnp.isfinite(length)
            factor = clip_factor(jnp.where(is_finite, length, 0), self.max_norm)
            return jax.tree.map(lambda g: jnp.where(is_finite, g, 0) * factor, example)

        if not jax.tree.leaves(grad):
            return grad, slots
        return jax.tree.map(lambda g: g.mean(0), jax.vmap(clip)(grad)), slots
