"""`Monitor`, against norms in NumPy of what went in and of how the parameters moved."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import optimizers as o
from learned_opt_base import to_optax
from tests.helpers import assert_close, random_tree, run

pytestmark = pytest.mark.usefixtures("unoptimized")

PARAMS, GRAD, GRADS = random_tree(0), random_tree(1), random_tree(2, leading=(6,))
KINDS = ("grad_norm", "step_norm", "param_norm", "non_finite")


def length(tree):
    return np.linalg.norm(np.hstack([np.ravel(np.float64(x)) for x in jax.tree.leaves(tree)]))


def measured(opt, state, kind):
    return {
        name.removeprefix(f"{kind}/"): value
        for name, value in opt.metrics(state).items()
        if name.startswith(f"{kind}/")
    }


def by_leaf(tree):
    return {f"{module}/{name}": x for module in tree for name, x in tree[module].items()}


def lengths(groups):
    return {name: length(group) for name, group in groups.items()}


@pytest.mark.parametrize(
    ("groups", "split"),
    [
        (None, by_leaf),
        (9, by_leaf),
        (1, dict),
        (
            [("head/.*", "weights"), (o.Weights(), "weights")],
            lambda tree: {"weights": [tree["head"], tree["dense"]["kernel"]]},
        ),
    ],
)
def test_groups(groups, split):
    opt = o.Monitor(o.Adam(0.1), groups)
    state = opt.update(opt.init(PARAMS), GRAD)
    step = jax.tree.map(jnp.subtract, PARAMS, state.params)
    for kind, tree in zip(KINDS, (GRAD, step, PARAMS, jax.tree.map(jnp.zeros_like, GRAD))):
        assert_close(measured(opt, state, kind), lengths(split(tree)))


ADAM = o.Adam(o.Cosine(0.1))
INSIDE = {
    "decay": o.WeightDecay(ADAM, 0.5),
    "gate": o.Accumulate(ADAM, 2),
    "gate in a group": o.Partition([("head/.*", o.Accumulate(ADAM, 2)), (".*", ADAM)]),
}


@pytest.mark.parametrize("every", [1, 3])
@pytest.mark.parametrize("inner", INSIDE.values(), ids=INSIDE)
def test_it_changes_no_step_and_keeps_the_last_measurement(inner, every):
    opt = o.Monitor(inner, 1, every)
    update, state = jax.jit(opt.update), opt.init(PARAMS, num_steps=6)
    want = [dict.fromkeys(PARAMS, 0.0)] * 3
    for call in range(6):
        grad, before = jax.tree.map(lambda g, call=call: g[call], GRADS), state.params
        state = update(state, grad)
        if (call + 1) % every == 0:
            want = [*map(lengths, (grad, jax.tree.map(jnp.subtract, before, state.params), before))]
        assert_close([measured(opt, state, kind) for kind in KINDS[:3]], want)
    plain = run(inner, PARAMS, GRADS)
    assert_close(state.params, plain.params, rtol=1e-6, atol=1e-7)
    assert opt.metrics(state)["step"] == inner.metrics(plain)["step"]


def test_inside_accumulate_it_sees_the_mean_and_counts_groups():
    opt = o.Accumulate(o.Monitor(o.SGD(2.0), every=2), 2)
    metrics = opt.metrics(run(opt, 0.0, jnp.float32([1, 1, 3, 5, 9, 9])))
    assert [metrics[f"{kind}/root"] for kind in KINDS] == [4, 8, 2, 0]


@pytest.mark.parametrize("gate", [o.SkipNonFinite, o.SkipSpikes, o.LossScale])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.float16])
def test_outside_a_gate_it_names_the_leaf_that_was_turned_away(gate, dtype):
    opt = o.Monitor(gate(o.Adam()))
    good = jax.tree.map(dtype, GRAD)
    bad = good | {"dense": good["dense"] | {"bias": dtype([np.nan, 1, -np.inf, np.inf])}}
    state = opt.update(opt.update(opt.init(PARAMS), good), bad)
    counts = measured(opt, state, "non_finite")
    assert counts == {"dense/bias": 3, "dense/kernel": 0, "head/kernel": 0}
    assert not any(measured(opt, state, "step_norm").values())
    assert np.isfinite(measured(opt, state, "grad_norm")["dense/kernel"])
    assert not any(measured(opt, opt.update(state, good), "non_finite").values())


def test_a_loss_scale_inside_is_divided_out():
    opt = o.Monitor(o.Accumulate(o.LossScale(o.SGD(), 8.0, growth_interval=1), 1))
    state = opt.init(0.0)
    for scale in (8, 16, 32):
        state = opt.update(state, jnp.float16(3 * scale))
        assert opt.metrics(state)["grad_norm/root"] == 3


def test_frozen_leaves_are_absent_and_a_member_reports_its_own():
    opt = o.Monitor(o.Freeze(o.SGD(), "dense/.*"), 1)
    assert set(measured(opt, opt.init(PARAMS), "grad_norm")) == {"head"}
    opt = o.Partition([("dense/.*", o.SGD()), (".*", o.Monitor(o.SGD(), 1))])
    state = opt.update(opt.init(PARAMS), GRAD)
    assert_close(measured(opt, state, "1/grad_norm"), {"head": length(GRAD["head"])})


def test_examples_count_as_their_mean_and_each_nan_is_counted():
    opt = o.Monitor(o.PerExampleClip(o.SGD()), 1)
    grads = GRADS | {"head": {"kernel": GRADS["head"]["kernel"].at[:2, 0, 0].set(jnp.nan)}}
    state = opt.update(opt.init(PARAMS), grads)
    mean = jax.tree.map(lambda g: g.mean(0), GRADS["dense"])
    assert_close(opt.metrics(state)["grad_norm/dense"], length(mean))
    assert measured(opt, state, "non_finite") == {"dense": 0, "head": 2}


@pytest.mark.parametrize("every", [1, 2])
def test_stacked_layers_are_told_apart(every):
    shapes = {"blocks": {"w": (3, 4, 2), "b": (3, 2)}, "head": (3, 2)}
    params, grads = random_tree(0, shapes), random_tree(1, shapes, leading=(2,))
    opt = o.Stacked(o.Monitor(o.SGD(0.5), 1, every), "blocks/.*")
    last = jax.tree.map(lambda g: g[1], grads)
    layers = {f"blocks/{i}": [g[i] for g in last["blocks"].values()] for i in range(3)}
    want, state = lengths(last | layers), run(opt, params, grads)
    assert_close(measured(opt, state, "grad_norm"), want)
    assert_close(measured(opt, state, "step_norm"), {name: x / 2 for name, x in want.items()})

    grads["blocks"]["w"] = grads["blocks"]["w"].at[1, 2, 0].set(jnp.nan)
    counts = measured(opt, run(opt, params, grads), "non_finite")
    assert counts == {"blocks": 2, "blocks/0": 0, "blocks/1": 0, "blocks/2": 2, "head": 0}


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_a_float16_nan_is_found_on_the_device_that_holds_its_layer(axis_type):
    mesh = jax.make_mesh((4,), ("x",), (axis_type,), devices=jax.devices("cpu")[:4])
    params = jnp.ones((4, 2))
    params, grad = jax.device_put(
        ({"w": params}, {"w": jnp.float16(params).at[3, 1].set(jnp.nan)}),
        jax.NamedSharding(mesh, jax.P("x")),
    )
    opt = o.Stacked(o.Monitor(o.SkipNonFinite(o.SGD())), "w")
    state = opt.update(opt.init(params), grad)
    assert measured(opt, state, "non_finite") == {"w": 1, "w/0": 0, "w/1": 0, "w/2": 0, "w/3": 1}
    assert jax.jit(opt.metrics)(state)["skipped"] == 1


def test_a_group_of_stacked_and_plain_leaves_has_one_norm():
    opt = o.Stacked(o.Monitor(o.SGD(), [(".*", "all")]), ".*/kernel")
    state = opt.update(opt.init(PARAMS), GRAD)
    assert_close(measured(opt, state, "grad_norm"), {"all": length(GRAD)})


def test_half_precision_is_measured_in_float32():
    opt = o.Monitor(o.SGD(1e-9))
    state = opt.update(opt.init(jnp.full(4, 6e4, jnp.float16)), jnp.full(4, 1024, jnp.float16))
    got = [opt.metrics(state)[f"{kind}/root"] for kind in KINDS]
    assert_close(got, [2048, 2048e-9, 12e4, 0], atol=0)


def test_a_finite_gradient_whose_squares_overflow_has_its_norm():
    opt = o.Monitor(o.SGD(0.0), 1)
    grad = jax.tree.map(lambda g: g * 1e30, GRAD)
    state = opt.update(opt.init(PARAMS), grad)
    assert_close(measured(opt, state, "grad_norm"), lengths(grad))
    assert not any(measured(opt, state, "non_finite").values())


def test_the_state_of_to_optax_has_the_metrics():
    opt = o.Monitor(o.SGD(), [(o.Weights(), "weights")])
    tx = to_optax(opt)
    _, state = tx.update(GRAD, tx.init(PARAMS), PARAMS)
    want = length([GRAD["head"], GRAD["dense"]["kernel"]])
    assert_close(measured(opt, state, "grad_norm"), {"weights": want})


@pytest.mark.parametrize("groups", [0, "dense", [("dense/.*", 3)], ["dense/.*"]])
def test_bad_groups_are_named(groups):
    with pytest.raises((TypeError, ValueError), match="groups must be"):
        o.Monitor(o.SGD(), groups)


def test_a_pattern_that_matches_nothing_is_named():
    with pytest.raises(ValueError, match="'dens' matches no parameter"):
        o.Monitor(o.SGD(), [("dens", "dense")]).init(PARAMS)
