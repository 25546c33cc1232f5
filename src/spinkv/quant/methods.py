"""The ways to quantize a run of channels. Each maps float32 `[vectors, dim]` to a tuple of tensors and back."""

import math
from typing import Protocol

import torch
from torch import Tensor

from spinkv.quant.codebook import lloyd_max
from spinkv.quant.packing import pack, unpack
from spinkv.quant.rotation import Rotation

Parts = tuple[Tensor, ...]
GROUP = 32  # channels that share a minimum and a step


class Method(Protocol):
    def encode(self, x: Tensor) -> Parts: ...

    def decode(self, parts: Parts) -> Tensor: ...

    def inner(self, queries: Tensor, parts: Parts) -> Tensor: ...


def normalise(x: Tensor) -> tuple[Tensor, Tensor]:
    """`x` over its root mean square, and that value as `[..., 1]`. No square overflows, and zero stays zero."""
    tiny = torch.finfo(x.dtype).tiny
    peak = x.abs().amax(-1, keepdim=True).clamp_min(tiny)
    x = x / peak
    rms = x.square().mean(-1, keepdim=True).sqrt()
    return x / rms.clamp_min(tiny), rms * peak


class LloydMax:
    """Rotate, then take each coordinate's nearest level. The scale is the norm, or the one that leaves no bias."""

    def __init__(self, dim: int, bits: int, seed: int, unbiased: bool = False, purpose: str = "rotation") -> None:
        self.dim, self.bits, self.unbiased = dim, bits, unbiased
        self.rotation = Rotation(dim, seed, purpose=purpose)
        self.levels = torch.tensor(lloyd_max(dim, bits), dtype=torch.float32, device="cpu")

    def encode(self, x: Tensor) -> Parts:
        unit, scale = normalise(x)
        y, levels = self.rotation.apply(unit).contiguous(), self.levels.to(x.device)
        codes = torch.bucketize(y, (levels[1:] + levels[:-1]) / 2)
        if self.unbiased:
            scale = scale / (levels[codes] * y).mean(-1, keepdim=True).clamp_min(1e-6)
        return pack(codes, self.bits), scale

    def decode(self, parts: Parts) -> Tensor:
        data, scale = parts
        return self.rotation.undo(self._levels(data)) * scale

    def inner(self, queries: Tensor, parts: Parts) -> Tensor:
        data, scale = parts
        return self.rotation.apply(queries) @ self._levels(data).T * scale.T

    def _levels(self, data: Tensor) -> Tensor:
        return self.levels.to(data.device)[unpack(data, self.bits, self.dim).long()]


class Product:
    """The paper's two stages: Lloyd-Max at one bit less, then the signs of a sketch of what is left (QJL).

    The sketch is a second rotation where the paper has a Gaussian matrix. It is as unbiased, has less variance, and
    needs no `dim` x `dim` table.
    """

    def __init__(self, dim: int, bits: int, seed: int) -> None:
        self.sketch = LloydMax(dim, 1, seed, purpose="sketch")
        # The 1-bit level is the mean of |coordinate|, so with its inverse the estimate is right on average.
        mean_size = math.sqrt(dim / math.pi) * math.exp(math.lgamma(dim / 2) - math.lgamma((dim + 1) / 2))
        self.sketch.levels = self.sketch.levels.sign() / mean_size
        self.stages = [LloydMax(dim, bits - 1, seed), self.sketch] if bits > 1 else [self.sketch]

    def encode(self, x: Tensor) -> Parts:
        if len(self.stages) == 1:
            return self.sketch.encode(x)
        coarse = self.stages[0].encode(x)
        return coarse + self.sketch.encode(x - self.stages[0].decode(coarse))

    def decode(self, parts: Parts) -> Tensor:
        return torch.stack([stage.decode(own) for stage, own in self._split(parts)]).sum(0)

    def inner(self, queries: Tensor, parts: Parts) -> Tensor:
        return torch.stack([stage.inner(queries, own) for stage, own in self._split(parts)]).sum(0)

    def _split(self, parts: Parts) -> list[tuple[LloydMax, Parts]]:
        return [(stage, parts[2 * i : 2 * i + 2]) for i, stage in enumerate(self.stages)]


class MinMax:
    """Even steps between the least and the greatest of each group of channels, with no rotation."""

    def __init__(self, dim: int, bits: int) -> None:
        self.dim, self.bits = dim, bits

    def encode(self, x: Tensor) -> Parts:
        groups = torch.cat([x, x[:, -1:].expand(-1, -self.dim % GROUP)], -1).unflatten(-1, (-1, GROUP))
        top = 2**self.bits - 1
        # Both numbers are rounded outwards, so that the steps still cover the whole group.
        low = -_bfloat16_ceiling(-groups.amin(-1, keepdim=True))
        step = _bfloat16_ceiling(groups.amax(-1, keepdim=True) / top - low.float() / top)
        codes = ((groups - low) / step.float().clamp_min(torch.finfo(x.dtype).tiny)).round().clamp(0, top)
        return pack(codes.flatten(-2)[:, : self.dim], self.bits), low[..., 0], step[..., 0]

    def decode(self, parts: Parts) -> Tensor:
        data, *numbers = parts
        low, step = (x.float().repeat_interleave(GROUP, -1)[:, : self.dim] for x in numbers)
        return unpack(data, self.bits, self.dim) * step + low

    def inner(self, queries: Tensor, parts: Parts) -> Tensor:
        return queries @ self.decode(parts).T


def _bfloat16_ceiling(x: Tensor) -> Tensor:
    near = x.bfloat16()
    return torch.where(near < x, torch.nextafter(near, near.new_tensor(math.inf)), near)
