"""Optimizers that contain one other, and change what goes into it or comes out."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from learned_opt_base.nesting import tree_checks
from learned_opt_base.nesting.adapter import composable
from learned_opt_base.nesting.context import Context
from learned_opt_base.nesting.protocol import Composable, Outcome, R, promote
from learned_opt_base.objects.pytree import Tree
from learned_opt_base.optimizer import Contained
from learned_opt_base.schedule import AnyRate
from learned_opt_base.state import WrapperSlots
from learned_opt_base.trees.paths import KeyPath, quote_path


class Wrapper(Composable):
    """An optimizer around `opt`. Every hook is optional, and most wrappers need one.

    Hooks see gradients, parameters, steps and slots in float32 (float64 stays float64), with None
    for the leaves that do not train.
    """

    opt: Contained

    def init_slots(self, params: Tree, ctx: Context) -> Tree:
        """Hook: what the wrapper remembers. Without it, the state is that of `opt` alone."""
        return None

    def transform_grad(self, grad: Tree, params: Tree, ctx: Context) -> Tree:
        """Hook: the gradient that `opt` sees."""
        return grad

    def prepare_grad(
        self, slots: Tree, grad: Tree, params: Tree, ctx: Context
    ) -> tuple[Tree, Tree]:
        """Hook: the gradient that `opt` sees, and the slots. It runs after `transform_grad`."""
        return grad, slots

    def transform_step(
        self, step: Tree, slots: Tree, params: Tree, ctx: Context
    ) -> tuple[Tree, Tree]:
        """Hook: the step to subtract in place of the one that `opt` took, and the slots.

        It runs only when `opt` takes a real step, and `ctx.iteration` counts those.
        """
        return step, slots

    def transform_rates(self, rates: Tree, params: Tree, ctx: Context) -> Tree:
        """Hook: the `Rate` of each leaf as wrappers further out see it, if the step is rescaled."""
        return rates

    def frozen_leaves(self, params: Tree, ctx: Context) -> Tree:
        """Hook: True for each leaf that must not train. It reads shapes and dtypes only."""
        return None

    def inner_context(self, params: Tree, ctx: Context) -> Context:
        """Hook: the context that `opt` sees. It reads shapes and dtypes only."""
        return ctx

    def report_metrics(self, slots: Tree, ctx: Context) -> dict[str, jax.Array]:
        """Hook: scalars to add to `metrics`."""
        return {}

    def averaged_params(self, slots: Tree, params: Tree, ctx: Context) -> Tree:
        """Hook: what `eval_params` returns. None leaves that to `opt`."""
        return None

    def before_set_params(self, slots: Tree, params: Tree, ctx: Context) -> Tree:
        """Hook: the slots to keep when `set_params` is about to replace `params`."""
        return slots

    def learning_rates(self) -> list[AnyRate | None]:
        return self._inner.learning_rates()

    @property
    def _inner(self) -> Composable:
        return composable(self.opt)

    def _inside(self, params: Tree, ctx: Context) -> Context:
        return self.inner_context(params, ctx).replace(_depth=ctx._depth + 1)

    def _split(self, slots: Tree, params: Tree, ctx: Context) -> tuple[Tree, Tree, Context]:
        """The wrapper's own slots, those of `opt`, and the context of `opt`."""
        inner_ctx = self._inside(params, ctx)
        if not self._overrides(Wrapper, "init_slots"):
            return None, slots, inner_ctx
        return slots.own, slots.inner, inner_ctx

    def _join(self, own: Tree, inner: Tree) -> Tree:
        return WrapperSlots(own, inner) if self._overrides(Wrapper, "init_slots") else inner

    def _is_gated(self) -> bool:
        return self._inner._is_gated()

    def _plan(self, params: Tree, ctx: Context) -> Tree:
        frozen = self.frozen_leaves(params, ctx)
        params = ctx.map_whole(lambda p, is_frozen: None if is_frozen else p, params, frozen)
        treatments = self._inner._plan(params, self._inside(params, ctx))
        if self._overrides(Wrapper, "prepare_grad"):
            self.refuse_examples(treatments, ctx)
        params = ctx.map_whole(lambda _, p: p, treatments, params)
        return self.annotate(treatments, params, ctx)

    def refuse_examples(self, treatments: Tree, ctx: Context) -> None:
        """For `annotate`: raises if `opt` takes a gradient for each example."""

        def check(treatment: Any, path: str) -> None:
            if treatment.per_example:
                raise ValueError(
                    f"{type(self).__name__} takes one gradient for {quote_path(path)}, but what it "
                    "contains takes one for each example. Put PerExampleClip outside it"
                )

        ctx.map_whole(check, treatments, ctx.paths)

    def _start(self, params: Tree, ctx: Context) -> Tree:
        inner = self._inner._start(params, self._inside(params, ctx))
        slots = self._join(self.init_slots(promote(params, ctx), ctx), inner)
        if self._overrides(Wrapper, "transform_rates"):
            self._rates(slots, params, ctx)  # A schedule that does not fit the run raises now.
        return slots

    def _step(
        self, slots: Tree, grad: Tree, params: Tree, ctx: Context, then: Callable[[Outcome], R]
    ) -> R:
        own, inner, inner_ctx = self._split(slots, params, ctx)
        storage, ctx = self._open(own, ctx)
        grad, own = self._enter(storage.load(), grad, params, ctx)
        ctx = ctx.replace(_get_rates=lambda: self._inner._rates(inner, params, inner_ctx))

        def leave(outcome: Outcome) -> R:
            new = own
            if outcome.step is not None and self._overrides(Wrapper, "transform_step"):
                outcome, new = self._transform(outcome, own, params, ctx)
            return then(outcome._replace(slots=self._join(storage.store(new), outcome.slots)))

        return self._inner._step(inner, grad, params, inner_ctx, leave)

    def _enter(self, own: Tree, grad: Tree, params: Tree, ctx: Context) -> tuple[Tree, Tree]:
        what = f"gradient from {type(self).__name__}"
        if self._overrides(Wrapper, "transform_grad"):
            before = promote(grad, ctx)
            grad = self._transform_each_example(before, promote(params, ctx), ctx)
            tree_checks.check_like(ctx._layout, grad, before, what)
        if self._overrides(Wrapper, "prepare_grad"):
            result = self.prepare_grad(own, promote(grad, ctx), promote(params, ctx), ctx)
            grad, own = tree_checks.with_slots(result, self, "prepare_grad")
            tree_checks.check_like(ctx._layout, grad, params, what)
        return grad, own

    def _transform_each_example(self, grad: Tree, params: Tree, ctx: Context) -> Tree:
        axes = ctx.map_whole(lambda g, p: 0 if g.ndim > p.ndim else None, grad, params)
        if not jax.tree.leaves(axes):
            return self.transform_grad(grad, params, ctx)
        return jax.vmap(lambda g: self.transform_grad(g, params, ctx), (axes,), axes)(grad)

    def _transform(
        self, outcome: Outcome, own: Tree, params: Tree, ctx: Context
    ) -> tuple[Outcome, Tree]:
        layout = ctx._layout
        if self._is_gated() and (rates := list(filter(None, layout.flatten(ctx.rates)))):
            ctx = ctx.replace(iteration=rates[0].iteration, num_steps=rates[0].num_steps)
        result = self.transform_step(promote(outcome.step, ctx), own, promote(params, ctx), ctx)
        step, new = tree_checks.with_slots(result, self, "transform_step")
        tree_checks.check_like(layout, step, params, f"step from {type(self).__name__}")
        if outcome.real is None:
            return outcome._replace(step=step), new

        # Some leaves took no step: neither they nor their slots may change.
        flags = layout.flatten(outcome.real)
        any_real = jnp.any(jnp.asarray(jax.tree.leaves(flags)))

        def if_real(keys: KeyPath, changed: jax.Array, kept: jax.Array) -> jax.Array:
            index = layout.owner(keys)
            flag = any_real if index is None or flags[index] is None else flags[index]
            return jnp.where(flag, changed, kept)

        step = layout.map(lambda s, real: jnp.where(real, s, 0), step, outcome.real)
        return outcome._replace(step=step), jax.tree.map_with_path(if_real, new, own)

    def _rates(self, slots: Tree, params: Tree, ctx: Context) -> Tree:
        _, inner, inner_ctx = self._split(slots, params, ctx)
        return self.transform_rates(self._inner._rates(inner, params, inner_ctx), params, ctx)

    def _metrics(self, slots: Tree, params: Tree, ctx: Context) -> dict[str, jax.Array]:
        own, inner, inner_ctx = self._split(slots, params, ctx)
        metrics = self._inner._contained_metrics(inner, params, inner_ctx)
        if self._overrides(Wrapper, "report_metrics"):
            metrics |= self.report_metrics(self._open(own, ctx)[0].load(), ctx)
        return metrics

    def _average(self, slots: Tree, params: Tree, ctx: Context) -> Tree:
        own, inner, inner_ctx = self._split(slots, params, ctx)
        if self._overrides(Wrapper, "averaged_params"):
            own = self._open(own, ctx)[0].load()
            if (average := self.averaged_params(own, promote(params, ctx), ctx)) is not None:
                return average
        return self._inner._contained_average(inner, params, inner_ctx)

    def _before_set_params(self, slots: Tree, params: Tree, ctx: Context) -> Tree:
        own, inner, inner_ctx = self._split(slots, params, ctx)
        if self._overrides(Wrapper, "before_set_params"):
            storage, ctx = self._open(own, ctx)
            own = storage.store(self.before_set_params(storage.load(), promote(params, ctx), ctx))
        return self._join(own, self._inner._before_set_params(inner, params, inner_ctx))
