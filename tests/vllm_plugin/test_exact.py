"""The tracker of exact tokens, under a scheduler that does all that vLLM's may. It needs no vLLM."""

import random
from dataclasses import dataclass, field

import pytest
import torch

from spinkv.engines.vllm.exact import Tracker
from spinkv.kv.cache import Row
from spinkv.kv.layout import PAGE

WINDOW, SEQUENCES, PAGES = 24, 4, 40


@dataclass
class Request:
    tokens: list = field(default_factory=list)
    pages: list = field(default_factory=list)


class World:
    """Tokens are unique numbers, but for the first, and stand in for their keys and values."""

    def __init__(self, openings):
        self.first = torch.zeros(SEQUENCES + 3, 1, 8)
        self.tracker, self.ring = Tracker(SEQUENCES, WINDOW, [self.first], PAGES), {}
        self.openings, self.made = torch.cat([torch.full((openings, 4), 400.0), torch.randn(openings, 4)], 1), 100

    def step(self, batch):
        """`batch` pairs requests, which have their pages, with sizes. Checks all that the kernels would read."""
        table, slots, starts = torch.zeros(len(batch) + 1, 8, dtype=torch.int32), [], [0]
        for i, (request, size) in enumerate(batch):
            table[i, : len(request.pages)] = torch.tensor(request.pages)
            slots += [
                request.pages[j // PAGE] * PAGE + j % PAGE
                for j in range(len(request.tokens) - size, len(request.tokens))
            ]
            starts.append(len(slots))
        lengths = [len(request.tokens) for request, _ in batch]
        may_begin = any(len(request.tokens) == size for request, size in batch)
        found = self.tracker.rows(
            torch.tensor([*starts, starts[-1]]),
            torch.tensor([*lengths, 0]),
            table,
            torch.tensor([*slots, -1]),
            may_begin,
        )
        *rows, padding = (Row(*row) for row in found.tolist())
        assert padding[1:] == (0, 0, 0, -1, -1) and len({row.ring for row in rows}) == len(rows)
        for (request, _), row in zip(batch, rows, strict=True):
            if row.past == 0:
                self.first[row.first] = self.openings[request.tokens[0]]
        for (request, _), row in zip(batch, rows, strict=True):
            assert row.past - WINDOW <= row.recent <= row.past
            assert [self.ring[row.ring, i % WINDOW] for i in range(row.recent, row.past)] == request.tokens[
                row.recent : row.past
            ]
            assert row.first < 0 or torch.equal(self.first[row.first, 0], self.openings[request.tokens[0]])
            self.ring |= {(row.ring, i % WINDOW): request.tokens[i] for i in range(row.past, row.past + row.size)}
        return rows

    def extend(self, request, size, opening=0):
        self.made += size
        new = list(range(self.made - size, self.made))
        request.tokens += new if request.tokens else [opening, *new[1:]]


@pytest.mark.parametrize("seed", range(6))
def test_no_sequence_ever_reads_anothers_exact_tokens(seed):
    rng, world = random.Random(seed), World(8)
    running, cached, exact = [], [], 0

    def take_page():
        busy = {page for request in running for page in request.pages}
        page = rng.choice([page for page in range(1, PAGES) if page not in busy])
        cached[:] = [prefix for prefix in cached if page not in prefix.pages]
        return page

    for _ in range(400):
        batch = []
        running = [request for request in running if len(request.tokens) < 330 and rng.random() > 0.06]
        for request in [*running, None, None]:
            if request is None and len(running) < SEQUENCES:
                source = (
                    rng.choice(cached[-3:] if rng.random() < 0.5 else cached)
                    if cached and rng.random() < 0.7
                    else Request()
                )
                running.append(request := Request(source.tokens.copy(), source.pages.copy()))
            elif request is None or rng.random() < 0.1:
                continue
            size = rng.choice([1, 1, 4, 4, 16, 70, -len(request.tokens) % PAGE or 1])
            world.extend(request, size, rng.randrange(8))
            while len(request.pages) * PAGE < len(request.tokens):
                request.pages.append(take_page())
            batch.append((request, size))
            if size != 4 and (full := len(request.tokens) // PAGE):  # others may hit it in this very step
                cached.append(Request(request.tokens[: full * PAGE], request.pages[:full]))
        rng.shuffle(batch)
        exact += sum(row.past - row.recent for row in world.step(batch)) if batch else 0
        for request, size in batch:
            if size == 4:  # drafts, of which some are rejected
                del request.tokens[len(request.tokens) - rng.randrange(4) :]
    assert exact > 400 * WINDOW


def test_a_lone_sequence_keeps_its_whole_window():
    world, request = World(1), Request(pages=[5, 3, 9, 1, 2])
    for size in [10, 54, 1, 100, 26, *[1] * 70]:
        world.extend(request, size)
        (row,) = world.step([(request, size)])
        assert (row.recent, row.first >= 0) == (max(0, row.past - WINDOW), True)


def test_prefixes_that_open_alike_all_keep_their_first_token():
    world, prefixes = World(2), [Request(pages=[page]) for page in range(1, PAGES - 1)]
    for i, request in enumerate(prefixes):
        world.extend(request, PAGE, i % 2)
        world.step([(request, PAGE)])
    for prefix in prefixes:
        request = Request(prefix.tokens.copy(), [*prefix.pages, PAGES - 1])
        world.extend(request, 1)
        assert world.step([(request, 1)])[0].first >= 0
