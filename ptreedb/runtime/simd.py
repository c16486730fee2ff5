"""LLVM intrinsics for kernels: raw memory access, bit operations and SIMD vectors.

numba has no vector type, and its auto-vectorizer handles the search loops poorly. `Lanes` is an LLVM vector,
which LLVM lowers to the instruction set of the host CPU.

Planes are read in place from mapped files, so their kernels take raw addresses; the caller keeps the memory
alive. A word is an int64 with one bit for each of 64 rows, the first row in bit 0. A block is 16 words.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from ptreedb.runtime.jit import inline_kernel

CACHE_LINE_BYTES = 64
BLOCK_WORDS = 16
BLOCK_BYTES = 8 * BLOCK_WORDS
WIDE_LANES = 64  # The points of a leaf or the queries of a batch: one bit each in an int64 mask.
NARROW_LANES = 16  # Narrow enough to keep several vectors in registers.
FLOAT64_LANES = 8
# Two vector registers. On AVX-512, 16 lanes would leave the multipliers idle half of the time.
INT32_LANES = 32 if binding.get_host_cpu_features().get("avx512bw") else 16

WORD = ir.IntType(64)
_INT32, _BYTE, _BIT = ir.IntType(32), ir.IntType(8), ir.IntType(1)
_LLVM_TYPES = {
    types.uint8: _BYTE,
    types.uint16: ir.IntType(16),
    types.int32: _INT32,
    types.int64: WORD,
    types.float32: ir.FloatType(),
    types.float64: ir.DoubleType(),
}


class Lanes(types.Type):
    """The numba type of a vector of `width` values of type `element`."""

    def __init__(self, width: int, element: Any = types.float32) -> None:
        self.width, self.element = width, element
        self.vector = ir.VectorType(_LLVM_TYPES[element], width)
        self.suffix = f"v{width}{self.vector.element.intrinsic_name}"
        super().__init__(f"Lanes_{self.suffix}")


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        super().__init__(manager, lanes, lanes.vector)


TAG_BITS = 11

_word, _block = types.int64, Lanes(BLOCK_WORDS, types.int64)
_wide, _float64_lanes = Lanes(WIDE_LANES), Lanes(FLOAT64_LANES, types.float64)


def define_intrinsic(signature: Any) -> Callable[[Callable[..., Any]], Any]:
    """Return a decorator that turns `emit(builder, *values)` into an intrinsic with a fixed `signature`."""

    def decorate(emit: Callable[..., Any]) -> Any:
        typed = signature, _to_codegen(emit)
        definitions: list[Any] = [lambda _, a: typed, lambda _, a, b: typed, lambda _, a, b, c: typed]
        definition = definitions[len(signature.args) - 1]  # numba reads the arity from the parameters.
        definition.__name__, definition.__module__ = emit.__name__, emit.__module__
        return intrinsic(definition)

    return decorate


def _to_codegen(emit: Callable[..., Any]) -> Callable[..., Any]:
    """Adapt `emit(builder, *values)` to the signature of numba's code generators."""
    return lambda context, builder, signature, values: emit(builder, *values)


def _call_llvm(builder: Any, name: str, result_type: Any, *values: Any, fastmath: Any = ()) -> Any:
    function_type = ir.FunctionType(result_type, [value.type for value in values])
    function = cgutils.get_or_insert_function(builder.module, function_type, name)
    return builder.call(function, values, fastmath=fastmath)


def _broadcast(builder: Any, value: Any, lanes: Lanes) -> Any:
    """Return a scalar `value` in every lane. A vector is returned unchanged."""
    if isinstance(value.type, ir.VectorType):
        return value
    first = builder.insert_element(lanes.vector(ir.Undefined), value, _INT32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_INT32, lanes.width)(None))


def _define_broadcast(lanes: Lanes) -> Any:
    return define_intrinsic(lanes(lanes.element))(lambda builder, value: _broadcast(builder, value, lanes))


# Raw memory.


def _define_pointer_cast(element: Any) -> Any:
    return define_intrinsic(types.CPointer(element)(_word))(
        lambda builder, address: builder.inttoptr(address, _LLVM_TYPES[element].as_pointer())
    )


to_word_pointer = _define_pointer_cast(types.int64)
to_float_pointer = _define_pointer_cast(types.float64)
to_byte_pointer = _define_pointer_cast(types.uint8)
to_int32_pointer = _define_pointer_cast(types.int32)
to_uint16_pointer = _define_pointer_cast(types.uint16)

# numba omits its negative-index check for an unsigned index.
to_unsigned: Callable[[Any], int] = np.uint64  # type: ignore[assignment]
# numba compiles an inline kernel a second time for an argument that is an integer literal.
to_signed: Callable[[Any], int] = np.int64  # type: ignore[assignment]


@intrinsic
def get_address(_: Any, array: Any) -> Any:
    """Return the address of the first element of `array`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.ptrtoint(context.make_array(array)(context, builder, values[0]).data, WORD)

    return _word(array), emit


@define_intrinsic(types.void(_word))
def prefetch(builder: Any, address: Any) -> None:
    """Prefetch the cache line at `address`, which need not be valid."""
    read_access, max_locality, data_cache = map(_INT32, (0, 3, 1))
    pointer = builder.inttoptr(address, _BYTE.as_pointer())
    _call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, read_access, max_locality, data_cache)


@define_intrinsic(types.void(_word, _word, _word))
def copy_bytes(builder: Any, target: Any, source: Any, size: Any) -> None:
    pointers = (builder.inttoptr(address, _BYTE.as_pointer()) for address in (target, source))
    cgutils.raw_memcpy(builder, *pointers, size, 1)


@define_intrinsic(_word(_word))
def load_big_endian(builder: Any, address: Any) -> Any:
    return builder.bswap(builder.load(builder.inttoptr(address, WORD.as_pointer()), align=1))


@define_intrinsic(_word(_word))
def fetch_and_increment(builder: Any, address: Any) -> Any:
    """Atomically increment the int64 at `address`, and return its previous value."""
    return builder.atomic_rmw("add", builder.inttoptr(address, WORD.as_pointer()), WORD(1), "monotonic")


# Words and blocks. Blocks also support the operators &, |, ^ and +.


@define_intrinsic(_word(_word))
def popcount(builder: Any, word: Any) -> Any:
    return builder.ctpop(word)


@define_intrinsic(_word(_word))
def find_lowest_bit(builder: Any, word: Any) -> Any:
    """Return the index of the lowest set bit of a nonzero `word`."""
    return builder.cttz(word, _BIT(1))


@define_intrinsic(_word(_word))
def find_highest_bit(builder: Any, word: Any) -> Any:
    """Return the index of the highest set bit of a nonzero `word`."""
    return builder.sub(WORD(63), builder.ctlz(word, _BIT(1)))


broadcast_word = _define_broadcast(_block)


@define_intrinsic(_block(_word))
def load_block(builder: Any, address: Any) -> Any:
    return builder.load(builder.inttoptr(address, _block.vector.as_pointer()), align=1)


@define_intrinsic(types.void(_word, _block))
def store_block(builder: Any, address: Any, block: Any) -> None:
    builder.store(block, builder.inttoptr(address, _block.vector.as_pointer()), align=1)


@define_intrinsic(_word(_block))
def get_nonzero_mask(builder: Any, block: Any) -> Any:
    """Return 1 if any bit of `block` is set, else 0."""
    merged = _call_llvm(builder, f"llvm.vector.reduce.or.{_block.suffix}", WORD, block)
    return builder.zext(builder.icmp_unsigned("!=", merged, WORD(0)), WORD)


@define_intrinsic(_block(_block))
def popcount_block(builder: Any, block: Any) -> Any:
    return _call_llvm(builder, f"llvm.ctpop.{_block.suffix}", _block.vector, block)


@define_intrinsic(_word(_block))
def sum_block(builder: Any, block: Any) -> Any:
    return _call_llvm(builder, f"llvm.vector.reduce.add.{_block.suffix}", WORD, block)


def _define_block_operator(python_operator: Any, emit: Callable[..., Any]) -> None:
    type_callable(python_operator)(lambda context: lambda a, b: _block if a == b == _block else None)
    lower_builtin(python_operator, _block, _block)(_to_codegen(emit))


_define_block_operator(operator.and_, ir.IRBuilder.and_)
_define_block_operator(operator.or_, ir.IRBuilder.or_)
_define_block_operator(operator.xor, ir.IRBuilder.xor)
_define_block_operator(operator.add, ir.IRBuilder.add)


# Float vectors. A scalar operand is broadcast to every lane. Masks are int64, with one bit for each lane.


def _get_vector_pointer(context: Any, builder: Any, signature: Any, values: Any, lanes: Lanes) -> Any:
    """Return a pointer to `array[offset]`, for an intrinsic whose first arguments are (array, offset)."""
    data = context.make_array(signature.args[0])(context, builder, values[0]).data
    return builder.bitcast(builder.gep(data, [values[1]]), lanes.vector.as_pointer())


def _define_load(lanes: Lanes) -> Any:
    @intrinsic
    def load(_: Any, array: Any, offset: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return builder.load(_get_vector_pointer(context, builder, signature, values, lanes), align=4)

        return lanes(array, types.intp), emit

    return load


def _define_binary(emit: Callable[[Any, Any, Any], Any], result_type: Any = None) -> Any:
    @intrinsic
    def apply_binary(_: Any, left: Any, right: Any) -> Any:
        lanes = left if isinstance(left, Lanes) else right
        operand_types = (operand if operand == lanes else lanes.element for operand in (left, right))
        return (result_type or lanes)(*operand_types), _to_codegen(
            lambda builder, a, b: emit(builder, _broadcast(builder, a, lanes), _broadcast(builder, b, lanes))
        )

    return apply_binary


def _define_comparison(compare: Callable[..., Any], predicate: str) -> Any:
    def emit(builder: Any, a: Any, b: Any) -> Any:
        return builder.zext(
            builder.bitcast(compare(builder, predicate, a, b), ir.IntType(a.type.count)), WORD
        )

    return _define_binary(emit, _word)


def _define_bitwise_select(predicate: str) -> Any:
    def emit(builder: Any, a: Any, b: Any) -> Any:
        pair = [builder.bitcast(value, ir.VectorType(_INT32, a.type.count)) for value in (a, b)]
        return builder.bitcast(builder.select(builder.icmp_unsigned(predicate, *pair), *pair), a.type)

    return _define_binary(emit)


def _replace_low_bits(builder: Any, value: Any, tag: Any) -> Any:
    integers = ir.VectorType(_INT32, value.type.count)
    high_bits = builder.and_(builder.bitcast(value, integers), integers([-1 << TAG_BITS] * value.type.count))
    return builder.bitcast(builder.or_(high_bits, builder.bitcast(tag, integers)), value.type)


def _add_square(builder: Any, total: Any, value: Any) -> Any:
    return _call_llvm(builder, f"llvm.fmuladd.v{total.type.count}f32", total.type, value, value, total)


# Each takes (array, offset), where `array` is flat.
load = _define_load(_wide)
load_narrow = _define_load(Lanes(NARROW_LANES))
load_float64 = _define_load(_float64_lanes)

splat = _define_broadcast(_wide)
splat_float64 = _define_broadcast(_float64_lanes)

add = _define_binary(ir.IRBuilder.fadd)
subtract = _define_binary(ir.IRBuilder.fsub)
multiply = _define_binary(ir.IRBuilder.fmul)
add_square = _define_binary(_add_square)
minimum = _define_binary(lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), a, b))
maximum = _define_binary(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))

# For non-negative float32 only. Comparing bit patterns is faster, and orders NaN after infinity.
minimum_by_bits = _define_bitwise_select("<")
maximum_by_bits = _define_bitwise_select(">")
# Takes (lanes, tag), where the float `tag` has the bits of an integer below 2**TAG_BITS. A minimum carries its tag.
replace_low_bits = _define_binary(_replace_low_bits)

compare_less = _define_comparison(ir.IRBuilder.fcmp_ordered, "<")
compare_not_greater = _define_comparison(ir.IRBuilder.fcmp_unordered, "<=")  # True for NaN.


@intrinsic
def store(_: Any, array: Any, offset: Any, lanes: Any) -> Any:
    """Write `lanes` to the flat `array`, starting at `offset`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[2], _get_vector_pointer(context, builder, signature, values, lanes), align=4)

    return types.void(array, types.intp, lanes), emit


@intrinsic
def select_lanes(_: Any, mask: Any, if_set: Any, if_clear: Any) -> Any:
    """Return the lanes of `if_set` whose bit in `mask` is set, and the other lanes of `if_clear`."""
    lanes = if_clear

    def emit(builder: Any, word: Any, a: Any, b: Any) -> Any:
        flags = builder.bitcast(
            builder.trunc(word, ir.IntType(lanes.width)), ir.VectorType(_BIT, lanes.width)
        )
        return builder.select(flags, _broadcast(builder, a, lanes), b)

    return lanes(_word, if_set if if_set == lanes else lanes.element, lanes), _to_codegen(emit)


@intrinsic
def reduce_maximum(_: Any, lanes: Any) -> Any:
    """Return the maximum of all lanes, none of which may be NaN."""
    name = f"llvm.vector.reduce.fmax.{lanes.suffix}"
    return lanes.element(lanes), _to_codegen(
        lambda builder, vector: _call_llvm(builder, name, vector.type.element, vector, fastmath=["nnan"])
    )


@intrinsic
def sqrt(_: Any, lanes: Any) -> Any:
    return lanes(lanes), _to_codegen(
        lambda builder, vector: _call_llvm(builder, f"llvm.sqrt.{lanes.suffix}", vector.type, vector)
    )


@intrinsic
def gather_float64(_: Any, matrix: Any, row: Any, columns: Any, start: Any) -> Any:
    """Return matrix[row, columns[start : start + FLOAT64_LANES]]. `columns` is uint32."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        source, indices = (context.make_array(signature.args[i])(context, builder, values[i]) for i in (0, 2))
        result = _float64_lanes.vector(ir.Undefined)
        for lane in range(FLOAT64_LANES):
            column = builder.zext(
                builder.load(builder.gep(indices.data, [builder.add(values[3], WORD(lane))])), WORD
            )
            pointer = cgutils.get_item_pointer(context, builder, matrix, source, [values[1], column])
            result = builder.insert_element(result, builder.load(pointer), _INT32(lane))
        return result

    return _float64_lanes(matrix, types.intp, columns, types.intp), emit


# Integer vectors, with the conventions of the float vectors.


def _multiply_add_int16(builder: Any, a: Any, b: Any) -> Any:
    """Treat each lane as two int16, and return the sum of their two products. x86 has this as one instruction."""
    count = 2 * a.type.count
    halves = (builder.bitcast(value, ir.VectorType(ir.IntType(16), count)) for value in (a, b))
    products = builder.mul(*(builder.sext(value, ir.VectorType(_INT32, count)) for value in halves))
    return builder.add(
        *(builder.shuffle_vector(products, products, a.type(list(range(i, count, 2)))) for i in (0, 1))
    )


load_int32 = _define_load(Lanes(INT32_LANES, types.int32))
load_narrow_int32 = _define_load(Lanes(NARROW_LANES, types.int32))
splat_int32 = _define_broadcast(Lanes(INT32_LANES, types.int32))

add_int32 = _define_binary(ir.IRBuilder.add)
subtract_int32 = _define_binary(ir.IRBuilder.sub)
multiply_add_int16 = _define_binary(_multiply_add_int16)
minimum_int32 = _define_binary(lambda builder, a, b: builder.select(builder.icmp_signed("<", a, b), a, b))
maximum_int32 = _define_binary(lambda builder, a, b: builder.select(builder.icmp_signed(">", a, b), a, b))

compare_equal_int32 = _define_comparison(ir.IRBuilder.icmp_signed, "==")
compare_less_int32 = _define_comparison(ir.IRBuilder.icmp_signed, "<")
compare_not_greater_int32 = _define_comparison(ir.IRBuilder.icmp_signed, "<=")


def allocate_aligned(count: int) -> np.ndarray:
    """Return an uninitialized float32[count] that starts on a cache line."""
    padded = np.empty(count + CACHE_LINE_BYTES // 4, np.float32)
    start = -padded.__array_interface__["data"][0] % CACHE_LINE_BYTES // 4
    return padded[start : start + count]


@inline_kernel
def fill_tile(tile: np.ndarray, values: np.ndarray, origin: float, scale: float) -> None:
    """Write `(values - origin) * scale` to `tile`, a float32[WIDE_LANES], and zero the remaining lanes."""
    store(tile, 0, splat(0))
    for lane in range(len(values)):
        tile[lane] = (values[lane] - origin) * scale


# Scalar reductions that LLVM may reassociate, which lets it vectorize a loop. Unlike `fastmath`, they leave
# the loop's other arithmetic exact. The minimum and the maximum do not accept NaN.


def _define_fold(emit: Callable[[Any, Any, Any], Any]) -> Any:
    return intrinsic(lambda _, total, value: (total(total, total), _to_codegen(emit)))


def _define_extremum_fold(name: str) -> Any:
    return _define_fold(
        lambda builder, a, b: _call_llvm(
            builder, f"{name}.{a.type.intrinsic_name}", a.type, a, b, fastmath=["nnan", "nsz"]
        )
    )


fold_sum = _define_fold(lambda builder, a, b: builder.fadd(a, b, flags=["reassoc"]))
fold_minimum = _define_extremum_fold("llvm.minnum")
fold_maximum = _define_extremum_fold("llvm.maxnum")


@inline_kernel
def find_min_max(values: np.ndarray) -> tuple[float, float]:
    """Return the minimum and the maximum of `values`, which is not empty and has no NaN."""
    low = high = values[0]
    for i in range(len(values)):
        low, high = fold_minimum(low, values[i]), fold_maximum(high, values[i])
    return low, high


@inline_kernel
def permute_values(values: np.ndarray, order: np.ndarray, scratch: np.ndarray, out: np.ndarray) -> None:
    """Set `out[i] = values[order[i]]`. `out` may overlap `values`."""
    for i in range(len(order)):
        scratch[i] = values[order[i]]
    for i in range(len(order)):
        out[i] = scratch[i]
