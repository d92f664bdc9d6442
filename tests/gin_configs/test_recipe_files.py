"""The files written with ordinary classes train as the recipe functions do."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gin_configs import load
from optimizers import from_big_vision, from_merlot_reserve

TOTAL = 100_000
# Three steps each in the warm-up, after it, and in the cool-down.
STEPS = np.array([start + i for start in (900, 12_000, 70_000) for i in range(3)], np.int32)
SHAPES = {
    "img/embedding/kernel": (3, 4),
    "txt/dense/kernel": (32, 33),
    "txt/dense/bias": (2, 3),
    "txt/norm/scale": (4,),
    "head/kernel": (4, 2),
}


def big_vision(optax_name, **config):
    config = {"optax_name": optax_name, "grad_clip_norm": 1.0, **config}
    return from_big_vision(config, total_steps=TOTAL)


RECIPES = {
    "vit_s16.gin": lambda: big_vision(
        "scale_by_adam",
        optax={"mu_dtype": "bfloat16"},
        lr=1e-3,
        wd=1e-4,
        schedule={"decay_type": "cosine", "warmup_steps": 10_000},
    ),
    "bit.gin": lambda: big_vision(
        "big_vision.momentum_hp",
        lr=1.6,
        wd=1.6e-3,
        schedule={"decay_type": "cosine", "warmup_steps": 1_000},
    ),
    "vit_g.gin": lambda: big_vision(
        "big_vision.scale_by_adafactor",
        lr=8e-4,
        wd=2.4e-5,
        wd_mults=[(".*head/kernel", 100.0), (".*/kernel", 1.0)],
        schedule={
            "decay_type": "rsqrt",
            "timescale": 10_000,
            "warmup_steps": 10_000,
            "cooldown_steps": 50_000,
        },
    ),
    "lit.gin": lambda: big_vision(
        "big_vision.scale_by_adafactor",
        lr=1e-3,
        wd=0.01,
        schedule=[("img/.*", None), (".*", {"decay_type": "cosine", "warmup_percent": 0.03})],
    ),
    "merlot_reserve.gin": lambda: from_merlot_reserve(
        {
            "learning_rate": 4e-4,
            "num_train_steps": 750_000,
            "num_warmup_steps": 3_750,
            "weight_decay_rate": 0.1,
            "eps": 1e-6,
        }
    ),
}


def trajectory(opt, params, grads):
    def step(state, inputs):
        iteration, grad = inputs
        state = opt.update(state.replace(iteration=iteration), grad)
        return state, state.params

    run = jax.jit(lambda: jax.lax.scan(step, opt.init(params, num_steps=TOTAL), (STEPS, grads))[1])
    return run()


@pytest.mark.parametrize("name", RECIPES)
def test_follows_the_recipes_trajectory(name):
    rng = np.random.default_rng(0)
    params = {path: rng.standard_normal(shape, np.float32) for path, shape in SHAPES.items()}
    grads = {p: rng.standard_normal((len(STEPS), *s), np.float32) for p, s in SHAPES.items()}
    got, want = (trajectory(opt, params, grads) for opt in (load(name), RECIPES[name]()))
    for path in SHAPES:
        # Far below the smallest effect compared here, a decay of 2.4e-5 a step.
        np.testing.assert_allclose(got[path], want[path], rtol=1e-6, atol=1e-7, err_msg=path)


def test_haiku_decay_goes_by_name():
    decayed = [("net/linear", "w"), ("net/gate", "gain")]
    spared = [("net/linear", "b"), ("net/layer_norm", "scale"), ("net/stem_bn", "scale")]
    spared += [("net/batch_norm_1", "offset"), ("linear_classifier", "w")]
    params = {}
    for module, name in decayed + spared:
        params.setdefault(module, {})[name] = np.ones((2, 2) if name == "w" else 2, np.float32)
    opt = load("haiku_decay.gin", bindings=["SGDM.learning_rate = 1.0"])
    moved = jax.jit(lambda p: opt.update(opt.init(p), jax.tree.map(jnp.zeros_like, p)).params)
    result = moved(params)
    for module, name in decayed + spared:
        expected = 1 - 1e-4 if (module, name) in decayed else 1
        np.testing.assert_allclose(result[module][name], expected, rtol=1e-7)


def test_recipe_functions_can_be_called_from_gin():
    config = {"optax_name": "scale_by_adam", "lr": 0.1, "schedule": {"decay_type": "cosine"}}
    bindings = [
        "optimizer = @from_big_vision()",
        f"from_big_vision.config = {config}",
        "from_big_vision.total_steps = 10",
    ]
    assert load(bindings=bindings) == from_big_vision(config, total_steps=10)
    with pytest.raises(ValueError, match=r"Nothing uses `Adam\.beta1`"):
        load(bindings=[*bindings, "Adam.beta1 = 0.5"])
