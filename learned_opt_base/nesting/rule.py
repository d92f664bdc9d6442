"""Optimizers that contain no other: they turn a gradient into a step."""

import abc
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

from learned_opt_base import schedule
from learned_opt_base.nesting import tree_checks
from learned_opt_base.nesting.context import Context
from learned_opt_base.nesting.protocol import Composable, Outcome, R, promote
from learned_opt_base.nesting.treatment import Treatment
from learned_opt_base.numerics import scale
from learned_opt_base.objects.pytree import Tree
from learned_opt_base.precision.storage import cast
from learned_opt_base.schedule import AnyRate, LearningRate, Rate


class StepRule(Composable):
    """A rule that computes its whole step, at a rate that the wrappers around it cannot see."""

    def init_slots(self, params: Tree, ctx: Context) -> Tree:
        """Hook: what the rule remembers. Each slot keeps the dtype that it has here."""
        return None

    @abc.abstractmethod
    def compute_step(
        self, slots: Tree, grad: Tree, params: Tree, ctx: Context
    ) -> tuple[Tree, Tree]:
        """Hook: what to subtract from the parameters, and the new slots."""

    def report_metrics(self, slots: Tree, ctx: Context) -> dict[str, jax.Array]:
        """Hook: scalars to add to `metrics`."""
        return {}

    def learning_rates(self) -> list[AnyRate | None]:
        return [None]

    def _rate(self, ctx: Context) -> Rate:
        return Rate(None, 1.0, ctx.iteration, ctx.num_steps)

    def _plan(self, params: Tree, ctx: Context) -> Tree:
        treatment = Treatment(type(self).__name__)
        return self.annotate(ctx.map_whole(lambda _: treatment, params), params, ctx)

    def _start(self, params: Tree, ctx: Context) -> Tree:
        return self.init_slots(promote(params, ctx), ctx)

    def _step(
        self, slots: Tree, grad: Tree, params: Tree, ctx: Context, then: Callable[[Outcome], R]
    ) -> R:
        storage, ctx = self._open(slots, ctx)
        result = self.compute_step(storage.load(), promote(grad, ctx), promote(params, ctx), ctx)
        step, slots = tree_checks.with_slots(result, self, "compute_step")
        tree_checks.check_like(ctx._layout, step, params, f"step of {type(self).__name__}")
        return then(Outcome(step, storage.store(slots)))

    def _rates(self, slots: Tree, params: Tree, ctx: Context) -> Tree:
        rate = self._rate(ctx)
        return ctx.map_whole(lambda _: rate, params)

    def _metrics(self, slots: Tree, params: Tree, ctx: Context) -> dict[str, jax.Array]:
        metrics = {"step": ctx.iteration}
        if (rate := self._rate(ctx).value) is not None:
            metrics["learning_rate"] = jnp.asarray(rate, float)
        if self._overrides(StepRule, "report_metrics"):
            metrics |= self.report_metrics(self._open(slots, ctx)[0].load(), ctx)
        return metrics


class UpdateRule(StepRule):
    """A rule that says which way to move: `params -= learning_rate * direction`.

    Declare the hyperparameters as annotated class attributes, and write `direction` and, if the
    rule remembers anything, `init_slots`. The base does the rest: the rate and its schedule,
    dtypes and rounding, checks, the name and the pytree. A subclass that declares no
    `learning_rate` gets one, with the default 1e-3.
    """

    if TYPE_CHECKING:
        learning_rate: LearningRate = 1e-3

    def __init_subclass__(cls, **kwargs: Any) -> None:
        # Not an inherited field, which would forbid a subclass any argument without a default.
        hints = dict(inspect.get_annotations(cls))
        if "learning_rate" not in {*hints, *cls.__dataclass_fields__}:
            required = {name: hint for name, hint in hints.items() if not hasattr(cls, name)}
            cls.__annotations__ = required | {"learning_rate": LearningRate} | hints
            cls.learning_rate = getattr(cls, "learning_rate", 1e-3)
        super().__init_subclass__(**kwargs)
        cls._checks["learning_rate"] = schedule.LEARNING_RATE

    @abc.abstractmethod
    def direction(self, slots: Tree, grad: Tree, params: Tree, ctx: Context) -> tuple[Tree, Tree]:
        """Hook: the direction, shaped like `grad`, and the new slots.

        All three trees come in float32, or in float64 for float64 parameters.
        """

    def compute_step(
        self, slots: Tree, grad: Tree, params: Tree, ctx: Context
    ) -> tuple[Tree, Tree]:
        result = self.direction(slots, grad, params, ctx)
        direction, slots = tree_checks.with_slots(result, self, "direction")
        tree_checks.check_like(
            ctx._layout, direction, params, f"direction of {type(self).__name__}"
        )
        direction = ctx.map_whole(lambda p, d: cast(d, p.dtype), params, direction)
        return scale(direction, self._rate(ctx).value), slots

    def learning_rates(self) -> list[AnyRate | None]:
        return [self.learning_rate]

    def _rate(self, ctx: Context) -> Rate:
        return schedule.read_rate(self.learning_rate, ctx.iteration, ctx.num_steps)

    def _start(self, params: Tree, ctx: Context) -> Tree:
        schedule.check_total(self.learning_rate, ctx.num_steps)
        return super()._start(params, ctx)
