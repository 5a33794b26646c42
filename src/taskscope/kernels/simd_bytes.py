"""SIMD operations on bytes. Shuffles stay within 16 bytes, as the processor's quick ones do."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from taskscope.kernels.simd_llvm import HAS_AVX2, VectorType, block_row, converted, primitive, shuffle

BYTE_BLOCK = 16


def _interleaved(builder: Any, first: Any, second: Any) -> list[Any]:
    """Elements of the two vectors in turn: from the lower half of every 16 bytes, and from the upper half."""
    count, half = first.type.count, 64 // first.type.element.width
    lanes = [start + lane for start in range(0, count, 2 * half) for lane in range(half)]
    return [
        shuffle(builder, first, second, [lane + upper + other for lane in lanes for other in (0, count)])
        for upper in (0, half)
    ]


def _joined(builder: Any, first: Any, *second: Any) -> Any:
    """One vector, or two end to end."""
    return shuffle(builder, first, second[0], list(range(2 * first.type.count))) if second else first


def _packed(builder: Any, name: str, first: Any, second: Any) -> Any:
    narrow = ir.VectorType(ir.IntType(first.type.element.width // 2), 2 * first.type.count)
    declared = ir.FunctionType(narrow, [first.type, second.type])
    function = cgutils.get_or_insert_function(builder.module, declared, f"llvm.x86.avx2.{name}")
    return builder.call(function, [first, second])


@primitive
def pair_products(typing: Any, first: Any, second: Any, weights: Any) -> Any:
    """first * a + second * b as int32, where the int32 `weights` holds two int16, a then b.

    The lanes come out of order, and `to_bytes` restores it. The compiler makes this one pmaddwd a register.
    """
    result = VectorType(types.int32, first.lanes)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        count = first.lanes // 2
        words, whole = (ir.VectorType(ir.IntType(bits), count) for bits in (16, 32))
        pair = builder.bitcast(values[2], ir.VectorType(words.element, 2))
        factors = builder.sext(shuffle(builder, pair, pair, [0, 1] * (count // 2)), whole)

        def sums(widened: Any) -> Any:
            products = builder.mul(builder.sext(builder.bitcast(widened, words), whole), factors)
            return builder.add(*(shuffle(builder, products, products, list(range(odd, count, 2))) for odd in (0, 1)))

        halves = [
            _joined(builder, *map(sums, _interleaved(builder, pairs, ir.Constant(pairs.type, None))))
            for pairs in _interleaved(builder, values[0], values[1])
        ]
        return _joined(builder, *halves)

    return result(first, second, types.int32), generate


@primitive
def to_bytes(typing: Any, vector: Any) -> Any:
    """int32 lanes in the order of `pair_products`, clipped to bytes and back in their own order."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        if not HAS_AVX2:
            order = np.arange(vector.lanes).reshape(4, -1, 4).swapaxes(0, 1).ravel().tolist()
            return converted(context, builder, shuffle(builder, values[0], values[0], order), vector, types.uint8)
        # Given the lines above, the compiler finds these packs too, but among fifteen needless instructions.
        results = []
        for quarters in np.arange(vector.lanes).reshape(4, -1, 8).swapaxes(0, 1).tolist():
            parts = [shuffle(builder, values[0], values[0], lanes) for lanes in quarters]
            words = _packed(builder, "packssdw", *parts[:2]), _packed(builder, "packssdw", *parts[2:])
            results.append(_packed(builder, "packuswb", *words))
        return _joined(builder, *results)

    return VectorType(types.uint8, vector.lanes)(vector), generate


@primitive
def transpose_bytes(typing: Any, source: Any, starts: Any, stride: Any, target: Any, ats: Any, step: Any) -> Any:
    """Like `simd.transpose`, for two squares of `BYTE_BLOCK` bytes a side at once.

    `starts` and `ats` are tuples: of two offsets, or of one where the squares lie side by side.
    """

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def rows(first: int, index: int) -> list[Any]:
            array, offsets, distance = signature.args[first : first + 3]
            ats = cgutils.unpack_tuple(builder, values[first + 1])
            blocks, lanes = [(values[first], at, values[first + 2]) for at in ats], 2 * BYTE_BLOCK // len(ats)
            return [
                block_row(context, builder, (array, offsets.dtype, distance), each, index, lanes) for each in blocks
            ]

        def turned(vectors: list[Any]) -> list[Any]:
            """Depth first, which needs the fewest registers."""
            if len(vectors) == 1:
                return vectors
            half = len(vectors) // 2
            pairs = [_interleaved(builder, *pair) for pair in zip(vectors[:half], vectors[half:], strict=True)]
            return [column for part in zip(*pairs, strict=True) for column in turned(list(part))]

        loaded = [[builder.load(row, align=1) for row in rows(0, index)] for index in range(BYTE_BLOCK)]
        for index, vector in enumerate(turned([_joined(builder, *pair) for pair in loaded])):
            places = rows(3, index)
            for lanes, row in zip(np.arange(2 * BYTE_BLOCK).reshape(len(places), -1).tolist(), places, strict=True):
                builder.store(shuffle(builder, vector, vector, lanes), row, align=1)
        return context.get_dummy_value()

    return types.void(source, starts, stride, target, ats, step), generate
