"""The bindings in force, each with the place where it was written, which gin does not record."""

import dataclasses
from typing import Any

from gin_configs.loader.names import MACRO, Configurable
from gin_configs.loader.places import Place


@dataclasses.dataclass(frozen=True, eq=False)
class Binding:
    """`scope/configurable.argument = value`. gin stores a macro as `name/gin.macro.value`."""

    scope: str
    configurable: Configurable
    argument: str
    value: Any
    place: Place

    @property
    def is_macro(self) -> bool:
        return self.configurable.selector == MACRO

    def __str__(self) -> str:
        if self.is_macro:
            return self.scope
        return f"{self.scope}/{self.configurable.name}.{self.argument}".lstrip("/")


class Bindings:
    def __init__(self) -> None:
        self._table: dict[tuple[str, str], dict[str, Binding]] = {}
        self._order: dict[Binding, int] = {}

    def add(self, binding: Binding) -> None:
        self._order[binding] = len(self._order)
        key = (binding.scope, binding.configurable.selector)
        self._table.setdefault(key, {})[binding.argument] = binding

    def all(self) -> list[Binding]:
        return [binding for arguments in self._table.values() for binding in arguments.values()]

    def latest(self, bindings: list[Binding]) -> Binding | None:
        return max(bindings, key=self._order.__getitem__, default=None)

    def for_call(self, scope: str, selector: str) -> dict[str, Binding]:
        """What a call in scope `a/b` gets: the bindings of `a/b`, else of `a`, else unscoped."""
        parts = scope.split("/")
        found = {}
        for length in range(len(parts) + 1):
            found.update(self._table.get(("/".join(parts[:length]), selector), {}))
        return found

    def macro(self, name: str) -> Binding | None:
        return self.for_call(name, MACRO).get("value")

    def macro_names(self) -> list[str]:
        return [scope for scope, selector in self._table if selector == MACRO]
