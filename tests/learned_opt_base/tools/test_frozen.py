import jax
import numpy as np
import pytest
from flax import linen as nn

from learned_opt_base import Wrapper, replace_frozen
from optimizers import (
    SGD,
    Accumulate,
    Adam,
    Cosine,
    Freeze,
    Grafted,
    Muon,
    Partition,
    ScaleRate,
    Stacked,
    Weights,
    from_big_vision,
)
from tests.subclasses import Own

MATRIX = np.ones((2, 2), "f")


class FreezeA(Wrapper):
    def frozen_leaves(self, params, ctx):
        return ctx.select("a", params)


class LoggedFreeze(Freeze):
    def update(self, *args, **kwargs):
        return super().update(*args, **kwargs)


BIG_VISION = {"optax_name": "identity", "lr": 1, "schedule": [("a", None), (".*", {})]}


@pytest.mark.parametrize(
    ("opt", "frozen"),
    [
        (Adam(Cosine(1.0)), ""),
        (Own(), ""),
        (Freeze(Own(), "a"), "a"),
        (FreezeA(SGD()), "a"),
        (Accumulate(LoggedFreeze(SGD(), "b"), 2), "b"),
        (Freeze(Accumulate(Freeze(SGD(), "a"), 2), "c"), "ac"),
        (Partition([("a", None), (".*", Freeze(SGD(), "a|b"))]), "ab"),
        (Partition([("a", SGD()), (".*", Freeze(SGD(), "a|b"))]), "b"),
        (Grafted(SGD(), Freeze(SGD(), "c")), "c"),
        (Muon(mask="a", fallback=Freeze(SGD(), "b")), "b"),
        (Stacked(ScaleRate(Freeze(SGD(), "a"), [("b", [1, 2])]), ".*"), "a"),
        (from_big_vision(BIG_VISION, total_steps=3), "a"),
    ],
)
@pytest.mark.parametrize("leaf", [MATRIX, 1.5, True, "label"], ids=type)
def test_any_nesting_and_any_leaves(opt, frozen, leaf):
    result = replace_frozen(opt, dict.fromkeys("abc", leaf), None)
    assert result.keys() == set("abc")
    assert all(value is (None if name in frozen else leaf) for name, value in result.items())


def test_a_selector_reads_the_trees_shapes():
    tree = {"w": MATRIX, "gain": MATRIX[0]}
    assert replace_frozen(Freeze(SGD(), Weights()), tree, 0) == {"w": 0, "gain": tree["gain"]}
    assert replace_frozen(Stacked(Freeze(SGD(), Weights()), "w"), tree, 0) == tree


def test_none_stays_and_still_has_a_path():
    assert replace_frozen(Freeze(SGD(), "a"), {"a": None, "b": 1.0}, 0) == {"a": None, "b": 1.0}


def test_integers_are_replaced_only_if_selected():
    tree = {"base": np.int8(3), "count": np.int32(4), "w": np.float32(5)}
    assert replace_frozen(Freeze(SGD(), "base"), tree, 0) == tree | {"base": 0}
    assert replace_frozen(Partition([("w", None)]), tree, 0) == tree | {"w": 0}


def test_boxes_are_kept():
    tree = {"a": nn.Partitioned(MATRIX, ("x", None)), "b": MATRIX}
    result = replace_frozen(Freeze(SGD(), "a"), tree, 0)
    assert jax.tree.structure(result) == jax.tree.structure(tree)
    assert result["a"].value == 0


def test_a_tree_with_other_paths_is_refused():
    with pytest.raises(ValueError, match=r"'a' matches no parameter.*'params/a'"):
        replace_frozen(Freeze(SGD(), "a"), {"params": {"a": 1.0}}, 0)
