"""Attention for prefill rows: their history is expanded into the scratch space, a few KV heads at a time."""

import dataclasses
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm.v1.attention.backends import fa_utils

from spinkv.kernels import Kernels, dense
from spinkv.kv.cache import PAST, SIZE, LayerCache, Step
from spinkv.kv.geometry import Geometry


@dataclass(frozen=True)
class Pass:
    """Neighbouring rows whose tokens fit the scratch space together."""

    step: Step
    tokens: slice
    fresh: bool  # none of them has a history
    heads: int  # KV heads that fit at a time
    longest: int  # these two are bounds
    total: int
    spans: Tensor  # for `Kernels.expand`
    query_edges: Tensor
    key_edges: Tensor


def plan(step: Step, starts: list[int], bounds: list[int], geometry: Geometry, room: int) -> Iterator[Pass]:
    """`starts` and `bounds` are the rows' places and greatest lengths, and `room` is in tokens of one KV head."""
    sizes = [b - a for a, b in itertools.pairwise(starts)]
    seen = [bound - geometry.oldest(bound - size) for bound, size in zip(bounds, sizes, strict=True)]
    begin = 0
    while begin < len(seen):
        end, total, fresh = begin + 1, seen[begin], bounds[begin] == sizes[begin]
        while end < len(seen) and fresh == (bounds[end] == sizes[end]):
            if not fresh and (total + seen[end]) * geometry.kv_heads > room:
                break
            end, total = end + 1, total + seen[end]
        rows = step.rows[begin:end]
        oldest = (rows[:, PAST] - (geometry.sliding or 1 << 30) + 1).clamp_min(0)
        query_edges = F.pad(rows[:, SIZE].cumsum(0, dtype=torch.int32), (1, 0))
        key_edges = F.pad((rows[:, PAST] + rows[:, SIZE] - oldest).cumsum(0, dtype=torch.int32), (1, 0))
        yield Pass(
            Step(rows, step.table[begin:end], max(sizes[begin:end])),
            slice(starts[begin], starts[end]),
            fresh,
            geometry.kv_heads if fresh else min(geometry.kv_heads, room // total),
            max(seen[begin:end]),
            total,
            torch.stack([oldest, key_edges[:-1]], 1),
            query_edges,
            key_edges,
        )
        begin = end


def flash_version(geometry: Geometry, dtype: torch.dtype, device: torch.device) -> int | None:
    """The FlashAttention of vLLM's that can serve this layer, if any."""
    g = geometry
    if device.type != "cuda" or dtype.itemsize != 2 or g.key_dim != g.value_dim or g.key_dim > 256 or g.key_dim % 8:
        return None
    version = fa_utils.get_flash_attn_version(head_size=g.key_dim, has_sinks=g.sinks is not None)
    usable = version in (2, 3, 4) and g.alibi is None and (g.sinks is None or version != 2)
    return version if usable else None


def attend(
    kernels: Kernels, cache: LayerCache, part: Pass, scratch: Tensor, flash: int | None, queries: Tensor, keys: Tensor,
    values: Tensor, out: Tensor,
) -> None:  # fmt: skip
    g = cache.geometry
    for head in range(0, g.kv_heads, part.heads):
        count = min(part.heads, g.kv_heads - head)
        k, v = keys[part.tokens], values[part.tokens]
        if not part.fresh:
            both = scratch[: part.total * count * (g.key_dim + g.value_dim)].view(part.total, count, -1)
            kernels.expand(cache, part.step, keys, values, part.spans, head, both)
            k, v = both.split([g.key_dim, g.value_dim], -1)
        own = slice(head * g.group, (head + count) * g.group)
        sinks, alibi = (None if x is None else x[own] for x in (g.sinks, g.alibi))
        q, to = queries[part.tokens, own], out[part.tokens, own]
        if flash:
            fa_utils.flash_attn_varlen_func(
                q, k, v, out=to, max_seqlen_q=part.step.most, cu_seqlens_q=part.query_edges, max_seqlen_k=part.longest,
                cu_seqlens_k=part.key_edges, softmax_scale=g.scale, causal=True, softcap=g.softcap or 0.0,
                window_size=[g.sliding - 1, 0] if g.sliding else None, fa_version=flash,
                s_aux=None if sinks is None else sinks.to(q.dtype),
            )  # fmt: skip
            continue
        some = dataclasses.replace(g, heads=count * g.group, kv_heads=count, sinks=sinks, alibi=alibi)
        query_edges, key_edges = part.query_edges.tolist(), part.key_edges.tolist()
        for a, b, c, d in zip(query_edges, query_edges[1:], key_edges, key_edges[1:], strict=False):
            if b > a:
                dense.attend(some, q[a:b], k[c:d], v[c:d], to[a:b])
