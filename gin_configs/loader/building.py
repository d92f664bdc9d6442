"""Has gin build the optimizer, and traces a constructor's refusal back to the line at fault."""

import inspect
import re
from typing import Any

import gin
from gin import config as gin_config

from gin_configs.loader import names
from gin_configs.loader.bindings import Binding, Bindings
from gin_configs.loader.gin_errors import calls_in_progress, references_in_progress, without_trailer
from gin_configs.loader.references import ROOT, references_in, trace
from gin_configs.loader.value_hints import explain_value, resolve_macros
from learned_opt_base import Optimizer


def build(bindings: Bindings) -> Optimizer:
    reached = trace(bindings)
    for binding in reached:
        _check_optax_argument(binding, bindings)
    try:
        optimizer = gin.get_configurable(f"{ROOT}/{names.MACRO}")()
    except Exception as error:
        raise _explain_failure(error, bindings, reached) from None
    if not isinstance(optimizer, Optimizer):
        root = resolve_macros(reached[0], bindings)
        problem = f"`{ROOT}` must be an Optimizer, got {optimizer!r:.200}."
        raise TypeError(root.place.report(problem, _advice_for_root(root, optimizer)))
    return optimizer


def _advice_for_root(root: Binding, result: Any) -> str:
    if isinstance(result, str) and names.is_registered(result):
        return f"Write @{result}(), without quotes."
    if type(result).__module__.startswith("optax."):
        return f"Write `{ROOT} = @OptaxOptimizer()` and `OptaxOptimizer.tx = {root.value!r}`."
    return explain_value(root.value)


def _check_optax_argument(binding: Binding, bindings: Bindings) -> None:
    """optax checks nothing, so its arguments would fail only in the first training step."""
    if not binding.configurable.selector.startswith("optax."):
        return
    origin = resolve_macros(binding, bindings)
    references = references_in(origin.value)
    # Uncalled references have uses, such as a mask function, but none to a factory of optax.
    plausible = any(not r.configurable.selector.startswith("optax.") for r in references)
    if not plausible and (advice := explain_value(origin.value)):
        raise TypeError(origin.place.report(f"{binding} cannot be {origin.value!r}.", advice))


def _explain_failure(error: Exception, bindings: Bindings, reached: list[Binding]) -> BaseException:
    original = without_trailer(error)
    if isinstance(original, RecursionError):
        return ValueError(reached[0].place.report(_explain_recursion(calls_in_progress(error))))

    message = str(original)
    references = references_in_progress(error)
    scope, configurable = _failed_call(references, message)
    arguments = bindings.for_call(scope, configurable.selector)
    holders = (b for b in reached if any(r is references[-1] for r in references_in(b.value)))
    holder = next(holders, reached[0])
    if missing := _missing_arguments(configurable, arguments, message):
        advice = _advice_for_missing(scope, configurable, missing[0], bindings)
        return TypeError(holder.place.report(f"{configurable.name} needs `{missing[0]}`.", advice))
    if not isinstance(original, ValueError | TypeError):
        original.add_note(holder.place.report(f"While building {configurable.name}."))
        return original

    culprit = resolve_macros(bindings.latest(_mentioned(arguments, message)) or holder, bindings)
    sentence = message if message.endswith((".", "?")) else f"{message}."
    kind = TypeError if isinstance(original, TypeError) else ValueError
    advice = "" if culprit is holder else explain_value(culprit.value, message)
    return kind(culprit.place.report(sentence, advice)).with_traceback(original.__traceback__)


def _failed_call(
    references: list[gin_config.ConfigurableReference], message: str
) -> tuple[str, names.Configurable]:
    """The innermost reference, unless the message starts with another class that it has built."""
    scope = next(("/".join(r.scopes) for r in reversed(references) if r.scopes), ROOT)
    candidates = [references[-1].configurable] + [
        gin_config._REGISTRY[selector]
        for called_in, selector in gin_config._OPERATIVE_CONFIG
        if called_in == scope
    ]
    owner = message.partition(":")[0]
    named = (c for c in candidates if owner in (c.name, c.name.removesuffix("Optimizer")))
    return scope, next(named, candidates[0])


def _mentioned(arguments: dict[str, Binding], message: str) -> list[Binding]:
    """The one argument that the message is about, or the several that do not fit together."""
    subject = re.match(r"\w+: (\w+) must", message)
    if subject and subject[1] in arguments:
        return [arguments[subject[1]]]
    return [arguments[word] for word in re.findall(r"\w+", message) if word in arguments]


def _missing_arguments(
    configurable: names.Configurable, arguments: dict[str, Binding], message: str
) -> list[str]:
    return [
        name
        for name, parameter in names.parameters(configurable).items()
        if any(parameter.default is none for none in (inspect.Parameter.empty, gin.REQUIRED))
        and name not in arguments
        and re.search(rf"(?i)required.*'{name}'", message)
    ]


def _advice_for_missing(
    scope: str, configurable: names.Configurable, argument: str, bindings: Bindings
) -> str:
    prefix = "" if scope == ROOT else f"{scope}/"
    advice = f"Add `{prefix}{configurable.name}.{argument} = ...`."
    for binding in bindings.all():
        if (binding.configurable.selector, binding.argument) == (configurable.selector, argument):
            return f"{advice} `{binding}` ({binding.place}) is for another scope."
    return advice


def _explain_recursion(calls: list[tuple[str, str]]) -> str:
    """For a cycle that runs through Python code, where `trace` cannot follow."""
    for index, call in enumerate(calls):
        if call in calls[:index]:
            cycle = calls[calls.index(call) : index + 1]
            path = " -> ".join(gin_config._REGISTRY[selector].name for _, selector in cycle)
            return f"The optimizer contains itself, in the cycle {path}."
    return "The optimizer is nested too deeply for Python's stack."
