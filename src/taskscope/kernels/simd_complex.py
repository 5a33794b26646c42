"""Complex vectors for Numba kernels: a vector of real parts, and one of imaginary parts."""

from taskscope.kernels.jit import inline
from taskscope.kernels.simd import LANES, Floats, Vector, load, store

Complex = tuple[Vector, Vector]


@inline
def read(values: Floats, at: int, gap: int) -> Complex:
    """The complex vector whose imaginary part lies `gap` floats after its real part."""
    return load(values, at), load(values, at + gap)


@inline
def write(values: Floats, at: int, gap: int, value: Complex) -> None:
    store(values, at, value[0])
    store(values, at + gap, value[1])


@inline
def times(left: Complex, right: Complex) -> Complex:
    return left[0] * right[0] - left[1] * right[1], left[0] * right[1] + left[1] * right[0]


@inline
def read_point(values: Floats, at: int) -> Complex:
    """A point of `fft`, whose imaginary part follows its real part."""
    return read(values, at, LANES)


@inline
def write_point(values: Floats, at: int, value: Complex) -> None:
    write(values, at, LANES, value)
