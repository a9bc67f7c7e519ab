"""SIMD vectors of float32 for kernels, since numba has no vector type.

A count entry has four evidence components, and scoring applies the same operations to each. A
block of four floats is several times faster than four scalars, and a vector of four blocks (four
count entries) is twice as fast again.
"""

import operator
from collections.abc import Iterable
from functools import reduce
from typing import Any

from llvmlite import ir  # type: ignore[import-untyped]
from numba import typeof, types
from numba.extending import models, overload, register_model

from stream_nb.native.jit import intrinsic

#: One block of four floats (a narrow vector), or two or four blocks (a wide vector). It supports
#: +, -, * and /. The right operand is a vector or a scalar, and is broadcast if it is narrower.
type Vector = Any

#: The number of floats that `load_contiguous` returns.
CONTIGUOUS_SIZE = 8

_BLOCK_SIZE = 4
_INT32 = ir.IntType(32)
_FLOAT_BLOCK = ir.VectorType(ir.FloatType(), _BLOCK_SIZE)
_INTEGER_BLOCK = ir.VectorType(_INT32, _BLOCK_SIZE)
_ALLOW_FMA = ("contract",)  # LLVM may fuse a multiplication and an addition
_LOG2_CURVATURE = 11 / 32


class _VectorType(types.Type):
    def __init__(self, block_count: int) -> None:
        self.block_count = block_count
        self.float_type = ir.VectorType(ir.FloatType(), _BLOCK_SIZE * block_count)
        self.integer_type = ir.VectorType(_INT32, _BLOCK_SIZE * block_count)
        super().__init__(f"Vector{block_count}")


_NARROW_VECTOR = _VectorType(1)
_CONTIGUOUS_VECTOR = _VectorType(CONTIGUOUS_SIZE // _BLOCK_SIZE)
_PrimitiveModel: Any = models.PrimitiveModel
register_model(_VectorType)(
    lambda manager, vector_type: _PrimitiveModel(manager, vector_type, vector_type.float_type)
)


def _shuffle_vectors(builder: Any, first: Any, second: Any, indexes: Iterable[int]) -> Any:
    mask = list(indexes)
    return builder.shuffle_vector(first, second, ir.VectorType(_INT32, len(mask))(mask))


def _concatenate_blocks(builder: Any, blocks: list[Any]) -> Any:
    """Return `blocks` as one vector. Their number must be a power of two."""
    if len(blocks) == 1:
        return blocks[0]
    middle = len(blocks) // 2
    first_half = _concatenate_blocks(builder, blocks[:middle])
    second_half = _concatenate_blocks(builder, blocks[middle:])
    return _shuffle_vectors(builder, first_half, second_half, range(_BLOCK_SIZE * len(blocks)))


def _split_blocks(builder: Any, vector: Any) -> list[Any]:
    return [
        _shuffle_vectors(builder, vector, vector, range(start, start + _BLOCK_SIZE))
        for start in range(0, vector.type.count, _BLOCK_SIZE)
    ]


def _unpack_rows(builder: Any, rows: Any) -> list[Any]:
    """Return the indexes in `rows`, which is one index or a tuple of indexes."""
    if isinstance(rows.type, ir.ArrayType):
        return [builder.extract_value(rows, index) for index in range(rows.type.count)]
    return [rows]


def _get_block_pointers(
    context: Any, builder: Any, array_type: Any, array: Any, rows: Any
) -> list[Any]:
    data = context.make_array(array_type)(context, builder, array).data
    first_block = builder.bitcast(data, _FLOAT_BLOCK.as_pointer())
    return [builder.gep(first_block, [row]) for row in _unpack_rows(builder, rows)]


def _get_rows_type(rows: Any) -> Any:
    """Return the type that `rows` is cast to: int64, or a tuple of int64."""
    return typeof((0,) * len(rows) if isinstance(rows, types.BaseTuple) else 0)  # type: ignore[no-untyped-call]


@intrinsic
def load(_typing_context: Any, array: Any, rows: Any) -> Any:
    """Return elements `4 * row` to `4 * row + 3` of a contiguous float32 `array`.

    `rows` is one index, or a tuple with an index for each block of a wide vector.
    """

    def generate_code(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        pointers = _get_block_pointers(context, builder, array, *arguments)
        blocks = [builder.load(pointer, align=4) for pointer in pointers]
        return _concatenate_blocks(builder, blocks)

    return _VectorType(getattr(rows, "count", 1))(array, _get_rows_type(rows)), generate_code


@intrinsic
def store(_typing_context: Any, array: Any, rows: Any, vector: Any) -> Any:
    """Write `vector` to the elements that `load(array, rows)` reads."""

    def generate_code(context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        pointers = _get_block_pointers(context, builder, array, *arguments[:2])
        for block, pointer in zip(_split_blocks(builder, arguments[2]), pointers, strict=True):
            builder.store(block, pointer, align=4)

    return types.none(array, _get_rows_type(rows), vector), generate_code


def _get_contiguous_pointer(
    context: Any, builder: Any, array_type: Any, array: Any, offset: Any
) -> Any:
    data = context.make_array(array_type)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [offset]), _CONTIGUOUS_VECTOR.float_type.as_pointer())


@intrinsic
def load_contiguous(_typing_context: Any, array: Any, _offset: Any) -> Any:
    """Return CONTIGUOUS_SIZE elements of a contiguous float32 `array`, from the flat `offset`."""

    def generate_code(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.load(_get_contiguous_pointer(context, builder, array, *arguments), align=4)

    return _CONTIGUOUS_VECTOR(array, types.int64), generate_code


@intrinsic
def store_contiguous(_typing_context: Any, array: Any, _offset: Any, _vector: Any) -> Any:
    """Write `vector` to the elements that `load_contiguous(array, offset)` reads."""

    def generate_code(context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        pointer = _get_contiguous_pointer(context, builder, array, *arguments[:2])
        builder.store(arguments[2], pointer, align=4)

    return types.none(array, types.int64, _CONTIGUOUS_VECTOR), generate_code


@intrinsic
def make_contiguous_zeros(_typing_context: Any) -> Any:
    """Return a vector of CONTIGUOUS_SIZE zeros."""

    def generate_code(_context: Any, _builder: Any, _signature: Any, _arguments: Any) -> Any:
        return _CONTIGUOUS_VECTOR.float_type(None)

    return _CONTIGUOUS_VECTOR(), generate_code


@intrinsic
def get_element(_typing_context: Any, vector: Any, _index: Any) -> Any:
    """Return the element of `vector` at `index`."""

    def generate_code(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.extract_element(*arguments)

    return types.float32(vector, types.int64), generate_code


@intrinsic
def load_struct_rows(_typing_context: Any, array: Any, rows: Any) -> Any:
    """Return, as floats, the four int32 fields that start each of `rows` of a structured array."""
    result_type = _VectorType(len(rows))

    def generate_code(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        data = context.make_array(array)(context, builder, arguments[0]).data
        pointers = [builder.gep(data, [row]) for row in _unpack_rows(builder, arguments[1])]
        blocks = [
            builder.load(builder.bitcast(pointer, _INTEGER_BLOCK.as_pointer()), align=4)
            for pointer in pointers
        ]
        return builder.sitofp(_concatenate_blocks(builder, blocks), result_type.float_type)

    return result_type(array, _get_rows_type(rows)), generate_code


@intrinsic
def from_scalars(_typing_context: Any, _first: Any, _second: Any, _third: Any, _fourth: Any) -> Any:
    """Return the narrow vector of the four arguments."""

    def generate_code(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        vector = _FLOAT_BLOCK(ir.Undefined)
        for index, scalar in enumerate(arguments):
            vector = builder.insert_element(vector, scalar, _INT32(index))
        return vector

    return _NARROW_VECTOR(*[types.float32] * _BLOCK_SIZE), generate_code


@intrinsic
def sum_blocks(_typing_context: Any, vector: Any) -> Any:
    """Return the elementwise sum of the blocks of `vector`, as a narrow vector."""

    def generate_code(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return reduce(builder.fadd, _split_blocks(builder, arguments[0]))

    return _NARROW_VECTOR(vector), generate_code


@intrinsic
def sum_elements(_typing_context: Any, _vector: Any) -> Any:
    """Return the sum of the four elements of a narrow `vector`."""

    def generate_code(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        first, second, third, fourth = (
            builder.extract_element(arguments[0], _INT32(index)) for index in range(_BLOCK_SIZE)
        )
        return builder.fadd(builder.fadd(first, third), builder.fadd(second, fourth))

    return types.float32(_NARROW_VECTOR), generate_code


@intrinsic
def sqrt(_typing_context: Any, _vector: Any) -> Any:
    """Return the elementwise square root of a narrow `vector`."""

    def generate_code(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        name = "llvm.sqrt.v4f32"
        function_type = ir.FunctionType(_FLOAT_BLOCK, [_FLOAT_BLOCK])
        module = builder.module
        function = module.globals.get(name) or ir.Function(module, function_type, name)
        return builder.call(function, arguments)

    return _NARROW_VECTOR(_NARROW_VECTOR), generate_code


@intrinsic
def log2(_typing_context: Any, vector: Any) -> Any:
    """Return the elementwise binary logarithm, with an error below 0.008, and exactly 0 at 1.

    A float's bits are its exponent and then its mantissa. Read as an integer, they interpolate
    the logarithm linearly between powers of two. `_LOG2_CURVATURE * (m - 1) * (2 - m)` corrects
    that, for the mantissa m from 1 to 2.
    """

    def generate_code(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        def multiply_add(value: Any, factor: Any, addend: Any) -> Any:
            product = builder.fmul(value, factor, flags=_ALLOW_FMA)
            return builder.fadd(product, addend, flags=_ALLOW_FMA)

        floats = vector.float_type
        integers = vector.integer_type
        bits = builder.bitcast(arguments[0], integers)
        bits_of_one = integers(0x3F800000)
        mantissa_bits = builder.or_(builder.and_(bits, integers(0x7FFFFF)), bits_of_one)
        mantissa = builder.bitcast(mantissa_bits, floats)
        slope = multiply_add(mantissa, floats(-_LOG2_CURVATURE), floats(3 * _LOG2_CURVATURE))
        correction = multiply_add(mantissa, slope, floats(-2 * _LOG2_CURVATURE))
        scaled_estimate = builder.sitofp(builder.sub(bits, bits_of_one), floats)
        return multiply_add(scaled_estimate, floats(2**-23), correction)

    return vector(vector), generate_code


@intrinsic
def multiply_by_sign(_typing_context: Any, vector: Any, _signs: Any) -> Any:
    """Return `vector`, negated where `signs` is negative. `multiply_by_sign(x, x)` is `abs(x)`."""

    def generate_code(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        bits, signs = (builder.bitcast(argument, vector.integer_type) for argument in arguments)
        sign_bits = builder.and_(signs, vector.integer_type(-(2**31)))
        return builder.bitcast(builder.xor(bits, sign_bits), vector.float_type)

    return vector(vector, vector), generate_code


def _overload_operator(python_operator: Any, instruction: str) -> None:
    """Implement `python_operator` for vectors with the LLVM `instruction`."""

    @intrinsic
    def apply_instruction(_typing_context: Any, left: Any, right: Any) -> Any:
        def generate_code(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
            repeat_count = left.block_count // right.block_count
            broadcast = _concatenate_blocks(builder, [arguments[1]] * repeat_count)
            return getattr(builder, instruction)(arguments[0], broadcast, flags=_ALLOW_FMA)

        return left(left, right), generate_code

    # Not annotated, because numba requires the same signature as the implementation's.
    def select_implementation(left, right):  # type: ignore[no-untyped-def]
        if not isinstance(left, _VectorType):
            return None
        if isinstance(right, _VectorType):
            return lambda left, right: apply_instruction(left, right)
        return lambda left, right: apply_instruction(left, from_scalars(right, right, right, right))

    overload(python_operator, inline="always")(select_implementation)


_overload_operator(operator.add, "fadd")
_overload_operator(operator.sub, "fsub")
_overload_operator(operator.mul, "fmul")
_overload_operator(operator.truediv, "fdiv")
