"""A layer's cache in the middle of use, with NaN wherever a kernel must not look."""

import copy
from dataclasses import dataclass

import torch

from spinkv.kernels import reference
from spinkv.kv.cache import LayerCache, Row, Step
from spinkv.kv.geometry import Geometry
from spinkv.kv.layout import PAGE, STRIP
from spinkv.kv.rope import Rope
from spinkv.kv.scheme import parse
from spinkv.kv.statistics import KeyStatistics


@dataclass
class Scene:
    cache: LayerCache
    step: Step
    queries: torch.Tensor
    keys: torch.Tensor
    values: torch.Tensor
    history: list  # for each sequence, the true keys and values with the new ones

    def run(self, kernels):
        """The output of the step, and the cache after it."""
        cache = copy.deepcopy(self.cache)
        out = self.queries.new_full((*self.queries.shape[:2], cache.geometry.value_dim), torch.nan)
        kernels.attend(cache, self.step, self.queries, self.keys, self.values, out)
        return out, cache


def scene(
    scheme="k3v3", pasts=(0, 1, 70, 200), sizes=1, *, heads=(4, 2), dim=64, value_dim=None, window=16,
    dtype=torch.float32, device="cpu", turning=None, interleaved=False, first=True, ring=True, size=1.0, **logits,
):  # fmt: skip
    value_dim = value_dim or dim
    sizes = [sizes] * len(pasts) if isinstance(sizes, int) else sizes
    heads, kv_heads = heads
    for name, spread in {"sinks": 3, "alibi": 0.05}.items():
        if logits.get(name):
            logits[name] = torch.rand(heads, device=device) * spread
    geometry = Geometry(heads, kv_heads, dim, value_dim, 2 * dim**-0.5, **logits)
    turning = dim // 2 if turning is None else turning
    rope = Rope(dim, tuple(1e4 ** (-i / turning) for i in range(turning)), interleaved)
    mean, balance = 2 * torch.randn(kv_heads, dim, device=device), 0.5 + torch.rand(kv_heads, dim, device=device)
    cache = LayerCache.empty(geometry, parse(scheme), KeyStatistics(rope, mean * size, balance), window, dtype)

    count, pages = len(pasts), max(1, *((p + n + PAGE - 1) // PAGE for p, n in zip(pasts, sizes, strict=True)))
    cache.pages = cache.pages.new_full((count * pages, *cache.pages.shape[1:]), 255)
    cache.ring, cache.first = (x.new_full((count, *x.shape[1:]), torch.nan) for x in (cache.ring, cache.first))
    starts = torch.arange(0, pages * PAGE, STRIP, device=device) + 1000 * torch.arange(count, device=device)[:, None]
    if turning:
        cache.strips = rope.strips(starts)
    table = torch.randperm(count * pages, device=device).int().view(count, pages)

    history, before, rows = [], [], []
    for seq, (past, new) in enumerate(zip(pasts, sizes, strict=True)):
        k, v = (torch.randn(past + new, kv_heads, d, device=device) for d in (dim, value_dim))
        k, v = (x * (0.3 * torch.randn_like(x[..., :1])).exp() for x in (k, v))
        k = k + rope.turn(mean, rope.waves(torch.arange(past + new, device=device)[:, None] + 1000 * seq))
        history.append(((k * size).to(dtype), (v * size).to(dtype)))
        slots = count - 1 - seq if ring else -1, (seq + 1) % count if first else -1
        before.append(Row(sum(pasts[:seq]), past, 0, 0, *slots))
        rows.append(Row(sum(sizes[:seq]), new, past, max(0, past - window) if ring else past, *slots))
    old = [torch.cat([kv[i][:past] for kv, past in zip(history, pasts, strict=True)]) for i in (0, 1)]
    new = [torch.cat([kv[i][past:] for kv, past in zip(history, pasts, strict=True)]) for i in (0, 1)]
    reference.write(cache, Step.of(before, table), *old)
    reference.remember(cache, Step.of(before, table), *old)
    queries = (torch.randn(sum(sizes), heads, dim, device=device) / max(size, 1) ** (dtype != torch.float16)).to(dtype)
    return Scene(cache, Step.of(rows, table), queries, *new, history)
