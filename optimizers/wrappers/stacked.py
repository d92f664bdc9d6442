from learned_opt_base import Context, Selector, Tree, Wrapper
from learned_opt_base.arguments import PositiveCount
from learned_opt_base.extend import builtin


@builtin
class Stacked(Wrapper):
    """Makes all that is inside treat each layer of a stacked leaf (`nn.scan`) as a leaf of its own.

    That goes for selectors, the built-ins, and any subclass that uses `ctx.map_leaves`. The
    compiled program does not grow with the number of layers.

    Args:
        opt: The optimizer.
        mask: The stacked leaves.
        axes: How many of their leading axes count layers.
    """

    mask: Selector
    axes: PositiveCount = 1

    def inner_context(self, params: Tree, ctx: Context) -> Context:
        selected = ctx.select(self.mask, params)
        return ctx.with_layer_axes(
            ctx.map_whole(lambda n, more: n + self.axes if more else n, ctx.layer_axes, selected)
        )
