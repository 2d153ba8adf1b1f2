"""C = activation(A @ Gate) * (A @ Up). The two products share each tile of A, and meet in registers."""

from typing import Any

import tilec.language as T
from tilec.ops.kernels.formula import Formula
from tilec.ops.kernels.grids import blocks
from tilec.ops.kernels.product import Product, corner, inwards, shared_tile
from tilec.ops.kernels.scores import tiles


def gated_matmul(
    product: Product, block_M: int = 128, block_N: int = 128, block_K: int = 64, stages: int = 4, threads: int = 256
) -> Any:
    """The product's epilogue is the activation."""
    M, N, K = T.dynamic("M, N, K")
    dtype, a_is_km, b_is_nk = product.dtype, product.a_is_km, product.b_is_nk

    @T.prim_func
    def gated_matmul_kernel(
        A: product.matrices("a", 1, (M, K), a_is_km),
        Gate: product.matrices("gate", 1, (K, N), b_is_nk),
        Up: product.matrices("up", 1, (K, N), b_is_nk),
        C: T.Tensor((1, M, N), product.out_dtype),
        KeptGate: T.Tensor((1, M, N), product.kept_dtype),
        KeptUp: T.Tensor((1, M, N), dtype),
        *Captured: product.captured_types(),
    ) -> None:
        activation = Formula(product.epilogue, Captured)
        with blocks(product.is_huge, tiles(N, block_N), tiles(M, block_M), threads=threads) as (col, row):
            a = shared_tile((block_M, block_K), dtype, a_is_km)
            w_gate, w_up = (shared_tile((block_K, block_N), dtype, b_is_nk) for _ in range(2))
            gate, up = (T.alloc_fragment((block_M, block_N), "float32") for _ in range(2))
            top, left = inwards(row, block_M, M), inwards(col, block_N, N)
            T.use_swizzle(8)
            T.clear(gate)
            T.clear(up)
            for step in T.Pipelined(tiles(K, block_K), num_stages=stages):
                T.copy(corner(A, 0, top, step * block_K, a_is_km), a)
                T.copy(corner(Gate, 0, step * block_K, left, b_is_nk), w_gate)
                T.copy(corner(Up, 0, step * block_K, left, b_is_nk), w_up)
                T.gemm(a, w_gate, gate, transpose_A=a_is_km, transpose_B=b_is_nk)
                T.gemm(a, w_up, up, transpose_A=a_is_km, transpose_B=b_is_nk)
            if product.keeps:
                T.copy(gate, KeptGate[0, top, left])
                T.copy(up, KeptUp[0, top, left])
            for i, j in T.Parallel(block_M, block_N):
                C[0, top + i, left + j] = activation(gate[i, j]) * up[i, j]

    return gated_matmul_kernel
