"""A checksum of an array's values that does not depend on how the array is cut.

It is the polynomial sum of `word * BASE**position` modulo 2**64, where a word is at most 32 of an
element's bits and the position counts through the whole array. So the sums of any regions that
cover the array add up to the same number. `BASE` is odd, so a change to one word always shows.

This is part of the format, which docs/checkpoints.md gives.
"""

import functools
import math
import string
import zlib

import jax
import numpy as np

from learned_opt_base.checkpoint.regions import Region, Shape, cut, index_of

MODULUS = 2**64
# It is 5 modulo 8, so its powers repeat as late as any can.
BASE = 0x9E3779B97F4A7C15

# Rows differ only by a factor, so one small table of powers serves them all from the cache.
_SHORTEST_ROW, _LONGEST_ROW = 2**8, 2**16
_ELEMENTS_AT_ONCE = 2**22


def region_sum(values: np.ndarray, region: Region, shape: Shape) -> int:
    """What `values`, the `region` of an array of this `shape`, add to its checksum."""
    axes = range(len(shape))
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in axes)
    # A row is made of the axes from `split` on.
    split = max((a for a in axes if math.prod(values.shape[a:]) >= _SHORTEST_ROW), default=0)
    row = _cell(values.shape[split:], _LONGEST_ROW)
    rows = _cell(values.shape[:split], _ELEMENTS_AT_ONCE // math.prod(row))
    in_row = string.ascii_letters[split : len(shape)]
    total = 0
    for part in cut(region, rows + row):
        extent = index_of(part, part)
        row_starts = _powers(rows, strides[:split])[extent[:split]]
        along_row = _powers(row, strides[split:])[extent[split:]]
        corner = sum(axis.start * stride for axis, stride in zip(part, strides))
        for turn, words in enumerate(_words(np.asarray(values[index_of(part, region)]))):
            row_sums = np.einsum(f"...{in_row},{in_row}->...", words, along_row)
            first_power = pow(BASE, turn * math.prod(shape) + corner, MODULUS)
            total += first_power * int(np.vdot(row_sums, row_starts))
    return total % MODULUS


def header_sum(dtype: np.dtype, shape: Shape) -> int:
    """What the dtype and the shape add, since the same bits can be read as other values."""
    return zlib.crc32(f"{dtype.name}{list(shape)}".encode())


def _cell(shape: Shape, most: int) -> Shape:
    """The shape of the longest run of such an array that has at most `most` elements."""
    return tuple(
        min(length, max(1, most // math.prod(shape[axis + 1 :])))
        for axis, length in enumerate(shape)
    )


@functools.lru_cache(maxsize=32)
def _powers(cell: Shape, strides: Shape) -> np.ndarray:
    """`BASE**position` for the cell at an array's corner."""
    powers = np.ones((), np.uint64)
    for length, stride in zip(cell, strides):
        factors = np.full(length, pow(BASE, stride, MODULUS), np.uint64)
        factors[0] = 1
        powers = powers[..., None] * np.cumprod(factors)
    return powers


def _words(values: np.ndarray) -> list[np.ndarray]:
    """Each element's bits, at most 32 at a time."""
    if values.dtype.kind == "c":
        return _words(values.real) + _words(values.imag)
    if values.dtype == bool or jax.dtypes.itemsize_bits(values.dtype) < 8:
        values = values.astype(np.float32)  # The rest of their byte is not part of the value.
    bits = values.view(f"u{values.itemsize}")
    if values.itemsize == 8:
        # In a new thread, numpy 2.1.0 refuses to shift a lone uint64 by a Python int.
        return [bits.astype(np.uint32), (bits >> np.uint64(32)).astype(np.uint32)]
    return [bits]
