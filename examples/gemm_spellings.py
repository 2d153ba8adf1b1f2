"""The plain GEMM as other people would write it. The compiler gives each the same schedule.

All compute C = A @ B.T. gemm_bias_activation.py is one more, with a fused epilogue.
"""

import tilec.language as T


def gemm_bare(M, N, K, block_M=128, block_N=128, block_K=64, stages=3, threads=128, dtype="bfloat16"):
    """Rows along x, B loaded before A, and no hint at all: no staging tile, block order or warp policy."""

    @T.prim_func
    def gemm_kernel(A: T.Tensor((M, K), dtype), B: T.Tensor((N, K), dtype), C: T.Tensor((M, N), dtype)):
        with T.Kernel(T.ceildiv(M, block_M), T.ceildiv(N, block_N), threads=threads) as (row, col):
            acc = T.alloc_fragment((block_M, block_N), "float32")
            T.clear(acc)
            b = T.alloc_shared((block_N, block_K), dtype)
            a = T.alloc_shared((block_M, block_K), dtype)
            for step in T.Pipelined(T.ceildiv(K, block_K), num_stages=stages):
                T.copy(B[col * block_N, step * block_K], b)
                T.copy(A[row * block_M, step * block_K], a)
                T.gemm(a, b, acc, transpose_B=True)
            T.copy(acc, C[row * block_M, col * block_N])

    return gemm_kernel


@T.macro
def load(tensor, top, left, tile):
    for i, j in T.Parallel(*tile.shape):
        tile[i, j] = tensor[top + i, left + j]


@T.macro
def store(tile, tensor, top, left):
    for i, j in T.Parallel(*tile.shape):
        tensor[top + i, left + j] = tile[i, j]


def gemm_macros(M, N, K, block_M=128, block_N=128, block_K=64, stages=3, threads=128, dtype="bfloat16"):
    """Macros that move one element at a time, a grid of one dimension, and a first step that clears the sum."""
    columns = T.ceildiv(N, block_N)

    @T.prim_func
    def gemm_kernel(A: T.Tensor((M, K), dtype), B: T.Tensor((N, K), dtype), C: T.Tensor((M, N), dtype)):
        with T.Kernel(T.ceildiv(M, block_M) * columns, threads=threads) as tile:
            a = T.alloc_shared((block_M, block_K), dtype)
            b = T.alloc_shared((block_N, block_K), dtype)
            acc = T.alloc_fragment((block_M, block_N), "float32")
            top, left = tile // columns * block_M, tile % columns * block_N
            for step in T.Pipelined(T.ceildiv(K, block_K), num_stages=stages):
                load(A, top, step * block_K, a)
                load(B, left, step * block_K, b)
                T.gemm(a, b, acc, transpose_B=True, policy=T.GemmWarpPolicy.FullRow, clear_accum=step == 0)
            store(acc, C, top, left)

    return gemm_kernel


def gemm_dynamic(block_M=128, block_N=128, block_K=64, stages=3, threads=128, dtype="bfloat16"):
    """One build for all sizes. The result is narrowed in registers before it is staged."""
    M, N, K = T.dynamic("M"), T.dynamic("N"), T.dynamic("K")

    @T.prim_func
    def gemm_kernel(A: T.Tensor((M, K), dtype), B: T.Tensor((N, K), dtype), C: T.Tensor((M, N), dtype)):
        with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M), threads=threads) as (col, row):
            a = T.alloc_shared((block_M, block_K), dtype)
            b = T.alloc_shared((block_N, block_K), dtype)
            acc = T.alloc_fragment((block_M, block_N), "float32")
            narrow = T.alloc_fragment((block_M, block_N), dtype)
            staged = T.alloc_shared((block_M, block_N), dtype)
            T.fill(acc, 0)
            for step in T.Pipelined(T.ceildiv(K, block_K), num_stages=stages):
                T.copy(A[row * block_M, step * block_K], a)
                T.copy(B[col * block_N, step * block_K], b)
                T.gemm(a, b, acc, transpose_B=True, policy=T.GemmWarpPolicy.FullRow)
            T.copy(acc, narrow)
            T.copy(narrow, staged)
            T.copy(staged, C[row * block_M, col * block_N])

    return gemm_kernel
