"""A SIMD vector type for Numba kernels.

A vector holds the processor's number of float32 lanes, `LANES`, of any one number type. It supports + - * / and
unary minus, with another vector or a scalar; integer vectors also & | ^ << >>. The functions here exist only inside
compiled code. Memory is addressed as a C-contiguous array and an offset in elements, with no bounds check.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import llvmlite.binding
import numpy as np
from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model
from numpy.typing import DTypeLike, NDArray

Vector: TypeAlias = Any
Floats: TypeAlias = NDArray[np.float32]
Indices: TypeAlias = NDArray[np.int64]

_FEATURES = config.CPU_FEATURES or llvmlite.binding.get_host_cpu_features().flatten()
# Eight lanes fill one AVX2 register or two NEON ones; sixteen would spill a radix-4 butterfly out of either set.
LANES = 16 if "+avx512f" in _FEATURES else 8

_CACHE_LINE = 64
_FLOAT_FLAGS = ("contract", "nsz")


def aligned_zeros(shape: int | tuple[int, ...], dtype: DTypeLike = np.float32) -> NDArray[Any]:
    """Zeros that start on a cache line, so that no vector straddles two. Called from Python."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    memory = np.zeros(size + _CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % _CACHE_LINE
    return memory[start : start + size].view(dtype).reshape(shape)


class VectorType(types.Type):  # type: ignore[misc]
    def __init__(self, element: Any) -> None:
        self.element = element
        super().__init__(f"vector({element} x {LANES})")


class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: VectorType) -> None:
        super().__init__(manager, vector, ir.VectorType(manager.lookup(vector.element).get_value_type(), LANES))


register_model(VectorType)(_VectorModel)


def primitive(definition: Callable[..., Any]) -> Callable[..., Any]:
    """Define an operation by the LLVM code that it emits."""
    return intrinsic(definition)  # type: ignore[no-any-return]


def _is_float(vector: VectorType) -> bool:
    return isinstance(vector.element, types.Float)


def _address(context: Any, builder: Any, array_type: Any, array: Any, offset_type: Any, offset: Any) -> Any:
    data = context.make_array(array_type)(context, builder, array).data
    element = builder.gep(data, [context.cast(builder, offset, offset_type, types.intp)], inbounds=True)
    return builder.bitcast(element, context.get_value_type(VectorType(array_type.dtype)).as_pointer())


def _shuffle(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(ir.IntType(32), len(lanes)), lanes))


def _as_vector(context: Any, builder: Any, value: Any, value_type: Any, vector: VectorType) -> Any:
    if isinstance(value_type, VectorType):
        return value
    empty = ir.Constant(context.get_value_type(vector), ir.Undefined)
    scalar = context.cast(builder, value, value_type, vector.element)
    return _shuffle(builder, builder.insert_element(empty, scalar, ir.IntType(32)(0)), empty, [0] * LANES)


def _common_vector(*operands: Any) -> VectorType | None:
    vectors = {operand for operand in operands if isinstance(operand, VectorType)}
    return vectors.pop() if len(vectors) == 1 else None


def _compare(builder: Any, vector: VectorType, relation: str, left: Any, right: Any) -> Any:
    if _is_float(vector):
        return builder.fcmp_ordered(relation, left, right)
    return (builder.icmp_signed if vector.element.signed else builder.icmp_unsigned)(relation, left, right)


def _call(builder: Any, name: str, *values: Any) -> Any:
    shape = values[0].type
    declared = ir.FunctionType(shape, [shape] * len(values))
    full_name = f"llvm.{name}.v{LANES}{shape.element.intrinsic_name}"
    return builder.call(cgutils.get_or_insert_function(builder.module, declared, full_name), values)


def _lanewise(emit: Callable[..., Any], *operands: Any) -> Any:
    """Type and emit an operation on vectors of one type, with scalars spread over the lanes."""
    vector = _common_vector(*operands)
    if vector is None:
        return None

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pairs = zip(values, signature.args, strict=True)
        return emit(builder, vector, *(_as_vector(context, builder, value, kind, vector) for value, kind in pairs))

    return vector(*operands), generate


@primitive
def load(typing: Any, array: Any, offset: Any) -> Any:
    """The `LANES` elements from `offset` on."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_address(context, builder, array, values[0], offset, values[1]), align=1)

    return VectorType(array.dtype)(array, offset), generate


@primitive
def store(typing: Any, array: Any, offset: Any, vector: Any) -> Any:
    """Write a vector of the array's own element type."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        builder.store(values[2], _address(context, builder, array, values[0], offset, values[1]), align=1)
        return context.get_dummy_value()

    return (types.void(array, offset, vector), generate) if vector == VectorType(array.dtype) else None


@primitive
def splat(typing: Any, scalar: Any) -> Any:
    """The scalar in every lane: as float32 if it is a float, else as int32."""
    vector = VectorType(types.float32 if isinstance(scalar, types.Float) else types.int32)
    return vector(scalar), lambda context, builder, _, values: _as_vector(context, builder, values[0], scalar, vector)


@primitive
def sqrt(typing: Any, vector: Any) -> Any:
    return _lanewise(lambda builder, _, value: _call(builder, "sqrt", value), vector)


@primitive
def absolute(typing: Any, vector: Any) -> Any:
    return _lanewise(lambda builder, _, value: _call(builder, "fabs", value), vector)


@primitive
def where_less(typing: Any, left: Any, right: Any, then: Any, otherwise: Any) -> Any:
    """In each lane, `then` if `left < right` and else `otherwise`."""

    def emit(builder: Any, vector: VectorType, left: Any, right: Any, then: Any, otherwise: Any) -> Any:
        return builder.select(_compare(builder, vector, "<", left, right), then, otherwise)

    return _lanewise(emit, left, right, then, otherwise)


def _extreme(relation: str) -> Callable[..., Any]:
    def emit(builder: Any, vector: VectorType, left: Any, right: Any) -> Any:
        return builder.select(_compare(builder, vector, relation, left, right), left, right)

    return primitive(lambda typing, left, right: _lanewise(emit, left, right))


minimum = _extreme("<")
maximum = _extreme(">")


@primitive
def total(typing: Any, vector: Any) -> Any:
    """The sum over the lanes."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        value, width = values[0], LANES
        while (width := width // 2) >= 1:
            halves = [_shuffle(builder, value, value, list(range(start, start + width))) for start in (0, width)]
            value = (builder.fadd if _is_float(vector) else builder.add)(*halves)
        return builder.extract_element(value, ir.IntType(32)(0))

    return vector.element(vector), generate


@primitive
def transpose(typing: Any, source: Any, start: Any, stride: Any, target: Any, at: Any, target_stride: Any) -> Any:
    """Copy a `LANES` x `LANES` block, transposed. Its rows are `stride` apart from `start`, and land from `at` on."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def row(first: int, index: int) -> Any:
            origin, step = (
                context.cast(builder, values[first + k], signature.args[first + k], types.intp) for k in (1, 2)
            )
            offset = builder.add(origin, builder.mul(step, step.type(index)))
            return _address(context, builder, signature.args[first], values[first], types.intp, offset)

        rows = [builder.load(row(0, index), align=1) for index in range(LANES)]
        # Swap the off-diagonal sub-blocks at every scale.
        for bit in (1 << power for power in range(LANES.bit_length() - 1)):
            upper = [LANES + lane - bit if lane & bit else lane for lane in range(LANES)]
            lower = [LANES + lane if lane & bit else lane + bit for lane in range(LANES)]
            for index in (index for index in range(LANES) if not index & bit):
                pair = rows[index], rows[index + bit]
                rows[index], rows[index + bit] = _shuffle(builder, *pair, upper), _shuffle(builder, *pair, lower)
        for index, value in enumerate(rows):
            builder.store(value, row(3, index), align=1)
        return context.get_dummy_value()

    signature = types.void(source, start, stride, target, at, target_stride)
    return (signature, generate) if source.dtype == target.dtype else None


def _define_operator(python_operators: tuple[Any, ...], on_floats: str | None, on_integers: str | None) -> None:
    def emit(builder: Any, vector: VectorType, left: Any, right: Any) -> Any:
        if _is_float(vector):
            return getattr(builder, str(on_floats))(left, right, flags=_FLOAT_FLAGS)
        unsigned_shift = on_integers == "ashr" and not vector.element.signed
        return getattr(builder, "lshr" if unsigned_shift else str(on_integers))(left, right)

    operation = primitive(lambda typing, left, right: _lanewise(emit, left, right))

    def choose(left, right):  # type: ignore[no-untyped-def]  # Numba wants the signature of the lambda below
        vector = _common_vector(left, right)
        if vector is not None and (on_floats if _is_float(vector) else on_integers):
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
