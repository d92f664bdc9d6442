from collections.abc import Sequence
from typing import Annotated, Any

import jax
import jax.numpy as jnp

from learned_opt_base import Context, Rate, Tree, Wrapper
from learned_opt_base.arguments import NON_NEGATIVE, Scalar, either, sequence
from learned_opt_base.extend import (
    LEARNING_RATE,
    AnyRate,
    AnySelector,
    builtin,
    quote_path,
    read_rate,
    selector_pairs,
)
from optimizers.wrappers.schedule_free import warn_if_schedule_free_inside

_Scales = Annotated[
    Sequence[tuple[AnySelector, AnyRate | Sequence[Scalar]]],
    selector_pairs(either(LEARNING_RATE, sequence(NON_NEGATIVE))),
]


@builtin
class ScaleRate(Wrapper):
    """Multiplies the whole step of `opt`, leaf by leaf: layer-wise rates (Howard and Ruder 2018).

    Args:
        opt: The optimizer.
        scales: `(selector, scale)` pairs. The first match wins, and other leaves get 1. A scale is
            a number, a schedule over the real steps of `opt`, or inside `Stacked` a list with a
            number for each layer.
    """

    scales: _Scales

    def validate(self) -> None:
        warn_if_schedule_free_inside(self)

    def annotate(self, treatments: Tree, params: Tree, ctx: Context) -> Tree:
        def add(treatment: Any, scale: Any, p: Any, layer_axes: int, path: str) -> Any:
            if isinstance(scale, tuple) and (not layer_axes or len(scale) != p.shape[0]):
                has = f"has {p.shape[0]} layers" if layer_axes else "is not inside Stacked"
                raise ValueError(
                    f"ScaleRate gives {len(scale)} numbers, one for each layer, to "
                    f"{quote_path(path)}, which {has}"
                )
            more = () if scale is None else (scale,)
            return treatment.replace(rate_scales=(*treatment.rate_scales, *more))

        scales = ctx.choose(self.scales, params)
        return ctx.map_whole(add, treatments, scales, params, ctx.layer_axes, ctx.paths)

    def transform_step(
        self, step: Tree, slots: None, params: Tree, ctx: Context
    ) -> tuple[Tree, None]:
        factors = self._factors(ctx.rates, params, ctx)
        return ctx.map_whole(lambda s, f: s if f is None else s * f.value, step, factors), slots

    def transform_rates(self, rates: Tree, params: Tree, ctx: Context) -> Tree:
        def product(a: Any, b: Any) -> Any:
            return None if a is None or b is None else a * b

        def scale(rate: Rate, factor: Rate | None) -> Rate:
            if factor is None:
                return rate
            return rate._replace(
                value=product(rate.value, factor.value),
                relative=product(rate.relative, factor.relative),
            )

        return ctx.map_whole(scale, rates, self._factors(rates, params, ctx))

    def learning_rates(self) -> list[AnyRate | None]:
        return [*super().learning_rates(), *(s for _, s in self.scales if callable(s))]

    def _factors(self, rates: Tree, params: Tree, ctx: Context) -> Tree:
        """Each leaf's scale, read on the clock of its own optimizer, or None."""
        read: dict[tuple[int, int], Rate] = {}

        def factor(scale: Any, rate: Rate, p: jax.Array) -> Rate:
            if isinstance(scale, tuple):
                scale = jnp.asarray(scale).reshape(-1, *[1] * (p.ndim - 1))
                return read_rate(scale, rate.iteration, rate.num_steps)
            key = id(scale), id(rate.iteration)
            if key not in read:
                read[key] = read_rate(scale, rate.iteration, rate.num_steps)
            return read[key]

        return ctx.map_whole(factor, ctx.choose(self.scales, params), rates, params)
