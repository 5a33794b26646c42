"""Alternating projections with an ideal pupil and LEDs on whole frequency bins: the plain method.

From the spectrum of the central frame's amplitude, and for each LED from the centre outwards:

    field  = IFFT[pupil x window]
    window = window x (1 - pupil) + pupil x FFT[measured amplitude x field / |field|]
"""

import math

import numpy as np
import torch

from taskscope.core.devices import batch_size
from taskscope.core.progress import progress
from taskscope.fpm.instrument import Microscope
from taskscope.fpm.sweep import SubBin, Views, sweep
from taskscope.fpm.windows import Windows, resize_spectrum, to_field, to_spectrum


def project(
    frames: torch.Tensor, microscope: Microscope, iterations: int, upsample: int
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """From intensities (batch, frame, H, W): the fields (batch, H x upsample, W x upsample), the centred pupil (H, W)
    and each pass's residual (batch, pass)."""
    count, _, height, width = frames.shape
    shape = height, width
    windows = Windows(microscope.shifts(shape).round(), microscope.na * microscope.bins_per_na(shape), shape)
    at_once = batch_size(8 * math.prod(frames.shape[1:]), frames.device)
    fields, histories = [], []
    with progress("Reconstructing", count) as advance:
        for part in frames.split(at_once):
            spectrum, history = recover_spectrum(part, microscope, windows, iterations)
            fields.append(to_field(spectrum, (height * upsample, width * upsample)))
            histories.append(history)
            advance(len(part))
    pupil = resize_spectrum(windows.apertures(frames.device)[0].to(fields[0].dtype), shape)
    return torch.cat(fields), pupil, torch.cat(histories)


def recover_spectrum(
    frames: torch.Tensor, microscope: Microscope, windows: Windows, iterations: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """The centred spectra, just large enough for all the windows, and each pass's residual."""
    amplitudes = frames.to(torch.float32).clamp(min=0).sqrt_()
    leds, brightness = _lit_leds(microscope)
    distances = np.where(brightness > 0, np.hypot(*microscope.leds.directions().T)[leds], np.inf).min(1)
    order = np.argsort(distances.round(9), kind="stable")
    reach = np.maximum(-windows.corners, windows.corners + windows.shape).max(0)
    bright_field = (np.hypot(*(windows.shifts / windows.radii).T)[leds] <= 1) * brightness
    start = to_spectrum(amplitudes[:, order[0]] / math.sqrt(bright_field[order[0]].sum() or 1))
    spectrum = resize_spectrum(start, (2 * int(reach[0]), 2 * int(reach[1]))).contiguous()

    pupil = windows.apertures(frames.device).to(spectrum.dtype)
    corners = torch.from_numpy(windows.corners[leds] + reach)[None].to(frames.device)
    dimming = None if microscope.leds.patterns is None else _dimming(amplitudes.new_tensor(brightness), pupil)
    views = Views(amplitudes, corners, torch.from_numpy(order).to(frames.device), dimming)
    steps = amplitudes.new_tensor(1 / brightness.max(1))[None]
    gains, backgrounds = torch.ones_like(steps), torch.zeros_like(steps)
    errors = [sweep(spectrum, pupil, views, steps, gains, backgrounds).frames[..., 0].sum(1) for _ in range(iterations)]
    energy = torch.linalg.vector_norm(amplitudes.flatten(2), dim=2).square().sum(1, keepdim=True)
    return spectrum, torch.stack(errors, 1) / energy.clamp(min=torch.finfo(energy.dtype).tiny)


def _lit_leds(microscope: Microscope) -> tuple[np.ndarray, np.ndarray]:
    """The LEDs of each frame and their brightness, both (frame, lit LED). Dark LEDs fill the shorter rows."""
    patterns = microscope.leds.patterns
    if patterns is None:
        return np.arange(len(microscope.leds))[:, None], np.ones((len(microscope.leds), 1))
    leds = np.argsort(-patterns, kind="stable")[:, : np.count_nonzero(patterns, axis=1).max()]
    return leds, np.take_along_axis(patterns, leds, 1)


def _dimming(brightness: torch.Tensor, pupil: torch.Tensor) -> SubBin:
    """Sub-bin tables that move nothing, and only scale each LED's field."""
    rows, columns = (brightness.new_ones(1, *brightness.shape, side) for side in pupil.shape[-2:])
    return SubBin((rows * brightness.sqrt()[..., None]).to(pupil.dtype), columns.to(pupil.dtype), rows, columns)
