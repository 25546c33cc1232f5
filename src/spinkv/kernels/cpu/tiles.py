"""One page's codes times vectors, in 16-bit integers.

`unpack` spreads a matrix of codes into a tile that stays in the first-level cache, and `multiply` takes that tile
times each query head's vector. A tile is [runs of 64 rows, pairs of columns, 64 rows, 2]. Rows and columns are in the
order that costs no shuffles to unpack: `digits` and `multiply` make up for it.
"""

from typing import Any

import numpy as np
from numba import float32, int16, int32, uint8, uint16

from spinkv.kernels.cpu.arrays import Array, inner
from spinkv.kernels.cpu.vectors import convert, load, lookup, pair_dot, shuffler, splat, store, view

FULL_SCALE = 32767.0
ROUNDER = 12582912.0  # adding 1.5 * 2**23 rounds a float32 into its low bits

_join = shuffler(list(range(16)))
_pair_columns = shuffler([i // 8 * 8 + i % 8 // 2 + i % 2 * 4 for i in range(16)])
_order_rows = shuffler([i // 16 * 16 + i % 16 // 2 + i % 2 * 8 for i in range(64)])


@inner
def unpack(data: Array, at: int, bits: int, levels: Array, rows: int, columns: int, tile: Array) -> None:
    table, slabs, plane = load(levels, 0, 16, uint8), columns >> 4, rows * columns >> 3
    side = min(4, slabs & -slabs)
    gap = side * 16  # from a cell to the one below it
    for slab in range(slabs):
        for row in range(0, rows, 16):
            cell = at + ((slab & -side) * (rows >> 3) + (row >> 3) * side + (slab & side - 1)) * 16
            to = (row >> 6) * columns * 64 + slab * 1024 + (row & 63) * 2
            if bits == 8:
                for quarter in range(4):
                    low = _cells(data, cell + quarter * plane, gap)
                    high = _cells(data, cell + (4 + quarter) * plane, gap)
                    _spread(tile, to, quarter, low & 0x0F0F | (high & 0x0F0F) << 4, low >> 4 & 0x0F0F | high & 0xF0F0)
                continue
            a, b = _cells(data, cell, gap), _cells(data, cell + plane, gap)
            if bits == 2:
                a, b, c, d, mask = a, a >> 2, b, b >> 2, 0x0303
            elif bits == 3:
                c = _cells(data, cell + 2 * plane, gap)
                d, mask = a >> 3 & 0x1111 | b >> 2 & 0x2222 | c >> 1 & 0x4444, 0x0707
            else:
                c, d, mask = _cells(data, cell + 2 * plane, gap), _cells(data, cell + 3 * plane, gap), 0x0F0F
            _spread(tile, to, 0, _look(table, a & mask), _look(table, a >> 4 & mask))
            _spread(tile, to, 1, _look(table, b & mask), _look(table, b >> 4 & mask))
            _spread(tile, to, 2, _look(table, c & mask), _look(table, c >> 4 & mask))
            _spread(tile, to, 3, _look(table, d & mask), _look(table, d >> 4 & mask))


@inner
def digits(x: Array, count: int, factor: float, out: Array) -> None:
    """`x * factor` as the int16 vector that `multiply` takes."""
    for i in range(0, count, 16):
        whole = convert(view(load(x, i, 16, float32) * factor + ROUNDER, int32), int16)
        store(out, i, _pair_columns(whole, whole))


@inner
def multiply(tile: Array, run: int, columns: int, vector: Array) -> Any:
    """One run of 64 rows times the vector, as 64 floats."""
    sums, pairs = splat(int32(0), 64), vector.view(int32)
    for column in range(0, columns, 2):
        pair = view(splat(pairs[np.uint64(column >> 1)], 64), int16)
        sums = sums + pair_dot(load(tile, (run * columns + column) * 64, 128, int16), pair)
    return convert(_order_rows(sums, sums), float32)


@inner
def _cells(data: Array, at: int, gap: int) -> Any:
    return _join(load(data, at, 8, uint16), load(data, at + gap, 8, uint16))


@inner
def _look(table: Any, codes: Any) -> Any:
    return view(lookup(table, view(codes, uint8)), uint16)


@inner
def _spread(tile: Array, to: int, quarter: int, even: Any, odd: Any) -> None:
    """Stores the int8 levels of a quarter's even and odd columns as int16."""
    to += (quarter & 1) * 512 + (quarter >> 1) * 16
    store(tile, to, view(even << 8, int16) >> 8)
    store(tile, to + 128, view(odd << 8, int16) >> 8)
    store(tile, to + 256, view(even, int16) >> 8)
    store(tile, to + 384, view(odd, int16) >> 8)
