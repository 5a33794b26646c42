"""Blend tiles into one field."""

import torch

from taskscope.fpm.layout import Axis


class Mosaic:
    """Tiles may come in any order in which each touches an earlier one."""

    def __init__(self, rows: Axis, columns: Axis, upsample: int, device: torch.device) -> None:
        self.upsample = upsample
        self._starts = rows.starts, columns.starts
        self._weights = rows.weights(upsample).to(device), columns.weights(upsample).to(device)
        self._field = torch.zeros(rows.size * upsample, columns.size * upsample, dtype=torch.complex64, device=device)
        # Blended apart: wherever two tiles differ in phase, their complex sum would show a dark seam.
        self._amplitude = torch.zeros_like(self._field, dtype=torch.float32)

    def add(self, row: int, column: int, tile: torch.Tensor) -> None:
        """Add the field of the tile at this place in the grid, with its phase matched to those already there."""
        spans = [self._span(axis, index, len(tile)) for axis, index in enumerate((row, column))]
        (rows, tile_rows, row_weights), (columns, tile_columns, column_weights) = spans
        weighted = tile[tile_rows, tile_columns] * (row_weights[:, None] * column_weights)
        overlap = (self._field[rows, columns] * weighted.conj()).sum()
        self._field[rows, columns] += weighted * torch.exp(1j * overlap.angle())
        self._amplitude[rows, columns] += _magnitude(weighted)

    def finish(self, scale: float) -> torch.Tensor:
        """The field times `scale`, with its mean at phase zero."""
        factor = scale * torch.exp(-1j * self._field.sum().angle())
        for field, amplitude in zip(self._field.split(256), self._amplitude.split(256), strict=True):
            field *= factor * (amplitude / _magnitude(field).clamp(min=1e-12))
        return self._field

    def _span(self, axis: int, index: int, side: int) -> tuple[slice, slice, torch.Tensor]:
        """Along one axis: a tile's place in the field, the part of it that lies there, and its weights."""
        start = self._starts[axis][index] * self.upsample
        inside = slice(max(start, 0), min(start + side, self._field.shape[axis]))
        return inside, slice(inside.start - start, inside.stop - start), self._weights[axis][index, inside]


def _magnitude(values: torch.Tensor) -> torch.Tensor:
    """Several times faster than `abs`, which guards against overflow."""
    return (values.real.square() + values.imag.square()).sqrt_()
