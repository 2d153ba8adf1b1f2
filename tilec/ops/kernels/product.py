"""What the matrix products share: how their operands are stored, and what is done to a finished sum."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import tilec.language as T
from tilec.ops.kernels.formula import Formula, captured_types
from tilec.ops.kernels.keeping import keeps_float32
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

    def captured_types(self) -> tuple[Any, ...]:
        return captured_types(self.captured, size_type=self.stride_type)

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
        T.copy(acc, C[n, top, left])

    return finish
