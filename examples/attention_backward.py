"""The gradients of attention, from its output and the log-sum-exp of each row of scores."""

import math

import tilec.language as T


def attention_backward(batch, heads, seq, dim, causal, block_keys=128, block_queries=64, stages=2, threads=256,
                       dtype="bfloat16"):  # fmt: skip
    """dQ, dK and dV for tensors stored [batch, seq, heads, dim]. Lse is [batch, heads, seq], in natural logarithms.

    A block owns a tile of keys and walks over the queries. Every block adds to dQ, which is therefore float32.
    """
    shape = (batch, seq, heads, dim)
    scale, log2e = 1 / math.sqrt(dim), math.log2(math.e)
    by_rows = T.GemmWarpPolicy.FullRow

    @T.prim_func
    def attention_backward_kernel(
        Q: T.Tensor(shape, dtype),
        K: T.Tensor(shape, dtype),
        V: T.Tensor(shape, dtype),
        Out: T.Tensor(shape, dtype),
        dOut: T.Tensor(shape, dtype),
        Lse: T.Tensor((batch, heads, seq), "float32"),
        dQ: T.Tensor(shape, "float32"),
        dK: T.Tensor(shape, dtype),
        dV: T.Tensor(shape, dtype),
    ):
        Delta = T.alloc_global((batch, heads, seq), "float32")

        with T.Kernel(T.ceildiv(seq, block_queries), heads, batch, threads=128) as (tile, h, n):
            product = T.alloc_fragment((block_queries, dim), "float32")
            row_sum = T.alloc_fragment((block_queries,), "float32")
            top = tile * block_queries
            for i, j in T.Parallel(block_queries, dim):
                product[i, j] = T.float32(Out[n, top + i, h, j]) * dOut[n, top + i, h, j]
            T.reduce_sum(product, row_sum, dim=1)
            T.copy(row_sum, Delta[n, h, top])
            T.clear(dQ[n, top : top + block_queries, h, :])

        with T.Kernel(T.ceildiv(seq, block_keys), heads, batch, threads=threads) as (tile, h, n):
            k = T.alloc_shared((block_keys, dim), dtype)
            v = T.alloc_shared((block_keys, dim), dtype)
            q = T.alloc_shared((block_queries, dim), dtype)
            d_out = T.alloc_shared((block_queries, dim), dtype)
            lse = T.alloc_shared((block_queries,), "float32")
            delta = T.alloc_shared((block_queries,), "float32")
            # These hold a key in each row, so that they feed the GEMMs for dK and dV from registers.
            weight = T.alloc_fragment((block_keys, block_queries), "float32")
            d_weight = T.alloc_fragment((block_keys, block_queries), "float32")
            narrow_weight = T.alloc_fragment((block_keys, block_queries), dtype)
            d_score = T.alloc_fragment((block_keys, block_queries), dtype)
            d_score_staged = T.alloc_shared((block_keys, block_queries), dtype)
            d_q = T.alloc_fragment((block_queries, dim), "float32")
            d_k = T.alloc_fragment((block_keys, dim), "float32")
            d_v = T.alloc_fragment((block_keys, dim), "float32")

            key = tile * block_keys
            T.copy(K[n, key : key + block_keys, h, :], k)
            T.copy(V[n, key : key + block_keys, h, :], v)
            T.clear(d_k)
            T.clear(d_v)
            first_step = key // block_queries if causal else 0
            for step in T.Pipelined(first_step, T.ceildiv(seq, block_queries), num_stages=stages):
                query = step * block_queries
                T.copy(Q[n, query : query + block_queries, h, :], q)
                T.copy(dOut[n, query : query + block_queries, h, :], d_out)
                T.copy(Lse[n, h, query], lse)
                T.copy(Delta[n, h, query], delta)
                T.gemm(k, q, weight, transpose_B=True, policy=by_rows, clear_accum=True)
                T.gemm(v, d_out, d_weight, transpose_B=True, policy=by_rows, clear_accum=True)
                for i, j in T.Parallel(block_keys, block_queries):
                    visible = key + i <= (query + j if causal else seq - 1)
                    weight[i, j] = T.exp2(weight[i, j] * (scale * log2e) - lse[j] * log2e) if visible else 0.0
                    d_score[i, j] = weight[i, j] * (d_weight[i, j] - delta[j]) * scale
                T.copy(weight, narrow_weight)
                T.copy(d_score, d_score_staged)
                T.gemm(narrow_weight, d_out, d_v, policy=by_rows)
                T.gemm(d_score, q, d_k, policy=by_rows)
                T.gemm(d_score_staged, k, d_q, transpose_A=True, clear_accum=True)
                T.atomic_add(dQ[n, query : query + block_queries, h, :], d_q)
            T.copy(d_k, dK[n, key : key + block_keys, h, :])
            T.copy(d_v, dV[n, key : key + block_keys, h, :])

    return attention_backward_kernel
