"""The few numbers a head that make its keys cheap to quantize."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from spinkv.kv.geometry import Geometry
from spinkv.kv.layout import STRIP
from spinkv.kv.rope import Rope

PROBE_TOKENS = 2048


@dataclass(frozen=True, eq=False)
class KeyStatistics:
    """What is stored of a key is `(key - rope.turn(mean, strip)) * balance`."""

    rope: Rope
    mean: Tensor  # float32 [kv heads, dim], before RoPE
    balance: Tensor  # float32 [kv heads, dim]; queries are divided by it

    @classmethod
    def neutral(cls, geometry: Geometry, device: torch.device) -> "KeyStatistics":
        """Leaves keys as they are: the paper's method, with no calibration."""
        zeros = torch.zeros(geometry.kv_heads, geometry.key_dim, dtype=torch.float32, device=device)
        return cls(Rope(geometry.key_dim), zeros, zeros + 1)

    @classmethod
    def measure(cls, queries: Tensor, keys: Tensor, ropes: Iterable[Rope] = ()) -> "KeyStatistics":
        """From one text's `[tokens, heads, dim]` after RoPE, at positions 0 and up.

        Of `ropes` and no rotation at all, it takes the one under which the keys share the largest mean. So the caller
        need not know how a layer pairs its channels, or whether it uses RoPE.
        """
        # The first token is the attention sink, and nothing like the others.
        positions = torch.arange(1, len(keys), device=keys.device)[:, None]
        queries, keys = queries[1:].float(), keys[1:].float()
        dim = keys.shape[-1]
        means = {rope: rope.turn(keys, rope.waves(-positions)).mean(0) for rope in (Rope(dim), *ropes)}
        rope, mean = max(means.items(), key=lambda item: item[1].double().norm().item())

        rest = keys - rope.turn(mean, rope.strips(positions // STRIP * STRIP).float())
        query_energy = _energy(queries.unflatten(1, (keys.shape[1], -1)).transpose(1, 2).flatten(0, 1), rope)
        balance = (query_energy / _energy(rest, rope)) ** 0.25
        return cls(rope, mean.contiguous(), balance.float().contiguous())

    def adrift(self, positions: int) -> "KeyStatistics":
        """For keys whose positions may be off by this many: only the pairs that hardly turn that far stay centred."""
        fast = [pair for pair, frequency in enumerate(self.rope.frequencies) if abs(frequency) * positions > 1]
        channels = self.rope.pairs()[:, fast].flatten().to(self.mean.device)
        return replace(self, mean=self.mean.index_fill(1, channels, 0))


def _energy(x: Tensor, rope: Rope) -> Tensor:
    """Each channel's share of its head's energy, equal within a turning pair and kept away from zero."""
    energy = x.double().square().mean(0)
    turning = rope.pairs()[:, : len(rope.frequencies)].to(x.device)
    energy[:, turning] = energy[:, turning].mean(1, keepdim=True)
    return energy / energy.mean(-1, keepdim=True).clamp_min(1e-300) + 0.01
