"""Spreads work that releases the GIL over as many threads as torch uses.

Unlike Numba's pool, this one serves several callers at once, and leaves the attention kernels' pool alone.
"""

import contextlib
import os
import sys
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")
_POOL = ThreadPoolExecutor(os.cpu_count(), "spinkv-codec")
_CALLERS: list[None] = []  # an entry for each call under way; they share the threads


def count() -> int:
    """A program that stores only bytes never loads torch."""
    threads = getattr(sys.modules.get("torch"), "get_num_threads", os.cpu_count)
    return threads() or 1


def each(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """`function` of each item. The caller works too, so the call ends even if the pool is busy or gone."""
    results: list[Any] = [None] * len(items)
    waiting = deque((i, function, item) for i, item in enumerate(items))  # a cancelled helper then holds no buffer

    def drain() -> None:
        while True:
            try:
                i, call, item = waiting.popleft()
            except IndexError:
                return
            results[i] = call(item)

    if len(items) < 2:
        drain()
        return results
    helpers = []
    _CALLERS.append(None)
    try:
        with contextlib.suppress(RuntimeError):  # the pool takes no work once Python has begun to exit
            for _ in range(min(count() // len(_CALLERS), len(items)) - 1):
                helpers.append(_POOL.submit(drain))
        drain()
    finally:
        _CALLERS.pop()
        for helper in helpers:
            if not helper.cancel():
                helper.result()
    return results
