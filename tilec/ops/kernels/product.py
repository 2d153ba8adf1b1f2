"""What the matrix products share: how their operands are stored, and what is done to a finished sum."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import tilec.language as T
from tilec.ops.kernels.formula import Formula, captured_types
from tilec.ops.kernels.keeping import keeps_float32
from tilec.ops.kernels.packed import Coding, decode
from tilec.ops.kernels.scores import tiles

ALIGNMENT = 8  # elements; a box of 16-bit ones starts at a multiple of this


@dataclass(frozen=True)
class Product:
    """All that is compiled in. No size and no stride is."""

    dtype: str = "bfloat16"
    a_is_km: bool = False  # A is stored [K, M]
    b_is_nk: bool = True  # B is stored [N, K], as a linear layer's weight is
    batched: bool = False
    bias: tuple[str, int] | None = None  # its type and rank: [N], or [batch, M, N]
    epilogue: str = ""
    captured: tuple[tuple[str, int], ...] = ()
    keeps: bool = False  # what the epilogue was given is stored too, for the gradient
    wide: bool = False  # the result is float32
    coding: Coding | None = None  # B is packed, and its tables come before the captured tensors
    is_huge: ClassVar[bool] = False

    @property
    def stride_type(self) -> str:
        return "int64" if self.is_huge else "int32"

    @property
    def out_dtype(self) -> str:
        return "float32" if self.wide else self.dtype

    @property
    def kept_dtype(self) -> str:
        return "float32" if keeps_float32(self.epilogue, self.dtype) else self.dtype

    def stages_result(self, rows: int) -> bool:
        """With packed weights the sums lie transposed in the registers, so that each store would move two bytes."""
        return self.coding is not None and not self.wide and rows >= 128

    def captured_types(self) -> tuple[Any, ...]:
        return captured_types(self.captured, size_type=self.stride_type)

    def right_types(self, count: Any, K: Any, N: Any) -> tuple[Any, tuple[Any, ...]]:
        """Of B, and of the tables that decode it."""
        if self.coding is None:
            return self.matrices("b", count, (K, N), self.b_is_nk), ()
        count = T.dynamic("b_count") if count is None else count
        return self.coding.codes_type(count), self.coding.table_types(count)

    def matrices(
        self, name: str, count: Any, shape: Sequence[Any], is_transposed: bool = False, dtype: str | None = None
    ) -> Any:
        """So many matrices, with contiguous rows as stored. A count of None is the tensor's own."""
        count = T.dynamic(f"{name}_count") if count is None else count
        strides = *T.dynamic(f"{name}_stride, {name}_pitch", self.stride_type), 1
        return T.StridedTensor((count, *(shape[::-1] if is_transposed else shape)), strides, dtype or self.dtype)


class HugeProduct(Product):
    """Its strides have 64 bits, and all its tiles lie along the grid's x."""

    is_huge = True


def shared_tile(shape: tuple[int, int], dtype: str, is_transposed: bool) -> Any:
    return T.alloc_shared(shape[::-1] if is_transposed else shape, dtype)


def corner(Matrices: Any, n: Any, row: Any, column: Any, is_transposed: bool) -> Any:
    """A lone matrix serves the whole batch."""
    return Matrices[T.min(n, Matrices.shape[0] - 1), *((column, row) if is_transposed else (row, column))]


def right_tile(product: Product, shape: tuple[int, int], is_held: bool) -> Any:
    """A decoded tile may be held in registers, from which mma.sync and wgmma take it."""
    if is_held:
        return T.alloc_fragment(shape[::-1], product.dtype)
    return shared_tile(shape, product.dtype, product.b_is_nk)


def load_right(product: Product, B: Any, Tables: Sequence[Any], n: Any, first: Any, left: Any, b: Any) -> None:
    if product.coding:
        decode(product.coding, B, Tables, n, first, left, b)
    else:
        T.copy(corner(B, n, first, left, product.b_is_nk), b)


def inwards(tile: Any, block: int, length: Any) -> Any:
    """A tile's first index. The last one moves back over its neighbour, and the two store the same values there.

    TMA takes four times as long over a row beyond the tensor's end as over a real one.
    """
    return T.min(tile * block, T.max(tiles(length, ALIGNMENT) * ALIGNMENT - block, 0))


def bias_type(product: Product, batch: Any, M: Any, N: Any) -> Any:
    dtype, rank = product.bias or (product.dtype, 1)
    return T.Tensor((N,), dtype) if rank == 1 else product.matrices("bias", batch, (M, N), dtype=dtype)


def finisher(product: Product, Bias: Any, Kept: Any, Captured: Sequence[Any], rows: Any) -> Any:
    """Where a batch has been stacked into one matrix, the epilogue counts within each `rows` of it."""
    epilogue = Formula(product.epilogue, Captured)

    @T.macro
    def finish(acc: Any, C: Any, n: Any, top: Any, left: Any) -> None:
        if product.bias and product.bias[1] == 1:
            bias = T.alloc_fragment(acc.shape[1:], Bias.dtype)
            T.copy(Bias[left], bias)
            for i, j in T.Parallel(*acc.shape):
                acc[i, j] += bias[j]
        elif product.bias:
            for i, j in T.Parallel(*acc.shape):
                acc[i, j] += Bias[n, top + i, left + j]
        if product.keeps:
            T.copy(acc, Kept[n, top, left])
        if product.epilogue:
            for i, j in T.Parallel(*acc.shape):
                acc[i, j] = epilogue(acc[i, j], (top + i) % rows, left + j)
        if product.stages_result(acc.shape[0]):
            staged = T.alloc_shared(acc.shape, C.dtype)
            T.copy(acc, staged)
            T.copy(staged, C[n, top, left])
        else:
            T.copy(acc, C[n, top, left])

    return finish
