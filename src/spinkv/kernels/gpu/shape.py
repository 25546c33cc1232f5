"""Everything that the Triton kernels are compiled for, as one constant."""

import functools
import math
import struct
from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl

from spinkv.kv.cache import LayerCache
from spinkv.kv.layout import PAGE, Coding, Layout

LOG2E = math.log2(math.e)


@dataclass(frozen=True, eq=False)
class Side:
    """The keys or the values."""

    is_key: bool
    dim: int
    width: int
    bits: int
    codes: int  # where they begin in a block, in bytes
    scales: int
    exact: int  # where they begin in a token of the ring
    span: int  # the width of a tile: a power of two, 64 at least
    power: int  # width = odd * power
    odd: int
    plane: int  # words in a plane
    abreast: int  # cells of a row that lie side by side
    tables: tuple[int, ...]  # the levels as four words, for `prmt`
    edges: tuple[float, ...]  # the positive thresholds
    sizes: tuple[int, ...]  # the positive levels


class _Constant(tl.constexpr):
    """Lets a `Side` pass from one Triton function to the next, and keeps its fields within reach."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self.value, name)


@dataclass(frozen=True, eq=False)
class Shape:
    k: _Constant
    v: _Constant
    kv_heads: int
    group: int
    window: int
    turning: int  # pairs that RoPE turns
    interleaved: bool
    softcap: float  # in base 2; 0 for none
    sliding: int  # 0 for none
    ptx: bool  # NVIDIA's instructions may be used
    overlap: bool  # a kernel may start before the one before it ends (Hopper and later)


def of(cache: LayerCache, capability: int) -> Shape:
    """`capability` is an NVIDIA card's, such as 90, or 0 for anything else."""
    g, rope = cache.geometry, cache.statistics.rope
    turning = len(rope.frequencies), rope.interleaved
    return _shape(cache.layout, g.kv_heads, g.group, cache.window, *turning, g.softcap, g.sliding, capability)


@functools.cache
def _shape(
    layout: Layout, kv_heads: int, group: int, window: int, turning: int, interleaved: bool, softcap: float | None,
    sliding: int | None, capability: int,
) -> Shape:  # fmt: skip
    scales = layout.keys.nbytes + layout.values.nbytes
    key = _Constant(_side(layout.keys, True, 0, scales, 0))
    value = _Constant(_side(layout.values, False, layout.keys.nbytes, scales + 2 * PAGE, layout.keys.dim))
    logits = (softcap or 0.0) * LOG2E, sliding or 0
    return Shape(key, value, kv_heads, group, window, turning, interleaved, *logits, capability > 0, capability >= 90)


def _side(coding: Coding, is_key: bool, codes: int, scales: int, exact: int) -> Side:
    width, levels = coding.width, coding.levels[:16]
    if coding.bits == 4:
        # With a selector's top bit set, prmt gives the entry's sign (0 or -1) and not the entry. The second table
        # has no negative entries, and its entries cancel the signs of the first.
        levels = levels[:8] + tuple(x ^ x >> 7 for x in levels[8:])
    return Side(
        is_key,
        coding.dim,
        width,
        coding.bits,
        codes,
        scales,
        exact,
        span=max(64, triton.next_power_of_2(width)),
        power=width & -width,
        odd=width // (width & -width),
        plane=PAGE * width // 32,
        abreast=math.gcd(width // 16, 4) if is_key else 4,
        tables=struct.unpack("<4i", struct.pack("16b", *levels, *[0] * (16 - len(levels)))),
        edges=tuple(edge for edge in coding.edges if edge > 0),
        sizes=tuple(sorted(level for level in coding.levels if level > 0)),
    )
