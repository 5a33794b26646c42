import numpy as np

from taskscope.kernels import simd
from taskscope.kernels.jit import kernel
from taskscope.kernels.simd import LANES, load, store


@kernel
def arithmetic(first, second, out):
    left, right = load(first, 1), load(second, 0)
    left *= 2
    store(out, 0, simd.sqrt(simd.absolute(left - right)) / (1.5 + simd.maximum(-right, 0.0)))
    store(out, LANES, simd.where_less(left, right, simd.splat(3.0), simd.minimum(left, 0.25)))
    return simd.total(left)


@kernel
def bits(values, out):
    store(out, 0, (load(values, 0) >> 2 & 7 | 16) + simd.splat(1))


@kernel
def transposed(source, target):
    simd.transpose(source, 1, source.shape[1], target, 0, target.shape[1])


@kernel
def to_bytes(values, out):
    wide = simd.load_lanes(values, 0, 64)
    store(out, 0, simd.convert(wide, out))
    return simd.largest(simd.largest_lanes(wide))


def test_wide_vectors_reduce_and_saturate():
    values = np.random.default_rng(0).permutation(np.linspace(-50.5, 300, 64, dtype=np.float32))
    out = np.empty(64, np.uint8)
    assert to_bytes(values, out) == 300
    np.testing.assert_array_equal(out, values.clip(0, 255).astype(np.uint8))
    assert to_bytes(values + 1, out) == 301


def test_float_arithmetic_equals_numpy():
    first, second = np.random.default_rng(0).standard_normal((2, LANES + 1), np.float32)
    out = simd.aligned_zeros((2, LANES))
    total = arithmetic(first, second, out)
    left, right = 2 * first[1:], second[:-1]
    np.testing.assert_allclose(out[0], np.sqrt(abs(left - right)) / (1.5 + np.maximum(-right, 0)), rtol=1e-6)
    np.testing.assert_array_equal(out[1], np.where(left < right, 3, np.minimum(left, 0.25)))
    np.testing.assert_allclose(total, left.sum(), rtol=1e-5)
    assert out.ctypes.data % 64 == 0


def test_integer_arithmetic_equals_numpy():
    values = np.random.default_rng(0).integers(-99, 99, LANES, np.int32)
    out = np.empty_like(values)
    bits(values, out)
    np.testing.assert_array_equal(out, (values >> 2 & 7 | 16) + 1)


def test_transpose():
    source = np.random.default_rng(0).random((LANES, LANES + 3), np.float32)
    target = np.zeros((LANES, LANES + 1), np.float32)
    transposed(source, target)
    np.testing.assert_array_equal(target[:, :LANES], source[:, 1 : LANES + 1].T)
