"""One import line brings optax's factories into gin."""

import sys

import gin
import jax
import numpy as np
import optax
import pytest

from gin_configs import load
from optimizers import SGD, Adam
from tests.gin_configs.plain_gin import build_in_plain_gin

ADAMW = """\
import gin_configs.optax_factories
optimizer = @OptaxOptimizer()
OptaxOptimizer.tx = @optax.adamw()
optax.adamw.learning_rate = 0.1
optax.adamw.weight_decay = 0.5
"""
CHAIN = """\
import gin_configs.optax_factories
optimizer = @OptaxOptimizer()
OptaxOptimizer.tx = @optax.chain()
optax.chain.transforms = [@optax.clip(), @optax.sgd()]
optax.clip.max_delta = 1.5
optax.sgd.learning_rate = @optax.cosine_decay_schedule()
optax.cosine_decay_schedule.init_value = 0.1
optax.cosine_decay_schedule.decay_steps = 2
"""


@pytest.fixture(autouse=True)
def _not_yet_imported(own_registry, monkeypatch):
    monkeypatch.delitem(sys.modules, "gin_configs.optax_factories", raising=False)
    yield
    sys.modules.pop("gin_configs.optax_factories", None)


def assert_steps_like(opt, tx):
    def ours(params):
        state = opt.init(params)
        for _ in range(2):
            state = opt.update(state, state.params)
        return state.params

    def theirs(params):
        state = tx.init(params)
        for _ in range(2):
            updates, state = tx.update(params, state, params)
            params = optax.apply_updates(params, updates)
        return params

    start = np.array([1.0, -2.0], np.float32)
    np.testing.assert_allclose(jax.jit(ours)(start), jax.jit(theirs)(start), rtol=1e-6)


def test_adamw_in_load_in_plain_gin_and_from_the_operative_config(write):
    tx = optax.adamw(0.1, weight_decay=0.5)
    assert_steps_like(load(write(ADAMW)), tx)
    gin.parse_config(ADAMW)
    assert_steps_like(gin.get_configurable("optimizer/gin.macro")(), tx)
    assert_steps_like(load(write(gin.operative_config_str())), tx)


def test_chain_with_a_schedule(write):
    tx = optax.chain(optax.clip(1.5), optax.sgd(optax.cosine_decay_schedule(0.1, 2)))
    assert_steps_like(load(write(CHAIN)), tx)


DYNAMIC = """\
from __gin__ import dynamic_registration
import gin_configs.optax_factories
import optax
import optimizers
optimizer = @optimizers.OptaxOptimizer()
optimizers.OptaxOptimizer.tx = @optax.chain()
optax.chain.transforms = [@optax.clip(), @optax.sgd()]
optax.clip.max_delta = 1.5
optax.sgd.learning_rate = 0.1
"""


def test_chain_under_dynamic_registration(write):
    tx = optax.chain(optax.clip(1.5), optax.sgd(0.1))
    assert_steps_like(load(write(DYNAMIC)), tx)
    assert_steps_like(build_in_plain_gin(DYNAMIC), tx)
    assert_steps_like(load(write(gin.operative_config_str())), tx)
    with pytest.raises(ValueError, match=r"line 5: .*needs an import that gives `optax`"):
        load(write(DYNAMIC.replace("import optax\n", "")))


def test_registers_optimizers_and_leaves_our_names_alone():
    gin.parse_config("import gin_configs.optax_factories")
    for name in ("adam", "lamb", "lbfgs", "scale_by_factored_rms", "contrib.muon", "contrib.dog"):
        assert f"optax.{name}" in gin.config._REGISTRY
    assert "optax.apply_updates" not in gin.config._REGISTRY
    assert load(bindings=["optimizer = @Adam()"]) == Adam()
    assert load(bindings=["optimizer = @SGD()"]) == SGD()


def test_programs_own_registration_is_kept():
    gin.external_configurable(lambda: "mine", "adamw", "optax")
    gin.parse_config("import gin_configs.optax_factories")
    assert gin.get_configurable("optax.adamw")() == "mine"


def test_missing_import_is_named(write):
    with pytest.raises(ValueError, match=r"Add the line `import gin_configs\.optax_factories`"):
        load(write(ADAMW.replace("gin_configs.optax_factories", "optax")))


@pytest.mark.parametrize(
    ("binding", "advice"),
    [
        ("optimizer = @optax.adamw()", "Put an optax transformation in OptaxOptimizer"),
        ("OptaxOptimizer.tx = @optax.adamw", "@optax.adamw() in gin"),
        ("OptaxOptimizer.tx = @optax.adamww()", "Did you mean `optax.adamw`?"),
        ("OptaxOptimizer.tx = @optax.lamb()", "lamb needs `learning_rate`"),
        ("optax.adamw.learning_rate = '1e-3'", "Write 1e-3 without quotes"),
        ("optax.adamw.learning_rate = @optax.linear_schedule", "write @optax.linear_schedule()."),
    ],
)
def test_mistakes(write, binding, advice):
    with pytest.raises((ValueError, TypeError)) as caught:
        load(write(ADAMW + binding))
    assert str(caught.value).startswith("run.gin, line 6: ")
    assert advice in str(caught.value)
