"""The innermost loops of a product with 16-bit or 32-bit weights, as vector code that numba compiles.

A tile multiplies a few rows of activations by a few rows of weights, with all of its sums in
registers. Weights are upcast to float32 as they are loaded, which is exact.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

CPU_FEATURES = {name for name, present in binding.get_host_cpu_features().items() if present}
LANES = 16 if "avx512f" in CPU_FEATURES else 8
ROWS, WEIGHT_ROWS = (4, 6) if LANES == 16 else (4, 3)  # as many as the registers hold

BFLOAT16, FLOAT16, FLOAT32 = range(3)  # the codes of the weights' dtypes

_FLOAT, _I32, _I64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)
_FLOATS = ir.VectorType(_FLOAT, LANES)
_FAST_MATH_FLAGS = ("contract", "reassoc")


class _Tile:
    """Emits the IR of one tile. `arguments` are addresses and counts.

    Rows past the last valid row repeat it, and are not stored.
    """

    def __init__(self, builder: Any, rows: int, dtype: int, arguments: list[Any]) -> None:
        self.builder, self.dtype, self.item_size = builder, dtype, 4 if dtype == FLOAT32 else 2
        vectors, weight, scalars, self.width, self.stride, self.rows_left, self.weights_left = arguments
        self.vectors = [self._get_row_address(vectors, index, self.rows_left, self.width, 4) for index in range(rows)]
        self.scalars = [self._get_row_address(scalars, index, self.rows_left, self.stride, 4) for index in range(rows)]
        self.weight = [
            self._get_row_address(weight, index, self.weights_left, self.width, self.item_size)
            for index in range(WEIGHT_ROWS)
        ]

    def emit_dot_products(self) -> None:
        """scalars[row, n] = vectors[row] · weight[n]"""
        builder, zero = self.builder, ir.Constant(_FLOATS, None)
        accumulators = [[cgutils.alloca_once_value(builder, zero) for _ in self.weight] for _ in self.vectors]
        with cgutils.for_range_slice(builder, _I64(0), self.width, _I64(LANES)) as (column, _):
            upcast = [self._load_weights(address, column) for address in self.weight]
            for address, totals in zip(self.vectors, accumulators, strict=True):
                row = builder.load(self._get_pointer(address, column, 4, _FLOATS), align=4)
                for weights, total in zip(upcast, totals, strict=True):
                    builder.store(self._multiply_add(builder.load(total), row, weights), total)
        reduce = self._declare_function(f"llvm.vector.reduce.fadd.v{LANES}f32", _FLOAT, _FLOAT, _FLOATS)
        for address, totals in zip(self.scalars, accumulators, strict=True):
            for n, total in enumerate(totals):
                value = builder.call(reduce, [_FLOAT(0), builder.load(total)], fastmath=_FAST_MATH_FLAGS)
                builder.store(value, self._get_pointer(address, self._clamp_index(n, self.weights_left), 4, _FLOAT))

    def emit_weighted_sums(self) -> None:
        """vectors[row] += Σ scalars[row, n] × weight[n]"""
        builder = self.builder
        factors = [[self._broadcast_factor(row, n) for n in range(WEIGHT_ROWS)] for row in self.scalars]
        with cgutils.for_range_slice(builder, _I64(0), self.width, _I64(LANES)) as (column, _):
            pointers = [self._get_pointer(row, column, 4, _FLOATS) for row in self.vectors]
            totals = [builder.load(pointer, align=4) for pointer in pointers]
            for n, address in enumerate(self.weight):
                weights = self._load_weights(address, column)
                totals = [self._multiply_add(t, f[n], weights) for t, f in zip(totals, factors, strict=True)]
            for total, pointer in zip(totals, pointers, strict=True):
                builder.store(total, pointer, align=4)

    def _load_weights(self, row: Any, column: Any) -> Any:
        builder, bytes_ = self.builder, ir.IntType(8).as_pointer()
        next_tile = self._get_pointer(
            row, builder.add(column, builder.mul(self.width, _I64(WEIGHT_ROWS))), self.item_size, ir.IntType(8)
        )
        prefetch = self._declare_function("llvm.prefetch.p0", ir.VoidType(), bytes_, _I32, _I32, _I32)
        builder.call(prefetch, [next_tile, _I32(0), _I32(2), _I32(1)])  # the next tile's, into the L2 cache
        if self.dtype == FLOAT32:
            return builder.load(self._get_pointer(row, column, 4, _FLOATS), align=4)
        vector_type = ir.VectorType(ir.HalfType() if self.dtype == FLOAT16 else ir.IntType(16), LANES)
        stored, integers = (
            builder.load(self._get_pointer(row, column, 2, vector_type), align=2),
            ir.VectorType(_I32, LANES),
        )
        if self.dtype == FLOAT16:
            return builder.fpext(stored, _FLOATS)
        shifted = builder.shl(builder.zext(stored, integers), ir.Constant(integers, [16] * LANES))
        return builder.bitcast(shifted, _FLOATS)

    def _broadcast_factor(self, row: Any, n: int) -> Any:
        builder = self.builder
        value = builder.load(self._get_pointer(row, self._clamp_index(n, self.weights_left), 4, _FLOAT))
        value = builder.select(builder.icmp_signed("<", _I64(n), self.weights_left), value, _FLOAT(0))
        first = builder.insert_element(ir.Constant(_FLOATS, None), value, _I32(0))
        return builder.shuffle_vector(first, first, ir.Constant(ir.VectorType(_I32, LANES), None))

    def _multiply_add(self, total: Any, left: Any, right: Any) -> Any:
        return self.builder.fadd(
            total, self.builder.fmul(left, right, flags=_FAST_MATH_FLAGS[:1]), flags=_FAST_MATH_FLAGS[:1]
        )

    def _clamp_index(self, index: int, count: Any) -> Any:
        is_inside = self.builder.icmp_signed("<", _I64(index), count)
        return self.builder.select(is_inside, _I64(index), self.builder.sub(count, _I64(1)))

    def _get_row_address(self, start: Any, index: int, count: Any, length: Any, size: int) -> Any:
        offset = self.builder.mul(self._clamp_index(index, count), length)
        return self.builder.add(start, self.builder.mul(offset, _I64(size)))

    def _get_pointer(self, row: Any, index: Any, size: int, element_type: Any) -> Any:
        address = self.builder.add(row, self.builder.mul(index, _I64(size)))
        return self.builder.inttoptr(address, element_type.as_pointer())

    def _declare_function(self, name: str, result: Any, *arguments: Any) -> Any:
        signature = ir.FunctionType(result, arguments)
        return cgutils.get_or_insert_function(self.builder.module, signature, name)


def _make_intrinsic(emit: Callable[[_Tile], None]) -> Any:
    def generate_code(_: Any, builder: Any, __: Any, arguments: list[Any]) -> None:
        dtype, *rest = arguments
        with builder.if_else(builder.icmp_signed("==", rest[-2], _I64(1))) as (one, several):
            for branch, rows in ((one, 1), (several, ROWS)):
                with branch:
                    for code in (BFLOAT16, FLOAT16, FLOAT32):
                        with builder.if_then(builder.icmp_signed("==", dtype, _I64(code))):
                            emit(_Tile(builder, rows, code, rest))

    def resolve_signature(  # numba requires named parameters
        _: Any, dtype: Any, vectors: Any, weight: Any, scalars: Any, width: Any, stride: Any, rows: Any, weights: Any
    ) -> Any:
        return types.void(*[types.int64] * 8), generate_code

    return intrinsic(resolve_signature)


compute_tile_dots, accumulate_tile_sums = (
    _make_intrinsic(_Tile.emit_dot_products),
    _make_intrinsic(_Tile.emit_weighted_sums),
)
