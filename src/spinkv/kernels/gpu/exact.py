"""The first kernel of a short step: it attends to the exact tokens, and stores the new ones."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents

from spinkv.kernels.gpu.common import EMPTY, PAGE, STRIP, centre, dot, load_dim, oldest, read_row, shape_logits
from spinkv.kernels.gpu.writing import keep, remember, store_token

HEADS = tl.constexpr(8)  # KV heads that one program writes


@triton.jit(do_not_specialize=["table_stride"])
def exact_kernel(
    Q, q_stride, K, k_stride, V, v_stride, Rows, Table, table_stride, Pages, page_stride, head_stride, Mean, Balance,
    Strips, strips_stride, KeySigns, ValueSigns, First, Ring, Alibi, Partial, Lse, scale,
    S: tl.constexpr, RUN: tl.constexpr, OWN: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    """A sequence has one program for each KV head, and then for each new token, two for every HEADS KV heads."""
    if S.overlap:
        gdc_launch_dependents()
    job, seq = tl.program_id(0), tl.program_id(1)
    start, size, past, recent, ring, first = read_row(Rows, seq)
    if job < S.kv_heads:
        if size == 0:
            return
        for lanes in range(0, LANES, 16):
            lane = lanes + tl.arange(0, 16)
            _attend(
                Q, q_stride, K, k_stride, V, v_stride, First, Ring, Alibi, Partial, Lse, scale,
                start, size, past, recent, ring, first, job, lane, S, RUN, OWN,
            )  # fmt: skip
        if S.window > 0:
            tl.debug_barrier()  # no other program reads this part of the ring
            remember(Ring, K, k_stride, V, v_stride, start, size, past, ring, job, S)
        return

    BUNCHES: tl.constexpr = (S.kv_heads + HEADS - 1) // HEADS
    job -= S.kv_heads
    new, head = job // (2 * BUNCHES), job // 2 % BUNCHES * HEADS + tl.arange(0, HEADS)
    if new >= size:
        return
    live, head = head < S.kv_heads, tl.minimum(head, S.kv_heads - 1)
    index, token = past + new, (start + new).to(tl.int64)
    blocks = Pages + tl.load(Table + seq * table_stride + index // PAGE).to(tl.int64) * page_stride + head * head_stride
    if job % 2 == 0:
        own, d = head[:, None] * S.k.dim, tl.arange(0, S.k.span)
        x = load_dim(K + token * k_stride + own, d, 0.0, S.k)
        x -= centre(Mean + own, Strips + seq * strips_stride + index // STRIP * S.k.dim, d[None, :], S)
        store_token(blocks, x * load_dim(Balance + own, d, 0.0, S.k), live, index % PAGE, KeySigns, S.k)
    else:
        y = load_dim(V + token * v_stride + head[:, None] * S.v.dim, tl.arange(0, S.v.span), 0.0, S.v)
        store_token(blocks, y, live, index % PAGE, ValueSigns, S.v)
        if index == 0 and first >= 0:
            keep(First, first * S.kv_heads + head, K, k_stride, V, v_stride, token, head[:, None], live[:, None], S)


@triton.jit
def _attend(
    Q, q_stride, K, k_stride, V, v_stride, First, Ring, Alibi, Partial, Lse, scale,
    start, size, past, recent, ring, first, kv_head, lane, S: tl.constexpr, RUN: tl.constexpr, OWN: tl.constexpr,
):  # fmt: skip
    """One partial result, not rotated. A lane is one query head of one new token."""
    BOTH: tl.constexpr = S.k.dim + S.v.dim
    new, head = tl.minimum(lane // S.group, size - 1), kv_head * S.group + lane % S.group
    q = _load(Q + (start + new).to(tl.int64) * q_stride + head * S.k.dim, lane >= 0, S.k)
    here, has_first = past + new, tl.minimum(tl.minimum(first + 1, past), 1)
    state = tl.full([16], EMPTY, tl.float32), tl.zeros([16], tl.float32), tl.full([16, S.v.span], 0, tl.float32)

    # The step's own tokens, and in the last place the first token.
    own = tl.arange(0, OWN)
    is_first, token = own == OWN - 1, (start + own).to(tl.int64)
    kept = First + (first * S.kv_heads + kv_head).to(tl.int64) * BOTH
    present = tl.where(is_first, has_first, size - own) > 0
    own_keys = _load(tl.where(is_first, kept, K + token * k_stride + kv_head * S.k.dim), present, S.k)
    own_values = _load(tl.where(is_first, kept + S.k.dim, V + token * v_stride + kv_head * S.v.dim), present, S.v)
    if S.window > 0:
        begin = tl.maximum(tl.maximum(recent, oldest(past, S)), has_first)
        for run in range(0, S.window, RUN):
            index = past - S.window + run + tl.arange(0, RUN)
            live = (index >= begin) & (index < past)
            slot = (ring * S.kv_heads + kv_head).to(tl.int64) * S.window + (index + S.window) % S.window
            k, v = _load(Ring + slot * BOTH, live, S.k), _load(Ring + slot * BOTH + S.k.dim, live, S.v)
            state = _absorb(state, q, k, v, here[:, None] - index, live, scale, Alibi, head, S)
    age = here[:, None] - tl.where(is_first, 0, past + own)
    top, mass, out = _absorb(state, q, own_keys, own_values, age, present, scale, Alibi, head, S)

    at, real = (start + new) * (S.kv_heads * S.group) + head, lane < size * S.group
    tl.store(Partial + at[:, None] * S.v.span + tl.arange(0, S.v.span), out / mass[:, None], real[:, None])
    tl.store(Lse + at, top + tl.log2(mass), real)


@triton.jit
def _load(pointers, live, SIDE: tl.constexpr):
    d = tl.arange(0, SIDE.span)[None, :]
    return tl.load(pointers[:, None] + d, live[:, None] & (d < SIDE.dim), 0.0)


@triton.jit
def _absorb(state, q, k, v, age, live, scale, Alibi, head, S: tl.constexpr):
    top, mass, out = state
    logits = shape_logits(dot(q, k.T, S) * scale, age, Alibi, head[:, None], S)
    logits = tl.where(live[None, :] & (age >= 0), logits, -float("inf"))
    new_top = tl.maximum(top, tl.max(logits, 1))
    fade, p = tl.exp2(top - new_top), tl.exp2(logits - new_top[:, None])
    return new_top, mass * fade + tl.sum(p, 1), out * fade[:, None] + dot(p, v, S)
