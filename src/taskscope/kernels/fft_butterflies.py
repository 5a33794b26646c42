"""One stage of the lane-wise FFT, emitted as LLVM code.

Each small DFT is written once, for any radix, on values that record their arithmetic. That gives straight-line
butterflies, and compiles several times faster than the same code typed by Numba.
"""

import cmath
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from taskscope.kernels.simd import LANES, primitive

RADICES = (7, 5, 3, 4, 2)
LAST_RADIX = 8
"""Only for the last stage, which has no twiddles: with them it would spill out of 16 registers."""

_VECTOR = ir.VectorType(ir.FloatType(), LANES)
_FLAGS = ("contract", "nsz")


@dataclass(frozen=True)
class _Point:
    """A complex vector in registers. Arithmetic on it emits instructions."""

    builder: Any
    real: Any
    imag: Any

    def __add__(self, other: "_Point") -> "_Point":
        return self._partwise(self.builder.fadd, other.real, other.imag)

    def __sub__(self, other: "_Point") -> "_Point":
        return self._partwise(self.builder.fsub, other.real, other.imag)

    def _partwise(self, operation: Any, real: Any, imag: Any) -> "_Point":
        return _Point(self.builder, operation(self.real, real, flags=_FLAGS), operation(self.imag, imag, flags=_FLAGS))

    def scaled(self, factor: Any) -> "_Point":
        factor = _VECTOR([factor] * LANES) if isinstance(factor, float) else factor
        return self._partwise(self.builder.fmul, factor, factor)

    def quarter_turn(self, sign: int) -> "_Point":
        """Times i or -i. The compiler folds the negation into the next sum."""
        if sign > 0:
            return _Point(self.builder, self.builder.fneg(self.imag), self.real)
        return _Point(self.builder, self.imag, self.builder.fneg(self.real))

    def turned(self, cosine: Any, sine: Any, sign: int) -> "_Point":
        return self.scaled(cosine) + self.quarter_turn(sign).scaled(sine)


def _dft(points: list[_Point], sign: int) -> list[_Point]:
    """X[k] = sum_j x[j] exp(sign 2 pi i j k / n)."""
    size = len(points)
    if size % 2:
        return _odd_dft(points, sign)
    even, odd = _dft(points[::2], sign), _dft(points[1::2], sign)
    for k in range(1, size // 2):
        root = cmath.rect(1, cmath.tau * k / size)
        odd[k] = odd[k].quarter_turn(sign) if 4 * k == size else odd[k].turned(root.real, root.imag, sign)
    pairs = list(zip(even, odd, strict=True))
    return [left + right for left, right in pairs] + [left - right for left, right in pairs]


def _odd_dft(points: list[_Point], sign: int) -> list[_Point]:
    """Outputs k and n - k share their products, as inputs j and n - j share a cosine and a sine."""
    half = range(1, len(points) // 2 + 1)
    sums = [points[j] + points[-j] for j in half]
    differences = [points[j] - points[-j] for j in half]
    result = [sum(sums, points[0])] * len(points)
    for k in half:
        roots = [cmath.rect(1, cmath.tau * j * k / len(points)) for j in half]
        cosines = sum((term.scaled(root.real) for term, root in zip(sums, roots, strict=True)), points[0])
        first, *others = (term.scaled(root.imag) for term, root in zip(differences, roots, strict=True))
        sines = sum(others, first).quarter_turn(sign)
        result[k], result[-k] = cosines + sines, cosines - sines
    return result


def _emit_butterfly(builder: Any, first: Any, step: Any, twiddles: Any, radix: int, sign: int) -> None:
    """Transform `radix` points, `step` vectors apart. Twiddles follow a forward DFT and precede an inverse one."""

    def twiddled(point: _Point, index: int) -> _Point:
        if twiddles is None or index == 0:
            return point
        parts = (builder.load(cgutils.gep_inbounds(builder, twiddles, 2 * index - 2 + part)) for part in (0, 1))
        lanes = (builder.insert_element(_VECTOR(ir.Undefined), part, cgutils.int32_t(0)) for part in parts)
        cosine, sine = (builder.shuffle_vector(x, x, ir.VectorType(cgutils.int32_t, LANES)(None)) for x in lanes)
        return point.turned(cosine, sine, sign)

    reals = [builder.gep(first, [builder.mul(step, step.type(index))], inbounds=True) for index in range(radix)]
    places = [(real, cgutils.gep_inbounds(builder, real, 1)) for real in reals]
    points = [_Point(builder, builder.load(real, align=4), builder.load(imag, align=4)) for real, imag in places]
    if sign > 0:
        points = [twiddled(point, index) for index, point in enumerate(points)]
    for index, point in enumerate(_dft(points, sign)):
        point = twiddled(point, index) if sign < 0 else point
        builder.store(point.real, places[index][0], align=4)
        builder.store(point.imag, places[index][1], align=4)


def _emit_stage(builder: Any, data: Any, points: Any, span: Any, twiddles: Any, radix: int, sign: int) -> None:
    """Butterflies on points `span` apart, over `points` points."""
    number = span.type
    loop = partial(cgutils.for_range_slice, builder, number(0))
    vectors, step = builder.mul(points, number(2)), builder.mul(span, number(2))
    is_last = builder.icmp_signed("==", span, number(1))
    with builder.if_then(is_last), loop(vectors, number(2 * radix)) as (block, _):
        _emit_butterfly(builder, builder.gep(data, [block]), number(2), None, radix, sign)
    if radix == LAST_RADIX:
        return
    with (
        builder.if_then(builder.not_(is_last)),
        loop(vectors, builder.mul(step, number(radix))) as (block, _),
        loop(step, number(2)) as (offset, _),
    ):
        own_twiddles = builder.gep(twiddles, [builder.mul(offset, number(radix - 1))])
        _emit_butterfly(builder, builder.gep(data, [builder.add(block, offset)]), step, own_twiddles, radix, sign)


def _stage(sign: int) -> Callable[..., Any]:
    def define(typing: Any, data: Any, start: Any, points: Any, radix: Any, span: Any, twiddles: Any, at: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            first, own_twiddles = (
                builder.gep(context.make_array(signature.args[k])(context, builder, values[k]).data, [values[k + 1]])
                for k in (0, 5)
            )
            vectors = builder.bitcast(first, _VECTOR.as_pointer())
            for known in (*RADICES, LAST_RADIX):
                with builder.if_then(builder.icmp_signed("==", values[3], values[3].type(known))):
                    _emit_stage(builder, vectors, values[2], values[4], own_twiddles, known, sign)
            return context.get_dummy_value()

        return types.void(data, types.intp, types.intp, types.intp, types.intp, twiddles, types.intp), generate

    return primitive(define)


forward_stage = _stage(-1)
inverse_stage = _stage(+1)
