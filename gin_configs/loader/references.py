"""Follows the references from the `optimizer` macro as gin would, but without calling anything."""

from typing import Any

import gin
from gin import config as gin_config

from gin_configs.loader.bindings import Binding, Bindings
from gin_configs.loader.limits import MAX_CALLS, MAX_DEPTH
from gin_configs.loader.names import MACRO, suggest

ROOT = "optimizer"


def trace(bindings: Bindings) -> list[Binding]:
    """The bindings that the optimizer reaches. Refuses cycles, missing macros and excess."""
    root = bindings.macro(ROOT)
    if root is None:
        raise ValueError(_explain_missing_root(bindings))
    tracer = _Tracer(bindings)
    tracer.follow(root, ROOT, {(ROOT, MACRO): f"%{ROOT}"})
    return list(tracer.reached)


def references_in(value: Any) -> list[gin_config.ConfigurableReference]:
    return list(gin_config.iterate_references(value))


class _Tracer:
    def __init__(self, bindings: Bindings) -> None:
        self._bindings = bindings
        self._calls = 0
        self.reached: dict[Binding, None] = {}

    def follow(self, binding: Binding, scope: str, path: dict[tuple[str, str], str]) -> None:
        """`path` holds the calls that lead here: (scope, selector) -> how it was written."""
        self.reached[binding] = None
        for reference in references_in(binding.value):
            # gin.singleton calls the constructor that it is given.
            if not reference.evaluate and binding.configurable.selector != "gin.singleton":
                continue
            # A reference's own scope replaces the active one, and a macro's name is its scope.
            call = ("/".join(reference.scopes) or scope, reference.configurable.selector)
            if problem := self._problem(call, repr(reference), path):
                raise ValueError(binding.place.report(problem))
            for argument in self._bindings.for_call(*call).values():
                self.follow(argument, call[0], {**path, call: repr(reference)})

    def _problem(
        self, call: tuple[str, str], written: str, path: dict[tuple[str, str], str]
    ) -> str | None:
        scope, selector = call
        self._calls += 1
        if call in path:
            cycle = " -> ".join([*list(path.values())[list(path).index(call) :], written])
            scopes = " To use a class twice, give each use a scope: @outer/Name(), @inner/Name()."
            return f"{written} contains itself, in the cycle {cycle}." + (
                "" if selector == MACRO else scopes
            )
        if len(path) > MAX_DEPTH:
            return f"References are nested deeper than {MAX_DEPTH}."
        if self._calls > MAX_CALLS:
            return f"The optimizer takes more than {MAX_CALLS:,} references, counting repeats."
        if selector == MACRO and self._bindings.macro(scope) is None:
            advice = suggest(written, [f"%{name}" for name in self._bindings.macro_names()])
            return f"The macro {written} is never defined. " + (advice or f"Add `{scope} = ...`.")
        if selector == "gin.constant" and gin_config._CONSTANTS.get(scope) is gin.REQUIRED:
            return "This is marked as required, and no later binding gives it a value."
        return None


def _explain_missing_root(bindings: Bindings) -> str:
    problem = f"Nothing defines the macro `{ROOT}`, which names the optimizer to build."
    for binding in bindings.all():
        if binding.is_macro and (advice := suggest(binding.scope, [ROOT])):
            return binding.place.report(problem, advice)
    return f'{problem} Add `{ROOT} = @Adam()` or the like, or `include "gin_configs/adam.gin"`.'
