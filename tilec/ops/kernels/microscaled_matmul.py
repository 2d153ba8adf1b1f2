"""C = epilogue((A * ScaleA) @ (B * ScaleB) * Factors + Bias), in MXFP8, MXFP4 or NVFP4 stored [M, K] and [N, K]."""

from dataclasses import dataclass
from typing import Any

import tilec.language as T
from tilec.hardware.tcgen05 import SCALE_ATOM, SCALED_ROWS, SCALES_IN_CELL
from tilec.hardware.tma import MAX_BOX
from tilec.math import cdiv
from tilec.ops.kernels.grids import blocks
from tilec.ops.kernels.product import Product, bias_type, finisher
from tilec.ops.kernels.scores import tiles

ATOM = SCALE_ATOM // MAX_BOX, MAX_BOX  # the scales of 128 rows by 4 blocks, as a box that TMA can move
BLOCKS = {"float8_e8m0fnu": 32, "float8_e4m3fn": 16}  # the values that share a scale of each type


@dataclass(frozen=True)
class Microscaling:
    a_dtype: str = "float8_e4m3fn"
    b_dtype: str = "float8_e4m3fn"
    scale_dtype: str = "float8_e8m0fnu"
    factors: int = 0  # tensors of one float32, by which the sums are multiplied

    def atoms(self, rows: Any, depth: Any) -> tuple[Any, ...]:
        return cdiv(rows, SCALED_ROWS), cdiv(depth, SCALES_IN_CELL * BLOCKS[self.scale_dtype]), *ATOM


def microscaled_matmul(
    product: Product, scaling: Microscaling, block_M: int = 128, block_N: int = 128, block_K: int = 128,
    stages: int = 2, threads: int = 256,
) -> Any:  # fmt: skip
    """A tile's sides are multiples of 128, except that one shorter tile may cover all of M."""
    M, N, K = T.dynamic("M, N, K")

    @T.prim_func
    def microscaled_matmul_kernel(
        A: product.matrices("a", 1, (M, K), dtype=scaling.a_dtype),
        B: product.matrices("b", 1, (N, K), dtype=scaling.b_dtype),
        ScaleA: T.Tensor(scaling.atoms(M, K), scaling.scale_dtype),
        ScaleB: T.Tensor(scaling.atoms(N, K), scaling.scale_dtype),
        Bias: bias_type(product, 1, M, N),
        C: T.Tensor((1, M, N), product.dtype),
        *Others: (*[T.Tensor((1,), "float32")] * scaling.factors, *product.captured_types()),
    ) -> None:
        with blocks(product.is_huge, tiles(N, block_N), tiles(M, block_M), threads=threads) as (col, row):
            a, b = T.alloc_shared((block_M, block_K), A.dtype), T.alloc_shared((block_N, block_K), B.dtype)
            scale_a = T.alloc_shared(scaling.atoms(block_M, block_K), ScaleA.dtype)
            scale_b = T.alloc_shared(scaling.atoms(block_N, block_K), ScaleB.dtype)
            acc = T.alloc_fragment((block_M, block_N), "float32")
            T.assume(K > 0)
            T.use_swizzle(8)
            T.clear(acc)
            for step in T.Pipelined(tiles(K, block_K), num_stages=stages):
                T.copy(A[0, row * block_M, step * block_K], a)
                T.copy(B[0, col * block_N, step * block_K], b)
                T.copy(ScaleA[row * scale_a.shape[0], step * scale_a.shape[1], 0, 0], scale_a)
                T.copy(ScaleB[col * scale_b.shape[0], step * scale_b.shape[1], 0, 0], scale_b)
                T.gemm(a, b, acc, transpose_B=True, scale_A=T.tiled_scales(scale_a), scale_B=T.tiled_scales(scale_b))
            for Factor in Others[: scaling.factors]:
                for i, j in T.Parallel(block_M, block_N):
                    acc[i, j] *= Factor[0]
            finisher(product, Bias, None, Others[scaling.factors :], M)(acc, C, 0, row * block_M, col * block_N)

    return microscaled_matmul_kernel
