"""The 2-D FFT of a tile that one Triton program holds in registers. Sides are powers of two, up to 128.

Each thread runs whole butterflies on values of its own, so the threads meet only between stages. Complex tiles are
(real, imaginary) pairs. Neither direction is scaled.
"""

# Triton compiles what follows a `return` too, unless it is under `else`.
# ruff: noqa: RET505

import math
import os
from functools import cache

import torch
import triton
import triton.language as tl

_ROOTS = tl.constexpr(128)
_LARGEST_RADIX = tl.constexpr(int(os.environ.get("RADIX", 16)))


@cache
def roots_of_unity(device: torch.device) -> torch.Tensor:
    """exp(2 pi i j k / 128) as (j, cosine or sine, k). A thread's twiddles then lie at fixed steps from one address."""
    steps = torch.arange(_ROOTS.value, dtype=torch.float64)
    angles = torch.outer(steps, steps) * (math.tau / _ROOTS.value)
    return torch.stack([angles.cos(), angles.sin()], 1).to(device, torch.float32)


def as_floats(values: torch.Tensor) -> torch.Tensor:
    """As a kernel reads them: contiguous, with a complex value as two floats."""
    values = values.resolve_conj().contiguous()
    return torch.view_as_real(values) if values.is_complex() else values


def warps_for(shape: tuple[int, ...]) -> int:
    return max(
        1, min(32, math.prod(shape) // (32 * int(os.environ.get("POINTS", 32 if math.prod(shape) > 4096 else 16))))
    )


@triton.constexpr_function
def _cosine(turns):
    return math.cos(math.tau * turns)


@triton.constexpr_function
def _first_radix(size):
    return 1 << (size.bit_length() // 2)


@triton.jit
def read(floats, inside=None):
    """The complex tile at the pointers (row, 2 x column). It is zero where not `inside`."""
    values = tl.load(floats) if inside is None else tl.load(floats, inside, 0.0)
    return tl.split(tl.reshape(values, [floats.shape[0], floats.shape[1] // 2, 2]))


@triton.jit
def window(matrix, stride, top, left, rows, columns, HEIGHT: tl.constexpr, WIDTH: tl.constexpr):
    """Pointers (HEIGHT, 2 WIDTH) to the floats of a complex matrix, and which of them lie in the `rows` x `columns`
    from (top, left). The others repeat the last row and column, so that loads need no mask."""
    part = tl.arange(0, 2 * WIDTH)[None, :]
    row, column = tl.arange(0, HEIGHT)[:, None], part // 2
    in_row = matrix + (2 * (left + tl.minimum(column, columns - 1)) + part % 2)
    return in_row + tl.minimum(top + row, top + rows - 1) * (2 * stride), (row < rows) & (column < columns)


@triton.jit
def whole(matrix, HEIGHT: tl.constexpr, WIDTH: tl.constexpr):
    """Pointers to all of a complex matrix, dealt to the threads as those of a `window` are."""
    return window(matrix, 0, 0, 0, 1, WIDTH, 1, WIDTH)[0] + tl.arange(0, HEIGHT)[:, None] * (2 * WIDTH)


@triton.jit
def times(left, right):
    return left[0] * right[0] - left[1] * right[1], left[0] * right[1] + left[1] * right[0]


@triton.jit
def _butterflies(real, imag, SIGN: tl.constexpr):
    """The DFT along the last axis of (lane, N), as a tuple of N complex vectors. The recursion unrolls."""
    HALF: tl.constexpr = real.shape[1] // 2
    if HALF == 1:
        real, imag = tl.split(real), tl.split(imag)
        return (real[0] + real[1], imag[0] + imag[1]), (real[0] - real[1], imag[0] - imag[1])
    else:
        even_real, odd_real = tl.split(tl.reshape(real, [real.shape[0], HALF, 2]))
        even_imag, odd_imag = tl.split(tl.reshape(imag, [real.shape[0], HALF, 2]))
        even, odd = _butterflies(even_real, even_imag, SIGN), _butterflies(odd_real, odd_imag, SIGN)
        low, high = (), ()
        for k in tl.static_range(HALF):
            if k == 0:
                turned = odd[k]
            elif 2 * k == HALF:
                turned = odd[k][1] * -SIGN, odd[k][0] * SIGN
            else:
                turned = times(odd[k], (_cosine(k / HALF / 2), _cosine(SIGN * k / HALF / 2 - 0.25)))
            low += ((even[k][0] + turned[0], even[k][1] + turned[1]),)
            high += ((even[k][0] - turned[0], even[k][1] - turned[1]),)
        return low + high


@triton.jit
def _stack(points, PART: tl.constexpr, FIRST: tl.constexpr, STEP: tl.constexpr):
    """One part of `points[FIRST::STEP]`, as (lane, point)."""
    if len(points) == 2 * STEP:
        return tl.join(points[FIRST][PART], points[FIRST + STEP][PART])
    else:
        pairs = tl.join(_stack(points, PART, FIRST, 2 * STEP), _stack(points, PART, FIRST + STEP, 2 * STEP))
        return tl.reshape(pairs, [pairs.shape[0], 2 * pairs.shape[1]])


@triton.jit
def by_columns(tile, roots):
    """The same tile, with each column in one thread's registers.

    Triton takes layouts only from loads and stores. Choosing between the tile and a loaded row, by a condition that
    folds away later, moves the tile once. Left alone, it is shuffled among the threads at every butterfly.
    """
    columns = tl.arange(0, tile[0].shape[1])[None, :]
    never = columns < 0
    row = tl.load(roots + 2 * columns, never, volatile=True)
    return tl.where(never, row, tile[0]), tl.where(never, row, tile[1])


@triton.jit
def _down_columns(tile, roots, SIGN: tl.constexpr):
    """The DFT along the first axis. A long one is two short ones with twiddles between."""
    SIZE: tl.constexpr = tile[0].shape[0]
    LANES: tl.constexpr = tile[0].shape[1]
    if SIZE <= _LARGEST_RADIX:
        real, imag = by_columns(tile, roots)
        points = _butterflies(tl.trans(real), tl.trans(imag), SIGN)
        return tl.trans(_stack(points, 0, 0, 1)), tl.trans(_stack(points, 1, 0, 1))
    else:
        FIRST: tl.constexpr = _first_radix(SIZE)
        SECOND: tl.constexpr = SIZE // FIRST
        tile = tl.reshape(tile[0], [FIRST, SECOND * LANES]), tl.reshape(tile[1], [FIRST, SECOND * LANES])
        real, imag = _down_columns(tile, roots, SIGN)
        tile = tl.reshape(real, [FIRST, SECOND, LANES]), tl.reshape(imag, [FIRST, SECOND, LANES])
        root = roots + tl.arange(0, SECOND)[None, :, None] * (_ROOTS // SIZE)
        root += tl.arange(0, FIRST)[:, None, None] * (2 * _ROOTS)
        real, imag = times(tile, (tl.load(root), tl.load(root + _ROOTS) * SIGN))
        real = tl.reshape(tl.permute(real, [1, 0, 2]), [SECOND, FIRST * LANES])
        imag = tl.reshape(tl.permute(imag, [1, 0, 2]), [SECOND, FIRST * LANES])
        real, imag = _down_columns((real, imag), roots, SIGN)
        return tl.reshape(real, [SIZE, LANES]), tl.reshape(imag, [SIZE, LANES])


@triton.jit
def transposed_fft2(tile, roots, SIGN: tl.constexpr):
    """X[l, k] = sum x[r, c] exp(SIGN 2 pi i (r k / rows + c l / columns)). A second call transposes it back."""
    real, imag = _down_columns(tile, roots, SIGN)
    return _down_columns((tl.trans(real), tl.trans(imag)), roots, SIGN)


@triton.jit
def like_transform(values, roots):
    """Real values, moved to the threads that hold the same places of a transform's result."""
    SIZE: tl.constexpr = values.shape[0]
    LAST: tl.constexpr = SIZE if SIZE <= _LARGEST_RADIX else SIZE // _first_radix(SIZE)
    lines = tl.reshape(values, [LAST, values.numel // LAST])
    return tl.reshape(by_columns((lines, lines), roots)[0], values.shape)
