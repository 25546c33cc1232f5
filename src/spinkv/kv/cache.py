"""What the kernels work on: one layer's tensors, and a description of one step."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from spinkv.kv.geometry import Geometry
from spinkv.kv.layout import Coding, Layout
from spinkv.kv.scheme import Scheme
from spinkv.kv.statistics import KeyStatistics


class Row(NamedTuple):
    """One sequence's part in a step. Its new tokens get the indices from `past` on.

    Of its history, token 0 is read from `first` and the tokens from `recent` on from `ring`; the rest are read from
    their codes. Every token has codes, so giving up an exact copy costs a little accuracy and nothing else.
    """

    start: int  # where its new tokens begin in the step's queries, keys and values
    size: int  # how many there are; 0 marks padding
    past: int
    recent: int  # from `past - window` to `past`
    ring: int  # its row of `LayerCache.ring`, or -1
    first: int  # its row of `LayerCache.first`, or -1

    @property
    def tokens(self) -> slice:
        return slice(self.start, self.start + self.size)


START, SIZE, PAST, RECENT, RING, FIRST = range(len(Row._fields))


@dataclass(frozen=True)
class Step:
    """On the device, so that a CUDA graph captured for one step serves the next."""

    rows: Tensor  # int32 [sequences, 6], a Row each
    table: Tensor  # int32 [sequences, pages], the page that holds each run of PAGE indices
    most: int  # no row has more new tokens than this

    @classmethod
    def of(cls, rows: Sequence[Row], table: Tensor) -> "Step":
        on_host = torch.tensor(rows, dtype=torch.int32, device="cpu")
        return cls(on_host.to(table.device, non_blocking=True), table, max(row.size for row in rows))

    def read(self) -> list[Row]:
        """The rows, brought to the host."""
        return [Row(*row) for row in self.rows.tolist()]


@dataclass
class LayerCache:
    geometry: Geometry
    layout: Layout
    statistics: KeyStatistics
    pages: Tensor  # uint8 [pages, kv heads, block bytes]
    ring: Tensor  # [rows, kv heads, window, key dim + value dim]; token i is in slot i % window
    first: Tensor  # [rows, kv heads, key dim + value dim]
    # float16 [sequences, strips, key dim], from `Rope.strips`. Where either of the two has size 1, all share it.
    strips: Tensor

    @classmethod
    def empty(
        cls, geometry: Geometry, scheme: Scheme, statistics: KeyStatistics, window: int, dtype: torch.dtype
    ) -> "LayerCache":
        """With no pages and no rows yet, on the device of the statistics."""
        layout, mean = layout_of(geometry.key_dim, geometry.value_dim, scheme), statistics.mean
        heads, both = geometry.kv_heads, geometry.key_dim + geometry.value_dim
        return cls(
            geometry,
            layout,
            statistics,
            pages=mean.new_empty(0, heads, layout.block_bytes, dtype=torch.uint8),
            ring=mean.new_empty(0, heads, window, both, dtype=dtype),
            first=mean.new_empty(0, heads, both, dtype=dtype),
            strips=statistics.rope.strips(mean.new_zeros(1, 1)),
        )

    @property
    def window(self) -> int:
        return self.ring.shape[2]

    def tensors(self) -> list[Tensor]:
        """Everything that it holds. Layers may share some of these."""
        return [self.pages, self.ring, self.first, self.strips, self.statistics.mean, self.statistics.balance]


def layout_of(key_dim: int, value_dim: int, scheme: Scheme) -> Layout:
    return Layout(Coding(key_dim, scheme.key_bits), Coding(value_dim, scheme.value_bits))


def count_bytes(tensors: Sequence[Tensor]) -> int:
    """The memory behind these tensors, with spare capacity counted in and what they share counted once."""
    storages = (tensor.untyped_storage() for tensor in tensors)
    return sum({(storage.device, storage.data_ptr()): storage.nbytes() for storage in storages}.values())
