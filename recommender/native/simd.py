"""Fixed-width SIMD vectors for kernels. LLVM lowers them to the instructions that the CPU supports.

Vectors support + - * & | and < <= > >=. The right operand, a vector or a scalar, is converted to the left
operand's type. Each `_define_*` function receives numba types, and returns a signature and a code generator.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import numpy as np
from llvmlite import ir
from numba import types
from numba.core.cgutils import get_or_insert_function
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from recommender.native.arrays import Array
from recommender.native.intrinsics import emit_address

# Lane counts. Each must be a power of two, or LLVM splits the vector.
VECTOR_WIDTH = 16
DOUBLE_VECTOR_WIDTH = 32
CACHE_LINE_BYTES = 64  # also the lane count of the `*_cache_line` functions
Vector = Any

_COMPARISONS = {operator.lt: "<", operator.le: "<=", operator.gt: ">", operator.ge: ">="}
_ARITHMETIC = {
    operator.add: "add",
    operator.sub: "sub",
    operator.mul: "mul",
    operator.and_: "and_",
    operator.or_: "or_",
}


def get_padded_length(count: int) -> int:
    """Return an array length that allows a vector load or store at any offset up to `count`."""
    return count + CACHE_LINE_BYTES


def round_up_to_vector_width(count: int) -> int:
    """Return the smallest multiple of VECTOR_WIDTH that is at least `count`."""
    return (count + VECTOR_WIDTH - 1) // VECTOR_WIDTH * VECTOR_WIDTH


def allocate_aligned_zeros(count: int, dtype: type[np.generic] = np.float32) -> Array:
    """Return `count` zeros that start at a cache line boundary, so that no vector spans two lines."""
    buffer = np.zeros(count + CACHE_LINE_BYTES, dtype)
    address = buffer.__array_interface__["data"][0]
    padding_bytes = -address % CACHE_LINE_BYTES
    start = padding_bytes // buffer.itemsize
    return buffer[start : start + count]


class _VectorType(types.Type):
    """The numba type of a vector with `width` lanes of `dtype`."""

    def __init__(self, dtype: Any, width: int = VECTOR_WIDTH) -> None:
        self.dtype = dtype
        self.width = width
        super().__init__(f"Vector({dtype}, {width})")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    """Represents a `_VectorType` as an LLVM vector."""

    def __init__(self, manager: Any, vector_type: _VectorType) -> None:
        llvm_type = ir.VectorType(manager.lookup(vector_type.dtype).get_value_type(), vector_type.width)
        super().__init__(manager, vector_type, llvm_type)  # type: ignore[no-untyped-call]


def _emit_conversion(
    context: Any, builder: Any, value: Any, source_type: Any, target_type: _VectorType
) -> Any:
    """Broadcast a scalar `value`, or widen a vector of booleans or unsigned integers, to `target_type`."""
    if source_type == target_type:
        return value
    llvm_type = context.get_value_type(target_type)
    if isinstance(source_type, _VectorType):
        if target_type.dtype in types.real_domain:
            return builder.uitofp(value, llvm_type)
        return builder.zext(value, llvm_type)
    index_type = ir.IntType(32)
    scalar = context.cast(builder, value, source_type, target_type.dtype)
    vector = builder.insert_element(llvm_type(None), scalar, index_type(0))
    zero_indexes = ir.VectorType(index_type, target_type.width)(None)
    return builder.shuffle_vector(vector, vector, zero_indexes)


def _create_operator_typer(operation: Any, _: Any) -> Any:
    def infer_result_type(left_type: Any, right_type: Any) -> Any:
        if not isinstance(left_type, _VectorType):
            return None
        if operation in _COMPARISONS:
            return _VectorType(types.boolean, left_type.width)
        return left_type

    return infer_result_type


def _emit_operator(operation: Any, context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    left_type, right_type = signature.args
    left = arguments[0]
    right = _emit_conversion(context, builder, arguments[1], right_type, left_type)
    is_float = left_type.dtype in types.real_domain
    if operation in _COMPARISONS:
        compare = builder.fcmp_ordered if is_float else builder.icmp_signed
        return compare(_COMPARISONS[operation], left, right)
    if is_float:
        return getattr(builder, "f" + _ARITHMETIC[operation])(left, right, flags=["contract"])
    return getattr(builder, _ARITHMETIC[operation])(left, right)


for _operation in _COMPARISONS | _ARITHMETIC:
    type_callable(_operation)(partial(_create_operator_typer, _operation))
    lower_builtin(_operation, _VectorType, types.Any)(partial(_emit_operator, _operation))


def _create_load_intrinsic(width: int) -> Any:
    def define_load(_: Any, array_type: Any, offset_type: Any) -> Any:
        def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            array, offset = arguments
            address = emit_address(context, builder, array_type, array, offset)
            pointer_type = context.get_value_type(signature.return_type).as_pointer()
            return builder.load(builder.bitcast(address, pointer_type), align=1)

        return _VectorType(array_type.dtype, width)(array_type, types.intp), generate_code

    return intrinsic(define_load)


def _define_store(_: Any, array_type: Any, offset_type: Any, vector_type: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        array, offset, vector = arguments
        address = emit_address(context, builder, array_type, array, offset)
        pointer_type = context.get_value_type(vector_type).as_pointer()
        builder.store(vector, builder.bitcast(address, pointer_type), align=1)

    return types.void(array_type, types.intp, _VectorType(array_type.dtype, vector_type.width)), generate_code


def _create_broadcast_intrinsic(width: int) -> Any:
    def define_broadcast(_: Any, scalar_type: Any) -> Any:
        def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return _emit_conversion(context, builder, arguments[0], scalar_type, signature.return_type)

        return _VectorType(scalar_type, width)(scalar_type), generate_code

    return intrinsic(define_broadcast)


def _define_maximum(_: Any, left_type: Any, right_type: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        left, right = arguments
        return builder.select(builder.fcmp_ordered(">", left, right), left, right)

    return left_type(left_type, left_type), generate_code


def _define_reduce_max(_: Any, vector_type: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        function_type = ir.FunctionType(ir.FloatType(), [arguments[0].type])
        function_name = f"llvm.vector.reduce.fmax.v{VECTOR_WIDTH}f32"
        function = get_or_insert_function(builder.module, function_type, function_name)
        return builder.call(function, arguments, fastmath=["nnan"])

    return types.float32(_VectorType(types.float32)), generate_code


def _define_to_bitmask(_: Any, vector_type: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.zext(builder.bitcast(arguments[0], ir.IntType(VECTOR_WIDTH)), ir.IntType(64))

    return types.int64(_VectorType(types.boolean)), generate_code


def _define_count_trailing_zeros(_: Any, bitmask_type: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        is_zero_undefined = ir.IntType(1)(0)
        return builder.cttz(arguments[0], is_zero_undefined)

    return types.int64(types.int64), generate_code


load_vector = cast(Callable[[Array, Any], Vector], _create_load_intrinsic(VECTOR_WIDTH))
"""load_vector(array, offset): load from a contiguous `array` at a flat `offset`, with no bounds check."""

load_double_vector = cast(Callable[[Array, Any], Vector], _create_load_intrinsic(DOUBLE_VECTOR_WIDTH))
"""As `load_vector`, with DOUBLE_VECTOR_WIDTH lanes."""

load_cache_line = cast(Callable[[Array, Any], Vector], _create_load_intrinsic(CACHE_LINE_BYTES))
"""As `load_vector`, with CACHE_LINE_BYTES lanes."""

store_vector = cast(Callable[[Array, Any, Vector], None], intrinsic(_define_store))
"""store_vector(array, offset, vector): store a `vector` of any width, addressed as in `load_vector`."""

broadcast = cast(Callable[[Any], Vector], _create_broadcast_intrinsic(VECTOR_WIDTH))
"""broadcast(scalar): return a vector with `scalar` in every lane."""

broadcast_double_vector = cast(Callable[[Any], Vector], _create_broadcast_intrinsic(DOUBLE_VECTOR_WIDTH))
"""As `broadcast`, with DOUBLE_VECTOR_WIDTH lanes."""

broadcast_cache_line = cast(Callable[[Any], Vector], _create_broadcast_intrinsic(CACHE_LINE_BYTES))
"""As `broadcast`, with CACHE_LINE_BYTES lanes."""

maximum = cast(Callable[[Vector, Vector], Vector], intrinsic(_define_maximum))
"""maximum(left, right): return the lane-wise maximum of two float vectors."""

reduce_max = cast(Callable[[Vector], float], intrinsic(_define_reduce_max))
"""reduce_max(vector): return the maximum of VECTOR_WIDTH float32 lanes, none of which may be NaN."""

to_bitmask = cast(Callable[[Vector], int], intrinsic(_define_to_bitmask))
"""to_bitmask(vector): return the VECTOR_WIDTH results of a comparison as an integer, with a bit per lane."""

count_trailing_zeros = cast(Callable[[int], int], intrinsic(_define_count_trailing_zeros))
"""count_trailing_zeros(bitmask): return the index of the lowest set bit."""
