"""Processor instructions that numba does not expose."""

from typing import Any

from llvmlite import ir  # type: ignore[import-untyped]
from numba import types
from numba.core import cgutils

from stream_nb.native.jit import intrinsic

#: A buffer that is read with `load_uint64` must end with these bytes, so that no load overruns it.
PADDING = bytes(8)

_INT8 = ir.IntType(8)
_INT32 = ir.IntType(32)
_INT64 = ir.IntType(64)


def _get_pointer(context: Any, builder: Any, array_type: Any, arguments: Any, pointee: Any) -> Any:
    """Return a `pointee` pointer to `array[index]`, where `arguments` starts with both."""
    data = context.make_array(array_type)(context, builder, arguments[0]).data
    return builder.bitcast(builder.gep(data, [arguments[1]]), pointee.as_pointer())


@intrinsic
def load_uint64(_typing_context: Any, buffer: Any, _offset: Any) -> Any:
    """Return `buffer[offset : offset + 8]` as a little-endian integer. The load is unaligned."""

    def generate_code(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.load(_get_pointer(context, builder, buffer, arguments, _INT64), align=1)

    return types.uint64(buffer, types.int64), generate_code


@intrinsic
def copy_bytes(
    _typing_context: Any, source: Any, _start: Any, target: Any, _offset: Any, _size: Any
) -> Any:
    """Copy `size` bytes from `source[start:]` to `target[offset:]`. The two must not overlap."""

    def generate_code(context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        source_pointer = _get_pointer(context, builder, source, arguments[:2], _INT8)
        target_pointer = _get_pointer(context, builder, target, arguments[2:], _INT8)
        cgutils.raw_memcpy(builder, target_pointer, source_pointer, arguments[4], 1)  # type: ignore[no-untyped-call]

    return types.none(source, types.int64, target, types.int64, types.int64), generate_code


@intrinsic
def count_trailing_zeros(_typing_context: Any, _bits: Any) -> Any:
    """Return the index of the lowest set bit of `bits`, or 64 if `bits` is 0."""

    def generate_code(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], ir.IntType(1)(0))

    return types.int64(types.uint64), generate_code


@intrinsic
def prefetch(_typing_context: Any, array: Any, _index: Any) -> Any:
    """Start loading `array[index]` into the CPU cache. An `index` out of bounds is harmless."""

    def generate_code(context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        pointer = _get_pointer(context, builder, array, arguments, _INT8)
        function_type = ir.FunctionType(ir.VoidType(), [pointer.type, _INT32, _INT32, _INT32])
        function = builder.module.declare_intrinsic("llvm.prefetch.p0", fnty=function_type)
        # The operands select a read, maximum temporal locality, and the data cache.
        builder.call(function, [pointer, _INT32(0), _INT32(3), _INT32(1)])

    return types.none(array, types.int64), generate_code
