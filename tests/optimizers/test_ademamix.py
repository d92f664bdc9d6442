import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optimizers as o
from tests.helpers import assert_close, random_tree, run

PARAMS, GRADS = random_tree(0), random_tree(1, leading=(30,))


def test_without_its_slow_momentum_it_is_adam():
    got = run(o.AdEMAMix(0.01, alpha=0.0, warmup_steps=5), PARAMS, GRADS).params
    assert_close(got, run(o.Adam(0.01), PARAMS, GRADS).params)


@pytest.mark.parametrize(("beta1", "beta3"), [(0.9, 0.9999), (0.0, 0.9), (0.5, 0.0), (0.0, 0.0)])
def test_the_warm_up_follows_the_formula(beta1, beta3):
    slow = want = 0.0
    with np.errstate(divide="ignore"):
        for f in np.minimum(np.arange(1, 13) / 8, 1):
            b3 = np.exp(-1 / abs((1 - f) / np.log(beta1) + f / np.log(beta3)))
            slow = b3 * slow + 1 - b3
            want -= 1 + f * 5 * slow

    def end(opt):
        return run(opt, jnp.zeros(()), jnp.ones(12)).params

    opt = o.AdEMAMix(1.0, beta1, 0.5, beta3, alpha=5.0, warmup_steps=8)
    got, derivatives = jax.value_and_grad(end)(opt)
    assert_close(got, want)
    assert np.isfinite(jax.tree.leaves(derivatives)).all()


def test_a_bfloat16_slow_momentum_keeps_filling():
    opt, ones = o.AdEMAMix(beta3=0.999, moment_dtype="bfloat16"), jnp.ones((2000, 256))
    slow = run(opt, ones[0], ones).slots.slow_moment
    assert slow.dtype == jnp.bfloat16
    assert slow.astype(float).mean() == pytest.approx(1 - 0.999**2000, rel=0.01)
