"""The shared-dictionary pursuit on the CPU.

One iteration is a short chain of dependent operations, so problems take turns and the processor overlaps them. All
have one parity, which keeps its 16 kB of updates in the first-level cache.
"""

import numpy as np
import torch
from numpy.typing import NDArray

from taskscope.kernels import simd
from taskscope.kernels.jit import inline, kernel
from taskscope.kernels.simd import Floats, Indices, Vector, aligned_empty, load_lanes, store
from taskscope.kernels.threads import run_in_parallel
from taskscope.resample.lattice_pursuit import MOST_ITERATIONS, SIDE, WAVES, Dictionary

_TURNS = 24
_THREAD_BLOCKS = 64
_SIZE_BITS = 0x7FFFFFFF & -WAVES


@inline
def _largest(residual: Vector, numbers: Vector) -> int:
    """The wave's number rides in the lowest bits of its size, so that one integer maximum finds it."""
    return simd.largest(simd.bits(residual) & _SIZE_BITS | numbers) & (WAVES - 1)  # type: ignore[no-any-return]


@kernel
def _pursue(
    planes: Floats,
    dictionary: tuple[Floats, ...],
    tolerances: Floats,
    numbers: NDArray[np.int32],
    work: Floats,
    turns: Indices,
    start: int,
    stop: int,
) -> None:
    scales, mean, updates, steps = dictionary
    residuals, sums, limits = work[0], work[1], work[2]
    corners, waiting = turns[0], turns[1]
    wave_numbers, width = load_lanes(numbers, 0, WAVES), planes.shape[2]
    across = width // (2 * SIDE)
    per_plane = across * (planes.shape[1] // (2 * SIDE))
    for first in range(start, stop, _TURNS):
        count = min(_TURNS, stop - first)
        for slot in range(count):
            corners[slot] = ((first + slot) // across * width + (first + slot) % across) * 2 * SIDE
            limits[slot] = tolerances[(first + slot) // per_plane]
        for parity in range(4):
            tile = (parity // 2 * width + parity % 2) * SIDE
            for slot in range(count):
                for row in range(SIDE):
                    store(
                        residuals,
                        slot * WAVES + row * SIDE,
                        load_lanes(planes, corners[slot] + tile + row * width, SIDE),
                    )
                level = residuals[slot * WAVES]
                residual = load_lanes(residuals, slot * WAVES, WAVES) - load_lanes(mean, parity * WAVES, WAVES) * level
                residual *= load_lanes(scales, parity * WAVES, WAVES)
                store(residuals, slot * WAVES, residual)
                store(sums, slot * WAVES, simd.splat_lanes(np.float32(0), WAVES))
                sums[slot * WAVES] = level * mean[parity, 0] / steps[parity, 0]
                waiting[slot] = slot * WAVES + _largest(residual, wave_numbers)
            _take_turns(residuals, sums, limits, updates[parity], wave_numbers, waiting, count)
            for slot in range(count):
                for row in range(SIDE):
                    values = load_lanes(sums, slot * WAVES + row * SIDE, SIDE)
                    values *= load_lanes(steps, parity * WAVES + row * SIDE, SIDE)
                    store(planes, corners[slot] + tile + row * width, values)


@inline
def _take_turns(
    residuals: Floats, sums: Floats, limits: Floats, updates: Floats, numbers: Vector, waiting: Indices, count: int
) -> None:
    """Iterate until no problem is left. `waiting` holds each one's place in `residuals`, at its best wave."""
    for _ in range(MOST_ITERATIONS):
        kept = 0
        for turn in range(count):
            place = waiting[turn]
            origin = place & -WAVES
            best = residuals[np.uintp(place)]
            goes_on = abs(best) > limits[np.uintp(place // WAVES)]
            best *= np.float32(goes_on)
            sums[np.uintp(place)] += best
            residual = (
                load_lanes(residuals, origin, WAVES) - load_lanes(updates, (place - origin) * WAVES, WAVES) * best
            )
            store(residuals, origin, residual)
            waiting[np.uintp(kept)] = origin + _largest(residual, numbers)
            kept += goes_on
        count = kept
        if not count:
            break


def pursue_numba(projections: torch.Tensor, dictionary: Dictionary, tolerances: torch.Tensor) -> torch.Tensor:
    planes, parts = projections.numpy(), tuple(part.numpy() for part in dictionary)

    def work(start: int, stop: int) -> None:
        scratch = aligned_empty((3, _TURNS * WAVES)), np.empty((2, _TURNS), np.int64)
        _pursue(planes, parts, tolerances.numpy(), np.arange(WAVES, dtype=np.int32), *scratch, start, stop)

    run_in_parallel(work, planes.size // (4 * WAVES), grain=_THREAD_BLOCKS)
    return projections
