"""The base of rules, wrappers and groups: optimizers that nest by handing each other steps.

Only the outermost one runs `init` and `update`. Those inside it are driven through the underscored
methods below.
"""

import abc
import inspect
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import chex
import jax

from learned_opt_base.nesting import tree_checks
from learned_opt_base.nesting.context import Context
from learned_opt_base.nesting.outermost import advance, context_of, plan, start
from learned_opt_base.objects.component import Component
from learned_opt_base.objects.pytree import Tree
from learned_opt_base.optimizer import Optimizer
from learned_opt_base.precision.storage import SlotStorage, cast, compute_dtype
from learned_opt_base.schedule import AnyRate
from learned_opt_base.state import OptState
from learned_opt_base.trees import sharding
from learned_opt_base.trees.paths import unbox

R = TypeVar("R")


class Outcome(NamedTuple):
    """What one call did.

    Attributes:
        step: What to subtract from the parameters, or None if nothing moves.
        slots: The new slots.
        real: Where only some leaves move, a flag for each. The step of the others is zero.
        spoiled: Whether the model state that came with the gradient is to be dropped.
    """

    step: Tree
    slots: Tree
    real: Tree = None
    spoiled: Any = False


_HOOKS = {
    "UpdateRule": ("direction",),
    "StepRule": ("compute_step",),
    "Wrapper": ("transform_grad", "prepare_grad", "transform_step", "averaged_params"),
    "Gate": ("admit",),
}


class Composable(Optimizer, Component):
    """An optimizer whose state is an `OptState`. Subclass `UpdateRule`, `Wrapper` or `Group`."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        bases = {base.__name__ for base in cls.__mro__}
        for base, hooks in _HOOKS.items():
            for hook in hooks:
                if base not in bases and inspect.isfunction(vars(cls).get(hook)):
                    warnings.warn(
                        f"The library never calls {cls.__name__}.{hook}: that is a hook of "
                        f"{base}, and {cls.__name__} is no {base}",
                        stacklevel=2,
                    )

    def annotate(self, treatments: Tree, params: Tree, ctx: Context) -> Tree:
        """Hook: adds to the `Treatment` of each leaf, and raises if the tree does not suit.

        It runs at `init` and may read only the shapes and dtypes of `params`.
        """
        return treatments

    def check_keywords(self, kwargs: Mapping[str, Any]) -> None:
        """Hook: raises for a bad extra keyword of `update`, before anything is traced."""

    @abc.abstractmethod
    def learning_rates(self) -> list[AnyRate | None]:
        """The rates and scales that set the length of the steps, with None for an unknown one."""

    @abc.abstractmethod
    def _plan(self, params: Tree, ctx: Context) -> Tree:
        """The `Treatment` of each leaf, or None if it is frozen."""

    @abc.abstractmethod
    def _start(self, params: Tree, ctx: Context) -> Tree:
        """The first slots."""

    @abc.abstractmethod
    def _step(
        self, slots: Tree, grad: Tree, params: Tree, ctx: Context, then: Callable[[Outcome], R]
    ) -> R:
        """Hands the outcome of one call to `then`, and returns what that returns.

        So a `Gate` can have the step applied inside its `lax.cond`. A step that left the branch
        would be a temporary as large as the model.
        """

    @abc.abstractmethod
    def _rates(self, slots: Tree, params: Tree, ctx: Context) -> Tree:
        """The `Rate` of each leaf's next step."""

    @abc.abstractmethod
    def _metrics(self, slots: Tree, params: Tree, ctx: Context) -> dict[str, jax.Array]: ...

    def _average(self, slots: Tree, params: Tree, ctx: Context) -> Tree:
        """The averaged parameters, with None where no average is kept."""
        return None

    def _contained_metrics(self, slots: Tree, params: Tree, ctx: Context) -> dict[str, jax.Array]:
        """What the optimizer around this one is told, also if a subclass overrides `metrics`."""
        if not self._overrides(Composable, "metrics"):
            return self._metrics(slots, params, ctx)
        return dict(self.metrics(_own_state(slots, params, ctx)))

    def _contained_average(self, slots: Tree, params: Tree, ctx: Context) -> Tree:
        """The same for `eval_params`."""
        if not self._overrides(Composable, "eval_params"):
            return self._average(slots, params, ctx)
        return self.eval_params(_own_state(slots, params, ctx))

    def _before_set_params(self, slots: Tree, params: Tree, ctx: Context) -> Tree:
        return slots

    def _is_gated(self) -> bool:
        """Whether some calls may take no step."""
        return False

    def _overrides(self, base: type, hook: str) -> bool:
        return getattr(type(self), hook) is not getattr(base, hook)

    def _open(self, slots: Tree, ctx: Context) -> tuple[SlotStorage, Context]:
        storage = SlotStorage(slots, ctx.iteration, type(self).__name__)
        return storage, ctx.replace(_storage=storage)

    def init(
        self,
        params: Tree,
        model_state: Tree = None,
        num_steps: int | jax.Array | None = None,
        key: chex.PRNGKey | None = None,
        *,
        state: Tree = None,
        **kwargs: Any,
    ) -> OptState:
        """The first state. It holds copies, so donating it leaves the caller's arrays alone."""
        if state is not None and model_state is not None:
            raise TypeError("init got both model_state and state, which are the same argument")
        model_state = tree_checks.adopt(
            state if model_state is None else model_state, "model state"
        )
        params = tree_checks.adopt(params, "parameter")
        return start(self, params, model_state, num_steps, key, kwargs)

    def update(
        self,
        opt_state: OptState,
        grad: Tree,
        model_state: Tree = None,
        key: chex.PRNGKey | None = None,
        **kwargs: Any,
    ) -> OptState:
        """The state after one gradient. Without `model_state`, the stored one is kept."""
        if model_state is None:
            model_state = kwargs.pop("state", None)
        moved, state = advance(self, opt_state, grad, model_state, key, kwargs, as_updates=False)
        old, treedef = jax.tree.flatten(opt_state.params)
        params = [p if new is None else new for p, new in zip(old, moved)]
        return state.replace(params=jax.tree.unflatten(treedef, params))

    def set_params(self, state: OptState, params: Tree) -> OptState:
        """A state whose next update starts from `params`, in the dtypes of the old ones."""
        # Whoever stores the parameters elsewhere takes them out and puts them back.
        if params is None or state.params is None:
            return state.replace(params=params)
        ctx = context_of(state)
        slots = self._before_set_params(unbox(state.slots), plan(self, ctx)[1], ctx)
        params = tree_checks.replacement(state.params, params, "new parameter", state.iteration)
        state = state.replace(
            params=sharding.place(params, ctx._layout),
            slots=jax.tree.unflatten(jax.tree.structure(state.slots), jax.tree.leaves(slots)),
        )
        return sharding.replicate_unplaced(state, ctx._layout)

    def eval_params(self, state: OptState) -> Tree:
        """The parameters to evaluate: their average, in float32, where one is kept."""
        if state.params is None and state.slots is not None:
            raise _no_params("eval_params")
        ctx = context_of(state)
        layout = ctx._layout
        average = self._average(unbox(state.slots), plan(self, ctx)[1], ctx)
        return layout.rebox(layout.flatten(layout.merge(average, layout.whole)))

    def metrics(self, state: OptState) -> dict[str, jax.Array]:
        """`step`, the `learning_rate` of the next step, and what the wrappers report."""
        ctx = context_of(state)
        try:
            metrics = self._metrics(unbox(state.slots), plan(self, ctx)[1], ctx)
        except ValueError as error:  # Only a hook that maps over the leaves needs them.
            if state.params is None:
                raise _no_params("metrics") from error
            raise
        # Copies, so that a log outlives the donation of the state. `|` keeps the order.
        return metrics | tree_checks.without_shared_buffers(metrics, state)


def _own_state(slots: Tree, params: Tree, ctx: Context) -> OptState:
    """The state that a contained optimizer would have by itself."""
    return OptState(params, ctx.model_state, ctx.iteration, ctx.num_steps, slots)


def _no_params(method: str) -> ValueError:
    return ValueError(f"This state holds no parameters: call {method}(set_params(state, params))")


def promote(tree: Tree, ctx: Context) -> Tree:
    """A tree shaped like the parameters, in the dtype of their arithmetic."""
    layout = ctx._layout
    return layout.map(
        lambda leaf, param: cast(leaf, compute_dtype(param.dtype)),
        tree,
        layout.whole,
    )
