"""Alternating projections with an ideal pupil: the plain method.

From the spectrum of the central frame's amplitude, and for each LED from the centre outwards:

    field  = IFFT[pupil x window]
    window = window x (1 - pupil) + pupil x FFT[measured amplitude x field / |field|]
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from taskscope.core.devices import batch_size
from taskscope.core.progress import progress
from taskscope.fpm.instrument import Microscope
from taskscope.fpm.leds import Leds
from taskscope.fpm.sweep import SubBin, Views, sweep
from taskscope.fpm.windows import Windows, resize_spectrum, to_field, to_spectrum
from taskscope.kernels.threads import thread_count

_TRIAL_FRAMES = 21
# The rim falls from 1 to 0 over the inverse of this, in squared pupil radii: a step, in float32.
_RIM_STEEPNESS = 1e6


class Schedule(NamedTuple):
    """Which frames a pass visits, and what lights them."""

    order: NDArray[np.int64]
    leds: NDArray[np.int64]
    """(frame, lit LED). Dark LEDs fill the shorter rows."""
    brightness: NDArray[np.float64]


def project(
    frames: torch.Tensor, microscope: Microscope, iterations: int, upsample: int
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """From intensities (batch, frame, H, W): the fields (batch, H x upsample, W x upsample), the centred pupil (H, W)
    and each pass's residual (batch, pass).

    A microscope's LEDs fall between frequency bins, while most simulators round them to whole ones. Mistaking one for
    the other can cost 10 dB, so each capture is solved with whichever fits its central frames better.
    """
    count, _, height, width = frames.shape
    shape, fine_shape = (height, width), (height * upsample, width * upsample)
    exact = Windows(microscope.shifts(shape), microscope.na * microscope.bins_per_na(shape), shape)
    rounded, schedule = replace(exact, shifts=exact.shifts.round()), schedule_of(microscope.leds)
    fields = frames.new_empty(count, *fine_shape, dtype=torch.complex64)
    history = frames.new_empty(count, iterations, dtype=torch.float32)
    at_once = entries_at_once(4 * math.prod(frames.shape[1:]) + 32 * math.prod(fine_shape), frames.device)
    with progress("Reconstructing", count) as advance:
        for start in range(0, count, at_once):
            part = frames[start : start + at_once].to(torch.float32).contiguous()
            is_exact = _fits_better(part, exact, rounded, schedule)
            for windows, chosen in ((exact, is_exact), (rounded, ~is_exact)):
                if len(entries := chosen.nonzero()[:, 0]):
                    own = part if len(entries) == len(part) else part[entries]
                    spectrum, errors = recover_spectrum(own, windows, schedule, iterations)
                    fields[start + entries] = to_field(spectrum, fine_shape)
                    history[start + entries] = errors / _energy(own)
            advance(len(part))
    return fields, resize_spectrum(rounded.apertures(frames.device)[0].to(fields.dtype), shape), history


def entries_at_once(bytes_each: int, device: torch.device) -> int:
    """An entry runs on one thread, so a batch on the CPU may take up to 8 times its usual memory to fill them all."""
    fitting = batch_size(bytes_each, device)
    if device.type != "cpu":
        return fitting
    return min(math.ceil(fitting / thread_count()) * thread_count(), batch_size(bytes_each // 8, device))


def _energy(frames: torch.Tensor) -> torch.Tensor:
    return frames.sum((1, 2, 3)).clamp(min=torch.finfo(frames.dtype).tiny)[:, None]


def schedule_of(leds: Leds) -> Schedule:
    return Schedule(leds.centre_outwards(), *leds.lit())


def _fits_better(frames: torch.Tensor, windows: Windows, other: Windows, schedule: Schedule) -> torch.Tensor:
    """For each entry, whether `windows` leave a smaller residual than `other` in a short trial."""
    disputed = (windows.bright_field != other.bright_field)[schedule.leds[schedule.order]].any(1)
    is_tried = (np.arange(len(disputed)) < _TRIAL_FRAMES) | disputed & (disputed.cumsum() <= 4)
    trial = schedule._replace(order=schedule.order[is_tried])
    first, second = (recover_spectrum(frames, each, trial, 1)[1][:, -1] for each in (windows, other))
    return first < second


def recover_spectrum(
    frames: torch.Tensor, windows: Windows, schedule: Schedule, iterations: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """The centred spectra, just large enough for the windows visited, and each pass's sum of squared errors."""
    order, leds, brightness = schedule
    corners = windows.corners[leds]
    reach = np.maximum(-corners[order], corners[order] + windows.shape).max((0, 1))
    exposure = (windows.bright_field[leds] * brightness)[order[0]].sum() or 1
    start = to_spectrum((frames[:, order[0]].clamp(min=0) / exposure).sqrt())
    spectrum = resize_spectrum(start, (2 * int(reach[0]), 2 * int(reach[1]))).contiguous()
    if windows.on_whole_bins and leds.shape[1] == 1 and (brightness == 1).all():
        pupil, sub_bin = windows.apertures(spectrum.device).to(spectrum.dtype), None
    else:
        pupil, sub_bin = spectrum.new_ones(1, *windows.shape), _own_apertures(windows, schedule, spectrum.device)
    corners = (corners + reach).clip(0, 2 * reach - windows.shape)[None]
    views = Views(frames, *(torch.from_numpy(x).to(spectrum.device) for x in (corners, order)), sub_bin, squared=True)
    steps = frames.new_tensor(1 / brightness.max(1))[None]
    gains, backgrounds = torch.ones_like(steps), torch.zeros_like(steps)
    errors = [sweep(spectrum, pupil, views, steps, gains, backgrounds).frames[..., 0].sum(1) for _ in range(iterations)]
    return spectrum, torch.stack(errors, 1)


def _own_apertures(windows: Windows, schedule: Schedule, device: torch.device) -> SubBin:
    """Tables that give each lit LED its own aperture and brightness."""
    edges = [
        np.broadcast_to(1 + _RIM_STEEPNESS * (0.5 - axis**2), (len(windows.shifts), axis.shape[1]))[schedule.leds]
        for axis in windows.pupil_coordinates()
    ]
    ramps = np.ones_like(edges[0]) * np.sqrt(schedule.brightness)[..., None], np.ones_like(edges[1])
    return SubBin(
        *(torch.tensor(table[None], dtype=torch.complex64, device=device) for table in ramps),
        *(torch.tensor(table[None], dtype=torch.float32, device=device) for table in edges),
    )
