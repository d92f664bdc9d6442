import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from optimizers import (
    SGD,
    Accumulate,
    Freeze,
    GlobalNormClip,
    Grafted,
    Partition,
    PerExampleClip,
    WeightDecay,
)
from tests.helpers import assert_close, random_tree, run
from tests.subclasses import each_kind, moved


def step(opt, grad, shapes):
    params = {name: np.zeros(shape, "f") for name, shape in shapes.items()}
    return jax.tree.map(jnp.negative, opt.update(opt.init(params), grad).params)


@each_kind
def test_against_optax(inner):
    params, grads = random_tree(0), random_tree(1, leading=(2, 5))
    leaves, treedef = jax.tree.flatten(grads)
    sums, clipped = jax.jit(jax.vmap(lambda g: optax.per_example_global_norm_clip(g, 6.0)))(leaves)
    assert 0 < clipped.sum() < 10
    means = treedef.unflatten([np.asarray(total) / 5 for total in sums])
    assert_close(run(PerExampleClip(inner, 6.0), params, grads).params, moved(params, means))


def test_a_non_finite_example_counts_as_zeros():
    grad = {"a": np.float32([3, np.nan, 1, 0]), "b": np.float32([4, 1, np.inf, 0])}
    assert_close(step(PerExampleClip(SGD(1.0)), grad, {"a": (), "b": ()}), {"a": 0.15, "b": 0.2})


def test_float16_examples_do_not_overflow():
    grad = {"w": np.float16([[300, 400]])}
    assert_close(step(PerExampleClip(SGD(1.0)), grad, {"w": 2}), {"w": np.array([0.6, 0.8])})


def test_a_frozen_leaf_is_in_no_examples_norm():
    opt = PerExampleClip(Freeze(SGD(1.0), "b"))
    for frozen in (None, np.float32([1e9, np.nan])):
        grad = {"a": np.float32([2, 0.5]), "b": frozen}
        assert_close(step(opt, grad, {"a": (), "b": ()}), {"a": 0.75, "b": 0.0})


def test_only_its_own_group_takes_examples():
    opt = Partition([("a", PerExampleClip(SGD(1.0))), ("b", SGD(1.0))])
    grad = {"a": np.float32([2, 0.5]), "b": np.float32(3)}
    assert_close(step(opt, grad, {"a": (), "b": ()}), {"a": 0.75, "b": 3.0})


@pytest.mark.parametrize(
    ("opt", "want"),
    [
        (PerExampleClip(Accumulate(SGD(1.0), 2)), 1 - (1 + 0.5 - 1 + 0) / 4),
        (PerExampleClip(WeightDecay(SGD(1.0), 0.5, None, "l2")), (1 / 2 - 0.75) / 2 + 0.5),
    ],
    ids=["accumulate", "decay"],
)
def test_wrappers_inside_see_the_mean(opt, want):
    state = run(opt, np.float32(1), np.float32([[2, 0.5], [-3, 0]]))
    assert_close(state.params, want)


@pytest.mark.parametrize(("mode", "want"), [("decoupled", 1 - 0.5 - 0.5), ("l2", 1 - 0.75)])
def test_decay_outside(mode, want):
    opt = WeightDecay(PerExampleClip(SGD(1.0)), 0.5, None, mode)
    assert_close(run(opt, np.float32(1), np.float32([[2, 0]])).params, want)


def test_the_derivative_of_max_norm_is_finite_beside_a_zero_example():
    grad = {"w": np.float32([[3, 4], [0, 0]])}
    slope = jax.grad(lambda c: step(PerExampleClip(SGD(1.0), c), grad, {"w": 2})["w"].sum())
    assert_close(jax.jit(slope)(1.0), 0.7)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"a": (3, 3), "b": (3,)}, r"'a' has shape \(3, 3\), but \(examples, 3, 3\) is expected"),
        ({"a": (5, 3, 3), "b": (4, 3)}, r"'b' has shape \(4, 3\), but \(5, 3\) is expected"),
        ({"a": (0, 3, 3), "b": (0, 3)}, r"'a' has shape \(0, 3, 3\)"),
    ],
)
def test_gradients_without_one_axis_of_examples(shapes, message):
    with pytest.raises(ValueError, match=message):
        step(PerExampleClip(SGD()), random_tree(0, shapes), {"a": (3, 3), "b": 3})


@pytest.mark.parametrize(
    "around",
    [GlobalNormClip, PerExampleClip, lambda opt: Accumulate(opt, 2), lambda o: Grafted(o, SGD())],
)
def test_a_wrapper_that_needs_one_gradient_is_refused_outside(around):
    with pytest.raises(ValueError, match="Put PerExampleClip outside it"):
        around(PerExampleClip(SGD())).init({"w": np.ones(2, "f")})


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("differentiate", [jax.grad, jax.jacfwd])
def test_a_bad_example_has_the_meta_gradient_of_zeros(bad, differentiate):
    @jax.jit
    def meta_gradient(examples):
        def loss(settings):
            opt = PerExampleClip(SGD(settings["rate"]), settings["limit"])
            state = opt.init(jnp.ones(2))
            for _ in range(2):
                state = opt.update(state, examples + state.params)
            return jnp.sum(state.params**3)

        return differentiate(loss)({"rate": 0.1, "limit": 1.5})

    def without_the_bad_one(settings):
        params = jnp.ones(2)
        for _ in range(2):
            grad = good + params
            factors = jnp.minimum(1, settings["limit"] / jnp.linalg.norm(grad, axis=1))
            params -= settings["rate"] * (factors @ grad) / 3
        return jnp.sum(params**3)

    good = jnp.array([[3.0, 4.0], [-0.5, -0.2]])
    want = jax.grad(without_the_bad_one)({"rate": 0.1, "limit": 1.5})
    assert_close(meta_gradient(jnp.vstack([good, jnp.array([bad, 1.0])])), want)
