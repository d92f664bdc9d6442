"""Momentum SGD at rate 0.1 and momentum 0.5, written in each way that a user can."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import struct

from learned_opt_base import Optimizer, StatelessState, Tree, UpdateRule, Wrapper
from optimizers import SGDM, OptaxOptimizer


class Rule(UpdateRule):
    learning_rate: float = 0.1
    momentum: float = 0.5

    def init_slots(self, params, ctx):
        return jax.tree.map(jnp.zeros_like, params)

    def direction(self, slots, grad, params, ctx):
        slots = jax.tree.map(lambda m, g: self.momentum * m + g, slots, grad)
        return slots, slots


class Halve(Wrapper):
    def transform_grad(self, grad, params, ctx):
        return jax.tree.map(lambda g: g / 2, grad)


@struct.dataclass
class OwnState:
    params: Tree
    state: Tree
    velocity: Tree
    iteration: jax.Array


class Own(Optimizer):
    def __init__(self, rate=0.1):
        self.rate = rate

    def init(self, params, model_state=None, num_steps=None, key=None):
        return OwnState(params, model_state, jax.tree.map(jnp.zeros_like, params), jnp.int32(0))

    def update(self, opt_state, grad, loss=None, model_state=None, key=None):
        velocity = jax.tree.map(lambda m, g: 0.5 * m + g, opt_state.velocity, grad)
        params = jax.tree.map(lambda p, m: p - self.rate * m, opt_state.params, velocity)
        return OwnState(params, model_state, velocity, opt_state.iteration + 1)


class Overriding(SGDM):
    def update(self, opt_state, grad, *args, **kwargs):
        return super().update(opt_state, jax.tree.map(lambda g: g / 2, grad), *args, **kwargs)


class OwnUpdate(Optimizer):
    """Not one of the kinds: it keeps no momentum, and subtracts the whole gradient."""

    def init(self, params, model_state=None, num_steps=None, key=None):
        return StatelessState(params, model_state)

    def update(self, opt_state, grad, model_state=None, key=None):
        return opt_state.replace(params=jax.tree.map(lambda p, g: p - g, opt_state.params, grad))


KINDS = {"rule": Rule(), "wrapper": Halve(SGDM(0.2, 0.5)), "own": Own()}
ADAPTED = {"overridden update": Overriding(0.2, 0.5), "optax": OptaxOptimizer(optax.sgd(0.1, 0.5))}
each_kind = pytest.mark.parametrize("inner", KINDS.values(), ids=KINDS)


def distance(grads):
    """The sum of the steps that any of them takes on a sequence of gradients, in closed form."""
    remaining = np.arange(len(grads), 0, -1)
    return np.tensordot(0.1 * 2 * (1 - 0.5**remaining), np.asarray(grads, np.float64), 1)


def moved(params, grads):
    return jax.tree.map(lambda p, g: np.asarray(p) - distance(g), params, grads)
