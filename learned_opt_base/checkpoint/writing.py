"""A state as what orbax is to write, for `save` and the manager alike."""

import glob
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from learned_opt_base.checkpoint import checksum
from learned_opt_base.checkpoint.locations import is_url
from learned_opt_base.checkpoint.manifest import Manifest, array_names
from learned_opt_base.checkpoint.processes import (
    add_over_processes,
    all_processes_or_none,
    is_spread,
)
from learned_opt_base.checkpoint.regions import region_at, whole
from learned_opt_base.checkpoint.schema import Keys, as_array, flatten, show
from learned_opt_base.objects.pytree import is_key

Array = jax.Array | np.ndarray

# Reading a chunk takes three times its size, so a large array is stored in many.
_CHUNK_BYTES = 2**22
_SMALLEST_CHUNK_BYTES = 2**15


class Contents(NamedTuple):
    """The arrays as orbax's `PyTreeSave`, and the manifest that goes with them."""

    arrays: Any
    manifest: Manifest


def contents_of(state: Any, path: str | os.PathLike[str]) -> Contents:
    """Checks `state` and sums its values. Every process calls this."""
    import orbax.checkpoint as ocp  # Only programs that save should wait for this import.

    with all_processes_or_none(path):
        flat = flatten(state)
        arrays = {}
        for keys, name in array_names(flat.schema).items():
            if (array := _storable(keys, as_array(flat.leaves.get(keys)))) is not None:
                arrays[name] = array
        with ThreadPoolExecutor() as pool:
            own_sums = list(pool.map(_own_sum, arrays.values()))
    checksums = {
        name: (total + checksum.header_sum(array.dtype, array.shape)) % checksum.MODULUS
        for (name, array), total in zip(arrays.items(), add_over_processes(own_sums))
    }
    arrays = arrays or {"nothing": np.zeros(1)}  # Orbax refuses an empty tree.
    how = {name: ocp.SaveArgs(chunk_byte_size=_chunk_bytes(a)) for name, a in arrays.items()}
    return Contents(ocp.args.PyTreeSave(arrays, how), Manifest(flat.schema, checksums))


def array_writer(path: os.PathLike[str]) -> Any:
    """The orbax handler that writes `Contents.arrays` in or under `path`."""
    import orbax.checkpoint as ocp

    handlers = ocp.type_handlers
    return ocp.PyTreeCheckpointHandler(
        # OCDBT packs the arrays into few files, which orbax then looks for with `glob`. In a folder
        # such as `run[1]` it finds none, and leaves an unreadable checkpoint without raising.
        use_ocdbt=is_url(path) or glob.escape(str(path)) == str(path),
        use_zarr3=False,
        # The shards are on the host already, since they were summed there.
        enable_pinned_host_transfer=False,
        type_handler_registry=handlers.create_type_handler_registry(
            (np.ndarray, handlers.NumpyHandler()),
            # Replicas can drift apart, so the one that was summed is the one that is written.
            (jax.Array, handlers.ArrayHandler(replica_id=0, use_replica_parallel=False)),
        ),
    )


def _storable(keys: Keys, leaf: Any) -> Array | None:
    """A leaf as NumPy, unless it is spread. None if it has no elements, which orbax refuses."""
    if isinstance(leaf, jax.ShapeDtypeStruct):
        raise TypeError(f"save needs values, but {show(keys)} is only a shape.")
    if isinstance(leaf, jax.Array) and leaf.is_deleted():
        raise ValueError(f"{show(keys)} was deleted or donated: save the newest state.")
    if leaf is None or not leaf.size:
        return None
    if is_key(leaf):
        leaf = jax.random.key_data(leaf)
    if not (jnp.issubdtype(leaf.dtype, jnp.number) or leaf.dtype == bool):
        raise TypeError(f"A checkpoint holds only numbers, but {show(keys)} holds {leaf.dtype}.")
    if is_spread(getattr(leaf, "sharding", None)):
        return leaf
    return np.asarray(leaf, leaf.dtype.newbyteorder("="))


def _own_sum(array: Array) -> int:
    """The sum over what this process writes of `array`."""
    shape = array.shape
    if isinstance(array, np.ndarray):
        return checksum.region_sum(array, whole(shape), shape) if jax.process_index() == 0 else 0
    return sum(
        checksum.region_sum(np.asarray(shard.data), region_at(shard.index, shape), shape)
        for shard in array.addressable_shards
        if shard.replica_id == 0
    )


def _chunk_bytes(array: Array) -> int:
    """Orbax cuts an axis only into equal parts, so one of prime length would fall into crumbs."""
    shape = array.sharding.shard_shape(array.shape) if isinstance(array, jax.Array) else array.shape
    return max(_CHUNK_BYTES, _SMALLEST_CHUNK_BYTES * max(map(_largest_prime, shape), default=1))


def _largest_prime(number: int) -> int:
    factor = 2
    while factor * factor <= number:
        if number % factor:
            factor += 1
        else:
            number //= factor
    return number
