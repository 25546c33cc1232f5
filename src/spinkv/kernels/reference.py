"""The kernels in plain torch. They define what the fast ones must compute."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from spinkv.kernels.dense import Block, attend_blocks
from spinkv.kv.cache import LayerCache, Row, Step
from spinkv.kv.layout import NUDGE, PAGE, STRIP, Coding, Layout, pack, rotation, unpack
from spinkv.quant.methods import normalise

_RUN = 8 * PAGE  # tokens held uncompressed at a time


def write(cache: LayerCache, step: Step, keys: Tensor, values: Tensor) -> None:
    layout = cache.layout
    for seq, row in enumerate(step.read()):
        k, v = keys[row.tokens], values[row.tokens]
        if row.size and row.past == 0 and row.first >= 0:
            cache.first[row.first] = torch.cat([k[0], v[0]], -1)
        for begin, end in _runs(row.past, row.past + row.size):
            new, pages = slice(begin - row.past, end - row.past), step.table[seq, begin // PAGE : -(-end // PAGE)]
            centred = (k[new].float() - _centres(cache, seq, begin, end)) * cache.statistics.balance
            key_codes, key_scales = quantize(centred, layout.keys, unbiased=True)
            value_codes, value_scales = quantize(v[new].float(), layout.values, unbiased=False)
            parts = _split(layout, cache.pages[pages])
            for part, fresh in zip(parts, (key_codes, value_codes, key_scales, value_scales), strict=True):
                part[begin % PAGE : begin % PAGE + end - begin] = fresh
            cache.pages[pages] = _join(layout, parts)


def remember(cache: LayerCache, step: Step, keys: Tensor, values: Tensor) -> None:
    for row in step.read():
        kept = min(row.size, cache.window)
        if kept and row.ring >= 0:
            last = torch.arange(row.size - kept, row.size, device=keys.device)
            both = torch.cat([keys[row.start + last], values[row.start + last]], -1)
            cache.ring[row.ring][:, (row.past + last) % cache.window] = both.transpose(0, 1)


def attend(cache: LayerCache, step: Step, queries: Tensor, keys: Tensor, values: Tensor, out: Tensor) -> None:
    write(cache, step, keys, values)
    for seq, row in enumerate(step.read()):
        if row.size:
            blocks = _blocks(cache, step, seq, row, keys, values, cache.geometry.oldest(row.past))
            out[row.tokens] = saturate(attend_blocks(cache.geometry, queries[row.tokens], row.past, blocks), out.dtype)
    remember(cache, step, keys, values)


def expand(cache: LayerCache, step: Step, keys: Tensor, values: Tensor, spans: Tensor, head: int, out: Tensor) -> None:
    for seq, (row, (oldest, place)) in enumerate(zip(step.read(), spans.tolist(), strict=True)):
        for begin, k, v in _blocks(cache, step, seq, row, keys, values, oldest) if row.size else ():
            both = torch.cat([k, v], -1)[:, head : head + out.shape[1]]
            out[place + begin - oldest :][: len(both)] = saturate(both, out.dtype)


def saturate(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Quantization can carry a float16 value past 65,504."""
    return x.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max)


def quantize(x: Tensor, coding: Coding, unbiased: bool) -> tuple[Tensor, Tensor]:
    """Vectors to codes, and to a bfloat16 factor for their levels that leaves no bias, or keeps the norm."""
    y, rms = normalise(rotation(coding.width).apply(F.pad(x, (0, coding.width - coding.dim))))
    levels = y.new_tensor(coding.levels)
    if coding.bits == 8:  # even steps up to the vector's own peak are as good as Lloyd-Max here, and need no table
        codes = (y * (127 / y.abs().amax(-1, keepdim=True).clamp_min(1)) + 0.5 - NUDGE).floor().long() & 255
    else:
        codes = levels.argsort()[torch.bucketize(y - NUDGE, y.new_tensor(coding.edges))]
    z = levels[codes]
    size = (z * y).mean(-1, keepdim=True) if unbiased else z.square().mean(-1, keepdim=True).sqrt()
    return codes.to(torch.uint8), (rms / size.clamp_min(1)).bfloat16()


def dequantize(codes: Tensor, scales: Tensor, coding: Coding) -> Tensor:
    levels = torch.tensor(coding.levels, dtype=torch.float32, device=codes.device)
    return rotation(coding.width).undo(levels[codes.long()])[..., : coding.dim] * scales


def _blocks(
    cache: LayerCache, step: Step, seq: int, row: Row, keys: Tensor, values: Tensor, oldest: int
) -> Iterator[Block]:
    """A sequence from index `oldest` on, as its new tokens see it."""
    layout, dims = cache.layout, [cache.geometry.key_dim, cache.geometry.value_dim]
    if oldest == 0 and row.past and row.first >= 0:
        k, v = cache.first[row.first, None].split(dims, -1)
        yield 0, k, v
        oldest = 1
    for begin, end in _runs(oldest, row.recent):
        parts = _split(layout, cache.pages[step.table[seq, begin // PAGE : -(-end // PAGE)]])
        key_codes, value_codes, key_scales, value_scales = (part[begin % PAGE :][: end - begin] for part in parts)
        k = dequantize(key_codes, key_scales, layout.keys) / cache.statistics.balance + _centres(cache, seq, begin, end)
        yield begin, k, dequantize(value_codes, value_scales, layout.values)
    if (begin := max(oldest, row.recent)) < row.past:
        slots = torch.arange(begin, row.past, device=keys.device) % cache.window
        k, v = cache.ring[row.ring][:, slots].transpose(0, 1).split(dims, -1)
        yield begin, k, v
    yield row.past, keys[row.tokens], values[row.tokens]


def _runs(begin: int, end: int) -> Iterator[tuple[int, int]]:
    while begin < end:
        stop = min(end, begin // _RUN * _RUN + _RUN)
        yield begin, stop
        begin = stop


def _centres(cache: LayerCache, seq: int, begin: int, end: int) -> Tensor:
    """What is subtracted from the keys at these indices."""
    strips = cache.strips[min(seq, len(cache.strips) - 1)]
    at = torch.arange(begin // STRIP, -(-end // STRIP), device=strips.device).clamp_max(len(strips) - 1)
    centres = cache.statistics.rope.turn(cache.statistics.mean, strips[at, None].float())
    return centres.repeat_interleave(STRIP, 0)[begin % STRIP :][: end - begin]


def _split(layout: Layout, pages: Tensor) -> list[Tensor]:
    """Pages to their key codes, value codes, key scales and value scales, each `[tokens, kv heads, ...]`."""
    keys, values, *scales = pages.split(layout.sections, -1)
    parts = [
        unpack(keys, layout.keys.bits, PAGE, layout.keys.width),
        unpack(values, layout.values.bits, layout.values.width, PAGE).mT,
        *(part.contiguous().view(torch.bfloat16)[..., None] for part in scales),
    ]
    return [part.transpose(1, 2).flatten(0, 1) for part in parts]


def _join(layout: Layout, parts: list[Tensor]) -> Tensor:
    keys, values, *scales = (part.unflatten(0, (-1, PAGE)).transpose(1, 2) for part in parts)
    codes = [pack(keys, layout.keys.bits), pack(values.mT, layout.values.bits)]
    return torch.cat(codes + [part[..., 0].contiguous().view(torch.uint8) for part in scales], -1)
