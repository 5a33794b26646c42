"""FFTs of a tile that one Triton program holds in registers. Sides are powers of two.

Each thread runs whole butterflies, of up to RADIX points, on values of its own, so the threads meet only between
stages. Neither direction is scaled.
"""

# Triton compiles what follows a `return` too, unless it is under `else`.
# ruff: noqa: RET505

import math
from functools import cache
from typing import Any, TypeAlias

import torch
import triton
import triton.language as tl

from taskscope.kernels.fft import LARGEST_GPU_SIDE

Complex: TypeAlias = tl.tuple
"""A (real, imaginary) pair of tensors."""

LARGEST_TILE = 4096
"""More points would spill out of the registers."""

_ROOTS = tl.constexpr(LARGEST_GPU_SIDE)


@cache
def roots_of_unity(device: torch.device) -> torch.Tensor:
    """exp(2 pi i j k / largest side) as (j, cosine or sine, k), so that a thread's twiddles lie at fixed steps."""
    steps = torch.arange(_ROOTS.value, dtype=torch.float64)
    angles = torch.outer(steps, steps) * (math.tau / _ROOTS.value)
    return torch.stack([angles.cos(), angles.sin()], 1).to(device, torch.float32)


def launch_options(height: int, width: int) -> dict[str, Any]:
    """For tiles of up to `height` x `width`, with 16 points in a thread."""
    warps = max(1, min(height * width, LARGEST_TILE) // 512)
    return {"HEIGHT": height, "WIDTH": width, "RADIX": 16, "num_warps": warps, "num_stages": 1, "maxnreg": 128}


@triton.constexpr_function  # type: ignore[untyped-decorator]
def _cosine(turns: float) -> float:
    return math.cos(math.tau * turns)


@triton.constexpr_function  # type: ignore[untyped-decorator]
def _first_radix(size: int) -> int:
    return 1 << (size.bit_length() // 2)


@triton.jit  # type: ignore[untyped-decorator]
def times(left: Complex, right: Complex) -> Complex:
    return left[0] * right[0] - left[1] * right[1], left[0] * right[1] + left[1] * right[0]


@triton.jit  # type: ignore[untyped-decorator]
def _butterflies(real: tl.tensor, imag: tl.tensor, SIGN: tl.constexpr) -> tl.tuple:
    """The DFT along the last axis of (lane, N), as a tuple of N complex vectors. The recursion unrolls."""
    HALF: tl.constexpr = real.shape[1] // 2
    if HALF == 1:
        real, imag = tl.split(real), tl.split(imag)
        return (real[0] + real[1], imag[0] + imag[1]), (real[0] - real[1], imag[0] - imag[1])
    else:
        even_real, odd_real = tl.split(tl.reshape(real, [real.shape[0], HALF, 2]))
        even_imag, odd_imag = tl.split(tl.reshape(imag, [real.shape[0], HALF, 2]))
        even, odd = _butterflies(even_real, even_imag, SIGN), _butterflies(odd_real, odd_imag, SIGN)
        low: tl.tuple = ()
        high: tl.tuple = ()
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


@triton.jit  # type: ignore[untyped-decorator]
def _stack(points: tl.tuple, PART: tl.constexpr, FIRST: tl.constexpr, STEP: tl.constexpr) -> tl.tensor:
    """One part of `points[FIRST::STEP]`, as (lane, point)."""
    if len(points) == 2 * STEP:
        return tl.join(points[FIRST][PART], points[FIRST + STEP][PART])
    else:
        pairs = tl.join(_stack(points, PART, FIRST, 2 * STEP), _stack(points, PART, FIRST + STEP, 2 * STEP))
        return tl.reshape(pairs, [pairs.shape[0], 2 * pairs.shape[1]])


@triton.jit  # type: ignore[untyped-decorator]
def _by_columns(tile: Complex, roots: tl.tensor) -> Complex:
    """The same tile, with each column in one thread's registers.

    Triton takes layouts only from loads and stores. Choosing between the tile and a loaded row, by a condition that
    folds away later, moves the tile once. Left alone, it is shuffled among the threads at every butterfly.
    """
    columns = tl.arange(0, tile[0].shape[1])[None, :]
    never = columns < 0
    row = tl.load(roots + 2 * columns, never, volatile=True)
    return tl.where(never, row, tile[0]), tl.where(never, row, tile[1])


@triton.jit  # type: ignore[untyped-decorator]
def down_columns(tile: Complex, roots: tl.tensor, SIGN: tl.constexpr, RADIX: tl.constexpr) -> Complex:
    """The DFT along the first axis. A long one is two short ones with twiddles between."""
    SIZE: tl.constexpr = tile[0].shape[0]
    LANES: tl.constexpr = tile[0].shape[1]
    if SIZE <= RADIX:
        real, imag = _by_columns(tile, roots)
        points = _butterflies(tl.trans(real), tl.trans(imag), SIGN)
        return tl.trans(_stack(points, 0, 0, 1)), tl.trans(_stack(points, 1, 0, 1))
    else:
        FIRST: tl.constexpr = _first_radix(SIZE)
        SECOND: tl.constexpr = SIZE // FIRST
        tile = tl.reshape(tile[0], [FIRST, SECOND * LANES]), tl.reshape(tile[1], [FIRST, SECOND * LANES])
        real, imag = down_columns(tile, roots, SIGN, RADIX)
        tile = tl.reshape(real, [FIRST, SECOND, LANES]), tl.reshape(imag, [FIRST, SECOND, LANES])
        root = roots + tl.arange(0, SECOND)[None, :, None] * (_ROOTS // SIZE)
        root += tl.arange(0, FIRST)[:, None, None] * (2 * _ROOTS)
        real, imag = times(tile, (tl.load(root), tl.load(root + _ROOTS) * SIGN))
        real = tl.reshape(tl.permute(real, [1, 0, 2]), [SECOND, FIRST * LANES])
        imag = tl.reshape(tl.permute(imag, [1, 0, 2]), [SECOND, FIRST * LANES])
        real, imag = down_columns((real, imag), roots, SIGN, RADIX)
        return tl.reshape(real, [SIZE, LANES]), tl.reshape(imag, [SIZE, LANES])


@triton.jit  # type: ignore[untyped-decorator]
def transposed_fft2(tile: Complex, roots: tl.tensor, SIGN: tl.constexpr, RADIX: tl.constexpr) -> Complex:
    """X[l, k] = sum x[r, c] exp(SIGN 2 pi i (r k / rows + c l / columns)). A second call transposes it back."""
    real, imag = down_columns(tile, roots, SIGN, RADIX)
    return down_columns((tl.trans(real), tl.trans(imag)), roots, SIGN, RADIX)


@triton.jit  # type: ignore[untyped-decorator]
def like_transform(values: tl.tensor, roots: tl.tensor, RADIX: tl.constexpr) -> tl.tensor:
    """Real values, moved to the threads that hold the same places of a transform's result."""
    SIZE: tl.constexpr = values.shape[0]
    LAST: tl.constexpr = SIZE if SIZE <= RADIX else SIZE // _first_radix(SIZE)
    lines = tl.reshape(values, [LAST, values.numel // LAST])
    return tl.reshape(_by_columns((lines, lines), roots)[0], values.shape)
