"""A linear layer whose bias and activation are applied while the product is still in registers."""

import tilec.language as T


def relu(x):
    return T.max(x, 0)


def gelu(x):
    return 0.5 * x * (1 + T.erf(x * 0.5**0.5))


def gemm_bias_activation(M, N, K, activation=gelu, block_M=128, block_N=128, block_K=64, stages=3, threads=128,
                         dtype="bfloat16"):  # fmt: skip
    """Y = activation(X @ W^T + Bias). `activation` is any Python function of a float32 value."""

    @T.prim_func
    def linear_kernel(
        X: T.Tensor((M, K), dtype),
        W: T.Tensor((N, K), dtype),
        Bias: T.Tensor((N,), dtype),
        Y: T.Tensor((M, N), dtype),
    ):
        with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M), threads=threads) as (col, row):
            x = T.alloc_shared((block_M, block_K), dtype)
            w = T.alloc_shared((block_N, block_K), dtype)
            staged = T.alloc_shared((block_M, block_N), dtype)
            acc = T.alloc_fragment((block_M, block_N), "float32")
            bias = T.alloc_fragment((block_N,), "float32")
            T.use_swizzle(8)
            T.clear(acc)
            for step in T.Pipelined(T.ceildiv(K, block_K), num_stages=stages):
                T.copy(X[row * block_M, step * block_K], x)
                T.copy(W[col * block_N, step * block_K], w)
                T.gemm(x, w, acc, transpose_B=True)
            T.copy(Bias[col * block_N], bias)
            for i, j in T.Parallel(block_M, block_N):
                acc[i, j] = activation(acc[i, j] + bias[j])
            T.copy(acc, staged)
            T.copy(staged, Y[row * block_M, col * block_N])

    return linear_kernel
