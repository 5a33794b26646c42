import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import hadamard

from taskscope import singlepixel
from taskscope.core.errors import InputError
from taskscope.kernels.backend import use_backend
from taskscope.singlepixel import hadamard_transform


def by_matrices(images):
    height, width = images.shape[-2:]
    return hadamard(height) @ images.astype(float) @ hadamard(width) / np.sqrt(height * width)


@pytest.mark.parametrize("bits", range(20))
def test_every_length_equals_the_matrices(bits):
    images = np.random.default_rng(bits).standard_normal((2, 1 << bits // 2, 1 << (bits + 1) // 2), np.float32)
    expected = by_matrices(images)
    np.testing.assert_allclose(hadamard_transform(images), expected, atol=1e-5)
    with use_backend("torch"):
        np.testing.assert_allclose(hadamard_transform(torch.from_numpy(images)), expected, atol=1e-5)


def test_double_precision_views_and_padding():
    images = np.random.default_rng(0).random((3, 2, 64, 16))[::-1].swapaxes(2, 3)
    before = images.copy()
    np.testing.assert_allclose(hadamard_transform(images), by_matrices(images), atol=1e-12)
    padded = np.pad(images[..., :11, :50], [(0, 0), (0, 0), (0, 5), (0, 14)])
    np.testing.assert_allclose(hadamard_transform(images[..., :11, :50]), by_matrices(padded), atol=1e-12)
    np.testing.assert_array_equal(images, before)


def test_is_its_own_inverse_at_2048_px():
    image = np.random.default_rng(0).random((2048, 2048), np.float32)
    assert abs(hadamard_transform(hadamard_transform(image)) - image).max() < 1e-5


@pytest.mark.parametrize("shape", [(16, 32), (64, 64), (64, 128)])
def test_triton_equals_the_matrices(shape, triton_device):
    images = torch.randn(2, *shape, generator=torch.Generator().manual_seed(0))
    with use_backend("triton"):
        result = hadamard_transform(images.to(triton_device))
    np.testing.assert_allclose(result.cpu(), by_matrices(images.numpy()), atol=2e-5)


def test_gradients_pass():
    assert torch.autograd.gradcheck(hadamard_transform, torch.rand(3, 6, dtype=torch.float64, requires_grad=True))


def test_a_vector_is_refused():
    with pytest.raises(InputError, match="rows, columns"):
        hadamard_transform(np.ones(64))


@given(st.integers(2, 20), st.integers(2, 20), st.sampled_from(["zigzag", "scrambled"]))
def test_the_operator_is_the_frames_and_back_projection_its_adjoint(height, width, order):
    patterns = singlepixel.patterns((height, width), order, 0.4)
    matrix = torch.from_numpy(2.0 * patterns.frames() - 1).flatten(1) / np.sqrt(np.prod(patterns.grid))
    generator = torch.Generator().manual_seed(0)
    images = torch.rand(2, height, width, dtype=torch.float64, generator=generator)
    values = torch.rand(2, len(patterns), dtype=torch.float64, generator=generator)
    torch.testing.assert_close(patterns.measure(images), images.flatten(1) @ matrix.T)
    torch.testing.assert_close(patterns.back_project(values).flatten(1), values @ matrix)
