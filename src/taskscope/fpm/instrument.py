"""An LED-array microscope and what it records.

Arrays are [row, column], with rows running downwards. An LED at p = (row, column), at the height h, has the direction
c = p / sqrt(|p|^2 + h^2). With NumPy's FFT signs, its frame has the intensity

    I = |IFFT[pupil(f) spectrum(f + c / wavelength)]|^2

where the pupil is nonzero for |f| <= NA / wavelength. A defocus z multiplies the pupil by
exp(2 pi i z sqrt(1 / wavelength^2 - |f|^2)). Negating every c and z gives the same frames from the conjugate object.

Lengths at the sample are in micrometres, and those of the LED array in millimetres. A frequency "bin" is one step of a
frame's DFT: 1 / (side x pixel). Pupils are stored centred, with zero frequency at index side // 2. Pixel (0, 0) of a
frame lies on pixel (0, 0) of the finer grid. A clear sample has amplitude 1 where its bright-field frames read 1.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from taskscope.core.arrays import Array
from taskscope.core.errors import InputError
from taskscope.fpm.leds import Leds, require_within


@dataclass(frozen=True)
class Microscope:
    """`na` is the objective's; `pixel_um` is a frame's pixel at the sample: the camera's over the magnification."""

    wavelength_um: float
    na: float
    pixel_um: float
    leds: Leds

    def __post_init__(self) -> None:
        require_within("wavelength_um", self.wavelength_um, 0.1, 20, "micrometres (0.532 for green light)")
        require_within("na", self.na, 0.001, 0.999)
        require_within("pixel_um", self.pixel_um, 0.01, 200, "micrometres at the sample")
        if not isinstance(self.leds, Leds):
            raise InputError(f"leds is a {type(self.leds).__name__}. Make it with led_grid, led_rings or Leds.")
        largest_um = self.wavelength_um / (2 * self.na)
        if self.pixel_um > largest_um * (1 + 1e-9):
            raise InputError(
                f"A pixel of {self.pixel_um:g} um can't sample NA {self.na:g} at {self.wavelength_um:g} um: that needs "
                f"pixel_um <= wavelength / (2 NA) = {largest_um:.3g}, or NA <= "
                f"{self.wavelength_um / (2 * self.pixel_um):.3g}. pixel_um is the pixel at the sample: divide the "
                "camera's pixel by the magnification."
            )

    @property
    def synthetic_na(self) -> float:
        """The objective's NA plus that of the steepest LED."""
        return self.na + float(np.hypot(*self.leds.directions().T).max())

    def bins_per_na(self, frame_shape: tuple[int, int]) -> NDArray[np.float64]:
        """How many (row, column) bins of such a frame one unit of NA spans."""
        return np.array(frame_shape) * (self.pixel_um / self.wavelength_um)

    def shifts(self, frame_shape: tuple[int, int]) -> NDArray[np.float64]:
        """Where each LED centres the pupil in the spectrum: (LED, 2), in bins, not rounded."""
        return self.leds.directions() * self.bins_per_na(frame_shape)


@dataclass(frozen=True, eq=False)
class Capture:
    """Intensity frames (..., frame, H, W), in the order of the microscope's LEDs. Leading axes are a batch."""

    frames: Array
    microscope: Microscope

    def __post_init__(self) -> None:
        shape, expected = tuple(self.frames.shape), self.microscope.leds.frame_count
        if len(shape) < 3:
            raise InputError(f"The frames have the shape {shape}, but it should be (..., {expected}, H, W).")
        if shape[-3] != expected:
            source = "LEDs" if self.microscope.leds.patterns is None else "LED patterns"
            hint = " Move the frame axis before the rows and columns." if shape[-1] == expected else ""
            raise InputError(
                f"There are {shape[-3]} frames but {expected} {source}. Give one for each frame, in the order in "
                f"which the frames were taken, and leave out any dark frames.{hint}"
            )

    @property
    def frame_shape(self) -> tuple[int, int]:
        return self.frames.shape[-2], self.frames.shape[-1]
