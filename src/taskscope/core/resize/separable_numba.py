"""The two passes of a separable filter. Each filters `STRIP` lines at once, so every weight is a scalar.

Pillow sums bytes with 22-bit integer weights, which is three times slower than summing floats. So floats do the sum,
and integers repeat it only where its rounding error could have carried it over a whole grey level.
"""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from taskscope.core.resize.taps import FIXED_POINT_BITS, FRACTION_BITS
from taskscope.kernels import simd
from taskscope.kernels.jit import inline, kernel, routine
from taskscope.kernels.simd import LANES, Indices, Vector, convert, load_lanes, splat_lanes

Pixels: TypeAlias = NDArray[Any]

# Four registers hide the latency of a multiply-add.
STRIP = 4 * LANES

# With this added, every sum of bytes lies in 512..1024, where a float32 has FRACTION_BITS bits after the point.
_BIAS = 640
_FRACTION = (1 << FRACTION_BITS) - 1


@inline
def _weighted_sum(source: Pixels, at: int, stride: int, weights: Pixels, index: int, initial: Any) -> Vector:
    total = splat_lanes(weights.dtype.type(initial), STRIP)
    for tap in range(weights.shape[1]):
        total += (
            convert(load_lanes(source, at + tap * stride, STRIP), weights) * weights[np.uintp(index), np.uintp(tap)]
        )
    return total


@routine
def _integer_levels(source: Pixels, at: int, stride: int, weights: Pixels, index: int) -> Vector:
    total = splat_lanes(np.int32(1 << (FIXED_POINT_BITS - 1)), STRIP)
    for tap in range(weights.shape[1]):
        weight = np.int32(weights[index, tap] * (1 << FIXED_POINT_BITS))
        total += convert(load_lanes(source, at + tap * stride, STRIP), np.int32) * weight
    return total >> FIXED_POINT_BITS


@inline
def _filter(
    source: Pixels,
    at: int,
    stride: int,
    weights: Pixels,
    errors: Pixels | None,
    index: int,
    target: Pixels,
    to: int,
    rounding: float,
) -> None:
    """One target pixel on each of `STRIP` lines. With `errors` (see `Taps.float_errors`) it is Pillow's grey level."""
    if errors is None:
        simd.store(target, to, convert(_weighted_sum(source, at, stride, weights, index, rounding), target))
    else:
        error = errors[np.uintp(index)]
        total = _weighted_sum(source, at, stride, weights, index, _BIAS + 0.5 + error / (1 << FRACTION_BITS))
        levels = convert(total, np.int32) - _BIAS
        if error and simd.any_less(simd.bits(total) & _FRACTION, 2 * error):
            levels = _integer_levels(source, at, stride, weights, index)
        simd.store(target, to, convert(simd.maximum(simd.minimum(levels, 255), 0), target))


@kernel
def filter_columns(
    source: Pixels, first: Indices, weights: Pixels, errors: Pixels | None, target: Pixels, width: int, rounding: float
) -> None:
    """(plane, H, stride) to (plane, len(first), stride), over `width` columns. Strides are `STRIP` or more."""
    height, stride = source.shape[1:]
    last = max(width - STRIP, 0)
    for plane in range(len(source)):
        for row in range(len(first)):
            at = (plane * height + first[row]) * stride
            to = (plane * len(first) + row) * target.shape[2]
            for strip in range((width + STRIP - 1) // STRIP):
                column = min(strip * STRIP, last)
                _filter(source, at + column, stride, weights, errors, row, target, to + column, rounding)


@inline
def _group_start(row: int, rows: int) -> int:
    """The last group of lines overlaps the one before, rather than leaving the picture."""
    return max(min(row, rows - LANES), 0)


@routine
def _turn_in(source: Pixels, top: int, left: int, width: int, lines: Pixels) -> None:
    """Copy `STRIP` rows of (row, stride) `source`, from (`top`, `left`), to (column, STRIP) `lines`."""
    rows, stride = source.shape
    block = LANES * max(1, 4 // source.itemsize)
    for lane in range(0, STRIP, LANES):
        row = _group_start(top + lane, rows)
        for column in range(0, width, block):
            at = row * stride + left + column
            if at + (LANES - 1) * stride + block <= source.size:
                simd.transpose(source, at, stride, lines, column * STRIP + lane, STRIP)
                continue
            for line in range(LANES):
                for x in range(column, min(column + block, width)):
                    lines[x, lane + line] = source[min(row + line, rows - 1), left + x]


@routine
def _turn_out(lines: Pixels, width: int, target: Pixels, top: int, left: int) -> None:
    """The reverse of `_turn_in`. `target` has `LANES` rows or more, and `LANES` columns or more from `left` on."""
    rows, stride = target.shape
    for lane in range(0, STRIP, LANES):
        row = _group_start(top + lane, rows)
        for block in range(0, width, LANES):
            column = _group_start(block, width)
            simd.transpose(lines, column * STRIP + lane, STRIP, target, row * stride + left + column, stride)


@kernel
def filter_rows(
    source: Pixels,
    first: Indices,
    weights: Pixels,
    errors: Pixels | None,
    target: Pixels,
    channels: int,
    rounding: float,
    tile: int,
    lines: Pixels,
    results: Pixels,
) -> None:
    """(row, stride) to (row, stride), with `channels` interleaved, in tiles of `tile` pixels that stay in the cache.

    `first` never falls. `lines` and `results` hold a tile's source and target, transposed.
    """
    for top in range(0, len(source), STRIP):
        for next_start in range(0, len(first), tile):
            stop = min(next_start + tile, len(first))
            start = max(min(next_start, stop - LANES), 0)
            span = first[stop - 1] + weights.shape[1] - first[start]
            _turn_in(source, top, first[start] * channels, span * channels, lines)
            for pixel in range(start, stop):
                for channel in range(channels):
                    at = ((first[pixel] - first[start]) * channels + channel) * STRIP
                    to = ((pixel - start) * channels + channel) * STRIP
                    _filter(lines, at, channels * STRIP, weights, errors, pixel, results, to, rounding)
            _turn_out(results, (stop - start) * channels, target, top, start * channels)


@kernel
def pick_pixels(source: Pixels, rows: Indices, columns: NDArray[np.uint32], target: Pixels) -> None:
    """target[plane, y, x] = source[plane, rows[y], columns[x]]."""
    for plane in range(len(source)):
        for y in range(len(rows)):
            line = target[plane, y]
            if y and rows[y] == rows[y - 1]:
                above = target[plane, y - 1]
                for x in range(len(columns)):
                    line[x] = above[x]
            else:
                source_line = source[plane, rows[y]]
                for x in range(len(columns)):
                    line[x] = source_line[columns[x]]
