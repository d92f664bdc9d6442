"""Functions that work on any optimizer."""
