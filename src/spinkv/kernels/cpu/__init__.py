"""The kernels in Numba, for CPUs. They are compiled at first use, and Numba keeps the result on disk."""

import contextlib
import math
import threading
from collections.abc import Iterator

import numba
import numpy as np
import torch
from torch import Tensor

from spinkv.kernels.cpu import arrays, attention, writing
from spinkv.kernels.cpu.arrays import raw
from spinkv.kernels.reference import expand
from spinkv.kv.cache import LayerCache, Step

__all__ = ["attend", "expand", "remember", "write"]

_LOCK = threading.Lock()  # Numba's plainest thread pool aborts if two callers enter it at once


def write(cache: LayerCache, step: Step, keys: Tensor, values: Tensor) -> None:
    with _threads():
        writing.write(*_common(cache, step), raw(keys), raw(values))


def remember(cache: LayerCache, step: Step, keys: Tensor, values: Tensor) -> None:
    writing.remember(raw(cache.ring), step.rows.numpy(), raw(keys), raw(values))


def attend(cache: LayerCache, step: Step, queries: Tensor, keys: Tensor, values: Tensor, out: Tensor) -> None:
    common, logits, k, v = _common(cache, step), arrays.logits(cache), raw(keys), raw(values)
    layer, rows = common[0], common[3]
    with _threads() as threads:
        shares = threads // math.gcd(threads, cache.geometry.kv_heads)  # so every thread has as much of each sequence
        lse = np.empty((*out.shape[:2], shares), np.float32)
        partial = np.empty((*lse.shape, out.shape[2]), np.float32)
        writing.write(*common, k, v)
        attention.attend(*common, logits, raw(queries), k, v, shares, threads, partial, lse)
    writing.remember(layer.ring, rows, k, v)
    result = out.float()
    attention.merge(rows, partial, lse, logits.sinks, torch.finfo(out.dtype).max, result.numpy())
    out.copy_(result)


def _common(cache: LayerCache, step: Step) -> tuple[arrays.Layer, arrays.Side, arrays.Side, arrays.Array, arrays.Array]:
    key, value = arrays.sides(cache.layout.keys, cache.layout.values)
    return arrays.layer(cache), key, value, step.rows.numpy(), step.table.contiguous().numpy()


@contextlib.contextmanager
def _threads() -> Iterator[int]:
    """As many threads as torch uses."""
    with _LOCK:
        wanted, before = torch.get_num_threads(), numba.get_num_threads()
        if torch.get_num_threads() != wanted:  # starting Numba's pool resets the OpenMP that the two share
            torch.set_num_threads(wanted)
        threads = min(wanted, numba.config.NUMBA_NUM_THREADS)
        numba.set_num_threads(threads)
        try:
            yield threads
        finally:
            numba.set_num_threads(before)
