"""A seeded, fast, orthogonal transform of any size."""

import functools
import hashlib
import math

import numpy as np
import torch
from torch import Tensor

ROUNDS = 4  # one round leaves a one-hot vector flat, and two or three leave it on a coarse lattice
_DENSE = 128  # factors up to this size are applied as one matrix product


class Rotation:
    """Rounds of random signs, each followed by a transform that mixes every coordinate with every other.

    For `dim = odd * 2**k` that transform is the Kronecker product of the Hartley matrix of size `odd` and the
    Hadamard matrix of size `2**k`. It is its own inverse, needs no padding and takes O(dim log dim) steps.

    The signs come from SHAKE-256 and not from a library's generator, because stored codes depend on them.
    """

    def __init__(self, dim: int, seed: int = 0, rounds: int = ROUNDS, purpose: str = "rotation") -> None:
        self.dim = dim
        stream = hashlib.shake_256(f"spinkv/{purpose}/{dim}/{seed}".encode()).digest(rounds * dim)
        bits = np.frombuffer(stream, np.uint8).reshape(rounds, dim) & 1
        self.signs = torch.from_numpy(1 - 2 * bits.astype(np.float32))

    def apply(self, x: Tensor) -> Tensor:
        for signs in self.signs.to(x):
            x = _mix(x * signs)
        return x

    def undo(self, y: Tensor) -> Tensor:
        for signs in self.signs.to(y).flip(0):
            y = _mix(y) * signs
        return y

    def matrix(self) -> Tensor:
        """float32 `m` such that `apply(x)` is `x @ m`."""
        return self.apply(torch.eye(self.dim, dtype=torch.float64, device="cpu")).float()


def _mix(x: Tensor) -> Tensor:
    shape, dim = x.shape, x.shape[-1]
    if x.numel() == 0:
        return x
    power = dim & -dim
    low = min(power, _DENSE)
    with torch.autocast(x.device.type, enabled=False):
        x = x.reshape(-1, low) @ _hadamard(low).to(x)
        if power > low:
            x = _hadamard(power // low).to(x) @ x.view(-1, power // low, low)
        odd, x = dim // power, x.view(-1, dim // power, power)
        if odd > _DENSE:
            spectrum = torch.fft.fft(x, dim=1, norm="ortho")
            x = spectrum.real - spectrum.imag
        elif odd > 1:
            x = _hartley(odd).to(x) @ x
    return x.reshape(shape)


@functools.cache
def _hadamard(size: int) -> Tensor:
    matrix = np.ones((1, 1))
    while len(matrix) < size:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    return torch.from_numpy(matrix / math.sqrt(size))


@functools.cache
def _hartley(size: int) -> Tensor:
    angles = np.outer(np.arange(size), np.arange(size)) * (2 * math.pi / size)
    return torch.from_numpy((np.cos(angles) + np.sin(angles)) / math.sqrt(size))
