import numpy as np
import pytest
from scipy.linalg import hadamard
from scipy.ndimage import gaussian_filter


@pytest.fixture(scope="session")
def scenes():
    """Make float32 images in 0..1 that have both edges and texture."""

    def make(count, height, width=None, seed=0):
        white = np.random.default_rng(seed).standard_normal((2, count, height, width or height))
        blobs, texture = gaussian_filter(white[0], (0, 3, 3)), gaussian_filter(white[1], (0, 1.5, 1.5))
        return np.clip(0.3 + 0.4 * (blobs > 0) + 0.3 * texture, 0, 1).astype(np.float32)

    return make


@pytest.fixture(scope="session")
def walsh():
    """Make the Walsh matrix by counting the sign changes of SciPy's Hadamard matrix."""
    return lambda side: hadamard(side)[np.argsort(np.count_nonzero(np.diff(hadamard(side)), axis=1))]


@pytest.fixture(scope="session")
def psnr():
    return lambda images, truth: float(np.mean(-10 * np.log10(np.mean(np.square(images - truth), (-2, -1)) + 1e-30)))
