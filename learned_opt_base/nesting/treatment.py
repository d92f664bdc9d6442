"""What the plan of an update says about one leaf."""

import dataclasses
from typing import Any


@dataclasses.dataclass(frozen=True)
class Treatment:
    """What one trained leaf gets. `describe` shows it, and `update` checks gradients against it.

    Attributes:
        optimizer: The name of the class that moves the leaf.
        rate_scales: The multipliers of its step: numbers, schedules, or a number for each layer.
        decays: Its weight decays, as pairs of coefficient and mode.
        per_example: Whether its gradient comes with a leading axis of examples.
        matrices: How a matrix rule reads it, such as "8 x (512 -> 2048)", or None.
    """

    optimizer: str
    rate_scales: tuple[Any, ...] = ()
    decays: tuple[tuple[Any, str], ...] = ()
    per_example: bool = False
    matrices: str | None = dataclasses.field(default=None, kw_only=True)

    def replace(self, **changes: Any) -> "Treatment":
        return dataclasses.replace(self, **changes)
