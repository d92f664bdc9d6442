"""The rule that `optax_name` and `optax` stand for in a big_vision config."""

import difflib
import inspect
from typing import Any, NamedTuple

from learned_opt_base import UpdateRule
from learned_opt_base.arguments import instance_of
from learned_opt_base.extend import unbound
from optimizers.adafactor import Adafactor
from optimizers.adam import Adam
from optimizers.recipes.config import Config, is_set
from optimizers.recipes.optax_direction import OptaxDirection, optax_functions
from optimizers.sgd import SGD
from optimizers.sgdm import SGDM


class _Native(NamedTuple):
    """One of our rules, and its name for each keyword of the config."""

    cls: type[UpdateRule]
    arguments: dict[str, str]


def _same(*names: str) -> dict[str, str]:
    return dict(zip(names, names))


_NATIVE = {
    "scale_by_adam": _Native(
        Adam,
        {
            "b1": "beta1",
            "b2": "beta2",
            "eps": "epsilon",
            "eps_root": "epsilon_root",
            "mu_dtype": "moment_dtype",
        },
    ),
    "big_vision.scale_by_adafactor": _Native(
        Adafactor,
        _same("min_dim_size_to_factor", "decay_rate", "decay_offset", "beta2_cap")
        | _same("clipping_threshold", "momentum", "multiply_by_parameter_scale")
        | {"dtype_momentum": "moment_dtype", "eps": "epsilon"},
    ),
    "big_vision.momentum_hp": _Native(
        SGDM, _same("momentum", "nesterov") | {"dtype": "moment_dtype"}
    ),
    "big_vision.sgd": _Native(SGD, {}),
    "identity": _Native(SGD, {}),
}


def read_rule(config: Config) -> UpdateRule:
    """The rule at rate 1."""
    name = config.get("optax_name", instance_of(str, "a string"))
    native, functions = _NATIVE.get(name), optax_functions()
    if name in functions:
        known = list(inspect.signature(functions[name]).parameters)
    elif native:
        known = list(native.arguments)
    else:
        nearest = [full for full in _NATIVE if full.endswith(f".{name}")]
        nearest += difflib.get_close_matches(name, [*_NATIVE, *functions], n=1, cutoff=0)
        raise ValueError(
            f"{config.where}: optax_name {name!r} is unknown. Did you mean {nearest[0]!r}?"
        )
    section = Config(config.get("optax", default={}), f"{config.where}.optax for {name!r}")
    section.refuse_unknown(known)
    keywords = {key: section.entries[key] for key in section.keys}
    with section.blamed():
        if native and keywords.keys() <= native.arguments.keys():
            return _build(native.cls, {native.arguments[k]: v for k, v in keywords.items()})
        return unbound(OptaxDirection, 1.0, name, keywords)


def _build(cls: type[UpdateRule], arguments: dict[str, Any]) -> UpdateRule:
    for name in arguments.keys() & {"momentum", "clipping_threshold"}:
        if not is_set(arguments[name]):
            arguments[name] = None
    if cls is Adam and arguments.get("moment_dtype") is not None:
        arguments["moment_dtype"] = (arguments["moment_dtype"], None)
    if cls is SGDM:
        if "momentum" in arguments and arguments["momentum"] is None:
            return unbound(SGD, 1.0)
        arguments.setdefault("moment_dtype", "bfloat16")
    return unbound(cls, 1.0, **arguments)
