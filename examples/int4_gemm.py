"""A GEMM whose 4-bit weights are unpacked in registers, on their way to the tensor cores."""

import tilec.language as T


def int4_gemm(M, N, K, group=128, block_M=64, block_N=128, block_K=64, stages=3, threads=128, dtype="float16"):
    """Y = X @ ((W - 8) * Scale)^T. A byte of Packed holds two weights, the low half first; a scale covers `group`.

    It computes Y^T, because only the left operand of Hopper's GEMM instruction can come from registers.
    """
    assert K % 2 == 0 and group % block_K == 0, "K must be even, and a step of K must lie within one group"

    @T.prim_func
    def int4_kernel(
        X: T.Tensor((M, K), dtype),
        Packed: T.Tensor((N, K // 2), "uint8"),
        Scale: T.Tensor((N, T.ceildiv(K, group)), dtype),
        Y: T.Tensor((M, N), dtype),
    ):
        with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M), threads=threads) as (col, row):
            x = T.alloc_shared((block_M, block_K), dtype)
            packed = T.alloc_shared((block_N, block_K // 2), "uint8")
            staged = T.alloc_shared((block_M, block_N), dtype)
            scale = T.alloc_fragment((block_N,), dtype)
            w = T.alloc_fragment((block_N, block_K), dtype)
            acc = T.alloc_fragment((block_N, block_M), "float32")
            T.clear(acc)
            for step in T.Pipelined(T.ceildiv(K, block_K), num_stages=stages):
                T.copy(X[row * block_M, step * block_K], x)
                T.copy(Packed[col * block_N, step * (block_K // 2)], packed)
                for n in T.Parallel(block_N):
                    scale[n] = Scale[col * block_N + n, step * block_K // group]
                for n, k in T.Parallel(block_N, block_K):
                    nibble = (T.int32(packed[n, k // 2]) >> (k % 2 * 4)) & 15
                    w[n, k] = T.cast(nibble - 8, dtype) * scale[n]
                T.gemm(w, x, acc, transpose_B=True, policy=T.GemmWarpPolicy.FullRow)
            T.transpose(acc, staged)
            T.copy(staged, Y[row * block_M, col * block_N])

    return int4_kernel
