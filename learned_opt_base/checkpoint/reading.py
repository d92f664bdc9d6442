"""Stored arrays onto their devices, checked on the way.

Orbax stores each array with TensorStore, which reads it here a chunk at a time. Orbax's own reader
holds every chunk at once, and puts values on devices before anything can check them.
"""

import contextlib
import json
import math
import os
from collections.abc import Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from etils import epath
from jax.sharding import Sharding

from learned_opt_base.checkpoint import checksum
from learned_opt_base.checkpoint.locations import is_url
from learned_opt_base.checkpoint.manifest import Manifest, array_names, damaged
from learned_opt_base.checkpoint.processes import add_over_processes, all_processes_or_none
from learned_opt_base.checkpoint.regions import Region, Shape, cut, index_of, region_at, whole
from learned_opt_base.checkpoint.schema import Keys, show

_MOST_THREADS = 32
# A thread holds about three copies of its chunk, so together they add a fifth to what is read.
_CHUNKS_PER_THREAD = 16
# On a CPU, JAX takes over a buffer that is aligned like this, and copies any other.
_ALIGNMENT = 64


def read_arrays(
    path: epath.Path, manifest: Manifest, shardings: dict[Keys, Sharding | None]
) -> dict[Keys, Any]:
    """The arrays at these keys: in the given sharding, or as NumPy for None.

    Every process calls this with the same keys, and reads what its own devices hold.
    """
    names = array_names(manifest.schema)
    with all_processes_or_none(path):
        stores = _open_stores(path, manifest, {keys: names[keys] for keys in shardings})
        readers = {}
        for keys, store in stores.items():
            with _blaming(path, show(keys)):
                readers[keys] = _ArrayReader(store.result(), shardings[keys])
        pool = ThreadPoolExecutor(_threads(list(readers.values())))
        try:
            for reader in readers.values():
                reader.start(pool)
            arrays = {}
            for keys, reader in readers.items():
                with _blaming(path, show(keys)):
                    reader.wait()
                arrays[keys] = reader.take()
        finally:
            pool.shutdown(cancel_futures=True)

    if manifest.checksums is not None:
        totals = add_over_processes([reader.own_sum for reader in readers.values()])
        sizes = add_over_processes([reader.own_size for reader in readers.values()])
        for (keys, reader), total, size in zip(readers.items(), totals, sizes):
            # Every replica counts, since each process has read its own.
            replicas = size // math.prod(reader.shape)
            saved = manifest.checksums[names[keys]] - checksum.header_sum(
                reader.dtype, reader.shape
            )
            if (total - replicas * saved) % checksum.MODULUS:
                raise damaged(path, f"the values of {show(keys)} do not match their checksum")
    return arrays


class _ArrayReader:
    """Reads this process's part of one array.

    Attributes:
        own_sum: The checksums of its regions, added up over this process's devices.
        own_size: The number of elements in them.
    """

    def __init__(self, store: Any, sharding: Sharding | None):
        self.shape: Shape = store.shape
        self.dtype: np.dtype = store.dtype.numpy_dtype
        self.chunk: Shape = store.chunk_layout.read_chunk.shape or ()
        self._store, self._sharding = store, sharding
        self._regions = [whole(self.shape)]
        if sharding is not None:
            indices = sharding.addressable_devices_indices_map(self.shape).values()
            self._regions = [region_at(index or (), self.shape) for index in indices]
        self.own_size = sum(math.prod(map(len, region)) for region in self._regions)
        self.own_sum = 0
        self._values = {
            region: _aligned_empty(tuple(map(len, region)), self.dtype)
            for region in set(self._regions)
        }
        self._chunk_sums: dict[Region, list[Future[int]]] = {}

    def bytes_to_read(self) -> int:
        return sum(values.nbytes for values in self._values.values())

    def start(self, pool: Executor) -> None:
        for region in self._values:
            self._chunk_sums[region] = [
                pool.submit(self._read, part, region) for part in cut(region, self.chunk)
            ]

    def wait(self) -> None:
        for region in self._regions:
            self.own_sum += sum(future.result() for future in self._chunk_sums[region])

    def take(self) -> Any:
        """The array. Its values are let go, so that the host need not hold a device's state."""
        values, self._values = self._values, {}
        if self._sharding is None:
            return values[whole(self.shape)]
        return jax.make_array_from_callback(
            self.shape,
            self._sharding,
            lambda index: values[region_at(index or (), self.shape)],
            self.dtype,
        )

    def _read(self, part: Region, region: Region) -> int:
        values = self._store[index_of(part, whole(self.shape))].read().result()
        self._values[region][index_of(part, region)] = values
        return checksum.region_sum(values, part, self.shape)


def _open_stores(path: epath.Path, manifest: Manifest, names: dict[Keys, str]) -> dict[Keys, Any]:
    """A future of each array's TensorStore."""
    import tensorstore as ts

    folder = path / manifest.arrays
    with _blaming(path, f"{manifest.arrays}/_METADATA"):
        is_packed = json.loads((folder / "_METADATA").read_bytes())["use_ocdbt"]
    local_files = {"driver": "file", "path": f"{os.path.realpath(folder)}/"}
    files: Any = f"{folder}/" if is_url(folder) else local_files
    if is_packed:
        files = {"driver": "ocdbt", "base": files, "cache_pool": "cache_pool#index"}
    # Only the index of the packed files is cached, not the chunks.
    context = ts.Context({"cache_pool#index": {"total_bytes_limit": 10**8}})
    store = ts.KvStore.open(files, context=context).result()
    spec = {"driver": "zarr", "fill_missing_data_reads": False}
    return {
        keys: ts.open(spec, kvstore=store / f"{name}/", read=True, recheck_cached=False)
        for keys, name in names.items()
    }


@contextlib.contextmanager
def _blaming(path: os.PathLike[str], what: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, OSError) as error:
        cause = str(error).split(" [")[0]  # TensorStore adds its spec and its source lines.
        raise damaged(path, f"{what} could not be read: {cause}") from error


def _threads(readers: list[_ArrayReader]) -> int:
    total = sum(reader.bytes_to_read() for reader in readers)
    chunk = max((math.prod(r.chunk) * r.dtype.itemsize for r in readers), default=1)
    return min(max(total // (_CHUNKS_PER_THREAD * chunk), 1), _MOST_THREADS)


def _aligned_empty(shape: Shape, dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    spacious = np.empty(size + _ALIGNMENT, np.uint8)
    start = -spacious.ctypes.data % _ALIGNMENT
    return spacious[start : start + size].view(dtype).reshape(shape)
