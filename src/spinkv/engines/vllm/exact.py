"""Which exact copies belong to which sequence, worked out on the device from nothing but the pages.

vLLM does not tell a back end when a request ends, is preempted or starts on another's prefix. So a sequence finds its
ring through the page of its last token, and its first token through its first page. A page holds a ticket, which is
good until its row is given out again. A sequence with no good ticket reads the codes, and is right either way.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from spinkv.kernels import SHORT
from spinkv.kv.layout import PAGE

SAME = 0.01  # first tokens this close differ only by rounding


class Leases:
    """`count` rows, of which the one unused for longest is given out next.

    Index -1 of each tensor is a spare entry: it takes the writes that do not apply, so that no step needs the host.
    """

    def __init__(self, count: int, pages: int, device: torch.device) -> None:
        self.count, self._clock = count, 0
        self.tickets = torch.arange(count + 1, device=device)  # a ticket is its row, modulo count + 1
        self.used = torch.zeros_like(self.tickets)
        self.held = torch.full((pages + 1,), -1, device=device)

    def find(self, pages: Tensor, wanted: Tensor) -> Tensor:
        tickets = self.held[pages]
        rows = tickets % (self.count + 1)
        return torch.where(wanted & (self.tickets[rows] == tickets) & (rows < self.count), rows, -1)

    def touch(self, rows: Tensor) -> None:
        self._clock += 1
        self.used.index_fill_(0, rows % (self.count + 1), self._clock)

    def grant(self, rows: Tensor, needy: Tensor) -> Tensor:
        """`rows`, with a row that none of them has in place of each needy one."""
        self.touch(rows)
        oldest = self.used[:-1].argsort()
        rows = torch.where(needy, oldest[(needy.cumsum(0) - 1).clamp(0, self.count - 1)], rows)
        self.touch(rows)
        return rows

    def issue(self, rows: Tensor, *pages: Tensor) -> None:
        """Voids these rows' tickets, and leaves new ones with their pages."""
        self.tickets[rows] = tickets = self.tickets[rows] + (self.count + 1)
        for some in pages:
            self.held[torch.where(rows >= 0, some, -1)] = tickets


class Tracker:
    """For the layers that share one block table. `firsts` are their tensors of first tokens."""

    def __init__(self, rings: int, window: int, firsts: Sequence[Tensor], pages: int) -> None:
        device = firsts[0].device
        self.window, self._ends = window, (firsts[0], firsts[-1])
        self.rings, self.firsts = Leases(rings, pages, device), Leases(len(firsts[0]), pages, device)
        self._spans = torch.zeros(rings + 1, 2, dtype=torch.int64, device=device)  # the indices that a ring holds
        self._fresh: tuple[Tensor, Tensor] | None = None

    def rows(self, starts: Tensor, lengths: Tensor, table: Tensor, slots: Tensor, may_begin: bool) -> Tensor:
        """A step's `Row`s from vLLM's description of it. `may_begin` is false if no sequence can be new."""
        starts, lengths = starts.long(), lengths.long()
        sizes, starts = starts.diff(), starts[:-1]
        real = (sizes > 0) & (slots[starts.clamp_max(len(slots) - 1)] >= 0)  # -1 marks padding and dummy batches
        sizes, pasts = sizes * real, (lengths - sizes) * real
        ends = pasts + sizes
        indices = torch.stack([pasts - 1, torch.maximum(pasts, ends - SHORT), ends - 1], 1)
        last, *written = table.gather(1, indices.clamp_min(0) // PAGE).long().unbind(1)

        first = self._first(table[:, 0].long(), real, pasts, may_begin)
        if not self.window:
            return torch.stack([starts, sizes, pasts, pasts, torch.full_like(first, -1), first], 1)

        # A page that begins anew has left its old sequence. That comes first: another may join on it in this step.
        self.rings.held[torch.where(slots % PAGE == 0, slots // PAGE, -1)] = self.rings.held.new_full((), -1)
        ring = self.rings.find(last, pasts > 0)
        begin, end = self._spans[ring].unbind(1)
        ring = torch.where((pasts <= end) & (end - pasts <= SHORT), ring, -1)  # rejected drafts take it back a little
        kept = (ring >= 0) & ~((ring[:, None] == ring).tril(-1).any(1))  # of two with one history, the earlier has it
        recent = torch.where(kept, torch.minimum(begin, pasts), pasts)
        ring = self.rings.grant(torch.where(kept, ring, -1), real & ~kept)
        self._spans[ring] = torch.stack([torch.maximum(recent, ends - self.window), ends], 1)
        self.rings.issue(ring, *written)
        return torch.stack([starts, sizes, pasts, recent, ring, first], 1)

    def _first(self, pages: Tensor, real: Tensor, pasts: Tensor, may_begin: bool) -> Tensor:
        if self._fresh is not None:
            self._share(*self._fresh)
            self._fresh = None
        if may_begin:
            new = real & (pasts == 0)
            self.firsts.held[torch.where(new, pages, -1)] = self.firsts.held.new_full((), -1)
            rows = torch.where(new, self.firsts.grant(self.firsts.find(pages, real), new), -1)
            self.firsts.issue(rows, pages)
            self._fresh = rows, pages
        rows = self.firsts.find(pages, real)
        self.firsts.touch(rows)
        return rows

    def _share(self, rows: Tensor, pages: Tensor) -> None:
        """Points pages at an older copy of the first token that they have just written, and frees the new row.

        Most prompts open with the same token, so a few rows then serve every cached prefix, however many there are.
        """
        leases = self.firsts
        older = leases.used > 0
        older.index_fill_(0, rows % (leases.count + 1), False)
        same = older[:-1] & (rows >= 0)[:, None]
        for tokens in self._ends:  # the first layer tells the token, and the last one tells an adapter
            for half in tokens.chunk(2, -1):  # apart, or a large key bias would hide different values
                x = half.flatten(1).float()
                same &= torch.cdist(x[rows], x) < SAME * x[rows].norm(dim=1, keepdim=True)
        found, twin = same.max(1)
        leases.held[torch.where(found, pages, -1)] = leases.tickets[twin]
        leases.touch(torch.where(found, twin, -1))
        leases.used.index_fill_(0, torch.where(found, rows, leases.count), 0)
