"""Lloyd-Max codebooks for one coordinate of a randomly rotated vector."""

import functools
import math

import numpy as np
from numpy.typing import NDArray

_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(64)
_REACH = 10.0  # standard deviations beyond which the density counts as zero


@functools.cache
def lloyd_max(dim: int, bits: int) -> tuple[float, ...]:
    """The `2**bits` ascending levels with the least squared error, for vectors whose mean square is 1.

    Such a coordinate is `sqrt(dim) * sin(angle)`, where the angle's density is `cos(angle) ** (dim - 2)`: a scaled
    Beta distribution. Lloyd's iteration needs many thousand steps at 8 bits, so Newton's method finds its fixed point.
    """
    dim = max(dim, 2)  # a lone coordinate has no density; any symmetric codebook serves it
    radius = math.sqrt(dim)
    last = math.asin(min(1.0, _REACH / radius))
    count = 2 ** (bits - 1)  # the positive half

    # Start from the high-resolution optimum, whose levels are as dense as the cube root of the density.
    grid = np.linspace(0, last, 4096)
    share = np.cumsum(np.cos(grid) ** (dim / 3))
    levels = radius * np.sin(np.interp((np.arange(count) + 0.5) / count, share / share[-1], grid))

    for _ in range(30):
        inner = (levels[1:] + levels[:-1]) / 2
        edges = np.concatenate([[0.0], np.arcsin(inner / radius), [last]])
        mass, centroids = _cells(edges, dim)
        density = np.cos(edges[1:-1]) ** (dim - 3) / radius
        # How each centroid moves with its upper and its lower neighbour's level.
        up = density * (inner - centroids[:-1]) / mass[:-1] / 2
        down = density * (centroids[1:] - inner) / mass[1:] / 2
        jacobian = np.diag(np.append(up, 0) + np.append(0, down) - 1) + np.diag(up, 1) + np.diag(down, -1)
        change = np.linalg.solve(jacobian, levels - centroids)
        levels = levels + change
        if np.abs(change).max() < 1e-10:
            break
    return (*(-levels[::-1]).tolist(), *levels.tolist())


def _cells(edges: NDArray[np.float64], dim: int) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """The unnormalised mass and the centroid of each cell between two angles."""
    half = np.diff(edges)[:, None] / 2
    angles = edges[:-1, None] + half * (_NODES + 1)
    weights = half * _WEIGHTS * np.cos(angles) ** (dim - 2)
    mass = weights.sum(1)
    return mass, math.sqrt(dim) * (weights * np.sin(angles)).sum(1) / mass
