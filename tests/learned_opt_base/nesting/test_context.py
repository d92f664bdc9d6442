"""What hooks get from `ctx`."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optimizers as o
from learned_opt_base import UpdateRule, Wrapper, describe


def test_update_slots_rounds_a_tuple_for_each_leaf_as_it_is_stored():
    class Pair(UpdateRule):
        def init_slots(self, params, ctx):
            return jax.tree.map(lambda p: (jnp.zeros_like(p, jnp.bfloat16),) * 2, params)

        def direction(self, slots, grad, params, ctx):
            new = ctx.update_slots(lambda pair, g: (pair[0] + g, pair[1] - g), slots, grad)
            return ctx.map_leaves(lambda pair: pair[0] - pair[1], new), new

    opt = Pair(1.0)
    state = opt.update(opt.init({"w": jnp.zeros(50)}), {"w": jnp.linspace(0.1, 0.9, 50)})
    first, second = (np.asarray(slot, np.float32) for slot in state.slots["w"])
    np.testing.assert_array_equal(-state.params["w"], first - second)


def test_no_two_optimizers_of_a_nesting_draw_the_same_keys():
    drawn = []

    def draw(ctx):
        drawn.extend(tuple(jax.random.key_data(key).tolist()) for key in ctx.leaf_keys())

    class Draws(Wrapper):
        def transform_grad(self, grad, params, ctx):
            draw(ctx)
            return grad

    class Mixes(o.Grafted):
        def combine(self, steps, params, ctx):
            draw(ctx)
            return steps[0]

    one = Draws(o.SGD())
    opt = Draws(Mixes(o.Grafted(one, Draws(one)), o.Grafted(one, one)))
    opt.update(opt.init([0.0, 0.0]), [1.0, 1.0], key=jax.random.key(0))
    assert len(set(drawn)) == len(drawn) == 2 * 7


def test_grad_is_what_the_contained_optimizer_saw():
    class StepsAlongGrad(Wrapper):
        def transform_grad(self, grad, params, ctx):
            with pytest.raises(AttributeError, match="only in Wrapper"):
                _ = ctx.grad
            return 3 * grad

        def transform_step(self, step, slots, params, ctx):
            assert ctx.grad.dtype == jnp.float32
            return ctx.grad, slots

    opt = StepsAlongGrad(o.GradientClip(o.Adam(), 0.1))
    assert opt.update(opt.init(jnp.bfloat16(0)), jnp.bfloat16(2)).params == -6


def test_warn_speaks_once_at_init_and_in_describe_and_never_in_update():
    class Doubts(Wrapper):
        def annotate(self, treatments, params, ctx):
            ctx.warn("a doubt")
            return treatments

    opt = Doubts(Doubts(o.SGD()))
    with warnings.catch_warnings(record=True, action="always") as caught:
        opt.update(opt.init(1.0), 1.0)
        assert len(caught) == 1
        describe(opt, 1.0)
        assert len(caught) == 2


def test_each_wrapper_reads_its_rates_once():
    calls = []

    class Counted(o.ScaleRate):
        def transform_rates(self, rates, params, ctx):
            calls.append(self)
            return super().transform_rates(rates, params, ctx)

    opt = o.SGD(1.0)
    for _ in range(30):
        opt = Counted(opt, [(".*", 1.0)])
    jax.eval_shape(opt.update, opt.init(1.0), 1.0)
    assert len(calls) <= 30
