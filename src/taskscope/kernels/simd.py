"""A SIMD vector type for Numba kernels.

A vector holds the processor's number of float32 lanes, `LANES`, of any one number type; `load_lanes` gives other
widths, which the compiler spreads over registers. It supports + - * / and unary minus, with another vector or a
scalar; integer vectors also & | ^ << >>. The functions here exist only inside compiled code. Memory is addressed as
a C-contiguous array and an offset in elements, with no bounds check.
"""

import ctypes
import math
import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import overload
from numpy.typing import DTypeLike, NDArray

from taskscope.kernels.simd_llvm import LANES as LANES
from taskscope.kernels.simd_llvm import VectorType as VectorType
from taskscope.kernels.simd_llvm import (
    address_of,
    as_vector,
    block_row,
    call_intrinsic,
    common_vector,
    compare,
    converted,
    fold,
    is_float,
    lane_count,
    lanewise,
    shuffle,
    sized_primitive,
    transposed,
)
from taskscope.kernels.simd_llvm import primitive as primitive

Vector: TypeAlias = Any
Floats: TypeAlias = NDArray[np.float32]
Indices: TypeAlias = NDArray[np.int64]

CACHE_LINE = 64
_FLOAT_FLAGS = ("contract", "nsz")


def aligned_empty(shape: int | tuple[int, ...], dtype: DTypeLike = np.float32) -> NDArray[Any]:
    """An array that starts on a cache line, so that no vector straddles two. Called from Python."""
    count = math.prod(shape) if isinstance(shape, tuple) else shape
    memory = np.empty(count * np.dtype(dtype).itemsize + CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, memory.data, -ctypes.addressof(ctypes.c_char.from_buffer(memory.data)) % CACHE_LINE)


def aligned_zeros(shape: int | tuple[int, ...], dtype: DTypeLike = np.float32) -> NDArray[Any]:
    array = aligned_empty(shape, dtype)
    array.fill(0)
    return array


@primitive
def load(typing: Any, array: Any, offset: Any) -> Any:
    """The `LANES` elements from `offset` on."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(address_of(context, builder, array, values[0], offset, values[1]), align=1)

    return VectorType(array.dtype)(array, offset), generate


@sized_primitive
def load_lanes(typing: Any, array: Any, offset: Any, lanes: Any) -> Any:
    """The `lanes` elements from `offset` on."""
    count = lane_count(lanes)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = address_of(context, builder, array, values[0], offset, values[1], count)
        return builder.load(address, align=1)

    return VectorType(array.dtype, count)(array, offset, lanes), generate


@sized_primitive
def gather(typing: Any, array: Any, start: Any, offsets: Any, at: Any, count: Any) -> Any:
    """`count` vectors: lane j of vector k is the element `start + offsets[at + j] + k`.

    A lane's elements come in one plain load. That beats the gather instruction of most processors.
    """
    neighbours, vector = lane_count(count), VectorType(array.dtype)
    result = types.UniTuple(vector, neighbours)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        data, places = (context.make_array(signature.args[k])(context, builder, values[k]).data for k in (0, 2))
        data, places = builder.gep(data, [values[1]]), builder.gep(places, [values[3]])
        word = ir.IntType(neighbours * array.dtype.bitwidth)
        words = ir.VectorType(word, LANES)(ir.Undefined)
        for lane in range(LANES):
            address = builder.gep(data, [builder.load(cgutils.gep_inbounds(builder, places, lane))])
            loaded = builder.load(builder.bitcast(address, word.as_pointer()), align=1)
            words = builder.insert_element(words, loaded, cgutils.int32_t(lane))
        mixed = builder.bitcast(words, context.get_value_type(VectorType(array.dtype, neighbours * LANES)))
        lanes = (list(range(k, neighbours * LANES, neighbours)) for k in range(neighbours))
        return context.make_tuple(builder, result, [shuffle(builder, mixed, mixed, each) for each in lanes])

    return result(array, types.intp, offsets, types.intp, count), generate


@primitive
def store(typing: Any, array: Any, offset: Any, vector: Any) -> Any:
    """Write a vector of the array's own element type."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        builder.store(
            values[2], address_of(context, builder, array, values[0], offset, values[1], vector.lanes), align=1
        )
        return context.get_dummy_value()

    return (types.void(array, offset, vector), generate) if vector.element == array.dtype else None


@primitive
def prefetch(typing: Any, array: Any, offset: Any) -> Any:
    """Start to bring an element into the second-level cache. The offset may lie outside the array."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        data = context.make_array(array)(context, builder, values[0]).data
        address = builder.bitcast(builder.gep(data, [values[1]]), cgutils.voidptr_t)
        declared = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
        function = cgutils.get_or_insert_function(builder.module, declared, "llvm.prefetch.p0")
        builder.call(function, [address, *map(cgutils.int32_t, (0, 2, 1))])
        return context.get_dummy_value()

    return types.void(array, offset), generate


@primitive
def splat(typing: Any, scalar: Any) -> Any:
    """The scalar in every lane: as float32 if it is a float, else as int32."""
    vector = VectorType(types.float32 if isinstance(scalar, types.Float) else types.int32)
    return vector(scalar), lambda context, builder, _, values: as_vector(context, builder, values[0], scalar, vector)


@sized_primitive
def splat_lanes(typing: Any, scalar: Any, lanes: Any) -> Any:
    """The scalar, in its own type, in each of `lanes` lanes."""
    vector = VectorType(types.unliteral(scalar), lane_count(lanes))

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return as_vector(context, builder, values[0], scalar, vector)

    return vector(scalar, lanes), generate


@primitive
def convert(typing: Any, vector: Any, like: Any) -> Any:
    """The lanes in the number type of `like`, an array or a NumPy type.

    Floats become integers by truncation, and must fit int32. Narrower integers saturate.
    """

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return converted(context, builder, values[0], vector, like.dtype)

    return VectorType(like.dtype, vector.lanes)(vector, like), generate


@primitive
def bits(typing: Any, vector: Any) -> Any:
    """The bits of float32 lanes as int32, which orders positive floats as they were."""
    result = VectorType(types.int32, vector.lanes)
    return result(vector), lambda context, builder, _, values: builder.bitcast(*values, context.get_value_type(result))


@primitive
def sqrt(typing: Any, vector: Any) -> Any:
    return lanewise(lambda builder, _, value: call_intrinsic(builder, "sqrt", value), vector)


@primitive
def absolute(typing: Any, vector: Any) -> Any:
    return lanewise(lambda builder, _, value: call_intrinsic(builder, "fabs", value), vector)


@primitive
def where_less(typing: Any, left: Any, right: Any, then: Any, otherwise: Any) -> Any:
    """In each lane, `then` if `left < right` and else `otherwise`."""

    def emit(builder: Any, vector: VectorType, left: Any, right: Any, then: Any, otherwise: Any) -> Any:
        return builder.select(compare(builder, vector, "<", left, right), then, otherwise)

    return lanewise(emit, left, right, then, otherwise)


@primitive
def load_first(typing: Any, array: Any, offset: Any, count: Any) -> Any:
    """Read at most `count` lanes from memory, and make the rest zero."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = builder.gep(context.make_array(array)(context, builder, values[0]).data, [values[1]])
        lanes = ir.VectorType(cgutils.int32_t, LANES)
        limit = builder.insert_element(lanes(ir.Undefined), values[2], cgutils.int32_t(0))
        mask = builder.icmp_signed("<", lanes(list(range(LANES))), builder.shuffle_vector(limit, limit, lanes(None)))
        zeros = ir.VectorType(ir.FloatType(), LANES)(None)
        arguments = [builder.bitcast(address, zeros.type.as_pointer()), cgutils.int32_t(4), mask, zeros]
        declared = ir.FunctionType(zeros.type, [argument.type for argument in arguments])
        name = f"llvm.masked.load.v{LANES}f32.p0"
        return builder.call(cgutils.get_or_insert_function(builder.module, declared, name), arguments)

    return VectorType(types.float32)(array, types.intp, types.int32), generate


@primitive
def inverse_sqrt(typing: Any, vector: Any) -> Any:
    """Free to use the processor's estimate and a Newton step, which beat a root and a division."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        shape, flags = values[0].type, ("afn", "arcp", "contract", "ninf", "nsz", "reassoc")
        root = cgutils.get_or_insert_function(builder.module, ir.FunctionType(shape, [shape]), f"llvm.sqrt.v{LANES}f32")
        return builder.fdiv(shape([1.0] * LANES), builder.call(root, values, fastmath=flags), flags=flags)

    return vector(vector), generate


@primitive
def shift_in(typing: Any, before: Any, vector: Any) -> Any:
    """Each lane's left neighbour. Loading it from where it was just stored would stall."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        lanes = ir.Constant(ir.VectorType(ir.IntType(32), LANES), list(range(LANES - 1, 2 * LANES - 1)))
        return builder.shuffle_vector(*values, lanes)

    return vector(before, vector), generate


@primitive
def shift_out(typing: Any, vector: Any, after: Any) -> Any:
    """Each lane's right neighbour."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.shuffle_vector(
            *values, ir.Constant(ir.VectorType(ir.IntType(32), LANES), list(range(1, LANES + 1)))
        )

    return vector(vector, after), generate


def _extreme(relation: str) -> Callable[..., Any]:
    def emit(builder: Any, vector: VectorType, left: Any, right: Any) -> Any:
        return builder.select(compare(builder, vector, relation, left, right), left, right)

    return emit


minimum = primitive(lambda typing, left, right: lanewise(_extreme("<"), left, right))
maximum = primitive(lambda typing, left, right: lanewise(_extreme(">"), left, right))


def _reduction(combine: Callable[[Any, VectorType, Any, Any], Any]) -> Callable[..., Any]:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.extract_element(fold(builder, combine, signature.args[0], values[0], 1), ir.IntType(32)(0))

    return primitive(lambda typing, vector: (vector.element(vector), generate))


total = _reduction(lambda builder, vector, *halves: (builder.fadd if is_float(vector) else builder.add)(*halves))
largest = _reduction(_extreme(">"))


@primitive
def largest_lanes(typing: Any, vector: Any) -> Any:
    """The lanewise maximum of the registers that a wide vector fills."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return fold(builder, _extreme(">"), vector, values[0], LANES)

    return VectorType(vector.element)(vector), generate


@primitive
def transpose(typing: Any, source: Any, start: Any, stride: Any, target: Any, at: Any, target_stride: Any) -> Any:
    """Copy a `LANES` x `LANES` block, transposed. Its rows are `stride` apart from `start`, and land from `at` on.

    Numbers change type as in `convert`. From uint8 or uint16 the block is 4 or 2 times as wide: whole words move.
    """
    packed = max(1, 32 // source.dtype.bitwidth)
    words = VectorType(types.int32 if packed > 1 else source.dtype)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def row(first: int, index: int, lanes: int) -> Any:
            return block_row(context, builder, signature.args[first:], values[first:], index, lanes)

        def unpack(value: Any, part: int) -> Any:
            shifted = builder.lshr(value, ir.Constant(value.type, [part * source.dtype.bitwidth] * LANES))
            return builder.and_(shifted, ir.Constant(value.type, [source.dtype.maxval] * LANES))

        rows = [builder.load(row(0, index, LANES * packed), align=1) for index in range(LANES)]
        columns = transposed(builder, [builder.bitcast(value, context.get_value_type(words)) for value in rows])
        if packed > 1:
            columns = [unpack(value, part) for value in columns for part in range(packed)]
        for index, value in enumerate(columns):
            builder.store(converted(context, builder, value, words, target.dtype), row(3, index, LANES), align=1)
        return context.get_dummy_value()

    return types.void(source, start, stride, target, at, target_stride), generate


def _define_operator(python_operators: tuple[Any, ...], on_floats: str | None, on_integers: str | None) -> None:
    def emit(builder: Any, vector: VectorType, left: Any, right: Any) -> Any:
        if is_float(vector):
            return getattr(builder, str(on_floats))(left, right, flags=_FLOAT_FLAGS)
        unsigned_shift = on_integers == "ashr" and not vector.element.signed
        return getattr(builder, "lshr" if unsigned_shift else str(on_integers))(left, right)

    operation = primitive(lambda typing, left, right: lanewise(emit, left, right))

    def choose(left, right):  # type: ignore[no-untyped-def]  # Numba wants the signature of the lambda below
        vector = common_vector(left, right)
        if vector is not None and (on_floats if is_float(vector) else on_integers):
            return lambda left, right: operation(left, right)
        return None

    for python_operator in python_operators:
        overload(python_operator, jit_options={"forceinline": True})(choose)


_define_operator((operator.add, operator.iadd), "fadd", "add")
_define_operator((operator.sub, operator.isub), "fsub", "sub")
_define_operator((operator.mul, operator.imul), "fmul", "mul")
_define_operator((operator.truediv, operator.itruediv), "fdiv", None)
_define_operator((operator.and_,), None, "and_")
_define_operator((operator.or_,), None, "or_")
_define_operator((operator.xor,), None, "xor")
_define_operator((operator.lshift,), None, "shl")
_define_operator((operator.rshift,), None, "ashr")
overload(operator.neg, jit_options={"forceinline": True})(
    lambda vector: (lambda vector: 0 - vector) if isinstance(vector, VectorType) else None
)
