"""`@name` and `@name()` as `load` reads them: a call that fails says which reference it was."""

from typing import Any

import gin
from gin import config as gin_config

from gin_configs.loader.names import look_up


class Reference(gin_config.ConfigurableReference):
    def initialize(self) -> None:
        """gin's own, but with our choice among namesakes."""
        *self._scopes, self._selector = self._scoped_selector.split("/")
        self._configurable = look_up(self._selector)
        self._scoped_configurable_fn = gin_config._decorate_with_scope(
            self._configurable, self._scopes
        )

    def __deepcopy__(self, memo: Any) -> Any:
        """gin evaluates a reference by copying it."""
        try:
            return super().__deepcopy__(memo)
        except Exception as error:
            scope = "/".join(self.scopes or gin.current_scope())
            raise FailedCall(self, scope, as_raised(error)) from None


class Delegate(gin_config.ParserDelegate):
    def configurable_reference(self, scoped_selector: str, evaluate: bool) -> Reference:
        return Reference(scoped_selector, evaluate)


class FailedCall(BaseException):
    """No `Exception`, so that it passes gin and the outer references untouched."""

    def __init__(self, reference: Reference, scope: str, error: BaseException) -> None:
        self.reference, self.scope, self.error = reference, scope, error


def as_raised(error: BaseException) -> BaseException:
    """gin raises a subclass, of the same name, in place of each exception that it catches."""
    kind, caught = type(error), error.__context__
    if caught and kind.__bases__ == (type(caught),) and kind.__name__ == type(caught).__name__:
        return as_raised(caught)
    return error
