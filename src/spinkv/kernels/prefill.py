"""Attention for a step of any length. A long one expands its history, so that dense kernels can do the arithmetic."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from spinkv.kernels import SHORT, choose, dense
from spinkv.kv.cache import LayerCache, Row, Step


def attend(cache: LayerCache, step: Step, rows: Sequence[Row], queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Attends and appends. `rows` are the step's, on the host."""
    kernels, geometry = choose(queries.device.type), cache.geometry
    out = queries.new_empty(*queries.shape[:2], geometry.value_dim)
    if step.most <= SHORT:
        kernels.attend(cache, step, queries, keys, values, out)
        return out

    kernels.write(cache, step, keys, values)
    lengths = [row.past + row.size - geometry.oldest(row.past) if row.size else 0 for row in rows]
    places = [0, *itertools.accumulate(lengths)]
    seen_keys, seen_values = keys, values
    if any(row.past for row in rows):
        spans = [(geometry.oldest(row.past), place) for row, place in zip(rows, places, strict=False)]
        both = keys.new_empty(places[-1], geometry.kv_heads, geometry.key_dim + geometry.value_dim)
        kernels.expand(cache, step, keys, values, torch.tensor(spans, dtype=torch.int32, device=keys.device), 0, both)
        seen_keys, seen_values = both.split([geometry.key_dim, geometry.value_dim], -1)
    for row, begin, end in zip(rows, places, places[1:], strict=False):
        if row.size:
            dense.attend(geometry, queries[row.tokens], seen_keys[begin:end], seen_values[begin:end], out[row.tokens])
    kernels.remember(cache, step, keys, values)
    return out
