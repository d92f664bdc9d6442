"""Looks up the names of configurables and their arguments, and suggests one for a misspelling."""

import difflib
import inspect
from collections.abc import Collection, Iterable
from typing import TypeAlias

from gin import config as gin_config

Configurable: TypeAlias = gin_config.Configurable

MACRO = "gin.macro"
_OPTAX_MODULE = "gin_configs.optax_factories"
# What other libraries call an argument is often too far off for a spelling match.
_OTHER_NAMES = {
    "lr": "learning_rate",
    "learning_rate": "peak",
    "wd": "weight_decay",
    "eps": "epsilon",
    "b1": "beta1",
    "b2": "beta2",
    "optimizer": "opt",
}


def suggest(word: str, options: Iterable[str]) -> str:
    """A sentence that offers the closest option, or nothing if none is close."""
    by_lower_case = {option.lower(): option for option in sorted(options, reverse=True)}
    close = difflib.get_close_matches(word.lower(), by_lower_case, n=1)
    return f"Did you mean `{by_lower_case[close[0]]}`?" if close else ""


def is_registered(name: str) -> bool:
    return bool(gin_config._REGISTRY.matching_selectors(name))


def look_up(name: str, referenced: Collection[str] = ()) -> Configurable:
    """Finds what `name` stands for. Of several candidates, the only `referenced` one is meant."""
    try:
        configurable = gin_config._parse_context().get_configurable(name)
    except KeyError:
        candidates = sorted(gin_config._REGISTRY.matching_selectors(name))
        meant = [candidate for candidate in candidates if candidate in referenced]
        if len(meant) == 1:
            return gin_config._REGISTRY[meant[0]]
        choices = " or ".join(f"`{candidate}`" for candidate in candidates)
        raise ValueError(f"`{name}` is ambiguous. Write {choices}.") from None
    except (NameError, AttributeError) as error:  # Under gin's dynamic registration.
        raise ValueError(f"{error} {_suggest_configurable(name)}".strip()) from None
    if configurable is None:
        advice = _suggest_configurable(name) or "Import the module that registers it."
        raise ValueError(f"No class or function named `{name}` is registered with gin. {advice}")
    return configurable


def _suggest_configurable(name: str) -> str:
    if name.startswith("optax.") and "optax.chain" not in gin_config._REGISTRY:
        return f"Add the line `import {_OPTAX_MODULE}`."
    registered = [configurable for _, configurable in gin_config._REGISTRY.items()]
    module, _, last = name.rpartition(".")
    # Comparing whole names would let a long shared module outweigh the misspelt part.
    close = difflib.get_close_matches(last.lower(), {c.name.lower() for c in registered}, n=1)
    matches = [c for c in registered if c.name.lower() in close]
    return suggest(name, [c.selector if module else c.name for c in matches]) or "".join(
        f"Did you mean `{c.selector}`?" for c in matches[:1]
    )


def parameters(configurable: Configurable) -> dict[str, inspect.Parameter]:
    """The arguments that can be bound by name."""
    return {
        name: parameter
        for name, parameter in inspect.signature(configurable.wrapped).parameters.items()
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
    }


def check_argument(configurable: Configurable, argument: str) -> None:
    if gin_config._might_have_parameter(configurable.wrapper, argument):
        return
    known = list(parameters(configurable))
    usual_name = _OTHER_NAMES.get(argument)
    advice = suggest(usual_name if usual_name in known else argument, known)
    sentences = [
        f"{configurable.name} has no argument `{argument}`.",
        advice or _other_owners(argument),
        f"{configurable.name} takes {', '.join(known) or 'none'}.",
    ]
    raise ValueError(" ".join(filter(None, sentences)))


def _other_owners(argument: str) -> str:
    """Other libraries give one class the arguments that here belong to a wrapper or a schedule."""
    owners = {
        configurable.wrapped.__name__
        for _, configurable in gin_config._REGISTRY.items()
        if configurable.module == "optimizers" and argument in parameters(configurable)
    }
    return f"That is an argument of {', '.join(sorted(owners))}." if owners else ""
