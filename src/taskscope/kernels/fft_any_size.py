"""The lane-wise FFT at any size. Where `fft` has no butterflies, Bluestein's identity makes the DFT a convolution:

    X[k] = chirp[k] sum_j (x[j] chirp[j]) conj(chirp[k - j]),    chirp[j] = exp(-i pi j^2 / size)

That runs on a line of a fast size, about twice as long, and leaves the frequencies in their natural order.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from taskscope.kernels import fft, simd
from taskscope.kernels.jit import inline, routine
from taskscope.kernels.simd import Floats, Indices
from taskscope.kernels.simd_complex import read_point, times, write_point


class AxisPlan(NamedTuple):
    """A line needs room for `plan.size` points, of which those beyond the axis's own size come back as zeros."""

    plan: fft.Plan
    slots: Indices
    """The point at which each frequency lies."""
    chirps: NDArray[np.complex64] | None
    """The chirp and the convolution's spectrum. None at a fast size, whose kernels are then compiled without them."""


@lru_cache(maxsize=64)
def axis(size: int) -> AxisPlan:
    if fft.is_fast_size(size):
        return AxisPlan(fft.plan(size), fft.slots(size), None)
    length, places = 8 * fft.next_fast_size(-(-size // 4)), np.arange(size)
    chirp = np.exp(-1j * np.pi * (places**2 % (2 * size)) / size)
    response = np.zeros(length, complex)
    response[places] = response[-places] = chirp.conj()
    chirps = np.zeros((2, length), np.complex64)
    chirps[0, :size], chirps[1, fft.slots(length)] = chirp, np.fft.fft(response) / length
    return AxisPlan(fft.plan(length), places, chirps)


@inline
def forward(line: Floats, plan: fft.Plan, chirps: NDArray[np.complex64] | None) -> None:
    if chirps is None:
        fft.forward(line, 0, 1, plan)
    else:
        _convolve(line, plan, chirps, np.float32(1))


@inline
def inverse(line: Floats, plan: fft.Plan, chirps: NDArray[np.complex64] | None) -> None:
    if chirps is None:
        fft.inverse(line, 0, 1, plan)
    else:
        _convolve(line, plan, chirps, np.float32(-1))


@routine
def _convolve(line: Floats, plan: fft.Plan, chirps: NDArray[np.complex64], sign: np.float32) -> None:
    _multiply(line, chirps[0], sign)
    fft.forward(line, 0, 1, plan)
    _multiply(line, chirps[1], sign)
    fft.inverse(line, 0, 1, plan)
    _multiply(line, chirps[0], sign)


@inline
def _multiply(line: Floats, factors: NDArray[np.complex64], sign: np.float32) -> None:
    """By the factors, or with a negative sign by their conjugates."""
    for point in range(len(factors)):
        at, factor = point * fft.POINT, (simd.splat(factors[point].real), simd.splat(sign * factors[point].imag))
        write_point(line, at, times(read_point(line, at), factor))
