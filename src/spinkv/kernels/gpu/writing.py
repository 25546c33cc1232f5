"""New tokens to codes and exact copies: a page at a time for prefill, and a token at a time for decode."""

import triton
import triton.language as tl

from spinkv.kernels.gpu.cells import ONES, store_quarters, word_at
from spinkv.kernels.gpu.common import PAGE, STRIP, centre, load_dim, mix, read_row
from spinkv.kv import layout

NUDGE = tl.constexpr(layout.NUDGE)


@triton.jit(do_not_specialize=["table_stride"])
def write_kernel(
    K, k_stride, V, v_stride, Rows, Table, table_stride, Pages, page_stride, head_stride, Mean, Balance, Strips,
    strips_stride, KeySigns, ValueSigns, First, S: tl.constexpr,
):  # fmt: skip
    """Writes the keys, or the values, that one sequence adds to one block."""
    head, seq = tl.program_id(1) // 2, tl.program_id(2)
    start, size, past, _, _, first = read_row(Rows, seq)
    page = past // PAGE + tl.program_id(0)
    if size == 0 or page * PAGE >= past + size:
        return
    block = Pages + tl.load(Table + seq * table_stride + page).to(tl.int64) * page_stride + head * head_stride
    new = page * PAGE - past + tl.arange(0, PAGE)
    live, token = (new >= 0) & (new < size), (start + tl.minimum(tl.maximum(new, 0), size - 1)).to(tl.int64)
    whole = (page * PAGE >= past) & (page * PAGE + PAGE <= past + size)
    if tl.program_id(1) % 2 == 0:
        x = load_dim(K + token[:, None] * k_stride + head * S.k.dim, tl.arange(0, S.k.span), 0.0, S.k)
        strips = Strips + seq * strips_stride + (page * PAGE // STRIP + tl.arange(0, 4)[:, None]) * S.k.dim
        centres = centre(Mean + head * S.k.dim, strips, tl.arange(0, S.k.span)[None, :], S)
        x = (x.reshape(4, STRIP, S.k.span) - centres[:, None]).reshape(PAGE, S.k.span)
        x *= load_dim(Balance + head * S.k.dim, tl.arange(0, S.k.span), 0.0, S.k)
        _store_page(block, x, live, whole, KeySigns, S.k)
    else:
        y = load_dim(V + token[:, None] * v_stride + head * S.v.dim, tl.arange(0, S.v.span), 0.0, S.v)
        _store_page(block, y, live, whole, ValueSigns, S.v)
        if page == 0 and past == 0 and first >= 0:
            slot = first * S.kv_heads + head + tl.zeros([1], tl.int32)
            keep(First, slot, K, k_stride, V, v_stride, start, head, True, S)


@triton.jit
def remember_kernel(K, k_stride, V, v_stride, Rows, Ring, S: tl.constexpr):
    start, size, past, _, ring, _ = read_row(Rows, tl.program_id(1))
    remember(Ring, K, k_stride, V, v_stride, start, size, past, ring, tl.program_id(0), S)


@triton.jit
def remember(Ring, K, k_stride, V, v_stride, start, size, past, ring, head, S: tl.constexpr):
    if ring >= 0:
        for begin in range(tl.maximum(size - S.window, 0), size, 16):
            new = begin + tl.arange(0, 16)
            slots = (ring * S.kv_heads + head) * S.window + (past + new) % S.window
            keep(Ring, slots, K, k_stride, V, v_stride, (start + new)[:, None], head, (new < size)[:, None], S)


@triton.jit
def keep(Exact, slots, K, k_stride, V, v_stride, token, head, live, S: tl.constexpr):
    """Copies tokens' keys and values into these slots of the ring, or of the first tokens."""
    to = Exact + slots[:, None].to(tl.int64) * (S.k.dim + S.v.dim)
    _copy(to, K + token.to(tl.int64) * k_stride + head * S.k.dim, live, S.k)
    _copy(to, V + token.to(tl.int64) * v_stride + head * S.v.dim, live, S.v)


@triton.jit
def _copy(to, source, live, SIDE: tl.constexpr):
    d = tl.arange(0, SIDE.span)[None, :]
    tl.store(to + SIDE.exact + d, tl.load(source + d, live & (d < SIDE.dim)), live & (d < SIDE.dim))


@triton.jit
def store_token(blocks, x, live, slot, Signs, SIDE: tl.constexpr):
    """Writes one token's `x[heads, span]` into place `slot` of each head's block."""
    HEADS: tl.constexpr = x.shape[0]
    codes, scales = _quantize(x, Signs, SIDE)
    tl.store((blocks + SIDE.scales).to(tl.pointer_type(tl.int16)) + slot, scales, live)
    planes = (blocks + SIDE.codes).to(tl.pointer_type(tl.int32))[:, None]
    for nibble in tl.static_range((SIDE.bits + 3) // 4):
        part = codes >> 4 * nibble & 15
        if SIDE.is_key:  # one row of a cell in every slab
            left, right = tl.sum(part.reshape(HEADS, SIDE.span // 16, 2, 8) << 4 * tl.arange(0, 8), 3).split()
            slab, lower = tl.arange(0, SIDE.span // 16)[None, :], slot % 2
            at, exists = word_at(slot, slab, SIDE), slab < SIDE.width // 16
            quarters = left * (1 - lower), right * (1 - lower), left * lower, right * lower
            marks = (1 - lower) * ONES, (1 - lower) * ONES, lower * ONES, lower * ONES
        else:  # one column of every cell in a slab
            upper, under = (part << 4 * (slot % 8)).reshape(HEADS, SIDE.span // 2, 2).split()
            row, late, mark = 2 * tl.arange(0, SIDE.span // 2)[None, :], slot // 8 % 2, 1 << 4 * (slot % 8)
            at, exists = word_at(row, slot // 16, SIDE), row < SIDE.width
            quarters = upper * (1 - late), upper * late, under * (1 - late), under * late
            marks = mark * (1 - late), mark * late, mark * (1 - late), mark * late
        store_quarters(planes + 4 * nibble * SIDE.plane + at, quarters, marks, live[:, None] & exists, False, SIDE)


@triton.jit
def _store_page(block, x, live, whole, Signs, SIDE: tl.constexpr):
    codes, scales = _quantize(x, Signs, SIDE)
    tl.store((block + SIDE.scales).to(tl.pointer_type(tl.int16)) + tl.arange(0, PAGE), scales, live)
    if SIDE.is_key:
        upper, lower = (live.to(tl.int32) * ONES).reshape(PAGE // 2, 1, 2).split()
        marks = upper, upper, lower, lower
    else:
        left, right = tl.sum(live.to(tl.int32).reshape(1, 4, 2, 8) << 4 * tl.arange(0, 8), 3).split()
        codes, marks = codes.T, (left, right, left, right)
    PAIRS: tl.constexpr = codes.shape[0] // 2
    SLABS: tl.constexpr = codes.shape[1] // 16
    row, slab = 2 * tl.arange(0, PAIRS)[:, None], tl.arange(0, SLABS)[None, :]
    exists = ((slab * 16 + row * 0) if SIDE.is_key else (row + slab * 0)) < SIDE.width
    at = (block + SIDE.codes).to(tl.pointer_type(tl.int32)) + word_at(row, slab, SIDE)
    for nibble in tl.static_range((SIDE.bits + 3) // 4):
        words = tl.sum((codes >> 4 * nibble & 15).reshape(PAIRS, 2, SLABS, 2, 8) << 4 * tl.arange(0, 8), 4)
        top, bottom = words.permute(0, 2, 3, 1).split()
        a, b = top.split()
        c, d = bottom.split()
        store_quarters(at + 4 * nibble * SIDE.plane, (a, b, c, d), marks, exists, whole, SIDE)


@triton.jit
def _quantize(x, Signs, SIDE: tl.constexpr):
    """The twin of `reference.quantize`. The scales are bfloat16's bits."""
    d = tl.arange(0, SIDE.span)
    y = mix(x * tl.load(Signs + d), SIDE)
    peak = tl.maximum(tl.max(tl.abs(y), 1), 1e-30)
    y *= (1 / peak)[:, None]
    rms = tl.sqrt(tl.sum(y * y, 1) * (1 / SIDE.width))
    unit = y * (1 / tl.maximum(rms, 1e-6))[:, None]
    if SIDE.bits == 8:
        z = tl.floor(y * 127 + (0.5 - NUDGE))
        codes = z.to(tl.int32)
    else:
        HALF: tl.constexpr = 1 << SIDE.bits - 1
        size = tl.abs(unit - NUDGE)
        found = tl.full(size.shape, SIDE.sizes[0] * 16, tl.int32)  # a level's size, and below it its rank
        for i in tl.static_range(1, HALF):
            found = tl.where(size > SIDE.edges[i - 1], SIDE.sizes[i] * 16 + i, found)
        codes = tl.where(unit > NUDGE, HALF + (found & 15), HALF - 1 - (found & 15))
        if SIDE.bits == 4:
            codes = codes >> 1 | (codes & 1) << 3
        z = tl.where(unit > NUDGE, found >> 4, -(found >> 4)).to(tl.float32)
        if SIDE.width < SIDE.span:
            z = tl.where(d < SIDE.width, z, 0.0)
    along = tl.sum(z * unit, 1) * (1 / SIDE.width) if SIDE.is_key else tl.sqrt(tl.sum(z * z, 1) * (1 / SIDE.width))
    bits = (rms * (peak * SIDE.width**-0.5) / tl.maximum(along, 1.0)).to(tl.int32, bitcast=True)
    return codes, (bits + 0x7FFF + (bits >> 16 & 1) >> 16).to(tl.int16)
