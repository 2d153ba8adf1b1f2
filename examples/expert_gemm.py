"""A product of a mixture of experts, which gathers its tokens as it loads them and scatters its weighted results."""

import tilec.language as T

ROWS = 128


def expert_gemm(tokens, experts, N, K, tiles, block_N=256, block_K=64, stages=4, threads=256):
    """Adds `Shares[t, i] * X[token] @ W[Owners[t]]^T` to `Y[token]`, for each `token = Tokens[t, i]` that is not -1."""

    @T.prim_func
    def expert_kernel(
        X: T.Tensor((tokens, K), "bfloat16"),
        W: T.Tensor((experts, N, K), "bfloat16"),
        Owners: T.Tensor((tiles,), "int32"),
        Tokens: T.Tensor((tiles, ROWS), "int32"),
        Shares: T.Tensor((tiles, ROWS)),
        Y: T.Tensor((tokens, N)),
    ):
        with T.Kernel(T.ceildiv(N, block_N), tiles, threads=threads) as (col, tile):
            x, w = T.alloc_shared((ROWS, block_K), "bfloat16"), T.alloc_shared((block_N, block_K), "bfloat16")
            acc = T.alloc_fragment((ROWS, block_N), "float32")
            T.clear(acc)
            # Token -1 is out of bounds, so it reads as zeros and its sums are dropped.
            for step in T.Pipelined(T.ceildiv(K, block_K), num_stages=stages):
                for i, k in T.Parallel(ROWS, block_K):
                    x[i, k] = X[Tokens[tile, i], step * block_K + k]
                T.copy(W[Owners[tile], col * block_N, step * block_K], w)
                T.gemm(x, w, acc, transpose_B=True)
            for i, j in T.Parallel(ROWS, block_N):
                T.atomic_add(Y[Tokens[tile, i], col * block_N + j], Shares[tile, i] * acc[i, j])

    return expert_kernel
