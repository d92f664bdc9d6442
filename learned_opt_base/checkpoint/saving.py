"""`save`: a state to a folder of its own."""

import contextlib
import os
from typing import Any

import jax

from learned_opt_base.checkpoint.folder import CheckpointFolder
from learned_opt_base.checkpoint.locations import locate
from learned_opt_base.checkpoint.processes import all_processes_or_none
from learned_opt_base.checkpoint.writing import array_writer, contents_of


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
        BlockingIOError: another save is writing to `path`.
    """
    import orbax.checkpoint as ocp

    contents = contents_of(state, path)
    with contextlib.ExitStack() as claim:
        with all_processes_or_none(path):
            folder = CheckpointFolder(path)
            if jax.process_index() == 0:
                claim.enter_context(folder.claim())

        new_arrays = locate(folder.new_arrays())
        with ocp.Checkpointer(array_writer(new_arrays)) as checkpointer:
            # All that `force` can delete is what a killed save left.
            checkpointer.save(new_arrays, args=contents.arrays, force=True)

        with all_processes_or_none(path), claim:
            if jax.process_index() == 0:
                folder.commit(contents.manifest)
