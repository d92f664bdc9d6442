from learned_opt_base import Context, Selector, Tree, Wrapper
from learned_opt_base.extend import builtin


@builtin
class Freeze(Wrapper):
    """The selected leaves never change, and everything runs as if they were absent.

    They hold no state, do not decay and count in no norm, inside this wrapper or around it. Their
    gradients may be NaN, None or left out.

    Args:
        opt: The optimizer of the other leaves.
        mask: The leaves to freeze.
    """

    mask: Selector

    def frozen_leaves(self, params: Tree, ctx: Context) -> Tree:
        return ctx.select(self.mask, params)
