"""Wrappers that let the contained optimizer run on some calls only."""

import abc
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from learned_opt_base.nesting.context import Context
from learned_opt_base.nesting.protocol import Composable, Outcome, R, promote
from learned_opt_base.nesting.tree_checks import with_slots
from learned_opt_base.nesting.wrapper import Wrapper
from learned_opt_base.numerics import branch
from learned_opt_base.objects.component import unbound
from learned_opt_base.objects.pytree import Tree
from learned_opt_base.state import GateSlots


class Admission(NamedTuple):
    """A gate's decision on one call.

    Attributes:
        open: A scalar bool: whether the contained optimizer runs.
        grad: The gradient that it then sees.
        kwargs: Extra keywords to replace for it.
    """

    open: Any
    grad: Tree
    kwargs: Mapping[str, Any] = {}


class Gate(Wrapper):
    """A wrapper that decides on each call whether `opt` runs.

    When it does not, nothing moves, and no `transform_step` further out runs. `opt` counts only
    the steps that it takes.

    Attributes:
        guards_model_state: Whether a call that is turned away also loses its `model_state`.
    """

    guards_model_state: ClassVar[bool] = False

    @abc.abstractmethod
    def admit(self, slots: Tree, grad: Tree, params: Tree, ctx: Context) -> tuple[Admission, Tree]:
        """Hook: the decision and the new slots."""

    @property
    def _inner(self) -> Composable:
        return unbound(_Valve, self.opt, self.guards_model_state)

    def _enter(self, own: Tree, grad: Tree, params: Tree, ctx: Context) -> tuple[Admission, Tree]:
        grad, own = super()._enter(own, grad, params, ctx)
        promoted = promote(grad, ctx)
        result = self.admit(own, promoted, promote(params, ctx), ctx)
        admission, own = with_slots(result, self, "admit")
        # A float32 copy of a half-precision gradient would be built in full to enter the branch.
        return admission._replace(grad=grad) if admission.grad is promoted else admission, own


class _Valve(Wrapper):
    """Carries out an `Admission`, which it takes in place of a gradient, and counts the steps."""

    guards_model_state: bool

    def init_slots(self, params: Tree, ctx: Context) -> jax.Array:
        return jnp.zeros((), jnp.int32)

    def _split(self, slots: GateSlots, params: Tree, ctx: Context) -> tuple[Tree, Tree, Context]:
        return slots.steps, slots.inner, ctx.replace(iteration=slots.steps)

    def _join(self, own: Tree, inner: Tree) -> GateSlots:
        return GateSlots(own, inner)

    def _is_gated(self) -> bool:
        return True

    def _step(
        self, slots: GateSlots, grad: Any, params: Tree, ctx: Context, then: Callable[[Outcome], R]
    ) -> R:
        admission: Admission = grad
        ctx = ctx.replace(iteration=slots.steps, kwargs={**ctx.kwargs, **admission.kwargs})

        def count(outcome: Outcome) -> R:
            return then(outcome._replace(slots=GateSlots(slots.steps + 1, outcome.slots)))

        return branch(
            admission.open,
            lambda: self._inner._step(slots.inner, admission.grad, params, ctx, count),
            lambda: then(Outcome(None, slots, spoiled=self.guards_model_state)),
        )
