"""One layer's cache with no model around it."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from spinkv.kernels import Kernels
from spinkv.kv.cache import LayerCache, Row, Step
from spinkv.kv.geometry import Geometry
from spinkv.kv.layout import PAGE, STRIP
from spinkv.kv.scheme import WINDOW, Scheme
from spinkv.kv.statistics import KeyStatistics


class BareLayer:
    """Room for sequences of these lengths, in shuffled pages."""

    def __init__(
        self, geometry: Geometry, scheme: Scheme, statistics: KeyStatistics, lengths: Sequence[int], dtype: torch.dtype
    ) -> None:
        self.cache = cache = LayerCache.empty(geometry, scheme, statistics, WINDOW, dtype)
        counts, device = [-(-length // PAGE) for length in lengths], statistics.mean.device
        cache.pages = cache.pages.new_zeros(sum(counts), *cache.pages.shape[1:])
        cache.ring, cache.first = (x.new_zeros(len(lengths), *x.shape[1:]) for x in (cache.ring, cache.first))
        cache.strips = statistics.rope.strips(torch.arange(0, max(counts) * PAGE, STRIP, device=device)[None])
        order = torch.randperm(sum(counts), device=device).int().split(counts)
        self.table = torch.nn.utils.rnn.pad_sequence(list(order), batch_first=True)

    def step(self, pasts: Sequence[int], sizes: Sequence[int]) -> Step:
        starts = itertools.accumulate(sizes, initial=0)
        places = enumerate(zip(starts, sizes, pasts, strict=False))
        return Step.of([Row(start, n, past, max(0, past - WINDOW), i, i) for i, (start, n, past) in places], self.table)

    def fill(self, kernels: Kernels, lengths: Sequence[int], keys: Tensor, values: Tensor) -> None:
        step = self.step([0] * len(lengths), lengths)
        kernels.write(self.cache, step, keys, values)
        kernels.remember(self.cache, step, keys, values)


def worst_error(got: Tensor, expected: Tensor) -> float:
    """The largest relative error of any head's output. NaN counts as infinite."""
    errors = (got.double() - expected.double()).norm(dim=-1) / expected.double().norm(dim=-1).clamp_min(1e-30)
    return errors.nan_to_num(torch.inf).max().item()
