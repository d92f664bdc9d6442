import functools
import math
import re
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from learned_opt_base import (
    Context,
    Group,
    LearningRate,
    MomentDtype,
    Optimizer,
    Schedule,
    Selector,
    Tree,
    UpdateRule,
    Weights,
    zero_moments,
)
from learned_opt_base.arguments import Decay, Flag, Positive, PositiveCount
from learned_opt_base.extend import Contained, OutAxes, builtin, misfit, quote_path, unbound
from learned_opt_base.numerics import divide, norm
from optimizers.adam import Adam
from optimizers.sgdm import apply_momentum

_WEIGHTS = unbound(Weights)
_OUTER_LAYER = re.compile(
    r"embed|(^|/)(head|lm_head|logits|classifier|wte|wpe)(/|$)", re.IGNORECASE
)
_ATTENTION_INPUT = re.compile(r"(^|/)(query|key|value)/kernel$")
_FALLBACK_PEAK = 1e-3


def hidden_weights(path: str, leaf: Any) -> bool:
    """Selects `Weights()` less the embeddings and the output heads."""
    return _WEIGHTS(path, leaf) and not _OUTER_LAYER.search(path)


@functools.partial(jax.jit, static_argnums=1)
def newton_schulz(x: jax.Array, steps: int) -> jax.Array:
    """Keeps the singular vectors of a matrix, and brings its singular values near 1."""
    # An oblong matrix is cheaper to iterate on through its Gram matrix, which stays accurate for
    # three steps at a time. The loop lets all leaves share one workspace.
    most = 3 if max(x.shape) > 1.5 * min(x.shape) else 1
    rounds = [min(most, steps - done) for done in range(0, steps, most)]
    kinds = sorted(set(rounds))
    branches = [functools.partial(_iterate, steps=kind) for kind in kinds]
    x, _ = jax.lax.scan(
        lambda x, kind: (jax.lax.switch(kind, branches, x), None),
        divide(x, norm(x) + 1e-7),
        np.array([kinds.index(kind) for kind in rounds], np.int32),
    )
    return x


def _iterate(x: jax.Array, steps: int) -> jax.Array:
    is_tall = x.shape[0] > x.shape[1]
    gram, factors = x.T @ x if is_tall else x @ x.T, []
    for _ in range(steps):
        factor = 3.4445 * jnp.eye(len(gram), dtype=x.dtype) - 4.7750 * gram + 2.0315 * (gram @ gram)
        factors.append(factor)
        gram = factor @ gram @ factor
    product = functools.reduce(jnp.matmul, factors)
    return x @ product if is_tall else product @ x


class MuonSlots(struct.PyTreeNode):
    """The decayed sum of the gradients."""

    momentum: Tree


class _Orthogonalize(UpdateRule):
    """What `Muon` does to the leaves that it takes."""

    learning_rate: LearningRate
    muon: "Muon"

    def annotate(self, treatments: Tree, params: Tree, ctx: Context) -> Tree:
        self._output_axes(params, ctx)
        return ctx.map_whole(lambda t: t.replace(optimizer=type(self.muon).__name__), treatments)

    def init_slots(self, params: Tree, ctx: Context) -> MuonSlots:
        return MuonSlots(zero_moments(params, self.muon.moment_dtype))

    def direction(
        self, slots: MuonSlots, grad: Tree, params: Tree, ctx: Context
    ) -> tuple[Tree, MuonSlots]:
        x, m = apply_momentum(slots.momentum, grad, self.muon.momentum, self.muon.nesterov, ctx)
        return ctx.map_leaves(self._as_matrix, x, self._output_axes(params, ctx)), MuonSlots(m)

    def _output_axes(self, params: Tree, ctx: Context) -> Tree:
        def axes(_: Any, given: Any, path: str, spec: jax.ShapeDtypeStruct) -> tuple[int, ...]:
            if spec.ndim < 2:
                raise ValueError(
                    f"Muon's mask selects {quote_path(path)}, whose shape {spec.shape} is no matrix"
                )
            if given is not None:
                return given
            return (1, 2) if spec.ndim == 3 and _ATTENTION_INPUT.search(path) else (spec.ndim - 1,)

        given = ctx.output_axes(self.muon.out_axes, params)
        return ctx.map_whole(axes, params, given, ctx.paths, ctx.leaf_specs)

    def _as_matrix(self, x: jax.Array, out_axes: tuple[int, ...]) -> jax.Array:
        if x.size == 0:
            return x
        order = [axis for axis in range(x.ndim) if axis not in out_axes] + list(out_axes)
        outputs = math.prod(x.shape[axis] for axis in out_axes)
        inputs = x.size // outputs
        x = x.transpose(order)
        d = newton_schulz(x.reshape(inputs, outputs), self.muon.ns_steps)
        if self.muon.consistent_rms is None:
            d *= math.sqrt(max(1, outputs / inputs))
        else:
            d *= self.muon.consistent_rms * math.sqrt(max(inputs, outputs))
        return d.reshape(x.shape).transpose(np.argsort(order).tolist())


@builtin
class Muon(Group):
    """Muon (Jordan et al. 2024): momentum, orthogonalized. It takes the hidden weight matrices.

        m = momentum * m + g
        x = newton_schulz(g + momentum * m if nesterov else m)   # as inputs by outputs
        p -= learning_rate * x * sqrt(max(1, outputs / inputs))

    Args:
        learning_rate: A number, a `Schedule` or a function of the step.
        momentum: The decay of the sum `m`.
        nesterov: Whether to look one step ahead.
        ns_steps: The number of Newton-Schulz iterations.
        consistent_rms: If not None, `x` is scaled to this root mean square instead. With 0.2,
            AdamW's rate and decay carry over (Liu et al. 2025).
        fallback: The optimizer of all other leaves. By default `Adam` on the same schedule, with
            peak 1e-3, or with `consistent_rms` Muon's own.
        mask: The leaves that Muon takes. By default `Weights()`, less each path with a key that
            contains "embed" or is "head", "lm_head", "logits", "classifier", "wte" or "wpe".
        out_axes: `(selector, axes)` pairs that name a weight's output axes. By default the last
            axis, and the last two of flax's rank-3 query, key and value kernels.
        moment_dtype: What `m` is stored in: "float32", "bfloat16" or "int8".
    """

    learning_rate: LearningRate = 0.02
    momentum: Decay = 0.95
    nesterov: Flag = True
    ns_steps: PositiveCount = 5
    consistent_rms: Positive | None = None
    fallback: Contained | None = None
    mask: Selector | None = None
    out_axes: OutAxes | None = None
    moment_dtype: MomentDtype = None

    def validate(self) -> None:
        is_bare = callable(self.learning_rate) and not isinstance(self.learning_rate, Schedule)
        if is_bare and self.fallback is None and self.consistent_rms is None:
            raise misfit(
                self,
                "a bare function as learning_rate has no peak to rescale for the default "
                "fallback. Use a Schedule, or give fallback or consistent_rms",
                "learning_rate",
            )

    def members(self) -> Sequence[Optimizer]:
        rate = self.learning_rate
        rule = unbound(_Orthogonalize, rate, self)
        if self.fallback is not None:
            return rule, self.fallback
        if self.consistent_rms is None:
            rate = (
                rate.replace(peak=_FALLBACK_PEAK) if isinstance(rate, Schedule) else _FALLBACK_PEAK
            )
        return rule, unbound(Adam, rate)

    def assign(self, params: Tree, ctx: Context) -> Tree:
        return ctx.choose([(hidden_weights if self.mask is None else self.mask, 0)], params, 1)
