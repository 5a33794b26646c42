"""Sampling on the CPU. A pixel's taps along a row are one vector, and its weights serve several planes."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from taskscope.core.resize.filters import Doubles
from taskscope.core.resize.pixels import KERNEL_TYPES, to_type
from taskscope.core.resize.separable_numba import Pixels
from taskscope.core.warp.mapping import Mapping, Projective, Size
from taskscope.core.warp.sampling import EDGE, PHASE_BITS, PHASES, Interpolator
from taskscope.kernels import simd
from taskscope.kernels.jit import inline, kernel, routine
from taskscope.kernels.simd import LANES, Vector, convert, load_lanes
from taskscope.kernels.threads import run_in_parallel

# The target is walked in tiles, so that a rotation reads the source from the cache.
_BAND, _RUN = 32, 64
_THREAD_TAPS = 1 << 17


class _Run(NamedTuple):
    """Scratch memory for one run of target pixels."""

    places: Doubles
    """(axis, pixel) coordinates in the source."""
    steps: NDArray[np.int32]
    rests: Pixels
    row_weights: Pixels
    values: Pixels
    """(plane, pixel) results, before rounding."""


@inline
def _project(matrix: Doubles, row: int, left: int, places: Doubles) -> None:
    (a, b, c), (d, e, f), (g, h, i) = matrix[0], matrix[1], matrix[2]
    for x in range(_RUN):
        column = np.float64(np.int32(left + x))
        depth = g * row + h * column + i
        inverse = 1 / depth
        places[0, x] = (a * row + b * column + c) * inverse if depth > 0 else -1.0
        places[1, x] = (d * row + e * column + f) * inverse if depth > 0 else -1.0


@inline
def _locate(places: Doubles, length: int, shift: float, period: int, steps: NDArray[np.int32], rests: Pixels) -> None:
    """Split coordinates into whole steps of the weight table, and what is left of a step."""
    for x in range(_RUN):
        position = (min(max(places[x], -0.5), length - 1 + EDGE) + shift) * (PHASES / period)
        steps[x] = np.int32(position)
        rests[x] = position - np.int32(position)


@inline
def _weights(table: Pixels, step: int, rest: float, lanes: tuple[int, ...]) -> Vector:
    at = (step & (PHASES - 1)) * 2 * len(lanes)
    return load_lanes(table, at, lanes) + load_lanes(table, at + len(lanes), lanes) * rest


@routine
def _interpolate(
    planes: Pixels,
    table: Pixels,
    taps: tuple[int, ...],
    lanes: tuple[int, ...],
    stride: int,
    count: int,
    scratch: _Run,
) -> None:
    _, steps, rests, row_weights, values = scratch
    height, width = planes.shape[1:]
    for x in range(count):
        simd.store(row_weights, x * len(lanes), _weights(table, steps[0, x], rests[0, x], lanes))
    for x in range(count):
        column_weights = _weights(table, steps[1, x], rests[1, x], lanes)
        corner = ((steps[0, x] >> PHASE_BITS) * width + (steps[1, x] >> PHASE_BITS)) * stride
        for plane in range(len(planes)):
            at = corner + plane * height * width
            # Two sums, so that neither waits long for its last addition.
            even = convert(load_lanes(planes, at, lanes), table) * row_weights[x * len(lanes)]
            odd = simd.splat_lanes(table.dtype.type(0), lanes)
            for tap in range(1, len(taps)):
                line = convert(load_lanes(planes, at + tap * width, lanes), table)
                even, odd = odd + line * row_weights[x * len(lanes) + tap], even
            total = even + odd
            values[plane, x] = simd.total(total * column_weights)


@inline
def _write(values: Pixels, count: int, rounding: float, target: Pixels, spare: Pixels) -> None:
    for x in range(0, count, LANES):
        simd.store(spare, x, convert(simd.load(values, x) + rounding, target))
    for x in range(count):
        target[x] = spare[x]


@kernel
def _sample(
    coefficients: Pixels,
    table: Pixels,
    taps: tuple[int, ...],
    lanes: tuple[int, ...],
    cells: tuple[float, int, int],
    geometry: Doubles,
    source: Size,
    fill: tuple[bool, float],
    rounding: float,
    target: Pixels,
    scratch: _Run,
    spare: Pixels,
    start: int,
    stop: int,
) -> None:
    """Bands `start` to `stop` of all images. `geometry` is (M, 1, 3, 3) matrices or (M, 2, h, w) coordinates.

    Only the lengths of `taps` and `lanes` count: they are known when the kernel compiles.
    """
    places, steps, rests, _, values = scratch
    shift, period, stride = cells
    planes, height, width = target.shape[1:]
    bands = (height + _BAND - 1) // _BAND
    for band in range(start, stop):
        image, top = band // bands, band % bands * _BAND
        entry = geometry[min(image, len(geometry) - 1)]
        for left in range(0, width, _RUN):
            count = min(_RUN, width - left)
            for row in range(top, min(top + _BAND, height)):
                if len(entry) == 1:
                    _project(entry[0], row, left, places)
                else:
                    for x in range(count):
                        places[0, x], places[1, x] = entry[0, row, left + x], entry[1, row, left + x]
                for axis in range(2):
                    _locate(places[axis], source[axis], shift, period, steps[axis], rests[axis])
                _interpolate(coefficients[image], table, taps, lanes, stride, count, scratch)
                for plane in range(planes):
                    for x in range(count if fill[0] else 0):
                        inside = (places[0, x] >= -0.5) & (places[0, x] <= source[0] - 0.5)
                        inside &= (places[1, x] >= -0.5) & (places[1, x] <= source[1] - 0.5)
                        values[plane, x] = values[plane, x] if inside else table.dtype.type(fill[1])
                    _write(values[plane], count, rounding, target[image, plane, row, left:], spare)


def sample_numba(
    coefficients: torch.Tensor,
    interpolator: Interpolator,
    table: torch.Tensor,
    mapping: Mapping,
    source: Size,
    fill: float | None,
    dtype: torch.dtype,
) -> torch.Tensor:
    readable = coefficients if coefficients.dtype in KERNEL_TYPES else coefficients.to(table.dtype)
    planes, weights = np.ascontiguousarray(readable.detach().numpy()), table.numpy()
    target = np.empty((*planes.shape[:2], *mapping.size), KERNEL_TYPES.get(dtype, weights.dtype))
    if isinstance(mapping, Projective):
        geometry = np.ascontiguousarray(mapping.matrices[:, None])
    else:
        geometry = mapping.coordinates(coefficients.device).detach().contiguous().numpy()
    taps, lanes = (0,) * interpolator.taps, (0,) * interpolator.lanes
    cells = float(interpolator.shift), interpolator.period, interpolator.stride
    outside, rounding = (fill is not None, float(fill or 0)), 0.0 if target.dtype.kind == "f" else 0.5

    def work(start: int, stop: int) -> None:
        shapes = (2, _RUN), _RUN * len(lanes), (planes.shape[1], _RUN)
        floats = (np.zeros(shape, weights.dtype) for shape in shapes)
        scratch = _Run(np.zeros((2, _RUN)), np.zeros((2, _RUN), np.int32), *floats)
        spare = np.empty(_RUN, target.dtype)
        _sample(
            planes,
            weights,
            taps,
            lanes,
            cells,
            geometry,
            source,
            outside,
            rounding,
            target,
            scratch,
            spare,
            start,
            stop,
        )

    band_taps = _BAND * mapping.size[1] * planes.shape[1] * interpolator.taps
    run_in_parallel(work, len(planes) * -(-mapping.size[0] // _BAND), grain=1 + _THREAD_TAPS // band_taps)
    return to_type(torch.from_numpy(target), dtype)
