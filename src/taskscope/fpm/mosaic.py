"""Blend tiles into one field, with their phases matched.

The frames say little about the slowest changes of phase, so every tile has a constant and a tilt of its own, and all
share some tilt and curvature that the illumination left in them. The object cancels where two tiles overlap, and
these terms are fitted to what remains there. The same fit evens out the tiles' brightness.
"""

from itertools import product
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import sparse
from scipy.sparse.linalg import spsolve

from taskscope.fpm.layout import Axis

_OWN_TERMS, _SHARED_TERMS = 3, 4
# How firmly a tile's constant and tilts, and the shared terms, are held at zero, next to a typical overlap's weight.
_OWN_RIDGE, _SHARED_RIDGE = (0.01, 0.02, 0.02), 1e-5


class Mosaic:
    """Add the tiles row by row."""

    def __init__(self, rows: Axis, columns: Axis, upsample: int, device: torch.device) -> None:
        self.axes, self.upsample, self._side = (rows, columns), upsample, rows.side
        self._starts = rows.starts, columns.starts
        self._weights = rows.weights(upsample).to(device), columns.weights(upsample).to(device)
        self._field = torch.zeros(rows.size * upsample, columns.size * upsample, dtype=torch.complex64, device=device)
        # Blended apart: wherever two tiles differ in phase, their complex sum would show a dark seam.
        self._amplitude = torch.zeros_like(self._field, dtype=torch.float32)
        self._coarse: list[NDArray[Any]] = []
        self._turns: list[float] = []

    def add(self, tile: torch.Tensor) -> None:
        """Add the next tile's field, turned to the phase of those already there."""
        row, column = divmod(len(self._turns), len(self._starts[1]))
        (rows, tile_rows, row_weights), (columns, tile_columns, column_weights) = (
            self._span(0, row),
            self._span(1, column),
        )
        weighted = tile[tile_rows, tile_columns] * (row_weights[:, None] * column_weights)
        turn = float((self._field[rows, columns] * weighted.conj()).sum().angle())
        self._field[rows, columns].add_(weighted, alpha=np.exp(1j * turn))
        self._amplitude[rows, columns] += _magnitude(weighted)
        coarse = tile.view(self._side, self.upsample, self._side, self.upsample).sum(1).sum(2)
        self._coarse.append(coarse.numpy(force=True) * np.complex64(np.exp(1j * turn)))
        self._turns.append(turn)

    def finish(self, scale: float) -> torch.Tensor:
        """The field times `scale`, with its mean at phase zero."""
        row_terms, coefficients, column_terms = self._correction()
        for first in range(0, len(self._field), 256):
            rows = slice(first, first + 256)
            field, (growth, phase) = self._field[rows], row_terms[rows] @ coefficients @ column_terms.T
            ratio = growth.exp() * self._amplitude[rows] / _magnitude(field).clamp(min=1e-12)
            field *= torch.complex(ratio * phase.cos(), ratio * phase.sin())
        return self._field.mul_(scale * torch.exp(-1j * self._field.sum().angle()))

    def _span(self, axis: int, index: int) -> tuple[slice, slice, torch.Tensor]:
        """Along one axis: a tile's place in the field, the part of it that lies there, and its weights."""
        start = self._starts[axis][index] * self.upsample
        inside = slice(max(start, 0), min(start + self._side * self.upsample, self._field.shape[axis]))
        return inside, slice(inside.start - start, inside.stop - start), self._weights[axis][index, inside]

    def _correction(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The fitted terms, blended as the tiles were: A B C^T is the log amplitude and the phase to add."""
        counts = len(self._starts[0]), len(self._starts[1])
        solution = self._fit_terms()
        own, shared = solution[:-_SHARED_TERMS].reshape(*counts, _OWN_TERMS), solution[-_SHARED_TERMS:]
        # By power of the row and of the column coordinate.
        table = np.zeros((3, counts[0], 3, counts[1]), complex)
        table[0, :, 0], table[1, :, 0], table[0, :, 1] = own[..., 0], own[..., 1] + shared[0], own[..., 2] + shared[1]
        table[2, :, 0], table[0, :, 2] = shared[2:]
        terms = []
        for starts, weights in zip(self._starts, self._weights, strict=True):
            pixels = torch.arange(weights.shape[1], device=weights.device) / self.upsample
            along = (pixels - weights.new_tensor(starts)[:, None]) / self._side - 0.5
            terms.append(torch.cat([weights * along**power for power in range(3)]).T)
        parts = np.stack([table.real, table.imag]).reshape(2, 3 * counts[0], -1)
        return terms[0], terms[0].new_tensor(parts), terms[1]

    def _fit_terms(self) -> NDArray[Any]:
        """Each tile's own terms in turn, and then the shared ones, of the complex logarithm of its correction."""
        rows, columns = len(self._starts[0]), len(self._starts[1])
        count = rows * columns * _OWN_TERMS + _SHARED_TERMS
        pairs = [
            self._overlap((row, column), (row + down, column + right))
            for row, column, (down, right) in product(range(rows), range(columns), [(0, 1), (1, 0)])
            if row + down < rows and column + right < columns
        ]
        if not pairs:
            return np.zeros(count)
        unknowns, grams, targets = map(np.array, zip(*pairs, strict=True))
        places = np.broadcast_arrays(unknowns[:, :, None], unknowns[:, None, :])
        normal = sparse.csc_array((grams.ravel(), (places[0].ravel(), places[1].ravel())), (count, count))
        ridge = np.append(np.tile(_OWN_RIDGE, rows * columns), [_SHARED_RIDGE] * _SHARED_TERMS)
        ridge *= grams[:, 0, 0].mean() + 1e-30
        # A constant is held at undoing the tile's turn: as solved, each has a mean phase near zero.
        turns = np.reshape(self._turns, (rows, columns))
        turns[:, 0] = np.unwrap(turns[:, 0])
        target = np.zeros(count, complex)
        target[:-_SHARED_TERMS:_OWN_TERMS] = -1j * np.unwrap(turns, axis=1).ravel()
        target *= ridge
        np.add.at(target, unknowns, targets)
        return np.asarray(spsolve(normal + sparse.diags_array(ridge), target))

    def _overlap(self, *tiles: tuple[int, int]) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
        """The unknowns that two neighbours involve, and their normal equations for making the two agree."""
        shares = [
            (weights[a] * weights[b])[:: self.upsample].numpy(force=True)
            for weights, a, b in zip(self._weights, *tiles, strict=True)
        ]
        pixels = [np.flatnonzero(share)[::2] for share in shares]
        numbers = [row * len(self._starts[1]) + column for row, column in tiles]
        values, terms = [], []
        for number, tile in zip(numbers, tiles, strict=True):
            inside = np.ix_(*(at - starts[index] for at, starts, index in zip(pixels, self._starts, tile, strict=True)))
            values.append(self._coarse[number][inside].ravel())
            row, column = (at.ravel() / self._side - 0.5 for at in np.broadcast_arrays(*inside))
            terms.append(np.stack([np.ones_like(row), row, column, row**2, column**2]))
        design = np.concatenate([terms[0][:_OWN_TERMS], -terms[1][:_OWN_TERMS], (terms[0] - terms[1])[1:]])
        difference = values[1] * values[0].conj()
        mismatch = np.log((abs(values[1]) + 1e-9) / (abs(values[0]) + 1e-9)) + 1j * np.angle(difference)
        weighted = design * (np.outer(shares[0][pixels[0]], shares[1][pixels[1]]).ravel() * abs(difference))
        shared = len(self._coarse) * _OWN_TERMS + np.arange(_SHARED_TERMS)
        unknowns = np.append(np.add.outer(np.multiply(numbers, _OWN_TERMS), range(_OWN_TERMS)), shared)
        return unknowns, weighted @ design.T, weighted @ mismatch


def _magnitude(values: torch.Tensor) -> torch.Tensor:
    """Several times faster than `abs`, which guards against overflow."""
    return (values.real.square() + values.imag.square()).sqrt_()
