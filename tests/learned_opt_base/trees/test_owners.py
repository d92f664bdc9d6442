"""Each slot's parameter and axes come from how it was made, whatever its path and its lengths."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import optimizers as o
from learned_opt_base import UpdateRule, Wrapper, describe
from learned_opt_base.trees.propagation import tie


class Keeps(UpdateRule):
    """Keeps what `make` returns for each leaf."""

    make: object = None

    def init_slots(self, params, ctx):
        return jax.tree.map(self.make, params)

    def direction(self, slots, grad, params, ctx):
        return grad, slots


PAIR = Keeps(make=lambda p: (jnp.zeros(p.shape), jnp.zeros(p.shape)))


def on_mesh(shape, spec, axis_type):
    mesh = jax.make_mesh((4, 2), ("x", "y"), axis_types=(axis_type,) * 2)
    return jax.device_put(jnp.ones(shape), NamedSharding(mesh, spec))


def shard_shapes(tree):
    return [x.sharding.shard_shape(x.shape) for x in jax.tree.leaves(tree)]


each_init = pytest.mark.parametrize(
    ("wrap", "axis_type"),
    [(lambda f: f, AxisType.Auto), (jax.jit, AxisType.Auto), (jax.jit, AxisType.Explicit)],
    ids=["eager", "jit", "explicit"],
)


@pytest.mark.parametrize("container", [list, tuple])
@pytest.mark.parametrize("opt", [PAIR, o.Grafted(PAIR, o.SGD()), o.SkipNonFinite(PAIR)])
def test_bytes_of_a_tuple_for_each_leaf_of_a_sequence(container, opt):
    rows = describe(opt, container([jnp.zeros(1000), jnp.zeros(10)])).rows
    assert [row.state_bytes for row in rows] == [8000, 80]


def test_a_tuple_of_trees_is_told_from_a_tree_of_tuples():
    class Trees(Keeps):
        def init_slots(self, params, ctx):
            return jax.tree.map(jnp.zeros_like, params), jax.tree.map(jnp.ones_like, params)

    rows = describe(Trees(), (jnp.zeros(1000), jnp.zeros(10))).rows
    assert [row.state_bytes for row in rows] == [8000, 80]


def test_a_slot_that_only_shares_a_name_belongs_to_no_parameter():
    class Counts(Keeps):
        def init_slots(self, params, ctx):
            return {"w": jnp.zeros(8), "mean": jax.tree.map(jnp.zeros_like, params)}

    described = describe(Counts(), {"w": jnp.zeros(8)})
    assert (described.rows[0].state_bytes, described.shared_bytes) == (32, 32)


def test_a_tree_put_together_by_hand_is_read_by_its_structure():
    class ByName(Keeps):
        def init_slots(self, params, ctx):
            return {name: jnp.zeros(params[name].shape) for name in params}

    params = {"a": on_mesh((8,), P("x"), AxisType.Auto), "b": on_mesh((4,), P(), AxisType.Auto)}
    assert [row.state_bytes for row in describe(ByName(), params).rows] == [32, 16]
    assert shard_shapes(ByName().init(params).slots) == [(2,), (4,)]


@each_init
def test_each_slot_of_a_tuple_has_the_sharding_of_its_own_parameter(wrap, axis_type):
    params = [on_mesh((8,), P("x"), axis_type), on_mesh((8,), P("y"), axis_type)]
    assert shard_shapes(wrap(PAIR.init)(params).slots) == [(2,), (2,), (4,), (4,)]


@each_init
def test_the_axes_of_a_square_are_told_apart(wrap, axis_type):
    def make(p):
        rows, columns = p.shape
        shapes = (rows,), (columns,), (columns, rows), (8,), (8, columns)
        return [jnp.zeros(shape) for shape in shapes]

    state = wrap(Keeps(make=make).init)(on_mesh((8, 8), P("x", "y"), axis_type))
    assert shard_shapes(state.slots) == [(2,), (4,), (4, 2), (8,), (8, 4)]


def test_boxes_name_the_axes_of_a_square():
    opt = Keeps(make=lambda p: (jnp.zeros(p.shape[0]), jnp.zeros(p.shape[1]), jnp.zeros(p.T.shape)))
    slots = opt.init({"w": nn.Partitioned(jnp.ones((8, 8)), ("in", "out"))}).slots
    assert [box.names for box in slots["w"]] == [("in",), ("out",), ("out", "in")]


def test_a_threshold_beside_a_length_does_not_hide_the_axes():
    opt = Keeps(make=lambda p: [jnp.zeros(n) for n in p.shape if n <= 8])
    assert shard_shapes(opt.init(on_mesh((8, 8), P("x", "y"), AxisType.Auto)).slots) == [(2,), (4,)]


def test_a_closed_gate_holds_only_the_slots_of_its_own_leaves():
    class CountsTwice(Wrapper):
        def init_slots(self, params, ctx):
            return jax.tree.map(lambda p: (0.0, 0.0), params)

        def transform_step(self, step, slots, params, ctx):
            return step, jax.tree.map(lambda n: n + 1, slots)

    opt = CountsTwice(o.Partition([("0", o.Accumulate(o.SGD(), 2)), ("1", o.SGD())]))
    state = opt.update(opt.init([1.0, 1.0]), [1.0, 1.0])
    np.testing.assert_array_equal(state.slots.own, [(0, 0), (1, 1)])


def test_from_jax_0_12_ties_ignore_the_option_that_has_no_effect(monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (0, 12, 0))
    values = {**jax.config.values, "jax_use_shardy_partitioner": False}
    monkeypatch.setattr(type(jax.config), "values", property(lambda _: values))
    assert "sharding_group" in jax.jit(lambda x: tie(x, x + 1)).lower(jnp.ones(3)).as_text()
