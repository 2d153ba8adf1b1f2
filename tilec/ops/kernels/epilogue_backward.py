"""Takes a gradient back through C = epilogue(Kept), or through C = epilogue(Kept) * Up if `gated`."""

from collections.abc import Sequence
from typing import Any

import tilec.language as T
from tilec.ops.kernels.formula import Formula, captured_types
from tilec.ops.kernels.grids import blocks
from tilec.ops.kernels.product import Product
from tilec.ops.kernels.scores import tiles

TILE = 8, 256


@T.macro
def load_kept(Kept: Any, top: Any, left: Any, kept: Any) -> None:
    T.copy(Kept[top, left], kept)
    if Kept.dtype == "float16":  # it may have overflowed where the activation is flat
        for i, j in T.Parallel(*kept.shape):
            kept[i, j] = T.Select(kept[i, j] < T.float16.lowest, T.float16.lowest, kept[i, j])


def epilogue_backward(product: Product, gated: bool, learned: Sequence[int]) -> Any:
    """`Tensors` are the captured ones, and then a sum for the gradient of each that `learned` numbers."""
    M, N = T.dynamic("M, N")
    Matrix, captured = T.Tensor((M, N), product.dtype), product.captured
    Input = T.Tensor((M, N), product.kept_dtype)
    sum_types = captured_types([("float32", captured[slot][1]) for slot in learned], "sum", product.stride_type)

    @T.prim_func
    def epilogue_backward_kernel(
        DC: Matrix, Kept: Input, Up: Matrix, DKept: Matrix, DUp: Matrix, rows: T.int32,
        *Tensors: (*product.captured_types(), *sum_types),
    ) -> None:  # fmt: skip
        epilogue = Formula(product.epilogue, Tensors)
        sums = dict(zip(learned, Tensors[len(captured) :], strict=True))
        with blocks(product.is_huge, tiles(M, TILE[0]), tiles(N, TILE[1])) as (row, col):
            gradient, kept, up = (T.alloc_fragment(TILE, "float32") for _ in range(3))
            top, left = row * TILE[0], col * TILE[1]
            T.copy(DC[top, left], gradient)
            load_kept(Kept, top, left, kept)
            if gated:
                T.copy(Up[top, left], up)
                for i, j in T.Parallel(*TILE):
                    DUp[top + i, left + j] = gradient[i, j] * epilogue(kept[i, j])
                    gradient[i, j] *= up[i, j]
            for i, j in T.Parallel(*TILE):
                if not learned or (top + i < M and left + j < N):
                    kept[i, j] = epilogue.backward(gradient[i, j], (kept[i, j], (top + i) % rows, left + j), sums)
            T.copy(kept, DKept[top, left])

    return epilogue_backward_kernel
