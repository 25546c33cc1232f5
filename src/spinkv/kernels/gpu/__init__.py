"""The kernels in Triton, for GPUs. They read no tensor on the host, so a CUDA graph can capture them."""

import contextlib
import functools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from spinkv.kernels.gpu import shape
from spinkv.kernels.gpu.exact import HEADS, exact_kernel
from spinkv.kernels.gpu.expanding import expand_kernel
from spinkv.kernels.gpu.merge import merge_kernel
from spinkv.kernels.gpu.packed import packed_kernel
from spinkv.kernels.gpu.writing import remember_kernel, write_kernel
from spinkv.kv.cache import LayerCache, Step
from spinkv.kv.layout import PAGE, rotation

__all__ = ["attend", "expand", "remember", "write"]

_FUSE = {"enable_fp_fusion": True}  # no longer the default from Triton 3.10 on


class Card(NamedTuple):
    capability: int  # 0 unless it is NVIDIA's
    processors: int


def write(cache: LayerCache, step: Step, keys: Tensor, values: Tensor) -> None:
    s = shape.of(cache, card(keys.device).capability)
    grid = _ceil(step.most - 1, PAGE) + 1, 2 * s.kv_heads, len(step.rows)
    with _on(keys.device):
        write_kernel[grid](
            *_tokens(keys, values), *_history(cache, step), *_signs(s, keys.device), cache.first, s, **_page_tile(s)
        )


def remember(cache: LayerCache, step: Step, keys: Tensor, values: Tensor) -> None:
    s = shape.of(cache, card(keys.device).capability)
    if s.window:
        with _on(keys.device):
            remember_kernel[s.kv_heads, len(step.rows)](*_tokens(keys, values), step.rows, cache.ring, s, **_FUSE)


def attend(cache: LayerCache, step: Step, queries: Tensor, keys: Tensor, values: Tensor, out: Tensor) -> None:
    geometry, device, batch = cache.geometry, queries.device, len(step.rows)
    s, scale = shape.of(cache, card(device).capability), geometry.scale * shape.LOG2E
    span = max(s.k.span, s.v.span)
    lanes = min(max(4, _power(step.most * s.group)), max(4, min(16, 1024 // span)))
    columns = s.kv_heads * _ceil(step.most * s.group, lanes)
    # Warps on a processor and registers a thread, such that all workers run at once.
    roomy = lanes * span > 512 or 8 in (s.k.bits, s.v.bits)
    warps, registers = (8, 255) if roomy else (12, 168)
    workers = max(1, card(device).processors * warps // columns)
    tuning = {"num_warps": 1, "maxnreg": registers} if s.ptx and span <= 256 else {}
    overlap = {"launch_pdl": True} if s.overlap else {}
    padded = max(32, _power(batch))
    run = min(256, max(8, _power(workers // batch + 1)))

    # float16 cannot hold every rotated value.
    partial_dtype = torch.bfloat16 if queries.dtype == torch.bfloat16 and s.ptx else torch.float32
    partial = out.new_empty(workers + batch, step.most, geometry.heads, s.v.span, dtype=partial_dtype)
    lse = out.new_empty(partial.shape[:-1], dtype=torch.float32)
    exact = out.new_empty(len(out), geometry.heads, s.v.span, dtype=torch.float32)
    exact_lse = out.new_empty(exact.shape[:-1], dtype=torch.float32)
    tokens, history, signs = _tokens(queries, keys, values), _history(cache, step), _signs(s, device)
    with _on(device):
        exact_kernel[s.kv_heads + step.most * 2 * _ceil(s.kv_heads, HEADS.value), batch](
            *tokens, *history, *signs, cache.first, cache.ring, geometry.alibi, exact, exact_lse, scale,
            s, max(16, min(64, 16384 // span // queries.itemsize)), max(16, _power(step.most + 1)),
            max(16, _power(step.most * s.group)), num_stages=1, **_FUSE,
        )  # fmt: skip
        packed_kernel[columns, workers](
            *tokens[:2], *history, signs[0], geometry.alibi, partial, lse, scale, batch, step.most,
            s, padded, lanes, num_stages=1, **_FUSE, **tuning, **overlap,
        )  # fmt: skip
        merge_kernel[geometry.heads, batch, step.most](
            out, step.rows, partial, lse, exact, exact_lse, geometry.sinks, signs[1], batch, workers,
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
def _signs(s: shape.Shape, device: torch.device) -> tuple[Tensor, ...]:
    return tuple(F.pad(rotation(x.width).signs[0], (0, x.span - x.width)).to(device) for x in (s.k, s.v))


@functools.cache
def _inverses(s: shape.Shape, device: torch.device) -> tuple[Tensor, ...]:
    """The inverse rotations times the root of their width, as a high and a low float16 digit."""
    exact = (F.pad(rotation(x.width).matrix().T * x.width**0.5, (0, x.span - x.width) * 2) for x in (s.k, s.v))
    return tuple(torch.stack([m.half(), (m - m.half()).half()]).contiguous().to(device) for m in exact)


def _page_tile(s: shape.Shape) -> dict[str, int]:
    return {"num_warps": min(16, max(s.k.span, s.v.span) // 16), **_FUSE}


def _ceil(a: int, b: int) -> int:
    return -(-a // b)


def _power(n: int) -> int:
    return 1 << (n - 1).bit_length()
