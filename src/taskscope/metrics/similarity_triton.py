"""SSIM on the GPU. Each program sums one tile, and reads its overlapping windows through the cache."""

from functools import cache

import torch
import triton
import triton.language as tl

from taskscope.metrics.similarity import MEAN_FLOOR, TAPS, VARIANCE_FLOOR, WINDOW

_TILE_ROWS, _TILE_COLUMNS = 8, 32


def plane_similarity(first: torch.Tensor, second: torch.Tensor, span: float) -> torch.Tensor:
    """The mean SSIM of each of the contiguous float32 (planes, H, W) pairs."""
    planes, height, width = first.shape
    rows, columns = height - WINDOW + 1, width - WINDOW + 1
    down, across = triton.cdiv(rows, _TILE_ROWS), triton.cdiv(columns, _TILE_COLUMNS)
    sums = first.new_empty(planes, down * across)
    floors = MEAN_FLOOR * span**2, VARIANCE_FLOOR * span**2
    with torch.cuda.device(first.get_device()):
        _sum_tiles[(sums.numel(),)](
            first, second, _taps(first.device), sums, height, width, *floors, WINDOW, _TILE_ROWS, _TILE_COLUMNS
        )
    return sums.sum(1) / (rows * columns)


@cache
def _taps(device: torch.device) -> torch.Tensor:
    return torch.tensor(TAPS, dtype=torch.float32, device=device)


@triton.jit(do_not_specialize=["height", "width"])  # type: ignore[untyped-decorator]
def _sum_tiles(
    first: tl.tensor,
    second: tl.tensor,
    taps: tl.tensor,
    sums: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    mean_floor: tl.tensor,
    variance_floor: tl.tensor,
    SIDE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    tile = tl.program_id(0)
    down, across = tl.cdiv(height - SIDE + 1, ROWS), tl.cdiv(width - SIDE + 1, COLUMNS)
    row = tile // across % down * ROWS + tl.arange(0, ROWS)[:, None]
    column = tile % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    # Lanes past the edge repeat the last window, so that no load needs a mask.
    plane = (tile // (down * across)).to(tl.int64)
    corner = (plane * height + tl.minimum(row, height - SIDE)) * width + tl.minimum(column, width - SIDE)
    centre = corner + SIDE // 2 * (width + 1)
    sum_level = tl.load(first + centre) + tl.load(second + centre)
    difference_level = tl.load(first + centre) - tl.load(second + centre)
    sum_mean, difference_mean = tl.zeros_like(sum_level), tl.zeros_like(sum_level)
    sum_square, difference_square = tl.zeros_like(sum_level), tl.zeros_like(sum_level)
    for below in range(SIDE):
        for beside in tl.static_range(SIDE):
            weight = tl.load(taps + below) * tl.load(taps + beside)
            one = tl.load(first + corner + below * width + beside)
            other = tl.load(second + corner + below * width + beside)
            added, difference = one + other - sum_level, one - other - difference_level
            sum_mean += weight * added
            difference_mean += weight * difference
            sum_square += weight * added * added
            difference_square += weight * difference * difference
    sum_variance = sum_square - sum_mean * sum_mean + variance_floor
    difference_variance = difference_square - difference_mean * difference_mean
    sum_mean, difference_mean = sum_mean + sum_level, difference_mean + difference_level
    sum_power, difference_power = sum_mean * sum_mean + mean_floor, difference_mean * difference_mean
    similarity = (sum_power - difference_power) / (sum_power + difference_power)
    similarity *= (sum_variance - difference_variance) / (sum_variance + difference_variance)
    tl.store(sums + tile, tl.sum(tl.where((row <= height - SIDE) & (column <= width - SIDE), similarity, 0.0)))
