"""The kernels in Triton, for GPUs. They read no tensor on the host, so a CUDA graph can capture them."""

import contextlib
import functools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from spinkv.kernels.gpu import shape
from spinkv.kernels.gpu.attention import attention_kernel
from spinkv.kernels.gpu.expanding import expand_kernel
from spinkv.kernels.gpu.merge import merge_kernel
from spinkv.kernels.gpu.writing import BUNCH, append_kernel, remember_kernel, write_kernel
from spinkv.kv.cache import LayerCache, Step
from spinkv.kv.layout import PAGE, STRIP, rotation

__all__ = ["attend", "expand", "remember", "write"]

_FUSE = {"enable_fp_fusion": True}  # no longer the default from Triton 3.10 on


class Card(NamedTuple):
    capability: int  # 0 unless it is NVIDIA's
    processors: int


def write(cache: LayerCache, step: Step, keys: Tensor, values: Tensor) -> None:
    s = shape.of(cache, card(keys.device).capability)
    grid = (_ceil(step.most - 1, STRIP) + 1) * s.kv_heads, 2, len(step.rows)
    span = max(s.k.span, s.v.span)
    tuning = {"num_warps": max(1, span // 256)} | ({"maxnreg": 128} if s.ptx and span <= 128 else {})
    with _on(keys.device):
        write_kernel[grid](
            *_tokens(keys, values), *_history(cache, step), *_signs(s, values.device, values.dtype), cache.first,
            _hadamard(keys.device), s, **_FUSE, **tuning
        )  # fmt: skip


def remember(cache: LayerCache, step: Step, keys: Tensor, values: Tensor) -> None:
    s = shape.of(cache, card(keys.device).capability)
    if s.window:
        with _on(keys.device):
            remember_kernel[s.kv_heads, len(step.rows)](*_tokens(keys, values), step.rows, cache.ring, s, **_FUSE)


def attend(cache: LayerCache, step: Step, queries: Tensor, keys: Tensor, values: Tensor, out: Tensor) -> None:
    geometry, device, batch = cache.geometry, queries.device, len(step.rows)
    s, scale = shape.of(cache, card(device).capability), geometry.scale * shape.LOG2E
    span = max(s.k.span, s.v.span)
    lanes = min(max(4, _power(step.most * s.group)), max(4, min(16, 2048 // span))) if s.tuned else 16
    columns, processors = s.kv_heads * _ceil(step.most * s.group, lanes), card(device).processors
    # Workers on a processor and registers a thread, such that all workers run at once.
    roomy = lanes * span > 512 or 8 in (s.k.bits, s.v.bits)
    crowd, registers = (8, 255) if roomy else (12, 168)
    tuning = {"num_warps": 1, "maxnreg": registers} if s.ptx and span <= 256 else {}
    workers = max(1, processors * (crowd if tuning else 2) // columns)
    overlap = {"launch_pdl": True} if s.hopper else {}
    padded, bunches = max(32, _power(batch)), _ceil(s.kv_heads, BUNCH.value)
    # Partial results that the merge takes at a time. One long sequence among short ones has many.
    crowded = (geometry.heads + bunches) * batch * step.most > 12 * processors
    run = min(256, max(16 if crowded else 32, _power(workers // batch + 1)))
    workers = max(1, min(workers, batch * step.table.shape[1]))  # each needs scratch, and at least a page to read

    # float16 cannot hold every rotated value.
    partial_dtype = torch.bfloat16 if queries.dtype == torch.bfloat16 and not s.interpreted else torch.float32
    partial = out.new_empty(workers + batch, step.most, geometry.heads, s.v.span, dtype=partial_dtype)
    lse = out.new_empty(partial.shape[:-1], dtype=torch.float32)
    exact = out.new_empty(len(out), geometry.heads, s.v.span, dtype=torch.float32)
    exact_lse = out.new_empty(exact.shape[:-1], dtype=torch.float32)
    tokens, history, signs = (
        _tokens(queries, keys, values),
        _history(cache, step),
        _signs(s, values.device, values.dtype),
    )
    results = partial, lse, exact, exact_lse
    with _on(device):
        append_kernel[2 * bunches, batch, step.most](*tokens[2:], *history, *signs, cache.first, s, **_FUSE)
        attention_kernel[columns, workers + batch](
            *tokens, *history, signs[0], cache.first, cache.ring, geometry.alibi, *results, scale, batch, step.most,
            workers, s, padded, lanes, _ceil(step.most + 1, 16) * 16, num_stages=1, **_FUSE, **tuning, **overlap,
        )  # fmt: skip
        merge_kernel[geometry.heads + bunches, batch, step.most](
            *tokens[2:], cache.ring, out, step.rows, *results, geometry.sinks, signs[1], batch, workers,
            s, padded, run, num_warps=max(1, run // 32), num_stages=1, **_FUSE, **overlap,
        )  # fmt: skip


def expand(cache: LayerCache, step: Step, keys: Tensor, values: Tensor, spans: Tensor, head: int, out: Tensor) -> None:
    s = shape.of(cache, card(keys.device).capability)
    grid = min(256, _ceil(len(out), PAGE)), 2 * out.shape[1], len(step.rows)
    with _on(keys.device):
        expand_kernel[grid](
            *_tokens(keys, values), *_history(cache, step), *_inverses(s, keys.device), cache.first, cache.ring,
            spans, head, out, out.stride(0), s, num_stages=1, **_FUSE,
        )  # fmt: skip


@functools.cache
def card(device: torch.device) -> Card:
    if device.type != "cuda":
        return Card(0, 1)  # Triton's interpreter
    found = torch.cuda.get_device_properties(device)
    if not torch.version.hip and found.major < 8:
        raise RuntimeError(
            f"spinkv's GPU kernels need an Ampere card or newer, and this is a {found.name}; "
            "SPINKV_KERNELS=reference runs on any card, slowly"
        )
    return Card(0 if torch.version.hip else 10 * found.major + found.minor, found.multi_processor_count)


def _on(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Triton launches on the current card, wherever the tensors are."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def _tokens(*tensors: Tensor) -> list[Any]:
    """Each tensor and its stride from token to token."""
    dense = (x if x.stride()[1:] == (x.shape[2], 1) else x.contiguous() for x in tensors)
    return [item for x in dense for item in (x, x.stride(0))]


def _history(cache: LayerCache, step: Step) -> tuple[Any, ...]:
    pages, strips, statistics = cache.pages, cache.strips, cache.statistics
    return (
        *(step.rows, step.table, step.table.stride(0)),
        *(pages, pages.stride(0), pages.stride(1)),
        *(statistics.mean, statistics.balance, strips, strips.stride(0) if len(strips) > 1 else 0),
    )


@functools.cache
def _signs(s: shape.Shape, device: torch.device, dtype: torch.dtype) -> tuple[Tensor, ...]:
    keys, values = (F.pad(rotation(x.width).signs[0], (0, x.span - x.width)) for x in (s.k, s.v))
    return keys.to(device), values.to(device, dtype)


@functools.cache
def _inverses(s: shape.Shape, device: torch.device) -> tuple[Tensor, ...]:
    """The inverse rotations times the root of their width, as a high and a low float16 digit."""
    exact = (F.pad(rotation(x.width).matrix().T * x.width**0.5, (0, x.span - x.width) * 2) for x in (s.k, s.v))
    return tuple(torch.stack([m.half(), (m - m.half()).half()]).contiguous().to(device) for m in exact)


@functools.cache
def _hadamard(device: torch.device) -> Tensor:
    """Those of size 32 and 16. A thread gets every fourth pair of a product's columns: those are made neighbours."""
    matrices = (functools.reduce(torch.kron, [torch.tensor([[1, 1], [1, -1]])] * n) for n in (5, 4))
    return torch.cat([m.view(len(m), 4, -1, 2).transpose(1, 2).flatten() for m in matrices]).to(device, torch.bfloat16)


def _ceil(a: int, b: int) -> int:
    return -(-a // b)


def _power(n: int) -> int:
    return 1 << (n - 1).bit_length()
