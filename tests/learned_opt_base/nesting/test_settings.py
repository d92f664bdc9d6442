"""Any float field takes a schedule, which is read at the real step."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optimizers as o
from gin_configs import load
from learned_opt_base import UpdateRule, describe, replace_frozen, to_optax
from learned_opt_base.arguments import Decay
from learned_opt_base.testing import check_optimizer
from tests.helpers import assert_close, random_tree, run, run_optax
from tests.subclasses import Rule

CALLS = 12
PARAMS, GRADS = random_tree(0), random_tree(1, leading=(CALLS,))


def train(opt, dtype=jnp.float32):
    return run(opt, jax.tree.map(lambda p: p.astype(dtype), PARAMS), GRADS)


def train_optax(tx):
    return run_optax(tx, PARAMS, GRADS)[0]


def adamw(steps):
    return optax.inject_hyperparams(optax.adamw)(
        0.1,
        b1=optax.linear_schedule(0.9, 0.45, steps),
        b2=lambda t: 0.9 + 0.005 * t,
        weight_decay=optax.cosine_decay_schedule(0.5, steps),
    )


ADAM = o.Adam(0.1, beta1=o.Linear(0.9, final_scale=0.5), beta2=lambda t: 0.9 + 0.005 * t)


def decay(opt):
    return o.WeightDecay(opt, o.Cosine(0.5), mask=None)


def test_agrees_with_inject_hyperparams():
    assert_close(train(decay(ADAM)).params, train_optax(adamw(CALLS)), atol=1e-5)


@pytest.mark.parametrize("opt", [o.Accumulate(decay(ADAM), 3), decay(o.Accumulate(ADAM, 3))])
def test_either_side_of_a_gate_counts_real_steps(opt):
    expected = train_optax(optax.MultiSteps(adamw(CALLS // 3), 3))
    assert_close(train(opt).params, expected, atol=1e-5)


def test_a_gradient_hook_outside_a_gate_reads_the_real_step_too():
    opt = o.GlobalNormClip(o.Accumulate(o.SGD(1.0), 3), lambda t: 0.1 * (t + 1))
    clip = optax.inject_hyperparams(optax.clip_by_global_norm)(lambda t: 0.1 * (t // 3 + 1))
    tx = optax.chain(clip, optax.MultiSteps(optax.sgd(1.0), 3).gradient_transformation())
    assert_close(train(opt).params, train_optax(tx), atol=1e-5)


def test_a_subclass_sees_a_number_in_every_hook():
    class Checked(UpdateRule):
        momentum: Decay | None = 0.5

        def validate(self):
            assert self.momentum < 1

        def direction(self, slots, grad, params, ctx):
            return jax.tree.map(lambda g: g * self.momentum, grad), slots

    opt = Checked(1.0, o.Linear(0.5))
    state = opt.init(0.0, num_steps=2)
    assert opt.update(opt.update(state, 1.0), 1.0).params == -0.75
    expected = train_optax(optax.inject_hyperparams(optax.sgd)(0.1, lambda t: 0.05 * t))
    assert_close(train(Rule(0.1, lambda t: 0.05 * t)).params, expected, atol=1e-5)


def test_metrics_report_each_under_its_name():
    opt = decay(o.Accumulate(o.Muon(momentum=o.Linear(0.8)), 2))
    state = opt.init(PARAMS, num_steps=8)
    for _ in range(4):
        state = opt.update(state, PARAMS)
    for metrics in (opt.metrics(state), opt.metrics(state.replace(params=None))):
        assert_close((metrics["momentum"], metrics["weight_decay"]), (0.4, 0.25))
    assert "beta1" not in o.Adam().metrics(o.Adam().init(1.0))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            lambda: o.Adam(beta1=lambda t: t / 10),
            r"beta1 must be .*\[0, 1\), but is 1.1 at step 11",
        ),
        (lambda: o.GradientClip(o.SGD(), o.Constant(1.0, warmup_steps=2)), "is 0 at step 0"),
        (lambda: o.Adam(epsilon=lambda t: jnp.log(5.0 - t)), "epsilon .* is nan"),
        (lambda: o.SGDM(momentum=lambda t: jnp.zeros(2)), "one number for a step"),
    ],
)
def test_init_checks_the_range_over_the_run(wrap, make, message):
    opt = make()
    with pytest.raises(ValueError, match=message):
        wrap(lambda p: opt.init(p, num_steps=CALLS))(1.0)


def test_the_range_is_that_of_the_real_steps():
    opt = o.GlobalNormClip(o.Accumulate(o.SGD(), 3), lambda t: 4.0 - t)
    assert opt.metrics(opt.init(1.0, num_steps=CALLS))["max_norm"] == 4


def test_a_schedule_without_a_total_is_refused_at_init():
    with pytest.raises(ValueError, match="pass num_steps"):
        decay(o.SGD()).init(PARAMS)


def test_meta_gradients_match_a_finite_difference():
    def loss(peak):
        adam = o.Adam(0.1, beta1=o.Cosine(peak, warmup_steps=2), beta2=o.Linear(peak))
        opt = o.WeightDecay(o.SkipNonFinite(adam), o.Cosine(peak), mask=None)
        return sum(jnp.sum(p**2) for p in jax.tree.leaves(train(opt, float).params))

    with jax.enable_x64():
        value_and_slope = jax.jit(jax.value_and_grad(loss))
        (low, _), (_, slope), (high, _) = map(value_and_slope, (0.7 - 1e-6, 0.7, 0.7 + 1e-6))
        np.testing.assert_allclose(slope, (high - low) / 2e-6, rtol=1e-5)


def test_tools_take_them():
    opt = o.Freeze(decay(ADAM), "head/.*")
    check_optimizer(o.WeightDecay(o.Adam(beta1=o.Cosine(0.9)), o.Cosine(0.01)))
    assert "0.5 decoupled" in str(describe(opt, PARAMS))
    assert replace_frozen(opt, PARAMS, None)["head"]["kernel"] is None
    assert_close(train_optax(to_optax(opt, CALLS)), train(opt).params)


def test_from_gin():
    bindings = ["optimizer = @SGDM()", "SGDM.momentum = @m/Linear()", "m/Linear.peak = 0.9"]
    assert load(bindings=bindings) == o.SGDM(momentum=o.Linear(0.9))
