"""Optimizers that contain others. `optimizers` exports them all."""
