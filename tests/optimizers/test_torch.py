"""The torch.optim table of docs/migrating.md. These run only where PyTorch is installed."""

import jax.numpy as jnp
import numpy as np
import pytest

import optimizers as o
from tests.helpers import random_tree, run

torch = pytest.importorskip("torch")

WEIGHT, GRADS = random_tree(0, (24, 12)), random_tree(1, (24, 12), leading=(20,))
OUTPUTS_FIRST = [(".*", 0)]
FLOAT32 = 1e-3
# PyTorch's Muon iterates in bfloat16.
BFLOAT16 = 3e-2


def l2(opt):
    return o.WeightDecay(opt, 0.1, mask=None, mode="l2")


def adafactor(rate):
    return o.Adafactor(
        lambda t: jnp.minimum(rate, (t + 1.0) ** -0.5),
        1,
        beta2_cap=1.0,
        clipping_threshold=1.0,
        momentum=None,
        multiply_by_parameter_scale=True,
    )


def muon(**settings):
    return o.WeightDecay(o.Muon(0.01, out_axes=OUTPUTS_FIRST, **settings), 0.1)


def assert_moves_like_torch(opt, name, keywords, tolerance=FLOAT32, clip=lambda weights: None):
    weight = torch.tensor(np.array(WEIGHT))
    theirs = getattr(torch.optim, name)([weight], **({"lr": 0.01} | keywords))
    for grad in np.array(GRADS):
        weight.grad = torch.tensor(grad)
        clip([weight])
        theirs.step()
    error = np.linalg.norm(run(opt, WEIGHT, GRADS).params - weight.numpy())
    assert error < tolerance * np.linalg.norm(weight.numpy() - WEIGHT)


@pytest.mark.parametrize(
    ("name", "keywords", "opt"),
    [
        ("SGD", {}, o.SGD(0.01)),
        ("SGD", {"momentum": 0.9, "weight_decay": 0.1}, l2(o.SGDM(0.01))),
        ("SGD", {"momentum": 0.9, "nesterov": True}, o.SGDM(0.01, nesterov=True)),
        ("Adam", {"weight_decay": 0.1}, l2(o.Adam(0.01))),
        ("AdamW", {}, o.WeightDecay(o.Adam(0.01), 0.01, mask=None)),
        ("RMSprop", {"momentum": 0.5, "weight_decay": 0.1}, l2(o.RMSProp(0.01, 0.99, 1e-16, 0.5))),
        ("Adafactor", {"lr": 0.3}, adafactor(0.3)),
    ],
)
def test_rules(name, keywords, opt):
    assert_moves_like_torch(opt, name, keywords)


def test_muon():
    assert_moves_like_torch(muon(), "Muon", {}, BFLOAT16)
    matched = {"adjust_lr_fn": "match_rms_adamw"}
    assert_moves_like_torch(muon(consistent_rms=0.2), "Muon", matched, BFLOAT16)


@pytest.mark.parametrize(
    ("function", "wrapper"),
    [("clip_grad_value_", o.GradientClip), ("clip_grad_norm_", o.GlobalNormClip)],
)
def test_clipping(function, wrapper):
    clip = getattr(torch.nn.utils, function)
    assert_moves_like_torch(wrapper(o.SGD(0.01), 0.5), "SGD", {}, clip=lambda w: clip(w, 0.5))
