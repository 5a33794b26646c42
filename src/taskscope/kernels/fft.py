"""`LANES` complex FFTs at once, one in each lane, in place, for Numba kernels.

A *point* is a vector of real parts followed by a vector of imaginary parts: `POINT` float32 values. A *line* is
`size` points in a row. Samples lie in their natural order. Frequencies lie in the order that the butterflies leave
them in, as products and masks don't care: frequency k, numbered as NumPy does, is point `slots(size)[k]`.
Neither direction is scaled, so a round trip multiplies by `size`.
"""

from functools import cache
from itertools import count
from typing import NamedTuple

import numpy as np

from taskscope.kernels.fft_butterflies import LAST_RADIX, RADICES, forward_stage, inverse_stage
from taskscope.kernels.jit import routine
from taskscope.kernels.simd import LANES, Floats, Indices

POINT = 2 * LANES
LARGEST_GPU_SIDE = 256


class Plan(NamedTuple):
    size: int
    stages: Indices
    """(stage, 3): the radix, the distance between a butterfly's points, and where its twiddles start."""
    twiddles: Floats


def is_fast_size(size: int) -> bool:
    """Whether `size` has no prime factor above 7."""
    return int(np.prod(_radices(size))) == size


def fits_gpu_tile(shape: tuple[int, ...]) -> bool:
    """Whether `fft_triton` covers this shape."""
    return all(2 <= side <= LARGEST_GPU_SIDE and side.bit_count() == 1 for side in shape)


def next_fast_size(size: int) -> int:
    return next(filter(is_fast_size, count(size)))


@cache
def plan(size: int) -> Plan:
    """The tables for lines of `size` points, which must be a fast size. Threads may share them."""
    if not is_fast_size(size):
        raise ValueError(f"The FFT has no butterflies for {size} points.")
    stages, twiddles, span = [], np.zeros(0, np.complex64), size
    for radix in _radices(size):
        span //= radix
        stages.append((radix, span, 2 * len(twiddles)))
        turns = np.outer(range(span), range(1, radix)) / (radix * span)
        twiddles = np.append(twiddles, np.exp(2j * np.pi * turns).astype(np.complex64))
    return Plan(size, np.array(stages, np.int64).reshape(-1, 3), twiddles.view(np.float32))


def slots(size: int) -> Indices:
    """The point at which each frequency lies."""
    digits, slot = np.arange(size), np.zeros(size, np.int64)
    for radix, span, _ in plan(size).stages:
        slot += digits % radix * span
        digits //= radix
    return slot


@routine
def forward(data: Floats, start: int, lines: int, plan: Plan) -> None:
    """X[k] = sum_j x[j] exp(-2 pi i j k / size), on `lines` lines in a row from element `start` of `data` on."""
    stages = plan.stages
    for stage in range(len(stages)):
        forward_stage(
            data, start, lines * plan.size, stages[stage, 0], stages[stage, 1], plan.twiddles, stages[stage, 2]
        )


@routine
def inverse(data: Floats, start: int, lines: int, plan: Plan) -> None:
    """x[j] = sum_k X[k] exp(+2 pi i j k / size), likewise."""
    stages = plan.stages
    for stage in range(len(stages) - 1, -1, -1):
        inverse_stage(
            data, start, lines * plan.size, stages[stage, 0], stages[stage, 1], plan.twiddles, stages[stage, 2]
        )


def _radices(size: int) -> list[int]:
    radices = []
    for radix in RADICES:
        while size % radix == 0 and size != LAST_RADIX:
            radices.append(radix)
            size //= radix
    return radices + [LAST_RADIX] * (size == LAST_RADIX)
