"""The rotary embeddings that a model may be using, read from its buffers."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from spinkv.kv.rope import Rope


def candidates(model: torch.nn.Module, dim: int) -> list[Rope]:
    """Each set of frequencies that fits the head size, with both ways of pairing channels."""
    found = dict.fromkeys(tuple(x.tolist()) for x in _frequencies(model) if 2 * len(x) <= dim)
    return [Rope(dim, frequencies, interleaved) for frequencies in found for interleaved in (False, True)]


def _frequencies(model: torch.nn.Module) -> Iterator[Tensor]:
    for name, buffer in model.named_buffers():
        if name.endswith("inv_freq") and buffer.ndim == 1:  # Transformers' models, in vLLM too
            yield buffer
        elif name.endswith("cos_sin_cache") and buffer.ndim == 2:  # vLLM's own
            estimate = buffer.new_zeros(buffer.shape[1] // 2, dtype=torch.float64)
            # The table is in 16 bits, so each farther position refines what the one before it gave.
            for position in (4**i for i in range(16) if 4**i < len(buffer)):
                cos, sin = buffer[position].double().chunk(2)
                estimate += ((sin.atan2(cos) - position * estimate + math.pi) % math.tau - math.pi) / position
            yield estimate
