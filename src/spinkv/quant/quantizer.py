"""The public quantizer."""

import math
import operator
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from spinkv.quant.methods import LloydMax, Method, MinMax, Parts, Product

MODES = ("mse", "prod", "unbiased", "group")
DIMS = range(16, 16384 + 1)
_BLOCK = 1 << 20  # coordinates worked on at a time, which bounds the scratch memory


@dataclass(frozen=True, eq=False)
class Codes:
    """Packed vectors. `shape` and `dtype` are those of the tensor that was encoded."""

    shape: torch.Size
    dtype: torch.dtype
    _settings: tuple[object, ...]
    _runs: tuple[Parts, ...]  # for each run of channels, tensors with one row a vector

    @property
    def nbytes(self) -> int:
        """Every byte held: the packed codes and their scales."""
        return sum(part.nbytes for part in tensors(self))


def concatenate(a: Codes, b: Codes) -> Codes:
    """Along the first dimension, for codes of one quantizer."""
    return replace(a, shape=torch.Size([a.shape[0] + b.shape[0], *a.shape[1:]]), _runs=_join([a._runs, b._runs]))


def narrow(codes: Codes, start: int, stop: int) -> Codes:
    """A copy of part of the first dimension."""
    each = math.prod(codes.shape[1:-1])
    runs = tuple(tuple(part[start * each : stop * each].clone() for part in parts) for parts in codes._runs)
    return replace(codes, shape=torch.Size([stop - start, *codes.shape[1:]]), _runs=runs)


def tensors(codes: Codes) -> list[Tensor]:
    return [part for parts in codes._runs for part in parts]


def _join(blocks: Iterable[Iterable[Parts]]) -> tuple[Parts, ...]:
    return tuple(tuple(map(torch.cat, zip(*run, strict=True))) for run in zip(*blocks, strict=True))


class Quantizer:
    """TurboQuant for vectors of `dim` coordinates, at `bits` bits a coordinate.

    Args:
        dim: 16 to 16,384.
        bits: 1 to 8. With a half (2.5, 3.5), half of the channels get one bit more than the rest.
        mode: `"mse"` has the least squared error, but shrinks inner products. `"prod"` spends one bit on removing
            that bias, and `"unbiased"` removes it through the scale alone. `"group"` is min-max quantization of
            groups of 32 channels, at 2 or 4 bits.
        seed: picks the rotation, which is the same on every machine.
        outliers: the channels that get one bit more. With a half in `bits`, they default to the first half.
    """

    def __init__(
        self, dim: int, bits: float, mode: str = "mse", seed: int = 0, outliers: Iterable[int] | None = None
    ) -> None:
        if dim not in DIMS:
            raise ValueError(f"dim must be a whole number from {DIMS[0]} to {DIMS[-1]}, not {dim!r}")
        if mode not in MODES:
            raise ValueError(f"unknown mode {mode!r}; the choices are {', '.join(MODES)}")
        if bits not in [half / 2 for half in range(2, 17)]:
            raise ValueError(f"bits must be from 1 to 8, whole or with a half such as 2.5, not {bits!r}")
        self.dim, self.bits, self.mode, self.seed = int(dim), bits, mode, operator.index(seed)
        self.outliers = _outlier_channels(self.dim, bits, outliers)
        if mode == "group" and (bits not in (2, 4) or self.outliers):
            raise ValueError("mode 'group' takes 2 or 4 bits, and no outliers")

        # Outliers and the rest are quantized apart, each with a rotation and a scale of its own.
        rest = sorted(set(range(self.dim)).difference(self.outliers))
        runs = [(run, int(bits) + extra) for extra, run in enumerate([rest, self.outliers]) if run]
        self._methods = [self._method(len(run), width) for run, width in runs]
        self._channels = [torch.tensor(run, device="cpu") if len(runs) > 1 else slice(None) for run, _ in runs]
        self._settings = self.dim, int(bits), mode, self.seed, self.outliers

    def __repr__(self) -> str:
        outliers = f", outliers={list(self.outliers)}" if self.outliers else ""
        return f"Quantizer({self.dim}, {self.bits}, mode={self.mode!r}, seed={self.seed}{outliers})"

    @torch.no_grad()
    def encode(self, x: Tensor) -> Codes:
        """Packs `x`, of shape `[..., dim]`, on its own device."""
        self._check(x, "x")
        blocks = []
        for block in x.reshape(-1, self.dim).split(_BLOCK // self.dim):
            block = block.float()
            if not block.isfinite().all():
                raise ValueError("x holds NaN, infinity or a value beyond the range of float32")
            blocks.append([m.encode(block[:, own]) for m, own in zip(self._methods, self._channels, strict=True)])
        return Codes(x.shape, x.dtype, self._settings, _join(blocks))

    def decode(self, codes: Codes) -> Tensor:
        """The estimate of what was encoded, in its shape and dtype."""
        count, device = self._open(codes)
        out = torch.empty(count, self.dim, dtype=codes.dtype, device=device)
        limit = min(torch.finfo(codes.dtype).max, torch.finfo(torch.float32).max)
        for rows, channels, method, parts in self._blocks(codes, count):
            out[rows, channels] = method.decode(parts).clamp(-limit, limit).to(codes.dtype)
        return out.view(codes.shape)

    def inner(self, queries: Tensor, codes: Codes) -> Tensor:
        """Each query's estimated inner product with each vector: float32 `[queries, vectors]`.

        More or fewer leading dimensions on either side carry over to the result.
        """
        self._check(queries, "queries")
        count, device = self._open(codes)
        if queries.device != device:
            raise ValueError(f"the queries are on {queries.device} and the codes on {device}; move the queries")
        flat = queries.reshape(-1, self.dim).float()
        out = flat.new_zeros(len(flat), count)
        with torch.autocast(device.type, enabled=False):
            for rows, channels, method, parts in self._blocks(codes, count):
                out[:, rows] += method.inner(flat[:, channels], parts)
        return out.view(queries.shape[:-1] + codes.shape[:-1])

    def _method(self, dim: int, bits: int) -> Method:
        if self.mode == "group":
            return MinMax(dim, bits)
        if self.mode == "prod":
            return Product(dim, bits, self.seed)
        return LloydMax(dim, bits, self.seed, unbiased=self.mode == "unbiased")

    def _check(self, x: Tensor, name: str) -> None:
        if not isinstance(x, Tensor) or not x.is_floating_point():
            raise TypeError(f"{name} must be a floating-point torch tensor, not {getattr(x, 'dtype', type(x))!r}")
        if x.shape[-1:] != (self.dim,):
            raise ValueError(f"{name} must have shape [..., {self.dim}], not {list(x.shape)}")

    def _open(self, codes: Codes) -> tuple[int, torch.device]:
        """The number of vectors and their device, if this quantizer can read them."""
        if not isinstance(codes, Codes):
            raise TypeError(f"codes must come from Quantizer.encode, not be a {type(codes).__name__}")
        if codes._settings != self._settings:
            raise ValueError(
                f"these codes need a quantizer with (dim, bits, mode, seed, outliers) = {codes._settings}, "
                f"and this one has {self._settings}"
            )
        return math.prod(codes.shape[:-1]), codes._runs[0][0].device

    def _blocks(self, codes: Codes, count: int) -> Iterator[tuple[slice, Tensor | slice, Method, Parts]]:
        size = _BLOCK // self.dim
        for start in range(0, count, size):
            rows = slice(start, start + size)
            for channels, method, parts in zip(self._channels, self._methods, codes._runs, strict=True):
                yield rows, channels, method, tuple(part[rows] for part in parts)


def _outlier_channels(dim: int, bits: float, named: Iterable[int] | None) -> tuple[int, ...]:
    if named is None:
        return tuple(range(dim // 2)) if bits % 1 else ()
    channels = sorted(map(operator.index, named))
    if len(set(channels)) < len(channels) or not all(0 <= channel < dim for channel in channels):
        raise ValueError(f"outliers must be distinct channels from 0 to {dim - 1}")
    if bits % 1 and len(channels) != dim // 2:
        raise ValueError(
            f"{bits} bits needs {dim // 2} outliers, not {len(channels)}; "
            f"bits={int(bits)} gives one more bit to any number of them"
        )
    if channels and bits == 8:
        raise ValueError("outliers get one more bit, so bits must be 7 or less")
    return tuple(channels)
