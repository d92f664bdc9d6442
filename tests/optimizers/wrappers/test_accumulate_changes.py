"""`flush`, and a group's size that changes during a run."""

import jax
import numpy as np
import pytest

import optimizers as o
from learned_opt_base import carry_over, describe, get_count, restore, save, to_optax
from tests.helpers import assert_same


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


def test_carry_over_checks_a_warm_up_against_the_steps_that_the_run_will_have():
    opt = o.Accumulate(o.SGD(o.Cosine(1.0, warmup_steps=25)), 2)
    state, _ = run(opt, opt.init(0.0, num_steps=80), 60)
    larger = opt.replace(every=4)  # From the start, it would have had only 20 steps.
    _, steps = run(larger, carry_over(opt, state, larger), 20)
    np.testing.assert_allclose(steps, (1 + np.cos(np.pi * np.arange(5, 10) / 10)) / 2, atol=1e-5)


def test_a_changed_run_resumes_into_an_abstract_template(tmp_path):
    opt = o.Accumulate(o.SGD(o.Cosine(1.0, warmup_steps=25)), 2)
    state, _ = run(opt, opt.init(0.0, num_steps=80), 60)
    larger = opt.replace(every=4)
    save(tmp_path / "run", state)
    template = jax.eval_shape(lambda n: larger.init(0.0, num_steps=n), 80)
    assert run(larger, restore(tmp_path / "run", template), 20)[1] == run(larger, state, 20)[1]


def test_carry_over_counts_the_step_of_a_flush():
    opt = o.Accumulate(o.SGD(o.Linear(1.0, warmup_steps=2)), 4)
    state, _ = run(opt, opt.init(0.0, num_steps=7, flush=True), 5)
    assert_same(carry_over(opt, state, opt), state)


@pytest.mark.parametrize("num_steps", [None, 80])
def test_without_its_gate_a_run_has_as_many_calls_left(num_steps):
    opt = o.Accumulate(o.SGD(o.Linear(1.0)), 4)
    state, _ = run(opt, opt.init(0.0, num_steps=80), 40)
    state = carry_over(opt, state, opt.opt, num_steps=num_steps)
    assert (state.iteration, state.num_steps) == (10, 50)


@pytest.mark.parametrize("is_added", [True, False])
def test_a_loss_scale_comes_or_goes_in_the_middle_of_a_group(is_added):
    plain, scaled = o.Accumulate(o.SGD(1.0), 2), o.Accumulate(o.LossScale(o.SGD(1.0)), 2)
    old, new = (plain, scaled) if is_added else (scaled, plain)

    def update(opt, state, grad):
        return opt.update(state, grad * opt.metrics(state).get("loss_scale", 1.0))

    state = carry_over(old, update(old, old.init(0.0), 1.0), new)
    assert update(new, state, 3.0).params == -2


def test_a_flush_that_is_false_does_not_silence_the_warning():
    with pytest.warns(UserWarning, match="3 of 7 calls left over.*a multiple of 4"):
        o.Accumulate(o.SGD(), 4).init(0.0, num_steps=7, flush=False)


@pytest.mark.filterwarnings("error")
def test_to_optax_can_promise_a_flush():
    tx = to_optax(o.Accumulate(o.SGD(1.0), 4), num_steps=1)
    assert tx.update(2.0, tx.init(0.0, flush=True), 0.0, flush=True)[0] == -2
