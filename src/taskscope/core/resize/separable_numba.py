"""The two passes of a separable filter. Each filters `STRIP` lines at once, so every weight is a scalar.

Pillow sums bytes with 22-bit integer weights, which is three times slower than summing floats. So floats do the sum,
and integers repeat it only where its rounding error could have carried it over a whole grey level.
"""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from taskscope.core.resize.taps import FIXED_POINT_BITS
from taskscope.kernels import simd
from taskscope.kernels.jit import inline, kernel, routine
from taskscope.kernels.simd import LANES, Indices, Vector, convert, load_lanes, splat_lanes

Pixels: TypeAlias = NDArray[Any]

# Four registers share each weight.
STRIP = 4 * LANES
_AHEAD_BYTES = 384


@inline
def _weighted_sum(source: Pixels, at: int, stride: int, weights: Pixels, initial: Any) -> Vector:
    """One target pixel on each of `STRIP` lines."""
    total = splat_lanes(weights.dtype.type(initial), STRIP)
    for tap in range(len(weights)):
        total += convert(load_lanes(source, at + tap * stride, STRIP), weights) * weights[tap]
    return total


@routine
def _exact_levels(source: Pixels, at: int, stride: int, weights: Pixels) -> Vector:
    total = splat_lanes(np.int32(1 << (FIXED_POINT_BITS - 1)), STRIP)
    for tap in range(len(weights)):
        weight = np.int32(weights[tap] * (1 << FIXED_POINT_BITS))
        total += convert(load_lanes(source, at + tap * stride, STRIP), np.int32) * weight
    return convert(total >> FIXED_POINT_BITS, np.float32)


@inline
def _is_doubtful(total: Vector, error: float) -> bool:
    """Whether a sum that started from 0.5 + `error` may lie on the wrong side of a whole number."""
    return simd.any_less(total - simd.floor(total), error + error)  # type: ignore[no-any-return]


@inline
def _store_levels(target: Pixels, at: int, total: Vector) -> None:
    if target.itemsize > 1:
        total = simd.maximum(simd.minimum(simd.floor(total), 255), 0)
    simd.store(target, at, convert(total, target))


@inline
def _levels_of_row(
    source: Pixels, at: int, weights: Pixels, error: float, target: Pixels, to: int, width: int, sums: Pixels
) -> None:
    stride, last = source.shape[2], max(width - STRIP, 0)
    if not error:
        for strip in range(0, width, STRIP):
            left = min(strip, last)
            _store_levels(target, to + left, _weighted_sum(source, at + left, stride, weights, 0.5))
        return
    # Two sweeps: in one, the check would wait for the sum, and the next sum for the check.
    for strip in range(0, width, STRIP):
        simd.store(sums, strip, _weighted_sum(source, at + min(strip, last), stride, weights, np.float32(0.5) + error))
    for strip in range(0, width, STRIP):
        total = load_lanes(sums, strip, STRIP)
        if _is_doubtful(total, error):
            total = _exact_levels(source, at + min(strip, last), stride, weights)
        _store_levels(target, to + min(strip, last), total)


@kernel
def filter_columns(
    source: Pixels,
    first: Indices,
    weights: Pixels,
    errors: Pixels | None,
    target: Pixels,
    width: int,
    rounding: float,
    sums: Pixels,
) -> None:
    """(plane, H, stride) to (plane, len(first), stride), over `width` columns. Strides are `STRIP` or more.

    With `errors` (see `Taps.float_errors`) the results are Pillow's grey levels. `sums` holds one row.
    """
    height, stride = source.shape[1:]
    for plane in range(len(source)):
        for row in range(len(first)):
            at, to = (plane * height + first[row]) * stride, (plane * len(first) + row) * target.shape[2]
            if errors is None:
                for strip in range(0, width, STRIP):
                    left = min(strip, max(width - STRIP, 0))
                    total = _weighted_sum(source, at + left, stride, weights[row], rounding)
                    simd.store(target, to + left, convert(total, target))
            else:
                _levels_of_row(source, at, weights[row], errors[row], target, to, width, sums)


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
                # The processor's own prefetcher can't follow so many rows.
                for line in range(LANES):
                    simd.prefetch(source, at + line * stride + _AHEAD_BYTES // source.itemsize)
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


@inline
def _filter_tile(
    lines: Pixels,
    first: Indices,
    weights: Pixels,
    errors: Pixels | None,
    rounding: float,
    start: int,
    stop: int,
    channel: int,
    channels: int,
    results: Pixels,
) -> None:
    step = channels * STRIP
    origin, to = channel * STRIP - first[start] * step, channel * STRIP
    first, weights = first[start:stop], weights[start:stop]
    if errors is None:
        for pixel in range(len(first)):
            total = _weighted_sum(lines, origin + first[pixel] * step, step, weights[pixel], rounding)
            simd.store(results, to + pixel * step, total)
        return
    margins = errors[start:stop]
    for pixel in range(len(first)):
        total = _weighted_sum(
            lines, origin + first[pixel] * step, step, weights[pixel], np.float32(0.5) + margins[pixel]
        )
        simd.store(results, to + pixel * step, total)
    for pixel in range(len(first)):
        total = load_lanes(results, to + pixel * step, STRIP)
        if _is_doubtful(total, margins[pixel]):
            total = _exact_levels(lines, origin + first[pixel] * step, step, weights[pixel])
        _store_levels(results, to + pixel * step, total)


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
            for channel in range(channels):
                _filter_tile(lines, first, weights, errors, rounding, start, stop, channel, channels, results)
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
