"""What keeps the processes of one job in agreement while they save or restore."""

import contextlib
import os
from collections.abc import Iterator, Sequence

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Sharding

from learned_opt_base.checkpoint.manifest import DamagedCheckpointError

_FINE, _FAILED, _FOUND_DAMAGE = range(3)


@contextlib.contextmanager
def all_processes_or_none(path: str | os.PathLike[str]) -> Iterator[None]:
    """Waits for every process to finish the block, and raises in all if it raised in any."""
    outcome = _FAILED
    try:
        yield
        outcome = _FINE
    except DamagedCheckpointError:
        outcome = _FOUND_DAMAGE
        raise
    finally:
        outcomes = np.ravel(multihost_utils.process_allgather(np.int32(outcome)))
    where = f"in process {outcomes.argmax()}: see its log"
    # The same class everywhere, so that all processes can fall back on an earlier checkpoint.
    if outcomes.max() == _FOUND_DAMAGE:
        raise DamagedCheckpointError(f"The checkpoint at {path} was found damaged {where}.")
    if outcomes.max() == _FAILED:
        raise RuntimeError(f"The checkpoint at {path} failed {where}.")


def add_over_processes(numbers: Sequence[int]) -> list[int]:
    """The sum of each number over all processes, modulo 2**64."""
    # Without x64, JAX has no uint64.
    halves = np.array([number % 2**64 for number in numbers], np.uint64).view(np.uint32)
    gathered = multihost_utils.process_allgather(halves[None], tiled=True)
    return np.ascontiguousarray(gathered).view(np.uint64).sum(axis=0).tolist()


def is_spread(sharding: Sharding | None) -> bool:
    """Whether an array is handled shard by shard. If not, each process has all of it."""
    if sharding is None or sharding.num_devices == 1:
        return False
    return jax.process_count() == 1 or not sharding.is_fully_addressable
