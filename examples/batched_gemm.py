"""Batched products of any type, with B stored [K, N]. wgmma reads 8- and 32-bit types only along K; tilec copes."""

import tilec.language as T


def batched_gemm(batch, M, N, K, dtype, out_dtype, block_M=128, block_N=128, block_K=64, stages=3, threads=256):
    """C[n] = A[n] @ B[n]."""

    @T.prim_func
    def batched_kernel(
        A: T.Tensor((batch, M, K), dtype), B: T.Tensor((batch, K, N), dtype), C: T.Tensor((batch, M, N), out_dtype)
    ):
        with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M), batch, threads=threads) as (col, row, n):
            a, b = T.alloc_shared((block_M, block_K), dtype), T.alloc_shared((block_K, block_N), dtype)
            acc = T.alloc_fragment((block_M, block_N), "int32" if dtype == "int8" else "float32")
            T.clear(acc)
            for step in T.Pipelined(T.ceildiv(K, block_K), num_stages=stages):
                T.copy(A[n, row * block_M, step * block_K], a)
                T.copy(B[n, step * block_K, col * block_N], b)
                T.gemm(a, b, acc)
            T.copy(acc, C[n, row * block_M, col * block_N])

    return batched_kernel
