from collections.abc import Sequence
from typing import Annotated

import jax

from learned_opt_base import Context, Group, Optimizer, Tree
from learned_opt_base.arguments import optional
from learned_opt_base.extend import (
    OPTIMIZER,
    AnySelector,
    builtin,
    misfit,
    selector_pairs,
    some_paths,
)


@builtin
class Partition(Group):
    """Gives each group of leaves its own optimizer, which sees no others.

    Args:
        groups: `(selector, optimizer)` pairs that cover every leaf. The first match wins, and None
            in place of an optimizer freezes the group.
    """

    groups: Annotated[
        Sequence[tuple[AnySelector, Optimizer | None]], selector_pairs(optional(OPTIMIZER))
    ]

    def validate(self) -> None:
        if not self.groups:
            raise misfit(self, "groups must hold at least one pair, got none", "groups")

    def members(self) -> Sequence[Optimizer | None]:
        return [opt for _, opt in self.groups]

    def assign(self, params: Tree, ctx: Context) -> Tree:
        owners = ctx.choose([(group[0], index) for index, group in enumerate(self.groups)], params)
        left = ctx.map_whole(
            lambda _, i, path: path if i is None else None, params, owners, ctx.paths
        )
        if paths := jax.tree.leaves(left):
            raise ValueError(
                f"No group of Partition matches {some_paths(paths)}. Add a last pair ('.*', "
                "optimizer), or ('.*', None) to freeze the rest"
            )
        return owners
