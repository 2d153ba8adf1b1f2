"""SwiGLU, silu(X @ Gate^T) * (X @ Up^T), in two spellings. Both combine the products in registers."""

import tilec.language as T


def gated(gate, up):
    return gate * T.sigmoid(gate) * up


def swiglu(M, N, K, block_M=128, block_N=64, block_K=64, stages=3, threads=128, dtype="bfloat16"):
    """Two weights and two accumulators, which share each tile of X."""

    @T.prim_func
    def swiglu_kernel(
        X: T.Tensor((M, K), dtype),
        Gate: T.Tensor((N, K), dtype),
        Up: T.Tensor((N, K), dtype),
        Y: T.Tensor((M, N), dtype),
    ):
        with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M), threads=threads) as (col, row):
            x = T.alloc_shared((block_M, block_K), dtype)
            w_gate = T.alloc_shared((block_N, block_K), dtype)
            w_up = T.alloc_shared((block_N, block_K), dtype)
            gate = T.alloc_fragment((block_M, block_N), "float32")
            up = T.alloc_fragment((block_M, block_N), "float32")
            T.clear(gate)
            T.clear(up)
            for step in T.Pipelined(T.ceildiv(K, block_K), num_stages=stages):
                T.copy(X[row * block_M, step * block_K], x)
                T.copy(Gate[col * block_N, step * block_K], w_gate)
                T.copy(Up[col * block_N, step * block_K], w_up)
                T.gemm(x, w_gate, gate, transpose_B=True)
                T.gemm(x, w_up, up, transpose_B=True)
            for i, j in T.Parallel(block_M, block_N):
                gate[i, j] = gated(gate[i, j], up[i, j])
            T.copy(gate, Y[row * block_M, col * block_N])

    return swiglu_kernel


def swiglu_fused_weight(M, N, K, interleaved, block_M=128, block_N=64, block_K=64, stages=3, threads=128,
                        dtype="bfloat16"):  # fmt: skip
    """One weight and one accumulator. W is Gate above Up, or if `interleaved` a row of each in turn."""

    @T.prim_func
    def swiglu_kernel(X: T.Tensor((M, K), dtype), W: T.Tensor((2 * N, K), dtype), Y: T.Tensor((M, N), dtype)):
        with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M), threads=threads) as (col, row):
            x = T.alloc_shared((block_M, block_K), dtype)
            w = T.alloc_shared((2 * block_N, block_K), dtype)
            acc = T.alloc_fragment((block_M, 2 * block_N), "float32")
            y = T.alloc_fragment((block_M, block_N), dtype)
            T.clear(acc)
            for step in T.Pipelined(T.ceildiv(K, block_K), num_stages=stages):
                T.copy(X[row * block_M, step * block_K], x)
                if interleaved:
                    T.copy(W[2 * col * block_N, step * block_K], w)
                else:
                    T.copy(W[col * block_N, step * block_K], w[:block_N, :])
                    T.copy(W[N + col * block_N, step * block_K], w[block_N:, :])
                # With whole rows in each warp, a thread holds both columns that it combines below.
                T.gemm(x, w, acc, transpose_B=True, policy=T.GemmWarpPolicy.FullRow)
            for i, j in T.Parallel(block_M, block_N):
                if interleaved:
                    y[i, j] = gated(acc[i, 2 * j], acc[i, 2 * j + 1])
                else:
                    y[i, j] = gated(acc[i, j], acc[i, block_N + j])
            T.copy(y, Y[row * block_M, col * block_N])

    return swiglu_kernel
