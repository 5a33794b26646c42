"""Noise keyed by (seed, sample, step), so that no result depends on batch size, workers, order or device."""

import math
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from taskscope.core.errors import InputError
from taskscope.kernels.threads import run_in_parallel


@dataclass(frozen=True)
class Noise:
    """Random streams for a batch, one per entry of its first axis.

    `samples` numbers those entries; without it they count from 0. The same `Noise` always draws the same values, so
    take a `stream` for each independent source, and slice it along with the batch.
    """

    seed: int = 0
    samples: Sequence[int] | None = None
    step: str = ""

    def __post_init__(self) -> None:
        if self.seed < 0:
            raise InputError(f"seed is {self.seed}, but it should be 0 or more.")

    def __getitem__(self, part: slice) -> "Noise":
        """The streams of `batch[start:stop]`."""
        return replace(self, samples=range(part.stop)[part] if self.samples is None else self.samples[part])

    def stream(self, name: str) -> "Noise":
        return replace(self, step=f"{self.step}/{name}")

    def generator(self, index: int) -> np.random.Generator:
        """The generator of the batch's entry `index`."""
        sample = index if self.samples is None else int(self.samples[index])
        return np.random.default_rng([self.seed, zlib.crc32(self.step.encode()), sample])

    def normal(self, like: torch.Tensor) -> torch.Tensor:
        """Standard normal values in the shape, type and place of `like`. Complex ones have unit total variance."""
        if like.is_complex():
            return torch.view_as_complex(self.normal(torch.view_as_real(like.resolve_conj()))) / math.sqrt(2)
        return self._draw(like, lambda generator, _: generator.standard_normal(like.shape[1:], np.float32))

    def poisson(self, mean: torch.Tensor) -> torch.Tensor:
        """Counts with the given means."""
        means = mean.clamp(min=0).numpy(force=True)
        return self._draw(mean, lambda generator, index: generator.poisson(means[index]))

    def _draw(self, like: torch.Tensor, draw: Callable[[np.random.Generator, int], NDArray[Any]]) -> torch.Tensor:
        values = torch.empty(like.shape, dtype=like.dtype)
        array = values.numpy()

        def fill(start: int, stop: int) -> None:
            for index in range(start, stop):
                array[index] = draw(self.generator(index), index)

        run_in_parallel(fill, len(like))
        return values.to(like.device)


def detect(
    signal: torch.Tensor, noise: Noise, *, photons_per_unit: float | None, read_noise_electrons: float = 0.0
) -> torch.Tensor:
    """What a detector reads for the batch `signal`, in the signal's units: shot noise, then read noise.

    A signal of 1 is `photons_per_unit` detected photons. None is an ideal detector.
    """
    if photons_per_unit is None:
        if read_noise_electrons:
            raise InputError("Read noise is counted in electrons, so it needs a photon budget: set photons too.")
        return signal
    electrons = noise.stream("shot").poisson(signal * photons_per_unit)
    if read_noise_electrons:
        electrons += read_noise_electrons * noise.stream("read").normal(signal)
    return electrons.div_(photons_per_unit)
