"""Codes back to keys and values, for the attention of a prefill step."""

import triton
import triton.language as tl

from spinkv.kernels.gpu.cells import levels, load_quarters
from spinkv.kernels.gpu.common import PAGE, STRIP, centre, load_dim, mix, read_row, saturate


@triton.jit(do_not_specialize=["table_stride", "first_head"])
def expand_kernel(
    K, k_stride, V, v_stride, Rows, Table, table_stride, Pages, page_stride, head_stride, Mean, Balance, Strips,
    strips_stride, KeySigns, ValueSigns, First, Ring, Spans, first_head, Out, out_stride, S: tl.constexpr,
):  # fmt: skip
    """The programs of one head's keys, or values, take turns at a sequence's pages."""
    BOTH: tl.constexpr = S.k.dim + S.v.dim
    head, seq = first_head + tl.program_id(1) // 2, tl.program_id(2)
    start, size, past, recent, ring, first = read_row(Rows, seq)
    begin, place = tl.load(Spans + 2 * seq), tl.load(Spans + 2 * seq + 1)
    end = tl.where(size > 0, past + size, 0)
    for page in range(begin // PAGE + tl.program_id(0), tl.cdiv(end, PAGE), tl.num_programs(0)):
        block = Pages + tl.load(Table + seq * table_stride + page).to(tl.int64) * page_stride + head * head_stride
        index = page * PAGE + tl.arange(0, PAGE)[:, None]
        wanted, is_first = (index >= begin) & (index < end), index < tl.minimum(tl.minimum(first + 1, past), 1)
        to = Out + (place + index - begin).to(tl.int64) * out_stride + tl.program_id(1) // 2 * BOTH
        packed = wanted & (index < recent) & ~is_first
        if page * PAGE < recent:
            if tl.program_id(1) % 2 == 0:
                x = levels(block, load_quarters(block, S.k), S.k, S.ptx).permute(1, 3, 0, 2, 4, 5)
                x = _dequantize(block, x.reshape(PAGE, S.k.span), KeySigns, S.k)
                x *= 1 / load_dim(Balance + head * S.k.dim, tl.arange(0, S.k.span), 1.0, S.k)
                strips = Strips + seq * strips_stride + (page * PAGE // STRIP + tl.arange(0, 4)[:, None]) * S.k.dim
                x = x.reshape(4, STRIP, S.k.span) + centre(Mean + head * S.k.dim, strips, S)[:, None]
                _store(to, saturate(x.reshape(PAGE, S.k.span), Out), packed, S.k)
            else:
                y = levels(block, load_quarters(block, S.v), S.v, S.ptx).permute(2, 4, 5, 0, 1, 3)
                y = _dequantize(block, y.reshape(PAGE, S.v.span), ValueSigns, S.v)
                _store(to, saturate(y, Out), packed, S.v)
        if page == 0 or page * PAGE + PAGE > recent:
            slot = (ring * S.kv_heads + head).to(tl.int64) * S.window + index % max(S.window, 1)
            kept = tl.where(is_first, First + (first * S.kv_heads + head).to(tl.int64) * BOTH, Ring + slot * BOTH)
            token = (start + index - past).to(tl.int64)
            if tl.program_id(1) % 2 == 0:
                _copy(to, K + token * k_stride + head * S.k.dim, kept, index >= past, wanted & ~packed, S.k)
            else:
                _copy(to, V + token * v_stride + head * S.v.dim, kept, index >= past, wanted & ~packed, S.v)


@triton.jit
def _dequantize(block, x, Signs, SIDE: tl.constexpr):
    scales = tl.load((block + SIDE.scales).to(tl.pointer_type(tl.bfloat16)) + tl.arange(0, PAGE)).to(tl.float32)
    signs = tl.load(Signs + tl.arange(0, SIDE.span)) * SIDE.width**-0.5
    return mix(x.to(tl.float32), SIDE) * signs * scales[:, None]


@triton.jit
def _copy(to, own, kept, is_new, live, SIDE: tl.constexpr):
    d = tl.arange(0, SIDE.span)[None, :]
    live &= d < SIDE.dim
    x = tl.where(is_new, tl.load(own + d, live & is_new), tl.load(kept + SIDE.exact + d, live & ~is_new))
    _store(to, x, live, SIDE)


@triton.jit
def _store(to, x, live, SIDE: tl.constexpr):
    d = tl.arange(0, SIDE.span)[None, :]
    tl.store(to + SIDE.exact + d, x, live & (d < SIDE.dim))
