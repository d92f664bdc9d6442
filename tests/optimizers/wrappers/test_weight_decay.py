import jax.numpy as jnp
import pytest

import optimizers as o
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
