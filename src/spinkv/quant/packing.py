"""Codes of 1 to 8 bits as a little-endian bit stream, padded only to the end of a vector's last byte."""

import torch
import torch.nn.functional as F
from torch import Tensor


def packed_size(count: int, bits: int) -> int:
    return -(-count * bits // 8)


def pack(codes: Tensor, bits: int) -> Tensor:
    """Integers `[..., count]` below `2**bits` to uint8 `[..., packed_size(count, bits)]`."""
    return _regroup(codes, bits, 8, packed_size(codes.shape[-1], bits))


def unpack(data: Tensor, bits: int, count: int) -> Tensor:
    """The inverse of `pack`, as uint8 `[..., count]`."""
    return _regroup(data, 8, bits, count)


def _regroup(x: Tensor, before: int, after: int, count: int) -> Tensor:
    """Cuts a stream of `before`-bit fields into `count` fields of `after` bits, through words that hold both evenly."""
    fields = torch.arange(8, device=x.device)
    x = F.pad(x.long(), (0, -x.shape[-1] % after))
    words = (x.unflatten(-1, (x.shape[-1] // after, after)) << fields[:after] * before).sum(-1, keepdim=True)
    return (words >> fields[:before] * after & (1 << after) - 1).to(torch.uint8).flatten(-2)[..., :count].contiguous()
