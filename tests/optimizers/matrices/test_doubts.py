"""Where only the user knows what a leaf is, `init` warns once, and an argument silences it."""

import warnings

import jax
import pytest

import optimizers as o
from learned_opt_base import describe
from optimizers.muon import hidden_weights
from tests import models

RULES = [o.Muon, o.NorMuon, o.SOAPMuon, o.Shampoo, o.SOAP]


def doubts(opt, params, call=lambda opt, params: jax.eval_shape(opt.init, params)):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call(opt, params)
    return [str(warning.message) for warning in caught]


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("model", [models.linen_transformer, models.nnx_transformer])
def test_a_transformer_with_the_usual_names_raises_none(rule, model):
    assert doubts(o.WeightDecay(o.AGC(rule()), 0.1), model()) == []


@pytest.mark.parametrize(
    ("path", "shape"),
    [
        ("transformer.wte.weight", (50, 16)),
        ("logits_dense/kernel", (16, 50)),
        ("tok_emb/weight", (50, 16)),
        ("moe/wi_0_bias", (4, 16)),
        ("Conv_0/kernel", (3, 3, 1, 32)),
    ],
)
def test_an_outer_layer_under_the_default_mask(path, shape):
    params = models.specs({path: shape, "mlp/kernel": (4, 4)})
    (doubt,) = doubts(o.Muon(), params)
    assert path in doubt and "mlp" not in doubt and "mask=HiddenWeights()" in doubt
    assert doubts(o.Muon(), params, describe) == [doubt]
    assert doubts(o.Muon(mask=o.HiddenWeights()), params) == []
    assert doubts(o.Muon(mask=hidden_weights, out_axes=[(".*", -1)]), params) == []


@pytest.mark.parametrize("build", [o.Muon, o.NorMuon, lambda **given: o.AGC(o.SGD(), **given)])
def test_a_weight_whose_outputs_may_come_first(build):
    params = models.specs({"up/weight": (8, 4), "square/weight": (4, 4), "down/kernel": (8, 4)})
    (doubt,) = doubts(build(), params)
    assert "up/weight" in doubt and "square" not in doubt and "out_axes=" in doubt
    assert doubts(build(out_axes=[(".*weight", 0)]), params) == []


@pytest.mark.parametrize("name", ["llama", "mixtral", "mamba"])
def test_a_torch_file_needs_one_argument(name):
    hidden, others = models.PUBLISHED[name]
    params = models.specs(hidden | others)
    assert len(doubts(o.NorMuon(), params)) == 1
    assert doubts(o.NorMuon(out_axes=[(".*weight", 0)]), params) == []


def test_haiku_and_equinox():
    assert doubts(o.NorMuon(), models.haiku_model()) == []
    assert doubts(o.NorMuon(out_axes=[(".*weight", 0)]), models.equinox_model()) == []


@pytest.mark.parametrize("rule", RULES)
def test_experts_and_scanned_layers_outside_stacked(rule):
    for params, stacked, named in [
        (models.specs({"experts/wi": (4, 8, 8)}), ".*", "experts/wi"),
        (models.linen_transformer(is_scanned=True), "block/.*", "block/Dense_0/kernel"),
    ]:
        (doubt,) = doubts(rule(), params)
        assert named in doubt and "Stacked" in doubt
        assert doubts(o.Stacked(rule(), stacked), params) == []


@pytest.mark.parametrize("rule", RULES)
def test_convolutions_are_no_stacks(rule):
    shapes = {"Conv_0/kernel": (3, 8, 8), "stem/kernel": (3, 3, 4, 8), "stem/bias": (8,)}
    assert doubts(rule(), models.specs(shapes)) == []


def test_heads_under_another_name():
    params = models.specs({"attn/q_proj/kernel": (16, 4, 4)})
    (doubt,) = doubts(o.Muon(), params)
    assert "out_axes=[(selector, (1, 2))]" in doubt
    assert doubts(o.Muon(out_axes=[(".*q_proj.*", (1, 2))]), params) == []


def test_a_bias_behind_a_dotted_key():
    params = models.specs({"attn.query.bias": (12, 64), "attn.query.kernel": (8, 12, 64)})
    (doubt,) = doubts(o.WeightDecay(o.SGD(), 0.1), params)
    assert "attn.query.bias" in doubt and "kernel" not in doubt
    assert doubts(o.WeightDecay(o.SGD(), 0.1, mask=o.HiddenWeights()), params) == []
