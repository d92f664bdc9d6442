"""Lets an optimizer with its own `init` and `update` be contained like any other."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from learned_opt_base.nesting.context import Context
from learned_opt_base.nesting.protocol import Composable, Outcome, R, promote
from learned_opt_base.nesting.rule import StepRule
from learned_opt_base.nesting.treatment import Treatment
from learned_opt_base.objects.component import unbound
from learned_opt_base.objects.pytree import Tree
from learned_opt_base.optimizer import Contained, Optimizer
from learned_opt_base.state import AdapterSlots, OptState


def call_with_known(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Leaves out the keywords that `method` does not take."""
    parameters = inspect.signature(method).parameters
    if not any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        kwargs = {name: value for name, value in kwargs.items() if name in parameters}
    return method(*args, **kwargs)


class Adapter(StepRule):
    """Takes the step as the difference of the parameters before and after `opt.update`."""

    opt: Contained

    def init_slots(self, params: Tree, ctx: Context) -> AdapterSlots:
        # Both names for the model's state are in use.
        takes_state = "state" in inspect.signature(self.opt.init).parameters
        kwargs = {"state" if takes_state else "model_state": ctx.model_state, **ctx.kwargs}
        state = call_with_known(
            self.opt.init, params, num_steps=ctx.num_steps, key=ctx.key, **kwargs
        )
        return self._without_params(state)

    def compute_step(
        self, slots: AdapterSlots, grad: Tree, params: Tree, ctx: Context
    ) -> tuple[Tree, AdapterSlots]:
        state = self.opt.set_params(slots.state, params)
        state = call_with_known(
            self.opt.update, state, grad, model_state=ctx.model_state, key=ctx.key, **ctx.kwargs
        )
        if getattr(slots.state, "state", ...) is None and getattr(state, "state", None) is not None:
            state = state.replace(state=None)  # A model state that came only after `init`.
        step = ctx.map_whole(lambda old, new: old - new, params, self.opt.get_params(state))
        return step, self._without_params(state)

    def annotate(self, treatments: Tree, params: Tree, ctx: Context) -> Tree:
        return ctx.map_whole(lambda _: Treatment(type(self.opt).__name__), treatments)

    def _metrics(self, slots: AdapterSlots, params: Tree, ctx: Context) -> dict[str, jax.Array]:
        return {"step": ctx.iteration} | self.opt.metrics(self.opt.set_params(slots.state, params))

    def _average(self, slots: AdapterSlots, params: Tree, ctx: Context) -> Tree:
        params = promote(params, ctx)
        average = self.opt.eval_params(self.opt.set_params(slots.state, params))
        return ctx.map_whole(lambda a, p: None if a is p else a, average, params)

    def _without_params(self, state: Any) -> AdapterSlots:
        requirement = (
            f"To be contained, {type(self.opt).__name__} needs a set_params that replaces the "
            "parameters, with None too, and nothing else"
        )
        try:
            state = self.opt.set_params(state, None)
        except (AttributeError, TypeError) as error:
            raise TypeError(f"{requirement}. It raised {error!r}") from error
        if jax.tree.leaves(self.opt.get_params(state)):
            raise TypeError(f"{requirement}. After it, get_params still gave the old ones")
        return AdapterSlots(state)


class _SubclassAdapter(Adapter):
    """For a rule, wrapper or group that overrides `update`, whose state can still be read."""

    opt: Composable

    def annotate(self, treatments: Tree, params: Tree, ctx: Context) -> Tree:
        return self.opt._plan(params, ctx)

    def _is_gated(self) -> bool:
        return self.opt._is_gated()

    def _inside(self, slots: AdapterSlots, ctx: Context) -> tuple[Tree, Context]:
        state = slots.state
        return state.slots, ctx.replace(iteration=state.iteration, num_steps=state.num_steps)

    def _rates(self, slots: AdapterSlots, params: Tree, ctx: Context) -> Tree:
        if not isinstance(slots.state, OptState):
            return super()._rates(slots, params, ctx)
        inner, ctx = self._inside(slots, ctx)
        rates = self.opt._rates(inner, params, ctx)
        return ctx.map_whole(lambda rate: rate._replace(value=None, relative=1.0), rates)

    def _step(
        self, slots: Tree, grad: Tree, params: Tree, ctx: Context, then: Callable[[Outcome], R]
    ) -> R:
        outcome = super()._step(slots, grad, params, ctx, lambda outcome: outcome)
        if not self._is_gated() or not isinstance(slots.state, OptState):
            return then(outcome)
        before, after = (self._rates(s, params, ctx) for s in (slots, outcome.slots))
        real = ctx.map_whole(lambda old, new: new.iteration > old.iteration, before, after)
        kept, given = map(jax.tree.leaves, (outcome.slots.state.state, ctx.model_state))
        spoiled = jnp.any(jnp.asarray([jnp.any(a != b) for a, b in zip(kept, given)]))
        return then(outcome._replace(real=real, spoiled=spoiled))

    def _before_set_params(self, slots: AdapterSlots, params: Tree, ctx: Context) -> AdapterSlots:
        if not isinstance(slots.state, OptState):
            return slots
        inner, ctx = self._inside(slots, ctx)
        return AdapterSlots(
            slots.state.replace(slots=self.opt._before_set_params(inner, params, ctx))
        )


def composable(opt: Optimizer) -> Composable:
    """`opt` itself, unless it has an `init` or `update` that nesting would bypass."""
    if not isinstance(opt, Composable):
        return unbound(Adapter, opt)
    if any(opt._overrides(Composable, method) for method in ("init", "update")):
        return unbound(_SubclassAdapter, opt)
    return opt
