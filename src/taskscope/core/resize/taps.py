"""Resampling along one axis, as a banded matrix."""

from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
from numpy.typing import NDArray

from taskscope.core.resize.filters import FILTERS, PILLOW_FILTERS, Doubles

FIXED_POINT_BITS = 22


@dataclass(frozen=True, eq=False)
class Taps:
    """target[i] = sum over t of weights[i, t] * source[first[i] + t]. Every index lies inside the source."""

    first: NDArray[np.int64]
    weights: Doubles

    def __len__(self) -> int:
        return len(self.first)

    @cached_property
    def single(self) -> NDArray[np.float32]:
        return self.weights.astype(np.float32)

    @cached_property
    def fixed_point(self) -> NDArray[np.int32]:
        """Pillow's integer weights, rounded half away from zero."""
        return (self.weights * (1 << FIXED_POINT_BITS) + np.copysign(0.5, self.weights)).astype(np.int32)


def mirror(indices: NDArray[np.int64], length: int) -> NDArray[np.int64]:
    """Fold indices into 0..length - 1, by reflection in the picture's edges."""
    folded = indices % (2 * length)
    return np.minimum(folded, 2 * length - 1 - folded)


def mirrored_taps(first: NDArray[np.int64], weights: Doubles, length: int) -> Taps:
    """Taps that may reach past the ends of a source of `length` pixels, where they read its mirror image."""
    indices = mirror(first[:, None] + np.arange(weights.shape[1]), length)
    count = min(weights.shape[1], length)
    start = np.clip(first, 0, length - count)
    beyond = (first < -count) | (first > length)
    start[beyond] = np.minimum(indices[beyond].min(1), length - count)
    slots = indices + (np.arange(len(first)) * count - start)[:, None]
    return Taps(start, np.bincount(slots.ravel(), weights.ravel(), len(first) * count).reshape(-1, count))


@lru_cache(maxsize=512)
def filter_taps(method: str, length: int, count: int, edge: float, step: float) -> Taps:
    """`count` pixels of `step` source pixels each, from `edge` on (0 is the source's own edge). Centres lie inside.

    The kernel is stretched by `step` where that shrinks. The order of the arithmetic is Pillow's.
    """
    radius, weight = FILTERS[method]
    stretch = max(step, 1.0)
    centres = edge + (np.arange(count) + 0.5) * step
    first, stop = (np.floor(centres + side * radius * stretch + 0.5).astype(np.int64) for side in (-1, 1))
    width = int((stop - first).max())
    if cut_at_edges := method in PILLOW_FILTERS:
        width = min(width, length)
        start = np.clip(first, 0, length - width)
    else:
        start = first
    indices = start + np.arange(width)[:, None]
    weights = weight((indices - centres + 0.5) * (1 / stretch)) * ((indices >= first) & (indices < stop))
    weights = np.ascontiguousarray((weights / weights.cumsum(0)[-1]).T)
    return Taps(start, weights) if cut_at_edges else mirrored_taps(start, weights, length)


@lru_cache(maxsize=512)
def nearest_indices(length: int, count: int, edge: float, step: float) -> NDArray[np.int64]:
    """The source pixel under each centre. Pillow adds up the steps, and its rounding decides the ties."""
    steps = np.full(count, step)
    steps[0] = edge + step / 2
    return np.clip(steps.cumsum().astype(np.int64), 0, length - 1)
