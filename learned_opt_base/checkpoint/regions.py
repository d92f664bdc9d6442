"""Regions: the rectangular parts of an array that shards, stored chunks and checksums work on."""

import itertools
from collections.abc import Iterator, Sequence

Shape = tuple[int, ...]
# A range of indices along each axis. Unlike slices, ranges can be hashed and know their length.
Region = tuple[range, ...]


def whole(shape: Shape) -> Region:
    return tuple(map(range, shape))


def region_at(index: Sequence[slice], shape: Shape) -> Region:
    return tuple(range(length)[part] for part, length in zip(index, shape, strict=True))


def index_of(region: Region, within: Region) -> tuple[slice, ...]:
    """Where `region` lies in an array that holds only `within`."""
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in zip(region, within))


def cut(region: Region, cell: Shape) -> Iterator[Region]:
    """The parts of `region` on a grid of such cells, which starts at the array's corner."""
    along_axes = (
        [
            range(max(start, axis.start), min(start + length, axis.stop))
            for start in range(axis.start - axis.start % length, axis.stop, length)
        ]
        for axis, length in zip(region, cell)
    )
    return itertools.product(*along_axes)
