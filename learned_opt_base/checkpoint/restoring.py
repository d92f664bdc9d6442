"""`restore` and `restore_params`: a checkpoint into a template that is built as it is."""

import os
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from etils import epath
from flax import traverse_util

from learned_opt_base.checkpoint import placing
from learned_opt_base.checkpoint.adapting import with_saved_starts, without_float8_slots
from learned_opt_base.checkpoint.locations import finished_steps, local_folder, locate
from learned_opt_base.checkpoint.manifest import Manifest, find_manifest, read_manifest
from learned_opt_base.checkpoint.processes import all_processes_or_none
from learned_opt_base.checkpoint.reading import read_arrays
from learned_opt_base.checkpoint.schema import (
    FlatState,
    Keys,
    Schema,
    as_array,
    first_difference,
    flatten,
    numpy_like,
    params_path,
    under,
)

State = TypeVar("State")

_ANOTHER_STATE = (
    "The checkpoint at {path} is of another model or optimizer: {difference}. To change the "
    "optimizer, restore with the one that saved it, then call carry_over(old_opt, state, new_opt)."
)
_OTHER_PARAMS = "The parameters at {path} are of another model: {difference}."


def restore(path: str | os.PathLike[str], template: State) -> State:
    """Reads the checkpoint at `path` into a new state that is built and sharded like `template`.

    Args:
        path: a folder that `save` wrote, or one step's folder of a `CheckpointManager`, on any
            mesh and any number of processes.
        template: a state such as `init` returns, or its `jax.eval_shape`. A concrete template's
            `num_steps` replaces the saved one, so that a run can be extended.

    Raises:
        FileNotFoundError: there is no checkpoint at `path`.
        ValueError: the checkpoint is damaged, comes from a newer release, or is of another model
            or optimizer. Nothing is ever cast or reshaped to fit.
    """
    return restore_from(locate(local_folder(path)), template)


def restore_from(path: epath.Path, template: State) -> State:
    with all_processes_or_none(path):
        manifest = read_manifest(path)
        flat = _fit(path, manifest.schema, template, _ANOTHER_STATE)
    return _fill(path, manifest, flat)


def restore_params(path: str | os.PathLike[str], template: Any = None) -> Any:
    """Reads only the parameters of a checkpoint, whatever optimizer saved it.

    Args:
        path: a folder that `save` wrote, a `CheckpointManager`'s directory for its latest step, or
            the folder of one of its steps. It may be a URL.
        template: the parameters or their `jax.eval_shape`, which give the result its structure and
            its shardings. Without one, the result is nested dicts of NumPy arrays.

    Raises:
        FileNotFoundError: there is no checkpoint at `path`.
        ValueError: as for `restore`, or the checkpoint holds no state's `params`, or several.
    """
    with all_processes_or_none(path):
        folder = locate(path)
        if find_manifest(folder) is None and (steps := finished_steps(folder)):
            folder = steps[max(steps)]
        manifest = read_manifest(folder)
        root = params_path(manifest.schema, folder)
        saved = under(manifest.schema, root)
        if template is None:
            flat = _numpy_template(saved)
        else:
            flat = _fit(folder, saved, template, _OTHER_PARAMS)
    return _fill(folder, manifest, flat, root)


def _fit(path: epath.Path, saved: Schema, template: Any, mismatch: str) -> FlatState:
    """The template taken apart, once it is known to be built as the saved state was.

    This is the one place where the two meet. Arrays that the result does not name are not read.
    """
    flat = flatten(with_saved_starts(template, saved))
    saved = without_float8_slots(saved, flat.schema)
    if difference := first_difference(saved, flat.schema, ignore=flat.num_steps_paths):
        raise ValueError(mismatch.format(path=path, difference=difference))
    return flat


def _numpy_template(saved: Schema) -> FlatState:
    leaves = {keys: leaf for keys in saved if (leaf := numpy_like(saved[keys])) is not None}
    return flatten(leaves[()] if () in leaves else traverse_util.unflatten_dict(leaves))


def _fill(path: epath.Path, manifest: Manifest, template: FlatState, root: Keys = ()) -> Any:
    """The template's tree, with the values that the checkpoint has under `root`."""
    leaves, targets = _kept_and_wanted(template, under(manifest.schema, root))
    shardings = {
        root + keys: placing.sharding_to_read(target)
        for keys, target in targets.items()
        if target is None or target.size
    }
    arrays = read_arrays(path, manifest, shardings)
    for keys, target in targets.items():
        array = arrays.pop(root + keys) if root + keys in arrays else placing.no_elements(target)
        leaves[keys] = placing.like(target, array)
    return jax.tree.unflatten(template.treedef, leaves.values())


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
