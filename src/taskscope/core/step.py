"""How a method joins a study."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, NamedTuple

import torch

from taskscope.core.noise import Noise
from taskscope.core.settings import Settings


class ImageShape(NamedTuple):
    channels: int
    height: int
    width: int


@dataclass(frozen=True)
class Cost:
    """What acquiring one sample takes.

    `measurements` counts exposures (LED frames, patterns shown, transmitter views) and `values` the detector values
    read in them. `photons` is the budget for the whole sample, or None where no shot noise is simulated.
    """

    measurements: int
    values: int
    photons: float | None = None


@dataclass(frozen=True)
class StepContext:
    """What `Step.apply` gets beside the images: their random streams, and what `Step.fit` returned."""

    noise: Noise = field(default_factory=Noise)
    fitted: Mapping[str, torch.Tensor] = field(default_factory=dict)


class Step(Settings):
    """Validated settings that turn pictures into the pictures that an instrument or a process would give.

    The fields are the keys of the step in a study file, where a list sweeps: give each a scalar type.
    """

    kind: ClassVar[str]
    """The step's name in a study file."""
    revision: ClassVar[int] = 1
    """Raise it when the same settings start to give other pictures, so that stored ones are made again."""
    takes_any_size: ClassVar[bool] = False
    """As a condition's first step, it gets each picture at the size of its file instead of the study's size."""
    training_only: ClassVar[bool] = False
    """It augments the training images, and the others pass it unchanged."""

    def check(self, shape: ImageShape) -> ImageShape:
        """The shape that `apply` gives for this one. Raises `InputError`, quickly, if the step can't work on it."""
        return shape

    def cost(self, shape: ImageShape) -> Cost | None:
        """The cost of acquiring a picture of this shape. None for a step that only computes."""
        return None

    def fit_size(self) -> int:
        """How many training images `fit` wants. With 0 it isn't called."""
        return 0

    def fit(self, images: torch.Tensor, seed: int) -> dict[str, torch.Tensor]:
        """Learn from at most `fit_size()` training images. The result is stored, and reaches `apply` in its context."""
        return {}

    def copies(self) -> int:
        """How many pictures `apply` returns for each one, next to each other. Only augmentation gives several."""
        return 1

    def files(self) -> list[Path]:
        """Files whose content decides the result, such as weights."""
        return []

    @abstractmethod
    def apply(self, images: torch.Tensor, context: StepContext) -> torch.Tensor:
        """Map float32 (N, C, H, W) pictures in 0..1 to the same, on their device.

        Each result depends only on its own picture and random stream. The ground truth never rescales it.
        """
