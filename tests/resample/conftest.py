import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage


@pytest.fixture(scope="session")
def numpy_fsmr():
    return SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/peers/numpy_fsmr.py")))


@pytest.fixture(scope="session")
def kodak(real_data):
    """The middle 160 pixels of six photographs, in grey."""
    pictures = [np.asarray(Image.open(path).convert("L")) for path in sorted(real_data.glob("resampling/kodak/*.png"))]
    return np.stack([each[len(each) // 2 - 80 :, each.shape[1] // 2 - 80 :][:160, :160] for each in pictures])


@pytest.fixture(scope="session")
def texture():
    """Makes smooth random float32 pictures in 0..1."""

    def make(*shape):
        values = ndimage.gaussian_filter(np.random.default_rng(0).random(shape), 1.2, axes=(-2, -1))
        return np.float32((values - values.min()) / np.ptp(values))

    return make


@pytest.fixture(scope="session")
def decibels():
    """The mean PSNR of 8-bit pictures, over a mask."""

    def measure(images, truth, where=np.s_[:, :]):
        errors = [((np.float64(image) - each)[where] ** 2).mean() for image, each in zip(images, truth, strict=True)]
        return np.mean(10 * np.log10(255**2 / np.array(errors)))

    return measure
