import numpy as np
import pytest
from scipy import ndimage

from taskscope.scattering import Scanner


@pytest.fixture(scope="session")
def paper_scanner():
    return Scanner.ring(wavelength_m=0.0084, size_m=0.18, pixels=128, radius_m=1.6, transmitters=40, receivers=360)


@pytest.fixture(scope="session")
def small_scanner():
    """The paper's set-up at a quarter of its size."""
    return Scanner.ring(wavelength_m=0.0084, size_m=0.045, pixels=32, radius_m=0.4, transmitters=12, receivers=90)


@pytest.fixture(scope="session")
def blobs():
    """Makes smooth random pictures in 0..1."""

    def make(count, shape=(32, 32), seed=0):
        white = np.random.default_rng(seed).normal(size=(count, *shape))
        smooth = ndimage.gaussian_filter(white, (0, max(shape) / 10, max(shape) / 10))
        return (0.5 + 0.3 * smooth / smooth.std((1, 2), keepdims=True)).clip(0, 1).astype(np.float32)

    return make
