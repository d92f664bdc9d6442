"""`flush`, and a group's size that changes during a run."""

import jax
import numpy as np
import pytest

import optimizers as o
from learned_opt_base import carry_over, describe, get_count, restore, save


def run(opt, state, calls, **kwargs):
    """The state after these calls on a gradient of 1, and the length of each real step."""
    steps, update = [], jax.jit(opt.update)
    for _ in range(calls):
        new = update(state, 1.0, **kwargs)
        steps += [float(state.params - new.params)] * (get_count(new) - get_count(state))
        state = new
    return state, steps


@pytest.mark.parametrize("way", ["replace", "restore", "carry_over"])
def test_a_larger_group_keeps_the_schedule_whole(way, tmp_path):
    opt = o.Accumulate(o.SGD(o.Cosine(1.0)), 2)
    state, _ = run(opt, opt.init(0.0, num_steps=80), 40)
    larger = opt.replace(every=4)
    if way == "restore":
        save(tmp_path / "run", state)
        state = restore(tmp_path / "run", larger.init(0.0, num_steps=80))
    elif way == "carry_over":
        state = carry_over(opt, state, larger)
    state, steps = run(larger, state, 40)
    np.testing.assert_allclose(steps, (1 + np.cos(np.pi * np.arange(20, 30) / 30)) / 2, atol=1e-5)
    assert larger.metrics(state)["learning_rate"] == 0


def test_a_smaller_group_ends_the_one_that_is_under_way():
    opt = o.Accumulate(o.SGD(o.Linear(1.0)), 4)
    state, _ = run(opt, opt.init(0.0, num_steps=8), 3)
    _, steps = run(opt.replace(every=2), state, 5)
    np.testing.assert_allclose(steps, [1, 2 / 3, 1 / 3], atol=1e-6)


@pytest.mark.parametrize(("calls", "expected"), [(7, [1, 0.5]), (3, [1])])
def test_calls_left_over_warn_and_flush_takes_their_step(calls, expected, recwarn):
    opt = o.Accumulate(o.SGD(o.Linear(1.0)), 4)
    state = opt.init(0.0, num_steps=calls, flush=True)
    describe(opt, 0.0)
    assert not recwarn
    for start in (opt.init, lambda *args, **kwargs: describe(opt, *args, **kwargs)):
        with pytest.warns(UserWarning, match=f"3 of {calls} calls left over.*flush=True"):
            start(0.0, num_steps=calls)
    state, steps = run(opt, state, calls - 1)
    np.testing.assert_allclose(steps + run(opt, state, 1, flush=True)[1], expected)


def test_flush_hands_on_the_mean_and_starts_a_new_group():
    opt = o.Accumulate(o.Accumulate(o.SGD(1.0), 2), 3)
    state = opt.update(opt.update(opt.init(0.0), 1.0, flush=False), 3.0, flush=np.True_)
    assert state.params == -2
    assert run(opt, state, 5)[1] == [] and run(opt, state, 6)[1] == [1]


@pytest.mark.parametrize("flush", [1, "yes", np.ones(2, bool)])
def test_flush_must_be_a_flag(flush):
    opt = o.Accumulate(o.SGD(), 2)
    with pytest.raises(TypeError, match="flush must be True or False"):
        opt.update(opt.init(0.0), 1.0, flush=flush)
