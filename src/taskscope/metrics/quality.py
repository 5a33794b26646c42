"""PSNR, SSIM and SNR.

Each takes images and their references of one shape, (N, C, H, W), and gives N values. (H, W), (1, H, W) and
(3, H, W) are one picture, and give a scalar; any other (N, H, W) is N grey pictures. uint8 and uint16 span their
type's range, and floats 0..1, unless `data_range` states the span from black to white in the arrays' own units.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import cast

import numpy as np
import torch

from taskscope.core.arrays import Array, ArrayT, as_float, as_tensor, require_finite
from taskscope.core.errors import InputError
from taskscope.kernels.backend import choose_backend
from taskscope.metrics.similarity import WINDOW, mean_similarity

# Work arrays of this many values stay in the processor's cache; a GPU needs far more to be kept busy.
_CPU_CHUNK = 1 << 18
_GPU_CHUNK = 1 << 25
# Noise and ringing carry floats a little past 1. Values beyond this are counts.
_FLOAT_PEAK = 16
_ROWS_SAMPLED = 32
_WHITES = {torch.uint8: 255, torch.uint16: 65535}
_KERNEL_TYPES = (*_WHITES, torch.float32, torch.float64)


def psnr(images: ArrayT, reference: Array, *, data_range: float | None = None) -> ArrayT:
    """Peak signal-to-noise ratio in dB: 10 log10(range^2 / mean |image - reference|^2). Infinite for equal ones."""
    first, second = _pair(images, reference)
    span = _span(first, second, data_range)
    return _returned(-10 * _mean_squared_error(first, second, span).log10(), images)


def ssim(images: ArrayT, reference: Array, *, data_range: float | None = None) -> ArrayT:
    """Wang's structural similarity, averaged over pixels and channels. Differentiable.

    The window is a Gaussian of sigma 1.5 over 11 x 11 pixels, covariances are the population's, and pixels whose
    window leaves the picture are dropped.
    """
    first, second = _pair(images, reference)
    height, width = first.shape[-2:]
    if min(height, width) < WINDOW:
        raise InputError(
            f"SSIM needs at least {WINDOW} x {WINDOW} pixels, the size of its window, but the last two axes are "
            f"{height} x {width}. Use larger pictures, or PSNR."
        )
    if first.is_complex() or second.is_complex():
        raise InputError("SSIM needs real values, but found complex ones. Compare amplitudes or phases.")
    measure = partial(mean_similarity, span=_span(first, second, data_range))
    return _returned(_per_image(measure, first, second), images)


def snr(images: ArrayT, reference: Array, *, fitted: bool = False) -> ArrayT:
    """Signal-to-noise ratio in dB: 10 log10(|reference|^2 / |image - reference|^2).

    With `fitted`, each image is first replaced by the a * image + b that is closest to its reference.
    """

    def error_share(image: torch.Tensor, truth: torch.Tensor) -> torch.Tensor:
        error = _power(_fit_residual(image, truth) if fitted else image - truth)
        return error / _power(truth).where(error > 0, 1)

    return _returned(-10 * torch.log10(_per_image(error_share, *_pair(images, reference))), images)


def _mean_squared_error(images: torch.Tensor, reference: torch.Tensor, span: float) -> torch.Tensor:
    """For each image, in units of `span` squared."""
    fits_kernel = images.dtype == reference.dtype and images.dtype in _KERNEL_TYPES
    if not fits_kernel or choose_backend(images, reference) != "numba":
        return _per_image(lambda image, truth: _power(image - truth), images, reference) / span**2
    from taskscope.metrics.error_numba import squared_errors

    size = math.prod(images.shape[-3:])
    sums = squared_errors(
        *(np.ascontiguousarray(values.numpy(force=True)).reshape(-1, size) for values in (images, reference))
    )
    _require_finite_inputs(sums.sum(), images, reference)
    means = sums / (size * (span * _WHITES.get(images.dtype, 1)) ** 2)
    return torch.from_numpy(
        means.astype(np.float64 if images.dtype == torch.float64 else np.float32).reshape(images.shape[:-3])
    )


def _power(values: torch.Tensor) -> torch.Tensor:
    return (values * values.conj()).real.mean((1, 2, 3))


def _fit_residual(image: torch.Tensor, truth: torch.Tensor) -> torch.Tensor:
    image, truth = (values - values.mean((1, 2, 3), keepdim=True) for values in (image, truth))
    power = _power(image)
    gain = (truth * image.conj()).mean((1, 2, 3)) / power.where(power > 0, 1)
    return truth - gain[:, None, None, None] * image


def _pair(images: Array, reference: Array) -> tuple[torch.Tensor, torch.Tensor]:
    """Both as (..., C, H, W) tensors on the images' device."""
    first, second = as_tensor(images, "the images"), as_tensor(reference, "the reference")
    shape = tuple(first.shape)
    if shape != second.shape:
        raise InputError(
            f"The images have shape {shape}, but the reference has {tuple(second.shape)}. Give both the same shape."
        )
    if len(shape) < 2 or 0 in shape[-2:] or (len(shape) > 3 and shape[-3] == 0):
        raise InputError(f"The images have shape {shape}. Pass (N, C, H, W), (C, H, W) or (H, W), with some pixels.")
    if len(shape) > 2 and shape[-1] in (1, 3, 4) and shape[-3] > 4:
        raise InputError(
            f"The images have shape {shape}, which looks like channels last. The last two axes must be rows and "
            "columns: use numpy.moveaxis(images, -1, -3)."
        )
    if len(shape) == 2 or (len(shape) == 3 and shape[0] not in (1, 3)):
        first, second = first.unsqueeze(-3), second.unsqueeze(-3)
    return first, second.to(first.device)


def _span(images: torch.Tensor, reference: torch.Tensor, data_range: float | None) -> float:
    """The distance from black to white once `as_float` has scaled the values."""
    counts = reference.dtype in _WHITES
    if data_range is None:
        floats = images if counts else reference
        if floats.dtype not in _WHITES and floats.numel():
            # Some rows are enough to tell counts from fractions, and all would double the time of PSNR.
            rows = (
                floats if floats.shape[-2] < 2 * _ROWS_SAMPLED else floats[..., :: floats.shape[-2] // _ROWS_SAMPLED, :]
            )
            peak = (rows.abs() if rows.is_complex() else rows).amax().item()
            if _FLOAT_PEAK < peak < math.inf:
                raise InputError(
                    f"Values of type {floats.dtype} should lie in 0..1, but reach {peak:g}. Scale them, or state "
                    "their span, such as data_range=255."
                )
        return 1.0
    if not 0 < data_range < math.inf:
        raise InputError(f"data_range is {data_range}, but it should be a positive number.")
    if images.dtype != reference.dtype and (counts or images.dtype in _WHITES):
        raise InputError(
            f"data_range is ambiguous for {images.dtype} against {reference.dtype}. Give both the same number type."
        )
    return data_range / _WHITES.get(reference.dtype, 1)


def _per_image(
    measure: Callable[[torch.Tensor, torch.Tensor], torch.Tensor], images: torch.Tensor, reference: torch.Tensor
) -> torch.Tensor:
    """Apply `measure` to float (N, C, H, W) chunks, so that no copy of the whole batch is made."""
    batch, picture = images.shape[:-3], images.shape[-3:]
    step = max(1, (_CPU_CHUNK if images.is_cpu else _GPU_CHUNK) // picture.numel())
    chunks = (values.reshape(-1, *picture).split(step) for values in (images, reference))
    values = torch.cat([measure(as_float(image), as_float(truth)) for image, truth in zip(*chunks, strict=True)])
    _require_finite_inputs(float(values.detach().sum()), images, reference)
    return values.reshape(batch)


def _require_finite_inputs(total: float, images: torch.Tensor, reference: torch.Tensor) -> None:
    """A bad input spoils the total of the results, so the inputs are searched only then."""
    if not math.isfinite(total):
        require_finite(images, "the images")
        require_finite(reference, "the reference")


def _returned(values: torch.Tensor, images: ArrayT) -> ArrayT:
    if isinstance(images, torch.Tensor):
        return cast("ArrayT", values)
    # NumPy's scalar, unlike its array without axes, is a float to `json` and `round`.
    return cast("ArrayT", values.numpy(force=True).astype(np.float64)[()])
