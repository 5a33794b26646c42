"""The GPU kernel of `expose`: a program for each frame."""

import torch
import triton
import triton.language as tl

from taskscope.kernels.fft_triton import (
    as_floats,
    read,
    roots_of_unity,
    times,
    transposed_fft2,
    warps_for,
    window,
)


def expose(spectrum: torch.Tensor, lenses: torch.Tensor, corners: torch.Tensor, frames: torch.Tensor) -> None:
    count, leds, height, width = frames.shape
    with torch.cuda.device_of(spectrum):
        _expose_frame[(count * leds,)](
            as_floats(spectrum),
            as_floats(lenses),
            (corners[:, 0] * spectrum.shape[2] + corners[:, 1]).to(spectrum.device),
            frames,
            roots_of_unity(spectrum.device),
            leds,
            len(lenses),
            frames.stride(0),
            *spectrum.shape[1:],
            *lenses.shape[1:],
            height,
            width,
            num_warps=warps_for((height, width)),
        )


@triton.jit(do_not_specialize=["leds", "lens_count", "spectrum_rows", "spectrum_columns", "rows", "columns"])
def _expose_frame(
    spectrum,
    lenses,
    starts,
    frames,
    roots,
    leds,
    lens_count,
    entry_stride,
    spectrum_rows,
    spectrum_columns,
    rows,
    columns,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
):
    entry, led = (tl.program_id(0) // leds).to(tl.int64), (tl.program_id(0) % leds).to(tl.int64)
    first = spectrum + 2 * (entry * spectrum_rows * spectrum_columns + tl.load(starts + led))
    source = read(window(first, spectrum_columns, 0, 0, rows, columns, HEIGHT, WIDTH)[0])
    lens = lenses + 2 * (led % lens_count) * rows * columns
    in_lens, inside = window(lens, columns, 0, 0, rows, columns, HEIGHT, WIDTH)
    row, column = tl.arange(0, HEIGHT)[:, None], tl.arange(0, WIDTH)[None, :]
    real, imag = transposed_fft2(times(source, read(in_lens, inside)), roots, 1)
    frame = frames + entry * entry_stride + led * HEIGHT * WIDTH
    tl.store(frame + row * WIDTH + column, tl.trans(real * real + imag * imag))
