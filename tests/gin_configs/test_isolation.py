"""`load` neither reads nor changes the gin configuration of the program around it."""

import concurrent.futures
import contextlib

import gin
import pytest

from gin_configs import load
from optimizers import SGD, Adam

pytestmark = pytest.mark.filterwarnings("error")

SINGLETON = ["optimizer = @shared/singleton()", "shared/singleton.constructor = @Adam"]


def visible_state():
    return (
        gin.config_str(),
        gin.operative_config_str(),
        gin.config_is_locked(),
        gin.current_scope(),
        dict(gin.config._SINGLETONS),
        list(gin.config._PARSE_CONTEXTS),
    )


@pytest.mark.parametrize("locked", [False, True])
@pytest.mark.parametrize(
    ("binding", "error"),
    [
        ("Adam.beta2 = 0.5", None),
        ("\n".join(SINGLETON), None),
        ("Adam.beta2 = true", ValueError),
        ("Adam.beta2 = 2.0", ValueError),
        ("SGD.learning_rate = 1.0", ValueError),
        ("include 'missing.gin'", FileNotFoundError),
    ],
)
def test_gin_is_left_as_found(locked, binding, error):
    gin.parse_config(["import math", "Adam.beta1 = 0.25", "outer/Adam.epsilon = 0.5"])
    gin.config.singleton_value("mine", Adam)
    if locked:
        gin.finalize()
    with gin.config_scope("outer"):
        before = visible_state()
        with pytest.raises(error) if error else contextlib.nullcontext():
            load("adamw.gin", bindings=["import json", binding])
        assert visible_state() == before
        assert (Adam().beta1, Adam().epsilon) == (0.25, 0.5)


def test_result_ignores_bindings_macros_singletons_and_search_paths(write, monkeypatch):
    expected = Adam()
    gin.parse_config(["Adam.epsilon = 0.5", "optimizer/Adam.beta1 = 0.5", "RATE = 0.5"])
    gin.config.singleton_value("shared", SGD)
    monkeypatch.setattr(gin.config, "_LOCATION_PREFIXES", ["", "elsewhere"])
    write("optimizer = @SGD()", "elsewhere/adam.gin")
    with gin.config_scope("outer"):
        assert load("adam.gin") == load(bindings=SINGLETON) == expected
    with pytest.raises(ValueError, match="%RATE is never defined"):
        load("adam.gin", bindings=["Adam.beta1 = %RATE"])


def test_one_load_does_not_reach_the_next():
    assert load("adam.gin", bindings=["Adam.epsilon = 0.5"]) == Adam(epsilon=0.5)
    assert load("adam.gin") == Adam()


def test_imported_module_registers_under_a_lock_but_binds_nothing(
    write, tmp_path, monkeypatch, own_registry
):
    module = """\
import gin
gin.external_configurable(lambda: 0.5, "half", "lab")
gin.bind_parameter("optimizers.Adam.epsilon", 0.5)
"""
    write(module, "lab_rates.py")
    monkeypatch.syspath_prepend(tmp_path)
    gin.finalize()
    run = write('import lab_rates\ninclude "adam.gin"\nAdam.learning_rate = @half()')
    assert load(run) == load(run) == Adam(0.5)
    assert gin.config_is_locked()


def test_another_thread_keeps_the_programs_bindings_during_a_load(own_registry):
    def rate_seen_by_another_thread():
        with concurrent.futures.ThreadPoolExecutor() as pool:
            return pool.submit(lambda: Adam().beta1).result()

    gin.external_configurable(rate_seen_by_another_thread, "seen", "lab")
    gin.bind_parameter("Adam.beta1", 0.25)
    optimizer = load("adam.gin", bindings=["Adam.learning_rate = @seen()"])
    assert (optimizer.learning_rate, optimizer.beta1) == (0.25, 0.9)


def test_loads_in_several_threads():
    rates = [0.5 + i for i in range(16)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        loaded = pool.map(lambda r: load("sgd.gin", bindings=[f"SGD.learning_rate={r}"]), rates)
    assert list(loaded) == [SGD(rate) for rate in rates]


def test_load_inside_a_configurable_that_gin_is_building(own_registry):
    gin.external_configurable(lambda: load("adam.gin"), "shipped_adam", "lab")
    bindings = ["optimizer = @AGC()", "AGC.opt = @shipped_adam()", "AGC.clip = 0.5"]
    optimizer = load(bindings=bindings)
    assert (optimizer.opt, optimizer.clip) == (Adam(), 0.5)


def test_dynamic_registration(write, own_registry):
    header = "from __gin__ import dynamic_registration\nimport optimizers as o\n"
    assert load(write(header + "optimizer = @o.Adam()\no.Adam.beta1 = 0.5")) == Adam(beta1=0.5)
    with pytest.raises(ValueError, match=r"line 3: No class or function named `o\.Adma`"):
        load(write(header + "optimizer = @o.Adma()"))
