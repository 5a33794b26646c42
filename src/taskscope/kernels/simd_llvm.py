"""The vector type of `simd`, and the pieces of LLVM code that its operations are built from."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic, models, register_model

_FEATURES = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
HAS_AVX2 = "+avx2" in _FEATURES
# Eight lanes fill one AVX2 register or two NEON ones; sixteen would spill a radix-4 butterfly out of either set.
LANES = 16 if "+avx512f" in _FEATURES else 8


class VectorType(types.Type):  # type: ignore[misc]
    def __init__(self, element: Any, lanes: int = LANES) -> None:
        self.element, self.lanes = element, lanes
        super().__init__(f"vector({element} x {lanes})")


class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: VectorType) -> None:
        super().__init__(manager, vector, ir.VectorType(manager.lookup(vector.element).get_value_type(), vector.lanes))


register_model(VectorType)(_VectorModel)


def primitive(definition: Callable[..., Any]) -> Callable[..., Any]:
    """Define an operation by the LLVM code that it emits."""
    return intrinsic(definition)  # type: ignore[no-any-return]


def sized_primitive(definition: Callable[..., Any]) -> Callable[..., Any]:
    """A primitive whose last argument, the number of lanes, is a constant."""
    return intrinsic(prefer_literal=True)(definition)  # type: ignore[no-any-return]


def lane_count(lanes: Any) -> int:
    """A tuple stands for its length, which lets a kernel's caller choose the width."""
    return int(lanes.count if isinstance(lanes, types.UniTuple) else lanes.literal_value)


def is_float(vector: VectorType) -> bool:
    return isinstance(vector.element, types.Float)


def address_of(
    context: Any, builder: Any, array_type: Any, array: Any, offset_type: Any, offset: Any, lanes: int = LANES
) -> Any:
    data = context.make_array(array_type)(context, builder, array).data
    element = builder.gep(data, [context.cast(builder, offset, offset_type, types.intp)], inbounds=True)
    return builder.bitcast(element, context.get_value_type(VectorType(array_type.dtype, lanes)).as_pointer())


def block_row(context: Any, builder: Any, kinds: Any, values: Any, index: int, lanes: int) -> Any:
    """The address of row `index` in the block that `values` open with: an array, an offset and a stride."""
    origin, step = (context.cast(builder, values[place], kinds[place], types.intp) for place in (1, 2))
    offset = builder.add(origin, builder.mul(step, step.type(index)))
    return address_of(context, builder, kinds[0], values[0], types.intp, offset, lanes)


def shuffle(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(ir.IntType(32), len(lanes)), lanes))


def as_vector(context: Any, builder: Any, value: Any, value_type: Any, vector: VectorType) -> Any:
    if isinstance(value_type, VectorType):
        return value
    empty = ir.Constant(context.get_value_type(vector), ir.Undefined)
    scalar = context.cast(builder, value, value_type, vector.element)
    return shuffle(builder, builder.insert_element(empty, scalar, ir.IntType(32)(0)), empty, [0] * vector.lanes)


def common_vector(*operands: Any) -> VectorType | None:
    vectors = {operand for operand in operands if isinstance(operand, VectorType)}
    return vectors.pop() if len(vectors) == 1 else None


def compare(builder: Any, vector: VectorType, relation: str, left: Any, right: Any) -> Any:
    if is_float(vector):
        return builder.fcmp_ordered(relation, left, right)
    return (builder.icmp_signed if vector.element.signed else builder.icmp_unsigned)(relation, left, right)


def call_intrinsic(builder: Any, name: str, *values: Any) -> Any:
    shape = values[0].type
    declared = ir.FunctionType(shape, [shape] * len(values))
    full_name = f"llvm.{name}.v{shape.count}{shape.element.intrinsic_name}"
    return builder.call(cgutils.get_or_insert_function(builder.module, declared, full_name), values)


def lanewise(emit: Callable[..., Any], *operands: Any) -> Any:
    """Type and emit an operation on vectors of one type, with scalars spread over the lanes."""
    vector = common_vector(*operands)
    if vector is None:
        return None

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pairs = zip(values, signature.args, strict=True)
        return emit(builder, vector, *(as_vector(context, builder, value, kind, vector) for value, kind in pairs))

    return vector(*operands), generate


def converted(context: Any, builder: Any, value: Any, source: VectorType, element: Any) -> Any:
    target = VectorType(element, source.lanes)
    shape, wider = context.get_value_type(target), element.bitwidth > source.element.bitwidth
    if target == source:
        return value
    if is_float(source) and is_float(target):
        return (builder.fpext if wider else builder.fptrunc)(value, shape)
    if is_float(target):
        return (builder.sitofp if source.element.signed else builder.uitofp)(value, shape)
    if wider and not is_float(source):
        return (builder.sext if source.element.signed else builder.zext)(value, shape)
    whole = VectorType(types.int32, source.lanes)
    if is_float(source):
        value = builder.fptosi(value, context.get_value_type(whole))
    if element.bitwidth == whole.element.bitwidth:
        return value
    for name, limit in (("smin", element.maxval), ("smax", element.minval)):
        value = call_intrinsic(builder, name, value, ir.Constant(value.type, [limit] * source.lanes))
    return builder.trunc(value, shape)


def fold(builder: Any, combine: Callable[..., Any], vector: VectorType, value: Any, lanes: int) -> Any:
    """Combine the two halves of a vector until `lanes` are left."""
    while (width := value.type.count // 2) >= lanes:
        halves = [shuffle(builder, value, value, list(range(start, start + width))) for start in (0, width)]
        value = combine(builder, vector, *halves)
    return value


def transposed(builder: Any, rows: list[Any]) -> list[Any]:
    """Swap the off-diagonal sub-blocks at every scale."""
    for bit in (1 << power for power in range(LANES.bit_length() - 1)):
        upper = [LANES + lane - bit if lane & bit else lane for lane in range(LANES)]
        lower = [LANES + lane if lane & bit else lane + bit for lane in range(LANES)]
        for index in (index for index in range(LANES) if not index & bit):
            pair = rows[index], rows[index + bit]
            rows[index], rows[index + bit] = shuffle(builder, *pair, upper), shuffle(builder, *pair, lower)
    return rows
