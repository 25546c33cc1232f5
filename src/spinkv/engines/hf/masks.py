"""What Transformers' attention masks say about padding, and a check that they say nothing else."""

import torch
from torch import Tensor

from spinkv.kv.geometry import UnsupportedModelError


def real_tokens(mask: Tensor | None, batch: int, seen: int, new: int) -> Tensor:
    """bool `[batch, new]`, on the host: which of a step's tokens are not padding."""
    if mask is None:
        return torch.ones(batch, new, dtype=torch.bool, device="cpu")
    if mask.shape[-1] != seen + new or mask.ndim not in (2, 4):
        raise ValueError(
            f"the attention mask has shape {list(mask.shape)}, but must cover the {seen} tokens in the cache and the "
            f"{new} new ones"
        )
    own = mask[:, seen:].bool() if mask.ndim == 2 else ~_shut(mask[:, 0, :, seen:].diagonal(dim1=1, dim2=2))
    return own.cpu().expand(batch, new)


def check(mask: Tensor | None, real: Tensor, new: int, sliding: int | None) -> None:
    """Raises unless each of the last `new` tokens sees just the `real[batch, tokens]` ones up to itself."""
    if mask is None:
        return
    real = real.to(mask.device)
    if mask.ndim == 2:
        wrong = mask.bool() != real
    else:
        index = torch.arange(real.shape[1], device=mask.device)
        visible = (index <= index[-new:, None]) & (index > index[-new:, None] - (sliding or len(index)))
        visible = visible & real[:, None, None]
        wrong = torch.where(visible, ~_open(mask), ~_shut(mask)) & real[:, None, -new:, None]
    if wrong.any():
        raise UnsupportedModelError(
            "the attention mask holds more than causality and padding, or its padding differs from earlier steps'"
        )


def _open(mask: Tensor) -> Tensor:
    return mask if mask.dtype == torch.bool else mask == 0


def _shut(mask: Tensor) -> Tensor:
    return ~mask if mask.dtype == torch.bool else mask <= -1e4
