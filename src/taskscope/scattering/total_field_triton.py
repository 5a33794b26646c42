"""One BiCGSTAB iteration of the Lippmann-Schwinger equation on the GPU, with the convolution on its matrix units.

G is even in x, so cosines and sines along the rows make it one small Toeplitz matrix down the columns for each
frequency. The convolution is then three real matrix products over the whole batch, and moves a quarter of the bytes
that padded FFTs do. A vector is its real plane followed by its imaginary plane.
"""

from functools import lru_cache
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
import triton
import triton.language as tl
from scipy import fft

from taskscope.core.bicgstab import Vectors
from taskscope.core.devices import batch_size
from taskscope.scattering.green import Grid, kernel_by_offset
from taskscope.scattering.matmul_triton import multiply, routine, split, store_split

Complex: TypeAlias = tuple[tl.tensor, tl.tensor]  # Quoted where used, as Triton would take the name for a function.

_MAPS_PER_SYSTEM = 16
_MAX_BATCH_FLOATS = 1 << 28  # Keeps every offset within 32 bits.
_BLOCK = {"BLOCK": 1024, "num_warps": 8}


class _Matrices(NamedTuple):
    """Split, as (2, batch, row, column)."""

    waves: torch.Tensor
    down_columns: torch.Tensor


class TritonEquation:
    """`total_field.Equation` for complex64 on the GPU."""

    def __init__(self, grid: Grid, contrast: torch.Tensor) -> None:
        self._shape, self._pixels = grid.shape, contrast[0].numel()
        self._matrices = _matrices(grid, contrast.device)
        self._contrast = _floats(self.pack(contrast))
        fitting = batch_size(_MAPS_PER_SYSTEM * contrast[0].nbytes, contrast.device)
        self.batch_size = min(fitting, _MAX_BATCH_FLOATS // (4 * self._pixels))

    def pack(self, maps: torch.Tensor) -> torch.Tensor:
        return torch.view_as_complex(torch.stack([maps.real, maps.imag], 1).view(len(maps), -1, 2))

    def unpack(self, vectors: torch.Tensor, maps: torch.Tensor) -> None:
        torch.complex(*_floats(vectors).view(-1, 2, *self._shape).unbind(1), out=maps)

    def subtract(self, residual: torch.Tensor, guess: torch.Tensor, owners: torch.Tensor) -> None:
        with torch.cuda.device_of(guess):
            scattered = self._convolve(self._currents(guess, torch.arange(len(guess), device=guess.device), owners))
        _floats(residual).add_(scattered.sub_(_floats(guess)))

    def iterate(self, vectors: Vectors, active: torch.Tensor, owners: torch.Tensor) -> torch.Tensor:
        solution, residual, direction, shadow = map(_floats, vectors)
        active, launch = active.contiguous(), (len(active),)
        scalars, norms = solution.new_empty(len(active), 4), solution.new_empty(len(active))
        with torch.cuda.device_of(solution):
            currents = self._currents(vectors.direction, active, owners)
            shared = residual, direction, shadow, active, self._convolve(currents), scalars
            _first_half[launch](*shared, *currents, self._contrast, owners, self._pixels, **_BLOCK)
            _second_half[launch](*shared, self._convolve(currents), solution, norms, self._pixels, **_BLOCK)
        return norms

    def _currents(self, fields: torch.Tensor, active: torch.Tensor, owners: torch.Tensor) -> torch.Tensor:
        """The contrast times the active fields, split."""
        currents = self._matrices.waves.new_empty(2, len(active), 2 * self._pixels)
        _weigh[(len(active),)](_floats(fields), active, *currents, self._contrast, owners, self._pixels, **_BLOCK)
        return currents

    def _convolve(self, currents: torch.Tensor) -> torch.Tensor:
        """k^2 G times split currents, in float32."""
        (height, width), (waves, down_columns) = self._shape, self._matrices
        lines, by_frequency = currents.view(2, 1, -1, width), (2, width, -1, 2 * height)
        spectra, filtered = currents.new_empty(2, 2, 1, 2 * width, lines.shape[2])
        scattered = self._contrast.new_empty(currents.shape[1:])
        multiply(waves, lines.mT, spectra)
        multiply(spectra.view(by_frequency), down_columns.mT, filtered.view(by_frequency))
        multiply(filtered.mT, waves, scattered.view(1, 1, -1, width))
        return scattered


def _floats(vectors: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(vectors).flatten(1)


@lru_cache(maxsize=24)
def _matrices(grid: Grid, device: torch.device) -> _Matrices:
    height, width = grid.shape
    # Over a period of 2 (width - 1), the frequencies but the first and the last each stand for a pair.
    angles = np.outer(range(width), range(width)) * np.pi / (width - 1)
    waves = np.stack([np.cos(angles), np.sin(angles)], 1).reshape(1, 2 * width, width)
    spectrum = fft.dct(kernel_by_offset(grid), type=1).T / (width - 1)
    spectrum[[0, -1]] /= 2
    offsets = torch.arange(height, device=device)
    toeplitz = torch.from_numpy(spectrum).to(device, torch.complex64)[:, (offsets - offsets[:, None]).abs()]
    real, imaginary = toeplitz.real, toeplitz.imag
    blocks = torch.cat([torch.cat([real, -imaginary], 2), torch.cat([imaginary, real], 2)], 1)
    return _Matrices(split(torch.from_numpy(waves).to(device, torch.float32)), split(blocks))


@routine
def _put_split(
    leading: tl.tensor, rest: tl.tensor, system: tl.tensor, pixel: tl.tensor, value: "Complex", PIXELS: tl.constexpr
) -> None:
    at = system * 2 * PIXELS + pixel
    store_split(leading + at, rest + at, value[0], pixel < PIXELS)
    store_split(leading + at + PIXELS, rest + at + PIXELS, value[1], pixel < PIXELS)


@routine
def _get(vectors: tl.tensor, system: tl.tensor, pixel: tl.tensor, PIXELS: tl.constexpr) -> "Complex":
    at = vectors + system * 2 * PIXELS + pixel
    return tl.load(at, pixel < PIXELS, 0.0), tl.load(at + PIXELS, pixel < PIXELS, 0.0)


@routine
def _put(vectors: tl.tensor, system: tl.tensor, pixel: tl.tensor, value: "Complex", PIXELS: tl.constexpr) -> None:
    at = vectors + system * 2 * PIXELS + pixel
    tl.store(at, value[0], pixel < PIXELS)
    tl.store(at + PIXELS, value[1], pixel < PIXELS)


@routine
def _times(left: "Complex", right: "Complex") -> "Complex":
    return left[0] * right[0] - left[1] * right[1], left[0] * right[1] + left[1] * right[0]


@routine
def _plus(left: "Complex", right: "Complex") -> "Complex":
    return left[0] + right[0], left[1] + right[1]


@routine
def _minus(left: "Complex", right: "Complex") -> "Complex":
    return left[0] - right[0], left[1] - right[1]


@routine
def _add_dot(total: "Complex", left: "Complex", right: "Complex") -> "Complex":
    return _plus(total, _times((left[0], -left[1]), right))


@routine
def _sum(value: "Complex") -> "Complex":
    return tl.sum(value[0]), tl.sum(value[1])


@routine
def _ratio(numerator: "Complex", denominator: "Complex") -> "Complex":
    """Scaled first, so that the square can't overflow."""
    size = tl.abs(denominator[0]) + tl.abs(denominator[1])
    scale = 1 / tl.where(size == 0, 1.0, size)
    real, imaginary = denominator[0] * scale, denominator[1] * scale
    factor = scale / tl.where(size == 0, 1.0, real * real + imaginary * imaginary)
    return _times(numerator, (real * factor, -imaginary * factor))


@triton.jit  # type: ignore[untyped-decorator]
def _weigh(
    fields: tl.tensor,
    active: tl.tensor,
    currents: tl.tensor,
    currents_rest: tl.tensor,
    contrasts: tl.tensor,
    owners: tl.tensor,
    PIXELS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0)
    system = tl.load(active + index)
    owner = tl.load(owners + system)
    for start in range(0, PIXELS, BLOCK):
        pixel = start + tl.arange(0, BLOCK)
        current = _times(_get(fields, system, pixel, PIXELS), _get(contrasts, owner, pixel, PIXELS))
        _put_split(currents, currents_rest, index, pixel, current, PIXELS)


@triton.jit  # type: ignore[untyped-decorator]
def _first_half(
    residuals: tl.tensor,
    directions: tl.tensor,
    shadows: tl.tensor,
    active: tl.tensor,
    scattered: tl.tensor,
    scalars: tl.tensor,
    currents: tl.tensor,
    currents_rest: tl.tensor,
    contrasts: tl.tensor,
    owners: tl.tensor,
    PIXELS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`core.bicgstab.iterate` between its two products. `scattered` is the convolution of the direction."""
    index, zeros = tl.program_id(0), tl.zeros((BLOCK,), tl.float32)
    system = tl.load(active + index)
    owner = tl.load(owners + system)
    overlaps, slopes = (zeros, zeros), (zeros, zeros)
    for start in range(0, PIXELS, BLOCK):
        pixel = start + tl.arange(0, BLOCK)
        shadow = _get(shadows, system, pixel, PIXELS)
        turned = _minus(_get(directions, system, pixel, PIXELS), _get(scattered, index, pixel, PIXELS))
        overlaps = _add_dot(overlaps, shadow, _get(residuals, system, pixel, PIXELS))
        slopes = _add_dot(slopes, shadow, turned)
    overlap = _sum(overlaps)
    step = _ratio(overlap, _sum(slopes))
    for start in range(0, PIXELS, BLOCK):
        pixel = start + tl.arange(0, BLOCK)
        turned = _minus(_get(directions, system, pixel, PIXELS), _get(scattered, index, pixel, PIXELS))
        residual = _minus(_get(residuals, system, pixel, PIXELS), _times(step, turned))
        _put(residuals, system, pixel, residual, PIXELS)
        _put_split(
            currents, currents_rest, index, pixel, _times(residual, _get(contrasts, owner, pixel, PIXELS)), PIXELS
        )
    _put(scalars, 2 * index, index * 0, overlap, 1)
    _put(scalars, 2 * index + 1, index * 0, step, 1)


@triton.jit  # type: ignore[untyped-decorator]
def _second_half(
    residuals: tl.tensor,
    directions: tl.tensor,
    shadows: tl.tensor,
    active: tl.tensor,
    scattered: tl.tensor,
    scalars: tl.tensor,
    rescattered: tl.tensor,
    solutions: tl.tensor,
    norms: tl.tensor,
    PIXELS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The rest of the iteration. `rescattered` is the convolution of the residual."""
    index, zeros = tl.program_id(0), tl.zeros((BLOCK,), tl.float32)
    system = tl.load(active + index)
    overlap, step = _get(scalars, 2 * index, index * 0, 1), _get(scalars, 2 * index + 1, index * 0, 1)
    alignments, lengths, before, slopes = (zeros, zeros), (zeros, zeros), (zeros, zeros), (zeros, zeros)
    for start in range(0, PIXELS, BLOCK):
        pixel = start + tl.arange(0, BLOCK)
        residual, shadow = _get(residuals, system, pixel, PIXELS), _get(shadows, system, pixel, PIXELS)
        turned = _minus(residual, _get(rescattered, index, pixel, PIXELS))
        alignments, lengths = _add_dot(alignments, turned, residual), _add_dot(lengths, turned, turned)
        before, slopes = _add_dot(before, shadow, residual), _add_dot(slopes, shadow, turned)
    smoothing = _ratio(_sum(alignments), _sum(lengths))
    new_overlap = _minus(_sum(before), _times(smoothing, _sum(slopes)))
    momentum = _times(_ratio(new_overlap, overlap), _ratio(step, smoothing))
    squares = zeros
    for start in range(0, PIXELS, BLOCK):
        pixel = start + tl.arange(0, BLOCK)
        residual, direction = _get(residuals, system, pixel, PIXELS), _get(directions, system, pixel, PIXELS)
        change = _plus(_times(step, direction), _times(smoothing, residual))
        _put(solutions, system, pixel, _plus(_get(solutions, system, pixel, PIXELS), change), PIXELS)
        residual = _minus(residual, _times(smoothing, _minus(residual, _get(rescattered, index, pixel, PIXELS))))
        direction = _minus(direction, _times(smoothing, _minus(direction, _get(scattered, index, pixel, PIXELS))))
        _put(residuals, system, pixel, residual, PIXELS)
        _put(directions, system, pixel, _plus(residual, _times(momentum, direction)), PIXELS)
        squares += residual[0] * residual[0] + residual[1] * residual[1]
    tl.store(norms + index, tl.sqrt(tl.sum(squares)))
