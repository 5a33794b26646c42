"""The GPU kernel of `sweep`, for one lit LED per frame: a program for each entry, with the frame in its registers."""

import os

import torch
import triton
import triton.language as tl

from taskscope.fpm.sweep import TINY, Sums, Views
from taskscope.kernels.fft_triton import (
    as_floats,
    like_transform,
    read,
    roots_of_unity,
    times,
    transposed_fft2,
    warps_for,
    whole,
    window,
)

_TINY = tl.constexpr(TINY)


def sweep(
    spectrum: torch.Tensor,
    pupil: torch.Tensor,
    views: Views,
    steps: torch.Tensor,
    gains: torch.Tensor,
    backgrounds: torch.Tensor,
    pupil_sums: bool,
) -> Sums:
    count, (frames, height, width) = len(spectrum), views.amplitudes.shape[1:]
    sums = spectrum.real.new_zeros(count, frames, 3)
    change = spectrum.new_zeros(count, height, width) if pupil_sums else None
    weight = sums.new_zeros(count, height, width) if pupil_sums else None
    rows, columns = pupil.shape[1:]
    padded = torch.nn.functional.pad(pupil, [0, width - columns, 0, height - rows])
    inputs = padded, views.amplitudes, views.corners, steps, gains, backgrounds, *(views.sub_bin or ())
    with torch.cuda.device_of(spectrum):
        _sweep_entry[(count,)](
            as_floats(spectrum),
            tuple(as_floats(values.to(spectrum.device)) for values in inputs),
            views.order.to(spectrum.device).contiguous(),
            sums,
            None if change is None else as_floats(change),
            weight,
            roots_of_unity(spectrum.device),
            sum((len(values) > 1) << index for index, values in enumerate(inputs)),
            len(views.order),
            frames,
            *spectrum.shape[1:],
            rows,
            columns,
            height,
            width,
            num_warps=warps_for((height, width)),
            num_stages=1,
            maxnreg=int(os.environ.get("REGS", 0)) or None,
        )
    return Sums(sums, *(None if total is None else total[:, :rows, :columns] for total in (change, weight)))


@triton.jit
def _own(batched, INDEX: tl.constexpr):
    """This program's entry of an input. Bit `INDEX` of `batched` is 0 if one entry serves the whole batch."""
    return tl.program_id(0).to(tl.int64) * (batched >> INDEX & 1)


@triton.jit
def _window(spectrum, stride, corner, rows, columns, HEIGHT: tl.constexpr, WIDTH: tl.constexpr):
    top, left = tl.load(corner).to(tl.int32), tl.load(corner + 1).to(tl.int32)
    return window(spectrum, stride, top, left, rows, columns, HEIGHT, WIDTH)


@triton.jit
def _conjugate(value):
    return value[0], -value[1]


@triton.jit
def _sub_bin_factor(inputs, batched, frame, frames, row, column, rows, columns):
    row_ramps = inputs[6] + 2 * ((_own(batched, 6) * frames + frame) * rows + row)
    column_ramps = inputs[7] + 2 * ((_own(batched, 7) * frames + frame) * columns + column)
    row_ramp, column_ramp = (
        (tl.load(row_ramps), tl.load(row_ramps + 1)),
        (tl.load(column_ramps), tl.load(column_ramps + 1)),
    )
    row_edge = tl.load(inputs[8] + (_own(batched, 8) * frames + frame) * rows + row)
    column_edge = tl.load(inputs[9] + (_own(batched, 9) * frames + frame) * columns + column)
    ramp, rim = times(row_ramp, column_ramp), tl.clamp(row_edge + column_edge, 0.0, 1.0)
    return ramp[0] * rim, ramp[1] * rim


@triton.jit
def _compare(field, measured, background, sums):
    """field x (target / predicted - 1). The frame's three sums are stored."""
    power = field[0] * field[0] + (field[1] * field[1] + (background + _TINY))
    inverse = tl.rsqrt(power)
    predicted = power * inverse
    error = tl.abs(measured) - predicted
    error = tl.where(measured < 0, tl.maximum(error, 0.0), error)
    ratio = error * inverse
    tl.store(sums, tl.sum(tl.sum(error * error, 0)))
    tl.store(sums + 1, tl.sum(tl.sum(error * predicted, 0)))
    tl.store(sums + 2, tl.sum(tl.sum(ratio, 0)))
    return field[0] * ratio, field[1] * ratio


@triton.jit(do_not_specialize=["batched", "visits", "frames", "spectrum_rows", "spectrum_columns", "rows", "columns"])
def _sweep_entry(
    spectrum,
    inputs,
    order,
    sums,
    pupil_change,
    pupil_weight,
    roots,
    batched,
    visits,
    frames,
    spectrum_rows,
    spectrum_columns,
    rows,
    columns,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
):
    entry = tl.program_id(0).to(tl.int64)
    spectrum += 2 * entry * spectrum_rows * spectrum_columns
    amplitudes = inputs[1] + _own(batched, 1) * frames * HEIGHT * WIDTH
    corners = inputs[2] + _own(batched, 2) * frames * 2
    pixels = tl.arange(0, HEIGHT)[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
    pupil = whole(inputs[0] + 2 * _own(batched, 0) * HEIGHT * WIDTH, HEIGHT, WIDTH)
    # Beyond the window the pupil is zero, so repeating its last row and column there saves a mask on every load.
    row, column = (
        tl.minimum(tl.arange(0, HEIGHT), rows - 1)[:, None],
        tl.minimum(tl.arange(0, WIDTH), columns - 1)[None, :],
    )
    for visit in range(visits):
        frame = tl.load(order + visit)
        step = tl.load(inputs[3] + _own(batched, 3) * frames + frame)
        gain = tl.load(inputs[4] + _own(batched, 4) * frames + frame)
        background = tl.load(inputs[5] + _own(batched, 5) * frames + frame)
        measured = tl.load(amplitudes + frame * HEIGHT * WIDTH + pixels, eviction_policy="evict_first")
        source = read(_window(spectrum, spectrum_columns, corners + 2 * frame, rows, columns, HEIGHT, WIDTH)[0])
        if len(inputs) > 6:
            source = times(source, _sub_bin_factor(inputs, batched, frame, frames, row, column, rows, columns))
        field = transposed_fft2(times(source, read(pupil)), roots, 1)
        field = _compare(
            field, like_transform(tl.trans(measured), roots) * gain, background, sums + (entry * frames + frame) * 3
        )
        change = transposed_fft2(field, roots, -1)
        change = change[0] * (step / (HEIGHT * WIDTH)), change[1] * (step / (HEIGHT * WIDTH))

        # Reading these again from the cache is cheaper than holding them in registers through the transforms.
        in_spectrum, inside = _window(spectrum, spectrum_columns, corners + 2 * frame, rows, columns, HEIGHT, WIDTH)
        before, lens = read(in_spectrum), read(pupil)
        source = before
        if len(inputs) > 6:
            factor = _sub_bin_factor(inputs, batched, frame, frames, row, column, rows, columns)
            source, lens = times(before, factor), times(lens, factor)
        update = times(_conjugate(lens), change)
        tl.store(in_spectrum, tl.interleave(before[0] + update[0], before[1] + update[1]), inside)
        if pupil_change is not None:
            changes = whole(pupil_change + 2 * entry * HEIGHT * WIDTH, HEIGHT, WIDTH)
            total, update = read(changes), times(_conjugate(source), change)
            tl.store(changes, tl.interleave(total[0] + update[0], total[1] + update[1]))
            weights = pupil_weight + entry * HEIGHT * WIDTH + pixels
            tl.store(weights, tl.load(weights) + step * (source[0] * source[0] + source[1] * source[1]))
        # The next window overlaps this one, in other threads.
        tl.debug_barrier()
