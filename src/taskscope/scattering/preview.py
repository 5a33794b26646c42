"""What the commands leave in their folders: maps, a sheet to look at, and the figures for a summary."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from taskscope.core.arrays import Array, as_tensor
from taskscope.io.preview import Curve, Picture, write_preview
from taskscope.io.results import write_tiff
from taskscope.scattering.instrument import SPEED_OF_LIGHT_M_PER_S, Measurement, Scanner
from taskscope.scattering.reconstruction import Reconstruction

RECONSTRUCTION_NAMES = "permittivity*.tif", "contrast*.tif", "preview.png"


def write_simulation(folder: Path, contrast: Array, measurement: Measurement) -> None:
    """The true maps, and the first one beside the strength of its fields."""
    scanner = measurement.scanner
    first = _write_maps(folder, "contrast", contrast, scanner)
    strength = measurement.by_frequency()[0, 0].abs()
    decibels = 20 * (strength / strength.max().clamp(min=1e-30)).clamp(min=1e-3).log10()
    rows = decibels.repeat_interleave(max(1, decibels.shape[1] // len(decibels)), 0)
    panels = [
        Picture("Contrast", first, 1e3 * scanner.pixel_m, "mm", "viridis"),
        Picture("Field: transmitters down, receivers across", rows, colormap="magma", label="dB"),
    ]
    write_preview(folder / "preview.png", panels)


def write_reconstruction(folder: Path, result: Reconstruction) -> None:
    """The maps; and the first one's permittivity, its profile through the strongest row, and its fit's progress."""
    scanner = result.scanner
    row = int(np.square(abs(_write_maps(folder, "contrast", result.contrast, scanner))).sum(1).argmax())
    permittivity = _write_maps(folder, "permittivity", result.permittivity, scanner)
    pixel_mm, (x, y) = 1e3 * scanner.pixel_m, scanner.coordinates_m()
    panels: list[Picture | Curve] = [Picture("Relative permittivity", permittivity.real, pixel_mm, "mm", "viridis")]
    if np.iscomplexobj(permittivity):
        panels.append(Picture("Its imaginary part", permittivity.imag, pixel_mm, "mm", "magma"))
    title = f"Along y = {1e3 * y[row]:.3g} mm"
    panels.append(Curve(title, permittivity[row].real, "x (mm)", "relative permittivity", log=False, positions=1e3 * x))
    if steps := np.shape(result.history)[-1]:
        history = as_tensor(result.history).reshape(-1, steps)[0].numpy(force=True)
        shown = history[: np.flatnonzero(np.diff(history)).max(initial=0) + 2]
        panels.append(Curve("Misfit in the last fit", shown, y_label="fraction of the data", log=False))
    write_preview(folder / "preview.png", panels, columns=4)


def describe(scanner: Scanner) -> dict[str, Any]:
    background = scanner.background_permittivity
    return {
        "size_m": scanner.size_m,
        "pixels": scanner.shape,
        "pixel_m": scanner.pixel_m,
        "transmitters": len(scanner.transmitters_m),
        "receivers": len(scanner.receivers_m),
        "frequencies_hz": [SPEED_OF_LIGHT_M_PER_S / wavelength for wavelength in scanner.wavelengths_m],
        "background_permittivity": background if background.imag else background.real,
    }


def summarise(result: Reconstruction) -> dict[str, Any]:
    permittivity = as_tensor(result.permittivity).real
    figures = {name: getattr(result, name) for name in ("misfit", "noise", "explained", "converged")}
    return {
        "method": result.method,
        **describe(result.scanner),
        "permittivity_min": permittivity.min(),
        "permittivity_max": permittivity.max(),
        **figures,
        "history": result.history,
        "warnings": result.complaints(),
    }


def _write_maps(folder: Path, name: str, maps: Array, scanner: Scanner) -> NDArray[Any]:
    """Write a TIFF with a page for each sample, and another for any imaginary part. Returns the first map."""
    pages = as_tensor(maps).reshape(-1, 1, *scanner.shape).numpy(force=True)
    parts = {name: pages.real} | ({f"{name}-imaginary": pages.imag} if np.iscomplexobj(pages) else {})
    for stem, values in parts.items():
        image = values if len(values) > 1 else values[0]
        write_tiff(folder / f"{stem}.tif", image, pixel_size=1e3 * scanner.pixel_m, unit="mm")
    return np.asarray(pages[0, 0])
