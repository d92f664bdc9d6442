"""Optimizers and helpers written for learned_optimization."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optimizers as o
from learned_opt_base import Optimizer, StatelessState


def foreign_class():
    class Foreign:
        """It has the interface, under a base class that is not ours."""

        def init(self, params, model_state=None, num_steps=None, key=None):
            return StatelessState(params, model_state)

        def update(self, opt_state, grad, model_state=None, key=None, **kwargs):
            return opt_state.replace(params=jax.tree.map(jnp.subtract, opt_state.params, grad))

        def get_params(self, state):
            return state.params

        def set_params(self, state, params):
            return state.replace(params=params)

    return Foreign


def test_a_foreign_optimizer_is_told_to_register():
    with pytest.raises(TypeError, match=r"Optimizer.register\(Foreign\)"):
        o.GradientClip(foreign_class()())


def test_a_registered_optimizer_works_inside_wrappers():
    opt = o.SkipNonFinite(o.GradientClip(Optimizer.register(foreign_class())(), 0.5))
    for update in (opt.update, jax.jit(opt.update)):
        state = update(opt.init({"w": 1.0}), {"w": 3.0})
        assert opt.eval_params(state) == {"w": 0.5} and opt.metrics(state)["step"] == 1


def test_an_empty_tuple_takes_the_parameters_out():
    opt, params = o.WeightDecay(o.Adam(0.25), 0.0), {"w": jnp.ones(2)}
    state = opt.set_params(opt.init(params), ())
    for _ in range(2):
        state = opt.update(opt.set_params(state, params), {"w": jnp.ones(2)})
        params, state = opt.get_params(state), opt.set_params(state, ())
    assert state.params == () and opt.metrics(state)["step"] == 2
    np.testing.assert_allclose(params["w"], 0.5, 1e-4)
