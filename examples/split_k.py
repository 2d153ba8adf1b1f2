"""A GEMM whose output has too few tiles to fill the GPU, so that several blocks share each one."""

import tilec.language as T


def split_k(M, N, K, splits, block_M=128, block_N=128, block_K=64, stages=3, threads=128, dtype="bfloat16"):
    """C += A @ B^T in float32. Each of `splits` blocks takes a part of K, and adds its share atomically."""
    steps = T.ceildiv(K, block_K * splits)

    @T.prim_func
    def split_k_kernel(A: T.Tensor((M, K), dtype), B: T.Tensor((N, K), dtype), C: T.Tensor((M, N), "float32")):
        with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M), splits, threads=threads) as (col, row, part):
            a = T.alloc_shared((block_M, block_K), dtype)
            b = T.alloc_shared((block_N, block_K), dtype)
            acc = T.alloc_fragment((block_M, block_N), "float32")
            T.clear(acc)
            for step in T.Pipelined(part * steps, (part + 1) * steps, num_stages=stages):
                T.copy(A[row * block_M, step * block_K], a)
                T.copy(B[col * block_N, step * block_K], b)
                T.gemm(a, b, acc, transpose_B=True)
            T.atomic_add(C[row * block_M, col * block_N], acc)

    return split_k_kernel
