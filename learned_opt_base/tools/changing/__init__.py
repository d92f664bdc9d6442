"""Changing a run in flight: `carry_over` and `set_slots`."""
