"""Batched matrix products on the GPU's matrix units, at nearly the accuracy of float32 and several times its speed.

Operands are *split*: a first axis of two holds each value's nearest bfloat16, and what is left over. Three products of
those parts err by a few parts in a million.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
import triton
import triton.language as tl

_Function = TypeVar("_Function", bound=Callable[..., Any])

# Three stages of these tiles fit the 99 kB of shared memory that smaller cards have.
_TILE = {"ROWS": 128, "COLUMNS": 128, "DEPTH": 64, "num_warps": 8, "num_stages": 3}
_SMALL_TILE = {"ROWS": 64, "COLUMNS": 64, "DEPTH": 64, "num_warps": 4, "num_stages": 3}


def routine(function: _Function) -> _Function:
    """Compile a function that only kernels call."""
    return cast("_Function", triton.jit(function))


def split(matrices: torch.Tensor) -> torch.Tensor:
    # Triton's interpreter, which runs the kernels on a CPU, can't multiply bfloat16.
    dtype = torch.bfloat16 if matrices.is_cuda else torch.float32
    leading = matrices.bfloat16().to(dtype)
    return torch.stack([leading, (matrices - leading).to(dtype)]).contiguous()


def multiply(left: torch.Tensor, right: torch.Tensor, result: torch.Tensor) -> None:
    """result = left @ right, for batches of split matrices. `result` is contiguous, and split or in one part."""
    parts, batches, rows, columns = result.shape
    tile = _TILE if min(rows, columns) > _SMALL_TILE["ROWS"] else _SMALL_TILE
    launch = triton.cdiv(rows, tile["ROWS"]) * triton.cdiv(columns, tile["COLUMNS"]), batches
    operands = left, *left.stride(), right, *right.stride(), result[0], result[-1]
    _product[launch](*operands, rows, columns, left.shape[3], parts == 2, **tile)


@triton.jit  # type: ignore[untyped-decorator]
def _product(
    left: tl.tensor,
    left_part: int,
    left_batch: int,
    left_row: int,
    left_step: int,
    right: tl.tensor,
    right_part: int,
    right_batch: int,
    right_step: int,
    right_column: int,
    result: tl.tensor,
    result_rest: tl.tensor,
    rows: int,
    columns: int,
    STEPS: tl.constexpr,
    SPLIT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    down, across, tile, batch = tl.cdiv(rows, ROWS), tl.cdiv(columns, COLUMNS), tl.program_id(0), tl.program_id(1)
    # Neighbouring programs step along the shorter side, so that they share their part of the longer operand in cache.
    row = (tl.where(down < across, tile % down, tile // across) * ROWS + tl.arange(0, ROWS))[:, None]
    column = (tl.where(down < across, tile // down, tile % across) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    # The three products take turns through one `tl.dot`: several in a loop make some Triton releases fault on Hopper.
    for turn in range(3 * ((STEPS + DEPTH - 1) // DEPTH)):
        step = turn // 3 * DEPTH + tl.arange(0, DEPTH)
        first = left + (2 - turn % 3) // 2 * left_part + batch * left_batch + row * left_row + step[None, :] * left_step
        second = right + turn % 3 % 2 * right_part + batch * right_batch + step[:, None] * right_step
        in_left, in_right = (row < rows) & (step[None, :] < STEPS), (step[:, None] < STEPS) & (column < columns)
        total = tl.dot(tl.load(first, in_left, 0.0), tl.load(second + column * right_column, in_right, 0.0), total)
    at, inside = (batch * rows + row) * columns + column, (row < rows) & (column < columns)
    if SPLIT:
        store_split(result + at, result_rest + at, total, inside)
    else:
        tl.store(result + at, total, inside)


@routine
def store_split(leading: tl.tensor, rest: tl.tensor, values: tl.tensor, inside: tl.tensor) -> None:
    rounded = values.to(tl.bfloat16).to(tl.float32)
    tl.store(leading, rounded, inside)
    tl.store(rest, values - rounded, inside)
