"""Slots that the user keeps in the host's memory visit the device for their arithmetic."""

from typing import Any

import jax

from learned_opt_base.objects.pytree import is_traced


def _is_on_host(x: Any) -> bool:
    return getattr(getattr(x, "aval", None), "memory_space", None) is jax.memory.Space.Host


def on_device(x: Any) -> Any:
    return jax.device_put(x, jax.memory.Space.Device) if _is_on_host(x) else x


def beside(new: Any, old: Any) -> Any:
    """`new` in the host's memory, if `old` is."""
    if not _is_on_host(old) or _is_on_host(new):
        return new
    is_concrete = not is_traced(old) and not is_traced(new)
    return jax.device_put(new, old.sharding if is_concrete else jax.memory.Space.Host)


def in_place_of(old: Any, new: Any) -> Any:
    """The arrays of `new` in the boxes of `old`, and in its kinds of memory."""
    leaves, treedef = jax.tree.flatten(old)
    return jax.tree.unflatten(treedef, map(beside, jax.tree.leaves(new), leaves))
