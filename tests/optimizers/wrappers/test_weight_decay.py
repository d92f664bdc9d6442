import jax.numpy as jnp
import pytest

import optimizers as o
from learned_opt_base import describe
from tests.helpers import assert_close, run
from tests.subclasses import Own

HALF = o.Stair(0.4, steps=[0], mults=[0.5])


@pytest.mark.parametrize(
    ("inner", "mode", "step"),
    [
        (o.SGD(HALF), "decoupled", 0.2 * 0.1),
        (o.SGD(HALF), "independent", 0.5 * 0.1),
        (o.SGD(0.0), "independent", 0.1),
        (o.SGD(lambda step: 0.3), "decoupled", 0.3 * 0.1),
        (o.Lion(0.3), "l2", 0.3),
        (o.ScaleRate(o.SGD(HALF), [(".*", 3.0)]), "decoupled", 3 * 0.2 * 0.1),
        (o.ScaleRate(o.SGD(HALF), [(".*", 3.0)]), "independent", 0.5 * 0.1),
        (o.ScaleRate(o.SGD(HALF), [(".*", HALF)]), "independent", 0.5 * 0.5 * 0.1),
        (Own(), "independent", 0.1),
        (o.Grafted(o.SGD(0.3), Own()), "decoupled", 0.3 * 0.1),
    ],
)
def test_the_step_at_a_zero_gradient(inner, mode, step):
    opt = o.WeightDecay(inner, 0.1, mask=None, mode=mode)
    assert_close(run(opt, 1.0, jnp.zeros(1)).params, 1 - step)


def test_multipliers_and_the_rate_of_each_group():
    groups = o.Partition([("a", o.SGD(0.5)), ("b", o.SGD(0.1)), ("c", None), ("d", o.SGD())])
    opt = o.WeightDecay(groups, 0.1, mask=[("a", 4), ("b|c", 1)])
    state = opt.update(opt.init(dict.fromkeys("abcd", 1.0)), dict.fromkeys("abcd", 0.0))
    assert_close(state.params, {"a": 0.8, "b": 0.99, "c": 1.0, "d": 1.0})


@pytest.mark.parametrize(("mode", "kept"), [("decoupled", 0.95), ("independent", 0.5)])
@pytest.mark.parametrize("size", [1.0, 1e-25])
def test_cautious_decay_spares_the_entries_that_are_growing(mode, kept, size):
    opt = o.WeightDecay(o.SGD(0.1), 0.5, mask=None, mode=mode, cautious=True)
    params, grad = size * jnp.array([1, 1, 1, -1, -1]), size * jnp.array([1, -1, 0, 1, -1])
    want = size * (jnp.array([kept, 1, kept, -1, -kept])) - 0.1 * grad
    assert_close(opt.update(opt.init(params), grad).params, want, atol=0)
    assert f"0.5 {mode}, cautious" in str(describe(opt, params))


def test_l2_cannot_be_cautious():
    with pytest.raises(ValueError, match="cautious decay needs the step"):
        o.WeightDecay(o.SGD(), 0.1, mode="l2", cautious=True)
