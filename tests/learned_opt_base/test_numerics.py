"""The shared arithmetic, against float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from learned_opt_base import numerics


@pytest.mark.parametrize("decay", [0.0, 0.5, 0.999, 0.99999999])
def test_a_debiased_moving_average_is_the_weighted_mean(decay):
    values = np.random.default_rng(0).uniform(1, 2, 50)

    @jax.jit
    def mean(decay):
        total, _ = jax.lax.scan(
            lambda old, new: (numerics.moving_average(old, new, decay), None), 0.0, values
        )
        return total * numerics.debias(decay, len(values))

    weights = decay ** np.arange(len(values))[::-1]
    assert mean(decay) == pytest.approx(np.average(values, weights=weights), rel=1e-5)
    assert jnp.isfinite(jax.grad(mean)(decay))


def test_an_average_of_squares_fits_where_the_square_does_not():
    average = numerics.moving_average(0.0, jnp.float32(1e20), 0.999, square=True)
    assert average == pytest.approx(1e37, rel=1e-4)
