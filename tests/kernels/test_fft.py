import numpy as np
import pytest

from taskscope.kernels import fft
from taskscope.kernels.jit import kernel
from taskscope.kernels.simd import LANES


@kernel
def transform(data, start, lines, plan, forwards):
    if forwards:
        fft.forward(data, start, lines, plan)
    else:
        fft.inverse(data, start, lines, plan)


def as_complex(points):
    return points[..., 0, :] + 1j * points[..., 1, :]


@pytest.mark.parametrize("size", [1, 2, 3, 4, 5, 7, 8, 16, 28, 32, 45, 48, 64, 100, 128, 210, 256, 1024])
def test_equals_numpy_and_inverts(size):
    samples = np.random.default_rng(size).standard_normal((4, size, 2, LANES), np.float32)
    data = samples.copy()
    transform(data.ravel(), size * fft.POINT, 2, fft.plan(size), True)
    expected = np.fft.fft(as_complex(samples[1:3]), axis=1)
    np.testing.assert_allclose(as_complex(data[1:3, fft.slots(size)]), expected, atol=2e-6 * size**0.5)
    np.testing.assert_array_equal(data[[0, 3]], samples[[0, 3]])
    transform(data.ravel(), size * fft.POINT, 2, fft.plan(size), False)
    np.testing.assert_allclose(data[1:3] / size, samples[1:3], atol=2e-6)


def test_next_fast_size():
    assert [fft.next_fast_size(size) for size in (1, 11, 97, 128, 257)] == [1, 12, 98, 128, 270]
