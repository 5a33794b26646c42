"""Chambolle-Pock steps on the GPU. The duals and the image take a launch each, as each reads the other's neighbours."""

import math
from typing import TYPE_CHECKING

import torch
import triton
import triton.language as tl

from taskscope.singlepixel.hadamard import TRITON_MIN_PIXELS
from taskscope.singlepixel.hadamard_triton import fit_data
from taskscope.singlepixel.instrument import Patterns

if TYPE_CHECKING:
    from taskscope.singlepixel.tv import Problem, State

_BLOCK = 1024


def covers(patterns: Patterns) -> bool:
    return patterns.scramble is None and math.prod(patterns.grid) >= TRITON_MIN_PIXELS


def advance(state: "State", problem: "Problem", active: torch.Tensor, steps: int) -> None:
    patterns, target = problem.patterns, problem.target
    block = min(_BLOCK, target.shape[1])
    blocks, images = (target.numel() // block,), (state.estimate, state.relaxed)
    geometry = active, *patterns.shape, *patterns.grid, block
    outside = state.outside if patterns.padded else None
    squares = target.new_empty(len(target), target.shape[1] // block)
    with torch.cuda.device_of(target):
        for _ in range(steps):
            _move_duals[blocks](*images, state.down, state.right, problem.radius, problem.relaxation, *geometry)
            _move_image[blocks](*images, state.down, state.right, outside, problem.relaxation, *geometry)
            fit_data(state.estimate, target, problem.trust, active)
        _squared_change[blocks](*images, squares, *geometry)
    state.change = torch.where(active, (squares.sum(1) / patterns.pixels).sqrt(), state.change)


@triton.jit  # type: ignore[untyped-decorator]
def _locate(active: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr, BLOCK: tl.constexpr) -> tl.tuple:
    """Whether this block's image has finished, and its pixels' offsets, rows and columns."""
    block = tl.program_id(0)
    pixel = block % (ROWS * COLUMNS // BLOCK) * BLOCK + tl.arange(0, BLOCK)
    finished = tl.load(active + block // (ROWS * COLUMNS // BLOCK)) == 0
    return finished, block.to(tl.int64) * BLOCK + tl.arange(0, BLOCK), pixel // COLUMNS, pixel % COLUMNS


@triton.jit  # type: ignore[untyped-decorator]
def _step_to(estimate: tl.tensor, relaxed: tl.tensor, at: tl.tensor, exists: tl.tensor, ahead: tl.tensor) -> tl.tensor:
    return tl.where(exists, 2 * tl.load(estimate + at, exists) - tl.load(relaxed + at, exists) - ahead, 0.0)


@triton.jit  # type: ignore[untyped-decorator]
def _move_duals(
    estimate: tl.tensor,
    relaxed: tl.tensor,
    down: tl.tensor,
    right: tl.tensor,
    radius: tl.float32,
    relaxation: tl.float32,
    active: tl.tensor,
    height: tl.int32,
    width: tl.int32,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    finished, at, row, column = _locate(active, ROWS, COLUMNS, BLOCK)
    if finished:
        return
    ahead = 2 * tl.load(estimate + at) - tl.load(relaxed + at)
    old_down, old_right = tl.load(down + at), tl.load(right + at)
    to_down = old_down + 0.125 * _step_to(estimate, relaxed, at + COLUMNS, (row < height - 1) & (column < width), ahead)
    to_right = old_right + 0.125 * _step_to(estimate, relaxed, at + 1, (row < height) & (column < width - 1), ahead)
    shrink = radius * tl.rsqrt(tl.maximum(to_down * to_down + to_right * to_right, radius * radius))
    tl.store(down + at, old_down + relaxation * (shrink * to_down - old_down))
    tl.store(right + at, old_right + relaxation * (shrink * to_right - old_right))


@triton.jit  # type: ignore[untyped-decorator]
def _move_image(
    estimate: tl.tensor,
    relaxed: tl.tensor,
    down: tl.tensor,
    right: tl.tensor,
    outside: tl.tensor,
    relaxation: tl.float32,
    active: tl.tensor,
    height: tl.int32,
    width: tl.int32,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Update the relaxed image, and leave the data step's input in `estimate`."""
    finished, at, row, column = _locate(active, ROWS, COLUMNS, BLOCK)
    if finished:
        return
    new, old = tl.load(estimate + at), tl.load(relaxed + at)
    moved = old + relaxation * (new - old)
    result = moved + tl.load(down + at) - tl.load(down + at - COLUMNS, row > 0, 0.0)
    result += tl.load(right + at) - tl.load(right + at - 1, column > 0, 0.0)
    if outside is not None:
        held = tl.load(outside + at) + tl.where((row < height) & (column < width), 0.0, relaxation * (2 * new - old))
        tl.store(outside + at, held)
        result -= held
    tl.store(relaxed + at, moved)
    tl.store(estimate + at, result)


@triton.jit  # type: ignore[untyped-decorator]
def _squared_change(
    estimate: tl.tensor,
    relaxed: tl.tensor,
    squares: tl.tensor,
    active: tl.tensor,
    height: tl.int32,
    width: tl.int32,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    finished, at, row, column = _locate(active, ROWS, COLUMNS, BLOCK)
    if finished:
        return
    new = tl.load(estimate + at)
    step, stray = new - tl.load(relaxed + at), tl.where((row < height) & (column < width), 0.0, new)
    tl.store(squares + tl.program_id(0), tl.sum(step * step + stray * stray))
