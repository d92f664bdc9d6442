"""Suggests what was meant by a value that parsed but that a constructor refused."""

import re
from collections.abc import Iterator
from typing import Any

from gin import config as gin_config

from gin_configs.loader.bindings import Binding, Bindings
from gin_configs.loader.names import MACRO, suggest
from gin_configs.loader.syntax_hints import NUMBER

_NOT_A_STRING = re.compile(
    rf"[-+]?{NUMBER}|true|false|none|@[\w./]+(?:\(\))?|%[\w./]+",
    re.IGNORECASE,
)


def resolve_macros(binding: Binding, bindings: Bindings) -> Binding:
    """The binding that holds the value itself, where `binding` only names a macro."""
    value = binding.value
    if isinstance(value, gin_config.ConfigurableReference) and value.configurable.selector == MACRO:
        macro = bindings.macro("/".join(value.scopes))
        if macro is not None and value.evaluate:
            return resolve_macros(macro, bindings)
    return binding


def explain_value(value: Any, message: str = "") -> str:
    """Advice on `value`, or nothing. `message` is the refusal, which may list the choices."""
    if re.search("without quotes|in gin", message):  # The constructor has given this advice.
        return ""
    for item in _items(value):
        if isinstance(item, gin_config.ConfigurableReference) and not item.evaluate:
            return f"`{item!r}` lacks its parentheses: write {item!r}()."
        if isinstance(item, str) and _NOT_A_STRING.fullmatch(item.strip()):
            literal = item.strip().capitalize() if item.strip().isalpha() else item.strip()
            return f"Write {literal} without quotes."
    if isinstance(value, str):
        choices = {choice for _, choice in re.findall(r"""(["'])(\w+)\1""", message)}
        return suggest(value, choices - {value})
    return ""


def _items(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _items(item)
    else:
        yield value
