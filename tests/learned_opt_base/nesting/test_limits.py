"""The ends of what a state can hold."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optimizers as o
from learned_opt_base import get_count

LAST = 2**31 - 1


def test_counters_stay_at_the_largest_int32():
    opt = o.SkipNonFinite(o.SGD(o.Rsqrt(1.0)))
    state = opt.init(1.0)
    gate = state.slots.inner.replace(steps=jnp.int32(LAST))
    state = state.replace(iteration=jnp.int32(LAST), slots=state.slots.replace(inner=gate))
    state = opt.update(state, 1.0)
    assert state.iteration == get_count(state) == LAST
    np.testing.assert_allclose(opt.metrics(state)["learning_rate"], (1e4 / LAST) ** 0.5, 1e-4)


def test_a_longer_run_is_refused_with_the_limit():
    assert o.SGD().init(1.0, num_steps=LAST).num_steps == LAST
    with pytest.raises(ValueError, match=f"num_steps.*limit is {LAST}"):
        o.SGD().init(1.0, num_steps=LAST + 1)
    with pytest.raises(ValueError, match=f"total_steps.*limit is {LAST}"):
        o.Cosine(1.0, total_steps=LAST + 1)


@pytest.mark.parametrize(
    "wide", [np.int64(5e9), np.array(-5e9, np.int64), np.uint64(5e9), int(5e9), np.float64(1e300)]
)
def test_a_number_that_32_bits_cannot_hold_is_refused_by_path(wide):
    opt, narrow = o.SGD(), {"w": 1.0, "seen": wide * 0}
    state, tree = opt.init(narrow, narrow), {"w": 1.0, "seen": wide}
    for call in (
        lambda: opt.init(tree),
        lambda: opt.init(narrow, tree),
        lambda: opt.set_params(state, tree),
        lambda: opt.update(state, narrow, tree),
    ):
        with pytest.raises(ValueError, match=r"'seen' holds .*jax_enable_x64"):
            call()
    with jax.enable_x64():
        assert opt.init(tree).params["seen"] == wide


def test_fresh_slots_on_the_old_clock_draw_fresh_rounding_noise():
    opt, grad = o.SGD(1e-4), jnp.ones(10_000)

    @jax.jit
    def ten_steps(state):
        state = opt.init(state.params).replace(iteration=state.iteration)
        return jax.lax.fori_loop(0, 10, lambda _, s: opt.update(s, grad), state)

    state = opt.init(jnp.ones(10_000, jnp.bfloat16))
    for _ in range(200):
        state = ten_steps(state)
    weights = np.asarray(state.params, np.float64)
    assert abs(weights.mean() - 0.8) < 1e-3 and weights.std() < 0.03
