"""Accuracy, with bootstrap intervals that pair conditions on the same images."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_DRAWS = 1000


class Estimate(NamedTuple):
    """A value with its 95 % interval and its standard error."""

    value: float
    low: float
    high: float
    error: float


@dataclass(frozen=True)
class Scorer:
    """Scores `answers`, of shape (seed, image), against the true `labels`. `balanced` gives each class equal weight."""

    labels: NDArray[np.int64]
    balanced: bool = False

    @cached_property
    def _weights(self) -> NDArray[np.float64]:
        weights = 1 / np.bincount(self.labels)[self.labels] if self.balanced else np.ones(len(self.labels))
        return weights / float(weights.sum())

    @cached_property
    def _resampled_weights(self) -> NDArray[np.float32]:
        count = len(self.labels)
        generator = np.random.default_rng(0)
        weights = np.empty((_DRAWS, count), np.float32)
        for row in weights:
            row[:] = np.bincount(generator.integers(count, size=count), minlength=count) * self._weights
        weights /= weights.sum(1, keepdims=True)
        return weights

    def accuracy(self, answers: NDArray[np.int64]) -> float:
        return round(float(np.mean((answers == self.labels) @ self._weights)), 12)

    def estimate(self, answers: NDArray[np.int64]) -> Estimate:
        """The mean accuracy over seeds. Images and seeds are both resampled."""
        return _estimate(self.accuracy(answers), self._resample(answers, stream=1))

    def drop(self, answers: NDArray[np.int64], clean: NDArray[np.int64]) -> Estimate:
        """How much lower the accuracy is than that of `clean`, with the same images drawn for both."""
        draws = self._resample(clean, stream=2) - self._resample(answers, stream=2 if answers is clean else 1)
        return _estimate(round(self.accuracy(clean) - self.accuracy(answers), 12), draws)

    def by_class(self, answers: NDArray[np.int64], classes: int) -> NDArray[np.float64]:
        """Each class's accuracy; NaN for a class with no image here."""
        counts = np.bincount(self.labels, minlength=classes)
        correct = np.bincount(self.labels, (answers == self.labels).mean(0), classes)
        return correct / np.where(counts, counts, np.nan)

    def _resample(self, answers: NDArray[np.int64], stream: int) -> NDArray[np.float64]:
        by_seed = self._resampled_weights @ (answers == self.labels).T.astype(np.float32)
        seeds = np.random.default_rng(stream).integers(len(answers), size=by_seed.shape)
        return np.take_along_axis(by_seed, seeds, 1).mean(1, dtype=np.float64)  # type: ignore[no-any-return]


def _estimate(value: float, draws: NDArray[np.float64]) -> Estimate:
    # Rounded, as float32 sums differ in their last digits from one machine or thread count to the next.
    low, high, error = np.round([*np.quantile(draws, [0.025, 0.975]), draws.std()], 5).tolist()
    return Estimate(value, min(low, value), max(high, value), error)
