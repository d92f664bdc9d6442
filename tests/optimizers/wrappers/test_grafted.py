import jax.numpy as jnp
import numpy as np
import pytest

import optimizers as o
from tests.helpers import assert_close


def one_step(opt, params, grad):
    return opt.update(opt.init(params), grad).params


@pytest.mark.parametrize("per_leaf", [False, True])
def test_a_zero_gradient_gives_a_zero_step(per_leaf):
    opt = o.Grafted(o.Adam(), o.SGD(), per_leaf)
    assert_close(one_step(opt, jnp.ones(3), jnp.zeros(3)), np.ones(3), rtol=0, atol=0)


def test_a_direction_below_the_last_bit_gets_the_length_of_adam():
    new = one_step(o.Grafted(o.Adam(1e-3), o.SGD(1e-3)), jnp.ones(4), jnp.full(4, 1e-5))
    assert_close(1 - new, np.full(4, 1e-3 / (1 + 1e-3)), rtol=2e-4, atol=0)


@pytest.mark.parametrize("per_leaf", [False, True])
@pytest.mark.parametrize("size", [1e-37, 1e-20, 1e18, 1e35])
def test_lengths_are_right_at_any_scale(size, per_leaf):
    grad = jnp.full(1024, size)
    sgd, lion = o.SGD(1.0), o.Lion(1e3, beta1=0.0)
    for magnitude, direction, want in [(sgd, sgd, size), (lion, sgd, 1e3)]:
        opt = o.Grafted(magnitude, direction, per_leaf)
        assert_close(one_step(opt, 0 * grad, grad), np.full(1024, -want), atol=0)


def test_per_leaf_and_global_lengths():
    params, grad = {"a": 0.0, "b": 0.0}, {"a": 3.0, "b": 4.0}
    whole, each = (o.Grafted(o.Lion(1.0), o.SGD(), per_leaf) for per_leaf in (False, True))
    assert_close(one_step(whole, params, grad), {"a": -0.6 * 2**0.5, "b": -0.8 * 2**0.5})
    assert_close(one_step(each, params, grad), {"a": -1.0, "b": -1.0})


def test_the_rate_is_that_of_the_magnitude():
    opt = o.WeightDecay(o.Grafted(o.SGD(0.5), o.SGD(2.0)), 0.1, mask=None)
    assert_close(one_step(opt, 1.0, 0.0), 0.95)
    rates = {k: v for k, v in opt.metrics(opt.init(1.0)).items() if "rate" in k}
    assert rates == {"learning_rate": 0.5, "0/learning_rate": 0.5, "1/learning_rate": 2.0}
