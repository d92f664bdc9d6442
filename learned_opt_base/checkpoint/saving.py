"""`save` and `restore`: a state's arrays to disk and back, through orbax."""

import contextlib
import glob
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AbstractMesh, NamedSharding, Sharding

from learned_opt_base.checkpoint.folder import CheckpointFolder
from learned_opt_base.checkpoint.schema import (
    FlatState,
    Keys,
    Schema,
    as_array,
    first_difference,
    flatten,
    show,
)
from learned_opt_base.objects.pytree import is_key

State = TypeVar("State")


def save(path: str | os.PathLike[str], state: Any) -> None:
    """Writes `state` to the folder `path`, and returns when it is on disk.

    A checkpoint already at `path` is replaced in one step: whenever the process dies, `path` holds
    the old one or the new one, whole. Under `jax.distributed`, every process calls this with the
    same path on a shared file system, and writes its own shards.

    Args:
        path: a checkpoint, an empty folder, or a path that does not exist yet.
        state: an optimizer's state, or any pytree of arrays, such as one that holds a state.

    Raises:
        FileExistsError: something else is at `path`. It is left as it is.
    """
    with _all_processes_or_none(path):
        folder = CheckpointFolder(path)
        folder.check_writable()
        new_arrays = folder.new_arrays()
        flat = flatten(state)
        arrays = {}
        for index, keys in enumerate(flat.schema):
            leaf = as_array(flat.leaves.get(keys))
            if isinstance(leaf, jax.ShapeDtypeStruct):
                raise TypeError(f"save needs values, but {show(keys)} is only a shape.")
            if isinstance(leaf, jax.Array) and leaf.is_deleted():
                raise ValueError(f"{show(keys)} was deleted or donated: save the newest state.")
            if leaf is not None and leaf.size:  # Orbax refuses arrays without elements.
                arrays[str(index)] = _storable(leaf)

    _write_arrays(new_arrays, arrays)

    with _all_processes_or_none(path):
        if jax.process_index() == 0:
            folder.commit(list(flat.schema.items()))


def restore(path: str | os.PathLike[str], template: State) -> State:
    """Reads the checkpoint at `path` into a new state that is built and sharded like `template`.

    Args:
        path: a folder that `save` wrote, on any mesh and any number of processes.
        template: a state such as `init` returns, or its `jax.eval_shape`. A concrete template's
            `num_steps` replaces the saved one, so that a run can be extended.

    Raises:
        FileNotFoundError: there is no checkpoint at `path`.
        ValueError: the checkpoint is damaged, comes from a newer release, or is of another model
            or optimizer. Nothing is ever cast or reshaped to fit.
    """
    with _all_processes_or_none(path):
        folder = CheckpointFolder(path)
        arrays_path, entries = folder.read()
        saved = {tuple(keys): description for keys, description in entries}
        flat = flatten(template)
        if difference := first_difference(saved, flat.schema, ignore=flat.num_steps_paths):
            raise ValueError(
                f"The checkpoint at {folder.path} is of another model or optimizer: {difference}."
            )

    leaves, targets = _kept_and_wanted(flat, saved)
    names = {keys: str(index) for index, keys in enumerate(saved)}
    shardings = {names[keys]: _sharding(t) for keys, t in targets.items() if t is None or t.size}
    try:
        arrays = _read_arrays(arrays_path, shardings)
    except Exception as error:  # Orbax raises a bare `Exception` for a shard that it cannot read.
        raise ValueError(f"The checkpoint at {folder.path} could not be read: {error}") from error
    for keys, target in targets.items():
        array = arrays[names[keys]] if names[keys] in shardings else _no_elements(target)
        leaves[keys] = _like(target, array)
    return jax.tree.unflatten(flat.treedef, leaves.values())


def _kept_and_wanted(template: FlatState, saved: Schema) -> tuple[dict[Keys, Any], dict[Keys, Any]]:
    """The result's leaves so far, and the template's leaf for each one that is still to be read.

    That leaf is None for a saved `num_steps` that an abstract template lacks.
    """
    is_abstract = any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in template.leaves.values())
    kept: dict[Keys, Any] = dict.fromkeys(template.leaves)
    wanted = {}
    for keys, leaf in zip(template.leaves, map(as_array, template.leaves.values())):
        if keys not in template.num_steps_paths:
            if leaf is not None:
                wanted[keys] = leaf
        elif leaf is not None and not isinstance(leaf, jax.ShapeDtypeStruct):
            # A copy, so that donating the result leaves the template whole.
            kept[keys] = jnp.array(leaf, leaf.dtype)
        elif is_abstract and keys in saved:
            wanted[keys] = leaf
    return kept, wanted


def _write_arrays(path: Path, arrays: dict[str, Any]) -> None:
    import orbax.checkpoint as ocp  # Only programs that save should wait for this import.

    # OCDBT packs the arrays into few files, which orbax then looks for with `glob`. In a folder
    # such as `run[1]` it finds none, and leaves an unreadable checkpoint without raising.
    handler = ocp.PyTreeCheckpointHandler(use_ocdbt=glob.escape(str(path)) == str(path))
    with ocp.Checkpointer(handler) as checkpointer:
        # Orbax refuses an empty tree. All that `force` can delete is what a killed save left.
        checkpointer.save(path, arrays or {"nothing": np.zeros(1)}, force=True)
    if jax.process_index() == 0:
        # Orbax needs only that this file exists, but writes the absolute path in it.
        (path / "commit_success.txt").write_bytes(b"")


def _read_arrays(path: Path, shardings: dict[str, Sharding | None]) -> dict[str, Any]:
    """The named arrays: straight onto their devices where they are spread, else as NumPy."""
    import orbax.checkpoint as ocp

    if not shardings:
        return {}
    how = {
        name: ocp.ArrayRestoreArgs(sharding=sharding)
        if _is_spread(sharding)
        else ocp.RestoreArgs(restore_type=np.ndarray)
        for name, sharding in shardings.items()
    }
    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler()) as checkpointer:
        wanted = dict.fromkeys(how, 0)
        return checkpointer.restore(path, item=wanted, restore_args=how, partial_restore=True)


def _is_spread(sharding: Sharding | None) -> bool:
    """Whether orbax can handle the shards: it refuses an array that is private to one process."""
    if sharding is None or sharding.num_devices == 1:
        return False
    return jax.process_count() == 1 or not sharding.is_fully_addressable


def _storable(leaf: Any) -> Any:
    if is_key(leaf):
        leaf = jax.random.key_data(leaf)
    return leaf if _is_spread(getattr(leaf, "sharding", None)) else np.asarray(leaf)


def _sharding(target: Any) -> Sharding | None:
    """The sharding that a template's leaf asks for, or None if it leaves the choice to JAX."""
    sharding = getattr(target, "sharding", None)
    if isinstance(sharding, NamedSharding) and isinstance(mesh := sharding.mesh, AbstractMesh):
        # `jax.eval_shape` keeps the axes of an Explicit mesh, but forgets its devices.
        if mesh.empty:
            return None
        if jax.sharding.get_mesh().abstract_mesh == mesh:
            return sharding.update(mesh=jax.sharding.get_mesh())
        return sharding.update(
            mesh=jax.make_mesh(mesh.axis_sizes, mesh.axis_names, mesh.axis_types)
        )
    return sharding


def _no_elements(target: Any) -> np.ndarray:
    stored = jax.eval_shape(jax.random.key_data, target) if is_key(target) else target
    return np.zeros(stored.shape, stored.dtype)


def _like(target: Any, array: Any) -> Any:
    """What was read, as the kind of array that `target` is, so that `jit` compiles nothing new."""
    if isinstance(target, np.ndarray | np.generic):
        return array
    if (sharding := _sharding(target)) is None:
        array = jnp.asarray(array)
    elif isinstance(target, jax.Array) and not target.committed:
        array = jax.device_put(array)
    elif not isinstance(array, jax.Array):
        array = jax.make_array_from_callback(array.shape, sharding, array.__getitem__, array.dtype)
    return jax.random.wrap_key_data(array, dtype=target.dtype) if is_key(target) else array


@contextlib.contextmanager
def _all_processes_or_none(path: str | os.PathLike[str]) -> Iterator[None]:
    """Waits for every process to finish the block, and raises in all if it raised in any."""
    failed = True
    try:
        yield
        failed = False
    finally:
        failures = np.flatnonzero(multihost_utils.process_allgather(np.bool_(failed)))
    if failures.size:
        raise RuntimeError(
            f"The checkpoint at {path} failed in process {failures[0]}: see its log."
        )
