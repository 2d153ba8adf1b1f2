"""An fp8 GEMM with a scale for each small block of its operands."""

import tilec.language as T


def fp8_block_scaled(M, N, K, group=128, block_M=128, stages=4, threads=256, out_dtype="bfloat16"):
    """C = (A * ScaleA) @ (B * ScaleB)^T. A scale covers 1 x `group` elements of A, or `group` x `group` of B.

    Each step's product is scaled into a second accumulator. That also keeps the long sum in full float32, which the
    tensor cores do not do for fp8.
    """
    steps, columns = T.ceildiv(K, group), T.ceildiv(N, group)

    @T.prim_func
    def fp8_kernel(
        A: T.Tensor((M, K), "float8_e4m3fn"),
        B: T.Tensor((N, K), "float8_e4m3fn"),
        ScaleA: T.Tensor((M, steps), "float32"),
        ScaleB: T.Tensor((columns, steps), "float32"),
        C: T.Tensor((M, N), out_dtype),
    ):
        with T.Kernel(columns, T.ceildiv(M, block_M), threads=threads) as (col, row):
            a = T.alloc_shared((block_M, group), "float8_e4m3fn")
            b = T.alloc_shared((group, group), "float8_e4m3fn")
            staged = T.alloc_shared((block_M, group), out_dtype)
            product = T.alloc_fragment((block_M, group), "float32")
            acc = T.alloc_fragment((block_M, group), "float32")
            scale = T.alloc_fragment((block_M,), "float32")
            T.use_swizzle(8)
            T.clear(acc)
            for step in T.Pipelined(steps, num_stages=stages):
                T.copy(A[row * block_M, step * group], a)
                T.copy(B[col * group, step * group], b)
                for i in T.Parallel(block_M):
                    scale[i] = ScaleA[row * block_M + i, step] * ScaleB[col, step]
                T.gemm(a, b, product, transpose_B=True, policy=T.GemmWarpPolicy.FullRow, clear_accum=True)
                for i, j in T.Parallel(block_M, group):
                    acc[i, j] += product[i, j] * scale[i]
            T.copy(acc, staged)
            T.copy(staged, C[row * block_M, col * group])

    return fp8_kernel
