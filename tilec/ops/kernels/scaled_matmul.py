"""C = epilogue((A * ScaleA) @ (B * ScaleB) + Bias), on 8-bit floats stored [M, K] and [N, K].

The tensor cores keep only about 14 bits of such a sum. So each 128 of K start afresh, and are scaled into a second
accumulator.
"""

import itertools
from dataclasses import dataclass
from typing import Any

import tilec.language as T
from tilec.ops.kernels.grids import blocks
from tilec.ops.kernels.product import Product, bias_type, finisher, inwards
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
    product: Product, scaling: Scaling, block_M: int = 128, block_N: int = 256, block_K: int = GROUP, stages: int = 4,
    threads: int = 256,
) -> Any:  # fmt: skip
    """`block_N` divides 128, or is a multiple of it, and `block_K` is 128, 256 or 512. The product's type is that of C.

    Scales by block are stored [K / 128, M or more] and [N / 128, K / 128].
    """
    assert GROUP % block_N == 0 or block_N % GROUP == 0
    M, N, K, rows = T.dynamic("M, N, K, scale_a_rows")
    a_pitch, b_pitch = T.dynamic("scale_a_pitch, scale_b_pitch", product.stride_type)
    a_scales = ((T.ceildiv(K, GROUP), rows), (a_pitch, 1)) if scaling.a_by_block else ((M,), (a_pitch,))
    b_scales = ((T.ceildiv(N, GROUP), T.ceildiv(K, GROUP)), (b_pitch, 1)) if scaling.b_by_block else ((N,), (b_pitch,))
    width = block_N if scaling.fast_accum else min(block_N, GROUP)
    slices, groups = tuple(range(block_N // width)), tuple(range(block_K // GROUP))

    @T.prim_func
    def scaled_matmul_kernel(
        A: product.matrices("a", 1, (M, K), dtype=scaling.a_dtype),
        B: product.matrices("b", 1, (N, K), dtype=scaling.b_dtype),
        ScaleA: T.StridedTensor(*a_scales, "float32"),
        ScaleB: T.StridedTensor(*b_scales, "float32"),
        Bias: bias_type(product, 1, M, N),
        C: T.Tensor((1, M, N), product.dtype),
        *Captured: product.captured_types(),
    ) -> None:
        with blocks(product.is_huge, tiles(N, block_N), tiles(M, block_M), threads=threads) as (col, row):
            a, b = T.alloc_shared((block_M, block_K), A.dtype), T.alloc_shared((block_N, block_K), B.dtype)
            scale_a = T.alloc_shared((len(groups), block_M), "float32")
            scale_b = T.alloc_shared((len(slices), LEAST_BOX), "float32")
            acc = T.alloc_fragment((block_M, block_N), "float32")
            parts = [T.alloc_fragment((block_M, width), "float32") for _ in groups]
            scales = [[T.alloc_fragment(block_M, "float32") for _ in groups] for _ in slices]
            top, left = inwards(row, block_M, M), col * block_N
            T.use_swizzle(8)
            T.clear(acc)
            for step in T.Pipelined(tiles(K, block_K), num_stages=stages):
                first = step * len(groups)
                T.copy(A[0, top, step * block_K], a)
                T.copy(B[0, left, step * block_K], b)
                if scaling.a_by_block:
                    T.copy(ScaleA[first, top], scale_a)
                if scaling.b_by_block:
                    T.copy(ScaleB[left // GROUP, first // LEAST_BOX * LEAST_BOX], scale_b)
                if scaling.fast_accum:
                    T.gemm(a, b, acc, transpose_B=True)
                for n in () if scaling.fast_accum else slices:
                    for g in groups:
                        along_n, along_k = slice(n * width, (n + 1) * width), slice(g * GROUP, (g + 1) * GROUP)
                        T.gemm(a[:, along_k], b[along_n, along_k], parts[g], transpose_B=True, clear_accum=True)
                    if n == 0:  # under the GEMMs
                        for i in T.Parallel(block_M):
                            for each, g in itertools.product(slices, groups):
                                of_b = scale_b[each, first % LEAST_BOX + g] if scaling.b_by_block else 1.0
                                scales[each][g][i] = of_b * (scale_a[g, i] if scaling.a_by_block else 1.0)
                    for g in groups:
                        for i, j in T.Parallel(block_M, width):
                            acc[i, n * width + j] += parts[g][i, j] * scales[n][g][i]
            if not scaling.a_by_block:
                scale_along(0, ScaleA, top, acc)
            if not scaling.b_by_block:
                scale_along(1, ScaleB, left, acc)
            finisher(product, Bias, None, Captured, M)(acc, C, 0, top, left)

    return scaled_matmul_kernel
