"""C = epilogue((A * ScaleA) @ (B * ScaleB) + Bias), on 8-bit floats stored [M, K] and [N, K].

The tensor cores keep only about 14 bits of such a sum. So each 128 of K start afresh, and are scaled into a second
accumulator.
"""

from dataclasses import dataclass
from typing import Any

import tilec.language as T
from tilec.ops.kernels.formula import captured_types
from tilec.ops.kernels.product import Product, bias_type, finisher, matrices
from tilec.ops.kernels.scores import tiles

GROUP = 128
LEAST_BOX = 4  # scales; TMA moves no fewer


@dataclass(frozen=True)
class Scaling:
    a_dtype: str = "float8_e4m3fn"
    b_dtype: str = "float8_e4m3fn"
    a_by_block: bool = True  # a scale for each 1 x 128 of A, and not for each row
    b_by_block: bool = True  # one for each 128 x 128 of B, and not for each column
    fast_accum: bool = False  # no second accumulator, which scales by block cannot do without


@T.macro
def scale_along(dim: int, Scale: Any, first: Any, acc: Any) -> None:
    factors = T.alloc_fragment(acc.shape[dim], "float32")
    T.copy(Scale[first], factors)
    for i, j in T.Parallel(*acc.shape):
        acc[i, j] *= factors[(i, j)[dim]]


def scaled_matmul(
    product: Product, scaling: Scaling, block_M: int = 128, block_N: int = 256, stages: int = 4, threads: int = 256
) -> Any:
    """`block_N` divides 128, or is a multiple of it. The product's type is that of C.

    Scales by block are stored [K / 128, M or more] and [N / 128, K / 128].
    """
    M, N, K, rows, a_pitch, b_pitch = T.dynamic("M, N, K, scale_a_rows, scale_a_pitch, scale_b_pitch")
    a_scales = ((T.ceildiv(K, GROUP), rows), (a_pitch, 1)) if scaling.a_by_block else ((M,), (a_pitch,))
    b_scales = ((T.ceildiv(N, GROUP), T.ceildiv(K, GROUP)), (b_pitch, 1)) if scaling.b_by_block else ((N,), (b_pitch,))
    width = block_N if scaling.fast_accum else min(block_N, GROUP)
    slices = tuple(range(block_N // width))

    @T.prim_func
    def scaled_matmul_kernel(
        A: matrices("a", 1, (M, K), scaling.a_dtype),
        B: matrices("b", 1, (N, K), scaling.b_dtype),
        ScaleA: T.StridedTensor(*a_scales, "float32"),
        ScaleB: T.StridedTensor(*b_scales, "float32"),
        Bias: bias_type(product, 1, M, N),
        C: T.Tensor((1, M, N), product.dtype),
        *Captured: captured_types(product.captured),
    ) -> None:
        with T.Kernel(tiles(N, block_N), tiles(M, block_M), threads=threads) as (col, row):
            a, b = T.alloc_shared((block_M, GROUP), A.dtype), T.alloc_shared((block_N, GROUP), B.dtype)
            scale_a, scale_b = T.alloc_shared(block_M, "float32"), T.alloc_shared((len(slices), LEAST_BOX), "float32")
            acc, part = T.alloc_fragment((block_M, block_N), "float32"), T.alloc_fragment((block_M, width), "float32")
            scales = [T.alloc_fragment(block_M, "float32") for _ in slices]
            top, left = row * block_M, col * block_N
            T.use_swizzle(8)
            T.clear(acc)
            for step in T.Pipelined(tiles(K, GROUP), num_stages=stages):
                T.copy(A[0, top, step * GROUP], a)
                T.copy(B[0, left, step * GROUP], b)
                if scaling.a_by_block:
                    T.copy(ScaleA[step, top], scale_a)
                if scaling.b_by_block:
                    T.copy(ScaleB[left // GROUP, step // LEAST_BOX * LEAST_BOX], scale_b)
                if scaling.fast_accum:
                    T.gemm(a, b, acc, transpose_B=True)
                for n in () if scaling.fast_accum else slices:
                    T.gemm(a, b[n * width : (n + 1) * width, :], part, transpose_B=True, clear_accum=True)
                    if n == 0:  # under the GEMM
                        for i in T.Parallel(block_M):
                            for each in slices:
                                of_b = scale_b[each, step % LEAST_BOX] if scaling.b_by_block else 1.0
                                scales[each][i] = of_b * (scale_a[i] if scaling.a_by_block else 1.0)
                    for i, j in T.Parallel(block_M, width):
                        acc[i, n * width + j] += part[i, j] * scales[n][i]
            if not scaling.a_by_block:
                scale_along(0, ScaleA, top, acc)
            if not scaling.b_by_block:
                scale_along(1, ScaleB, left, acc)
            finisher(product, Bias, None, Captured, M)(acc, C, 0, top, left)

    return scaled_matmul_kernel
