"""Tests for your own optimizers."""

from learned_opt_base.testing.contract import check_optimizer

__all__ = ["check_optimizer"]
