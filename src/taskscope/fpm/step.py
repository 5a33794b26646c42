"""Fourier ptychography as a step of a study.

Each channel of a picture is the amplitude of a sample with no phase, on a grid of `pixel_um`. It is mirror-padded,
imaged and reconstructed; the amplitude is cropped again and clipped to 0..1.
"""

import math
from dataclasses import replace
from itertools import count
from typing import ClassVar, Literal

import numpy as np
import torch
from pydantic import Field

from taskscope.core.devices import batch_size
from taskscope.core.errors import InputError
from taskscope.core.noise import Noise
from taskscope.core.step import Cost, ImageShape, Step, StepContext
from taskscope.fpm.instrument import Microscope
from taskscope.fpm.leds import led_grid
from taskscope.fpm.projection import amplitudes_of, recover_spectrum, ring_by_ring
from taskscope.fpm.pupil import ZERNIKE_NAMES
from taskscope.fpm.simulation import Camera, ideal_frames
from taskscope.fpm.windows import Windows, to_field, to_spectrum
from taskscope.kernels.fft import LARGEST_GPU_SIDE, is_fast_size

Shape = tuple[int, int]

LEAST_OVERLAP = 0.35
"""Phase retrieval fails when neighbouring pupils share less of their area."""
MAX_SIDE = 8192
_LEAST_RADIUS_BINS = 2.5
_OVERLAP_LOST_TO_ROUNDING = 0.03


class FpmStep(Step):
    """Image through an objective of `na`: one frame under the central LED ("raw"), or a reconstruction from all."""

    kind: ClassVar[str] = "fpm"

    na: float = Field(gt=0, lt=1)
    method: Literal["raw", "projection"] = "projection"
    iterations: int | None = Field(default=None, ge=1, le=10_000)
    """Passes over the LEDs. By default 10, or 20 where the pupils overlap by less than 60 %."""

    wavelength_um: float = Field(default=0.63, gt=0)
    pixel_um: float = Field(default=0.345, gt=0)
    """The picture's pixel at the sample."""
    leds_per_side: int = Field(default=15, ge=1, le=100)
    pitch_mm: float = Field(default=4.0, gt=0)
    height_mm: float = Field(default=90.0, gt=0)

    photons: float | None = Field(default=None, gt=0)
    """How many fall on the picture's area, shared equally among all frames and channels."""
    read_noise_electrons: float = Field(default=0.0, ge=0)
    bits: int | None = Field(default=None, ge=1, le=24)

    # Faults of the instrument, which the solver is not told about.
    defocus_um: float = 0.0
    astigmatism_rad: float = 0.0
    coma_rad: float = 0.0
    spherical_rad: float = 0.0
    led_shift_mm: float = 0.0
    led_rotation_deg: float = 0.0

    def check(self, shape: ImageShape) -> ImageShape:
        if self.na > (highest := self.wavelength_um / (2 * self.pixel_um)):
            raise InputError(
                f"na is {self.na:g}, but the picture's pixel of {self.pixel_um:g} um can't sample more than NA "
                f"{highest:.3g} at {self.wavelength_um:g} um. Lower na, or set pixel_um to "
                f"{self.wavelength_um / (2 * self.na):.3g} or less."
            )
        if self._led_count() > 1 and self._overlap() < LEAST_OVERLAP:
            raise InputError(
                f"At NA {self.na:g}, with LEDs {self.pitch_mm:g} mm apart at {self.height_mm:g} mm, neighbouring "
                f"pupils overlap by {self._overlap():.0%}, and recovery needs {LEAST_OVERLAP:.0%}. Raise na or "
                f"height_mm, or set pitch_mm to {self.na * self.height_mm:.3g} or less."
            )
        if self.read_noise_electrons and self.photons is None:
            raise InputError("read_noise_electrons is set, but it needs a photon budget: set photons too.")
        self._camera(shape, *self._shapes(shape))
        return shape

    def cost(self, shape: ImageShape) -> Cost:
        values = shape.channels * self._led_count() * math.prod(self._shapes(shape)[1])
        return Cost(self._led_count(), values, self.photons)

    def apply(self, images: torch.Tensor, context: StepContext) -> torch.Tensor:
        shape = self.check(ImageShape(*images.shape[1:]))
        padded, frame_shape = self._shapes(shape)
        camera = self._camera(shape, padded, frame_shape)
        top, left = (padded[0] - shape.height) // 2, (padded[1] - shape.width) // 2
        rows = _mirrored(shape.height, top, padded[0], images.device)
        columns = _mirrored(shape.width, left, padded[1], images.device)
        at_once = batch_size(12 * self.cost(shape).values + 48 * shape.channels * math.prod(padded), images.device)
        results = torch.empty_like(images)
        for start in range(0, len(images), at_once):
            part = slice(start, start + at_once)
            samples = images[part].index_select(2, rows).index_select(3, columns)
            seen = self._image(samples, frame_shape, camera, context.noise[part])
            results[part] = seen[..., top : top + shape.height, left : left + shape.width].abs()
        return results.clamp_(max=1)

    def _image(self, samples: torch.Tensor, frame_shape: Shape, camera: Camera, noise: Noise) -> torch.Tensor:
        """Acquire and reconstruct padded pictures (N, C, H, W). The result's modulus is the amplitude."""
        microscope, padded = self._microscope(), (samples.shape[2], samples.shape[3])
        assumed = self._windows(padded, frame_shape)
        # An error moves each LED from its whole bin, so a small error has a small effect.
        moved = replace(microscope, leds=microscope.leds.moved((0, self.led_shift_mm), self.led_rotation_deg))
        true = replace(assumed, shifts=assumed.shifts + (moved.shifts(padded) - microscope.shifts(padded)))
        frames = ideal_frames(samples.flatten(0, 1), microscope, true, self.defocus_um, self._zernike_rad())
        camera.read(frames.unflatten(0, samples.shape[:2]), noise)
        if self.method == "raw":
            return to_field(to_spectrum(frames), padded).real.clamp(min=0).sqrt().view_as(samples)
        iterations = self.iterations or (20 if self._overlap() < 0.6 else 10)
        spectrum, _ = recover_spectrum(amplitudes_of(frames), assumed, ring_by_ring(microscope.leds), iterations)
        return to_field(spectrum, padded).view_as(samples)

    def _led_count(self) -> int:
        return 1 if self.method == "raw" else self.leds_per_side**2

    def _microscope(self) -> Microscope:
        """With the picture's pixel, so that its bins follow from the padded picture's shape."""
        leds = led_grid(math.isqrt(self._led_count()), self.pitch_mm, self.height_mm)
        return Microscope(self.wavelength_um, self.na, self.pixel_um, leds)

    def _windows(self, padded: Shape, frame_shape: Shape) -> Windows:
        microscope = self._microscope()
        return Windows(microscope.shifts(padded).round(), self.na * microscope.bins_per_na(padded), frame_shape)

    def _zernike_rad(self) -> torch.Tensor | None:
        terms = {"astigmatism": self.astigmatism_rad, "coma_columns": self.coma_rad, "spherical": self.spherical_rad}
        return torch.tensor([terms.get(name, 0.0) for name in ZERNIKE_NAMES]) if any(terms.values()) else None

    def _camera(self, shape: ImageShape, padded: Shape, frame_shape: Shape) -> Camera:
        pixels_on_picture = math.prod(frame_shape) * math.prod(shape) / math.prod(padded)
        per_pixel = None if self.photons is None else self.photons / (self._led_count() * pixels_on_picture)
        return Camera(per_pixel, self.read_noise_electrons, self.bits)

    def _led_step_na(self) -> float:
        return self.pitch_mm / math.hypot(self.pitch_mm, self.height_mm)

    def _overlap(self) -> float:
        """The share of its area that the central pupil has in common with its neighbour."""
        apart = min(1.0, self._led_step_na() / (2 * self.na))
        return 2 / math.pi * (math.acos(apart) - apart * math.sqrt(1 - apart**2))

    def _shapes(self, shape: ImageShape) -> tuple[Shape, Shape]:
        """The padded picture's shape and the frame's."""
        bins_per_pixel = self.na * self.pixel_um / self.wavelength_um
        least = math.ceil(_LEAST_RADIUS_BINS / bins_per_pixel)
        if (side := max(least, shape.height, shape.width)) > MAX_SIDE:
            raise InputError(
                f"Pictures of {shape.height} x {shape.width} px would be imaged at {side} px a side, and the limit is "
                f"{MAX_SIDE}. {'Raise na or pixel_um.' if side == least else 'Set a smaller image_size.'}"
            )
        candidates = ((max(shape.height, least) + extra, max(shape.width, least) + extra) for extra in count())
        padded = next(filter(self._keeps_overlap, candidates))
        # A reconstruction needs frames that sample the field. A frame that is looked at must sample its intensity.
        across = (4 if self.method == "raw" else 2) * bins_per_pixel
        return padded, (_frame_side(across * padded[0]), _frame_side(across * padded[1]))

    def _keeps_overlap(self, padded: Shape) -> bool:
        """Whether the discrete pupils, a whole number of bins apart, overlap about as much as the true ones."""
        bins_per_na = np.array(padded) * self.pixel_um / self.wavelength_um
        pupil = Windows(np.zeros((1, 2)), self.na * bins_per_na, padded).apertures(torch.device("cpu"))[0].numpy()
        rows, columns = (self._led_step_na() * bins_per_na).round().astype(int)
        chords = pupil.sum(0), pupil.sum(1)
        shared = min((chords[0] - rows).clip(0).sum(), (chords[1] - columns).clip(0).sum())
        return bool(shared / pupil.sum() >= self._overlap() - _OVERLAP_LOST_TO_ROUNDING)


def _frame_side(bins: float) -> int:
    """The smallest side above `bins` that the kernels are fast at."""
    if bins < LARGEST_GPU_SIDE:
        return max(8, 1 << int(bins).bit_length())
    return next(filter(is_fast_size, count(8 * (int(bins) // 8 + 1), 8)))


def _mirrored(side: int, before: int, padded: int, device: torch.device) -> torch.Tensor:
    return torch.from_numpy(np.pad(np.arange(side), (before, padded - side - before), "symmetric")).to(device)
