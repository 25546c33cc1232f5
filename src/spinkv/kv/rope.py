"""Rotary position embedding, as far as centring the keys needs it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from spinkv.kv.layout import STRIP


@dataclass(frozen=True)
class Rope:
    """The leading `2 * len(frequencies)` channels turn in pairs. The rest stand still, and are paired up too."""

    dim: int
    frequencies: tuple[float, ...] = ()  # radians a position
    interleaved: bool = False  # a pair is two neighbours, and not channels `len(frequencies)` apart

    def pairs(self) -> Tensor:
        """`[2, dim / 2]`: the first and the second channel of each pair."""
        channels = torch.arange(self.dim, device="cpu")
        if self.interleaved:
            return channels.view(-1, 2).T
        turning = 2 * len(self.frequencies)
        return torch.cat([part.unflatten(0, (2, len(part) // 2)) for part in channels.tensor_split([turning])], 1)

    def waves(self, positions: Tensor) -> Tensor:
        """`[..., dim]`: the cosine of each pair's angle at these positions, then the sines."""
        still = (0.0,) * (self.dim // 2 - len(self.frequencies))
        angles = positions[..., None] * positions.new_tensor(self.frequencies + still, dtype=torch.float64)
        return torch.cat([angles.cos(), angles.sin()], -1).float()

    def strips(self, starts: Tensor) -> Tensor:
        """The waves averaged over the strip of positions from each of `starts` on.

        Writing and reading take the same float16 numbers, so their rounding cancels.
        """
        middle = (STRIP - 1) / 2
        shrink = self.waves(torch.arange(STRIP, device=starts.device) - middle).mean(0)[: self.dim // 2]
        return (self.waves(starts.double() + middle) * shrink.repeat(2)).half()

    def turn(self, x: Tensor, waves: Tensor) -> Tensor:
        """`x` turned by `waves`; the two broadcast against each other."""
        pairs = self.pairs().to(x.device)
        (first, second), (cos, sin) = x[..., pairs].unbind(-2), waves.chunk(2, -1)
        turned = torch.cat([first * cos - second * sin, second * cos + first * sin], -1)
        return turned[..., pairs.flatten().argsort()]
