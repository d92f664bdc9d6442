"""Complex leaves train as pairs of real numbers."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import optimizers as o
from learned_opt_base import carry_over, describe, restore, save, to_optax
from tests.helpers import load_vectors, random_tree

SHAPES = {"kernel": (8, 3), "shift": (3,)}
PARAMS, TARGET = (
    jax.tree.map(jax.lax.complex, random_tree(seed, SHAPES), random_tree(seed + 1, SHAPES))
    for seed in (0, 2)
)


def loss(params):
    return sum(jnp.sum(jnp.abs(params[name] - TARGET[name]) ** 3) for name in SHAPES)


def as_pairs(tree):
    return jax.tree.map(lambda z: jnp.stack([z.real, z.imag], -1), tree)


def as_complex(tree):
    return jax.tree.map(lambda x: x[..., 0] + 1j * x[..., 1], tree)


def train(opt, params, loss, steps=4):
    step = jax.jit(lambda state: opt.update(state, jax.grad(loss)(state.params)))
    state = opt.init(params)
    for _ in range(steps):
        state = step(state)
    return state


def assert_near(got, want):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-5, 1e-6), got, want)


@pytest.mark.parametrize(
    "opt",
    [
        o.SkipNonFinite(o.Accumulate(o.ParamEMA(o.GlobalNormClip(o.Adam(0.1)), 0.5), 2)),
        o.Grafted(o.RMSProp(), o.Lion()),
        o.ScheduleFree(o.GradientClip(o.Adafactor(min_dim_size_to_factor=3))),
        o.OptaxOptimizer(optax.adam(0.1)),
    ],
    ids=lambda opt: type(opt).__name__,
)
def test_they_take_the_steps_of_their_real_twin(opt):
    state = train(opt, PARAMS, loss)
    twin = train(opt, as_pairs(PARAMS), lambda pairs: loss(as_complex(pairs)))
    assert state.params["kernel"].dtype == jnp.complex64 and loss(state.params) < loss(PARAMS)
    assert_near(state.params, as_complex(twin.params))
    assert_near(opt.eval_params(state), as_complex(opt.eval_params(twin)))


@pytest.mark.parametrize(("name", "opt"), [("Adam", o.Adam(0.05)), ("SGD", o.SGDM(0.02, 0.9))])
def test_a_complex_model_follows_torch(name, opt):
    def read(x):
        if not isinstance(x, dict):
            return x
        if "real" in x:
            return jnp.array(x["real"]) + 1j * jnp.array(x["imag"])
        return {key: read(value) for key, value in x.items()}

    recorded = load_vectors("torch_complex")
    x, y = read(recorded["x"]), read(recorded["y"])

    @jax.jit
    @jax.grad
    def grad(p):
        return jnp.mean(jnp.abs(x @ p["weight"] + p["bias"] - y) ** 2) * p["gain"] ** 2

    state = opt.init(read(recorded["params"]))
    for expected in recorded[name]["after_each_step"]:
        state = opt.update(state, grad(state.params))
        assert_near(state.params, read(expected))


def test_selectors_and_units_go_by_the_complex_shape():
    zeros = jax.tree.map(jnp.zeros_like, PARAMS)
    opt = o.WeightDecay(o.SGD(1.0), 0.5)
    assert_near(
        opt.update(opt.init(PARAMS), zeros).params, PARAMS | {"kernel": PARAMS["kernel"] / 2}
    )
    opt = o.AGC(o.SGD(1.0), 0.1)
    moved = opt.update(opt.init(PARAMS), jax.tree.map(lambda z: 9 * z.conj(), TARGET)).params
    for name, p in PARAMS.items():
        unit = TARGET[name] / jnp.linalg.norm(TARGET[name], axis=0)
        assert_near(moved[name], p - 0.1 * jnp.linalg.norm(p, axis=0) * unit)


def test_each_example_is_clipped_by_its_modulus():
    opt = o.PerExampleClip(o.SGD(1.0))
    assert_near(opt.update(opt.init(0j), jnp.array([3 + 4j, 0.2j])).params, -0.3 + 0.5j)


def test_the_tools_take_them(tmp_path):
    opt, grad = o.Adam(0.1), jax.grad(loss)(PARAMS)
    state = opt.update(opt.init(PARAMS), grad)
    tx = to_optax(opt)
    assert_near(
        optax.apply_updates(PARAMS, tx.update(grad, tx.init(PARAMS), PARAMS)[0]), state.params
    )
    row = describe(opt, PARAMS).rows[1]
    assert (row.shape, row.dtype, row.state_bytes) == ((3,), jnp.complex64, 48)
    save(tmp_path / "run", state)
    assert_near(restore(tmp_path / "run", opt.init(PARAMS)), state)
    assert_near(carry_over(opt, opt.set_params(state, TARGET), opt, state.params), state)
    with pytest.raises(ValueError, match=r"'shift' has shape \(2,\), but \(3,\)"):
        opt.update(state, grad | {"shift": jnp.ones(2)})


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_their_slots_are_sharded_as_they_are(axis_type):
    rows = NamedSharding(jax.make_mesh((8,), ("x",), axis_types=(axis_type,)), P("x"))
    params, opt = jax.device_put(PARAMS["kernel"], rows), o.Adam()
    state = opt.update(opt.init(params), params)
    arrays = jax.tree.leaves((state.params, state.slots))
    assert [x.sharding.shard_shape(x.shape) for x in arrays] == [(1, 3), (1, 3, 2), (1, 3, 2)]
