"""LLVM intrinsics for operations that numba does not generate: prefetch, row accumulation and memcpy.

Each `_define_*` function receives numba types, and returns a signature and a code generator.
"""

from collections.abc import Callable
from typing import Any, cast

from llvmlite import ir
from numba import types
from numba.core.cgutils import get_item_pointer, get_or_insert_function, raw_memcpy
from numba.extending import intrinsic

from recommender.native.arrays import Array

_SUMS_PER_ROW = 3
ACCUMULATOR_ROW_WIDTH = _SUMS_PER_ROW + 1  # the sums, then a key

_BYTE = ir.IntType(8)
_INT32 = ir.IntType(32)
_FLOAT_ROW = ir.VectorType(ir.FloatType(), ACCUMULATOR_ROW_WIDTH)
_INTEGER_ROW = ir.VectorType(_INT32, ACCUMULATOR_ROW_WIDTH)

# The arguments of llvm.prefetch that follow the address.
_PREFETCH_FOR_READ = _INT32(0)
_PREFETCH_MAX_LOCALITY = _INT32(3)
_PREFETCH_DATA_CACHE = _INT32(1)


def emit_address(
    context: Any, builder: Any, array_type: Any, array: Any, offset: Any, unit_type: Any = None
) -> Any:
    """Emit a pointer to `offset` values past the start of the contiguous `array`, with no bounds check.

    The values have the LLVM type `unit_type`, by default the array's element type.
    """
    data = context.make_array(array_type)(context, builder, array).data
    if unit_type is not None:
        data = builder.bitcast(data, unit_type.as_pointer())
    return builder.gep(data, [offset])


def _define_prefetch(_: Any, array_type: Any, row_type: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        array, row = arguments
        array_struct = context.make_array(array_type)(context, builder, array)
        indexes = [row] + [context.get_constant(types.intp, 0)] * (array_type.ndim - 1)
        row_pointer = get_item_pointer(context, builder, array_type, array_struct, indexes)
        address = builder.bitcast(row_pointer, _BYTE.as_pointer())
        function_type = ir.FunctionType(ir.VoidType(), [address.type, _INT32, _INT32, _INT32])
        function = get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        builder.call(function, [address, _PREFETCH_FOR_READ, _PREFETCH_MAX_LOCALITY, _PREFETCH_DATA_CACHE])

    return types.void(array_type, types.intp), generate_code


def _define_accumulate_row(_: Any, table_type: Any, row_type: Any, addends_type: Any, key_type: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        table, row, addends, key = arguments
        address = emit_address(context, builder, table_type, table, row, _FLOAT_ROW)
        addend_row = _FLOAT_ROW(None)
        for lane in range(_SUMS_PER_ROW):
            addend = builder.extract_value(addends, lane)
            addend_row = builder.insert_element(addend_row, addend, _INT32(lane))
        key_row = builder.insert_element(_INTEGER_ROW(None), key, _INT32(_SUMS_PER_ROW))
        sum_row = builder.bitcast(builder.fadd(builder.load(address, align=4), addend_row), _INTEGER_ROW)
        # The sums are non-negative, also as integers, so the maximum with `key_row`'s zeros preserves them.
        maximum_row = builder.select(builder.icmp_signed(">", key_row, sum_row), key_row, sum_row)
        builder.store(builder.bitcast(maximum_row, _FLOAT_ROW), address, align=4)

    signature = types.void(table_type, types.intp, types.UniTuple(types.float32, _SUMS_PER_ROW), types.int32)
    return signature, generate_code


def _define_copy_bytes(
    _: Any,
    target_type: Any,
    target_offset_type: Any,
    source_type: Any,
    source_offset_type: Any,
    count_type: Any,
) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        target, target_offset, source, source_offset, byte_count = arguments
        target_address = emit_address(context, builder, target_type, target, target_offset, _BYTE)
        source_address = emit_address(context, builder, source_type, source, source_offset, _BYTE)
        raw_memcpy(builder, target_address, source_address, byte_count, itemsize=1)

    return types.void(target_type, types.intp, source_type, types.intp, types.intp), generate_code


prefetch = cast(Callable[[Array, Any], None], intrinsic(_define_prefetch))
"""prefetch(array, row): start loading `array[row]` into the CPU cache. `row` may be out of bounds."""

accumulate_row = cast(Callable[[Array, Any, tuple[Any, ...], Any], None], intrinsic(_define_accumulate_row))
"""accumulate_row(table, row, addends, key): add three `addends` to a row's sums, and keep the greater key.

`table` is a flat float32 array with ACCUMULATOR_ROW_WIDTH values per row. `key` is an int32 that must be the
bit pattern of a positive, normal float32.
"""

copy_bytes = cast(Callable[[Array, Any, Array, Any, Any], None], intrinsic(_define_copy_bytes))
"""copy_bytes(target, target_offset, source, source_offset, byte_count): memcpy, with offsets in bytes.

Bounds are not checked, and the ranges must not overlap. Slice assignment would allocate, and a loop is slow.
"""
