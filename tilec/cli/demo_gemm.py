"""The program that `tilec demo` compiles."""

# The annotations of a tile program are values, which no type checker can read.
# mypy: disable-error-code="valid-type, untyped-decorator, misc"

from typing import Any

import tilec.language as T


def matmul(M: int, N: int, K: int, block_M: int = 128, block_N: int = 128, block_K: int = 32) -> Any:
    @T.prim_func
    def matmul_kernel(
        A: T.Tensor((M, K), "float16"), B: T.Tensor((K, N), "float16"), C: T.Tensor((M, N), "float16")
    ) -> None:
        with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M), threads=128) as (col, row):
            a = T.alloc_shared((block_M, block_K), "float16")
            b = T.alloc_shared((block_K, block_N), "float16")
            acc = T.alloc_fragment((block_M, block_N), "float32")
            staged = T.alloc_shared((block_M, block_N), "float16")
            T.clear(acc)
            for step in T.Pipelined(T.ceildiv(K, block_K), num_stages=3):
                T.copy(A[row * block_M, step * block_K], a)
                T.copy(B[step * block_K, col * block_N], b)
                T.gemm(a, b, acc)
            T.copy(acc, staged)
            T.copy(staged, C[row * block_M, col * block_N])

    return matmul_kernel
