import jax
import jax.numpy as jnp

from learned_opt_base import Context, Selector, Tree, Wrapper
from learned_opt_base.arguments import NonNegative, Positive
from learned_opt_base.extend import OutAxes, builtin
from learned_opt_base.numerics import clip_factor, norm


def _input_axes(shape: tuple[int, ...], out_axes: tuple[int, ...] | None) -> list[int]:
    axes = list(range(len(shape)))
    if out_axes is not None:
        return [axis for axis in axes if axis not in out_axes]
    if sum(length > 1 for length in shape) <= 1:
        return axes
    return [0] if len(shape) <= 3 else axes[:-1]


@builtin
class AGC(Wrapper):
    """Adaptive gradient clipping (Brock et al. 2021). For each output unit of each leaf:

        g *= min(1, clip * max(norm(p), eps) / norm(g))

    The norms run over the whole of a vector, over axis 0 at ranks 2 and 3, and over all axes but
    the last at higher ranks.

    Args:
        opt: The optimizer that sees the clipped gradient.
        clip: The largest ratio of the two norms.
        eps: The smallest parameter norm that counts, so that zero weights can move.
        mask: The leaves to clip. None is all.
        out_axes: `(selector, axes)` pairs that name a weight's output axes. The norms then run
            over all its other axes.
    """

    clip: Positive = 0.01
    eps: NonNegative = 1e-3
    mask: Selector | None = None
    out_axes: OutAxes | None = None

    def annotate(self, treatments: Tree, params: Tree, ctx: Context) -> Tree:
        self._settings(params, ctx)  # So that `init` names a pattern that matches nothing.
        return treatments

    def transform_grad(self, grad: Tree, params: Tree, ctx: Context) -> Tree:
        return ctx.map_leaves(self._clip_units, grad, params, *self._settings(params, ctx))

    def _settings(self, params: Tree, ctx: Context) -> tuple[Tree, Tree]:
        selected = ctx.select(self.mask, params)
        clipped = ctx.map_whole(lambda p, keep: p if keep else None, params, selected)
        return selected, ctx.output_axes(self.out_axes, clipped)

    def _clip_units(
        self, g: jax.Array, p: jax.Array, is_selected: bool, out_axes: tuple[int, ...] | None
    ) -> jax.Array:
        if not is_selected:
            return g
        axes = _input_axes(p.shape, out_axes)
        return g * clip_factor(norm(g, axes), self.clip * jnp.maximum(norm(p, axes), self.eps))
