"""Optimizers that contain several others side by side."""

import abc
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from learned_opt_base.nesting.adapter import composable
from learned_opt_base.nesting.context import Context
from learned_opt_base.nesting.protocol import Composable, Outcome, R, promote
from learned_opt_base.nesting.treatment import Treatment
from learned_opt_base.objects.pytree import Tree
from learned_opt_base.optimizer import Optimizer
from learned_opt_base.schedule import AnyRate
from learned_opt_base.state import GroupSlots


class Group(Composable):
    """Runs its members on the same gradient, each on all leaves or on a share of them.

    Where they differ on a leaf's rate or average, or on a metric, the first one counts.
    """

    @abc.abstractmethod
    def members(self) -> Sequence[Optimizer | None]:
        """Hook: the optimizers. None freezes the leaves assigned to it."""

    def assign(self, params: Tree, ctx: Context) -> Tree:
        """Hook: the index of the member for each leaf, from shapes and dtypes. None is all."""
        return None

    def combine(self, steps: Sequence[Tree], params: Tree, ctx: Context) -> Tree:
        """Hook: one step from those of the members that are not None."""
        return ctx._layout.merge(*steps)

    def learning_rates(self) -> list[AnyRate | None]:
        return [rate for member in self._members().values() for rate in member.learning_rates()]

    def _members(self) -> dict[int, Composable]:
        return {i: composable(opt) for i, opt in enumerate(self.members()) if opt is not None}

    def _shares(self, params: Tree, ctx: Context) -> Iterator[tuple[Composable, Tree]]:
        """Each member, and the parameters with None for the leaves that are not its own."""
        owners = self.assign(params, ctx)
        for index, member in self._members().items():
            share = ctx.map_whole(
                lambda p, o, i=index: p if o in (i, None) else None, params, owners
            )
            yield member, share

    def _each(self, method: str, slots: GroupSlots, params: Tree, ctx: Context) -> list[Any]:
        return [
            getattr(member, method)(own, share, ctx)
            for (member, share), own in zip(self._shares(params, ctx), slots.members, strict=True)
        ]

    def _is_gated(self) -> bool:
        return any(member._is_gated() for member in self._members().values())

    def _plan(self, params: Tree, ctx: Context) -> Tree:
        shares = list(self._shares(params, ctx))
        plans = [member._plan(share, ctx) for member, share in shares]

        def join(_: Any, path: str, *row: Any) -> Treatment | None:
            found = [t for p, t in zip(row[: len(plans)], row[len(plans) :]) if p is not None]
            if not found or None in found:
                return None
            if len({treatment.per_example for treatment in found}) > 1:
                raise ValueError(
                    f"Some members of {type(self).__name__} take a gradient of {path!r} for each "
                    "example and some do not. Put PerExampleClip outside it"
                )
            names = ", ".join(treatment.optimizer for treatment in found)
            return found[0].replace(
                optimizer=f"{type(self).__name__}({names})" if found[1:] else names
            )

        treatments = ctx.map_whole(join, params, ctx.paths, *(share for _, share in shares), *plans)
        return self.annotate(treatments, ctx.map_whole(lambda _, p: p, treatments, params), ctx)

    def _start(self, params: Tree, ctx: Context) -> GroupSlots:
        return GroupSlots(tuple(opt._start(share, ctx) for opt, share in self._shares(params, ctx)))

    def _step(
        self,
        slots: GroupSlots,
        grad: Tree,
        params: Tree,
        ctx: Context,
        then: Callable[[Outcome], R],
    ) -> R:
        outcomes = [
            _run_alone(member, own, ctx.map_whole(lambda _, g: g, share, grad), share, ctx)
            for (member, share), own in zip(self._shares(params, ctx), slots.members, strict=True)
        ]
        step = self.combine([promote(o.step, ctx) for o in outcomes], promote(params, ctx), ctx)
        real = None
        if self._is_gated():
            real = ctx.map_whole(_all_real, params, *(o.real for o in outcomes))
            step = ctx.map_whole(lambda s, is_real: jnp.where(is_real, s, 0), step, real)
        spoiled = functools.reduce(operator.or_, (o.spoiled for o in outcomes), False)
        return then(Outcome(step, GroupSlots(tuple(o.slots for o in outcomes)), real, spoiled))

    def _rates(self, slots: GroupSlots, params: Tree, ctx: Context) -> Tree:
        return ctx._layout.merge(*self._each("_rates", slots, params, ctx))

    def _metrics(self, slots: GroupSlots, params: Tree, ctx: Context) -> dict[str, jax.Array]:
        reports = self._each("_contained_metrics", slots, params, ctx)
        metrics = dict(reports[0]) if reports else {"step": ctx.iteration}
        for index, report in zip(self._members(), reports):
            metrics |= {f"{index}/{name}": value for name, value in report.items()}
        return metrics

    def _average(self, slots: GroupSlots, params: Tree, ctx: Context) -> Tree:
        return ctx._layout.merge(*self._each("_contained_average", slots, params, ctx))

    def _before_set_params(self, slots: GroupSlots, params: Tree, ctx: Context) -> GroupSlots:
        return GroupSlots(tuple(self._each("_before_set_params", slots, params, ctx)))


def _all_real(_: Any, *flags: Any) -> Any:
    return functools.reduce(operator.and_, (flag for flag in flags if flag is not None), True)


def _run_alone(opt: Composable, slots: Tree, grad: Tree, params: Tree, ctx: Context) -> Outcome:
    """The outcome of one member, in a form that both branches of a gate can return."""
    if not opt._is_gated():
        return opt._step(slots, grad, params, ctx, lambda outcome: outcome)

    def fill(outcome: Outcome) -> Outcome:
        moved = outcome.step is not None
        step = outcome.step if moved else jax.tree.map(jnp.zeros_like, params)
        real = ctx.map_whole(
            lambda _, flag: jnp.asarray(moved if flag is None else flag), params, outcome.real
        )
        step = ctx.map_whole(lambda _, s: s, params, promote(step, ctx))
        return Outcome(step, outcome.slots, real, jnp.asarray(outcome.spoiled))

    return opt._step(slots, grad, params, ctx, fill)
