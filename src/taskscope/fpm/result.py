"""What a reconstruction returns."""

from dataclasses import dataclass

import numpy as np
import torch

from taskscope.core.arrays import Array
from taskscope.fpm.instrument import Microscope


@dataclass(frozen=True, eq=False)
class Reconstruction:
    """The complex object and how it was reached. Leading axes are the capture's batch."""

    field: Array
    """Complex transmission, (..., H x upsample, W x upsample)."""
    pupil: Array
    """Complex and centred, on the frequency grid of a frame or, in a tiled field, of the middle tile."""
    history: Array
    """(..., pass): the residual of each pass, sum (|predicted| - measured amplitude)^2 / sum measured intensity."""
    converged: bool
    microscope: Microscope
    """The set-up that was used, with any corrections."""
    upsample: int

    @property
    def amplitude(self) -> Array:
        return abs(self.field)

    @property
    def phase(self) -> Array:
        """In radians, within +-pi."""
        return self.field.angle() if isinstance(self.field, torch.Tensor) else np.angle(self.field)

    @property
    def pixel_um(self) -> float:
        return self.microscope.pixel_um / self.upsample
