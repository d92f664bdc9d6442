"""Finds the bindings that had no effect, which gin passes over in silence, and says why."""

from gin import config as gin_config

from gin_configs.loader.bindings import Binding, Bindings
from gin_configs.loader.names import MACRO, parameters, suggest


def find_unused(bindings: Bindings) -> list[Binding]:
    """Call after building. gin's own record also covers what Python code has called."""
    used = {
        binding
        for call, passed in gin_config._OPERATIVE_CONFIG.items()
        for argument, binding in bindings.for_call(*call).items()
        if argument in passed
    }
    return [binding for binding in bindings.all() if binding not in used]


def explain_unused(binding: Binding, bindings: Bindings) -> str:
    calls = list(gin_config._OPERATIVE_CONFIG)
    built = [call for call in calls if not call[1].startswith("gin.")]
    if binding.is_macro:
        macros = [scope for scope, selector in calls if selector == MACRO]
        reason = f"No value refers to %{binding}. " + (
            _same_argument_elsewhere(binding.scope, built) or suggest(binding.scope, macros)
        )
    elif scopes := [scope for scope, name in calls if name == binding.configurable.selector]:
        reason = _explain_scope(binding, scopes, bindings)
    else:
        parts = ", ".join(dict.fromkeys(gin_config._REGISTRY[name].name for _, name in built))
        reason = (
            f"The optimizer has no {binding.configurable.name}: it is made of {parts}. "
            + _same_argument_elsewhere(binding.argument, built)
        )
    return binding.place.report(f"Nothing uses `{binding}`.", reason.strip())


def _same_argument_elsewhere(argument: str, built: list[tuple[str, str]]) -> str:
    for _, selector in built:
        configurable = gin_config._REGISTRY[selector]
        if argument in parameters(configurable):
            return f"Did you mean `{configurable.name}.{argument}`?"
    return ""


def _explain_scope(binding: Binding, scopes: list[str], bindings: Bindings) -> str:
    name = binding.configurable.name
    covered = [s for s in scopes if not binding.scope or f"{s}/".startswith(f"{binding.scope}/")]
    if not covered:
        unscoped = f"{name}.{binding.argument}"
        close = [f"{scope}/{unscoped}" for scope in scopes if suggest(binding.scope, [scope])]
        advice = suggest(str(binding), close) or f"Did you mean `{unscoped}`?"
        return f"No {name} is built in the scope `{binding.scope}`. {advice}"
    winner = bindings.for_call(covered[0], binding.configurable.selector)[binding.argument]
    if winner is binding:
        return f"The code that calls {name} passes its own `{binding.argument}`."
    return f"A scoped binding wins over it ({winner.place}). Write `{winner}`."
