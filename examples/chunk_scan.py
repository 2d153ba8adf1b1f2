"""Gated linear attention, as in Mamba-2: attention within each chunk, and a state that passes from one to the next."""

import tilec.language as T


def chunk_scan(heads, seq, dim, chunk=64, block_V=128, stages=2, threads=128):
    """For each token, `state = exp(gate) * state + outer(k, v)` and `out = q @ state`. No gate is positive."""
    Heads = T.Tensor((heads, seq, dim), "bfloat16")
    by_rows = T.GemmWarpPolicy.FullRow

    @T.prim_func
    def scan_kernel(Q: Heads, K: Heads, V: Heads, Gates: T.Tensor((heads, seq)), Out: Heads):
        with T.Kernel(T.ceildiv(dim, block_V), heads, threads=threads) as (col, h):
            q, k, faded_k = (T.alloc_shared((chunk, dim), "bfloat16") for _ in range(3))
            v, narrow_state = T.alloc_shared((chunk, block_V), "bfloat16"), T.alloc_shared((dim, block_V), "bfloat16")
            gate, fall = T.alloc_shared((chunk,), "float32"), T.alloc_shared((chunk,), "float32")
            state, out = T.alloc_fragment((dim, block_V), "float32"), T.alloc_fragment((chunk, block_V), "float32")
            score, weight = T.alloc_fragment((chunk, chunk), "float32"), T.alloc_fragment((chunk, chunk), "bfloat16")
            T.clear(state)
            for step in T.Pipelined(T.ceildiv(seq, chunk), num_stages=stages):
                first = step * chunk
                T.copy(Q[h, first, 0], q)
                T.copy(K[h, first, 0], k)
                T.copy(V[h, first, col * block_V], v)
                T.copy(Gates[h, first], gate)
                T.cumsum(gate, fall)

                # What the earlier chunks give, and then this one.
                T.copy(state, narrow_state)
                T.gemm(q, narrow_state, out, policy=by_rows, clear_accum=True)
                T.gemm(q, k, score, transpose_B=True, policy=by_rows, clear_accum=True)
                for i, j in T.Parallel(chunk, block_V):
                    out[i, j] *= T.exp(fall[i])
                for i, j in T.Parallel(chunk, chunk):
                    weight[i, j] = score[i, j] * T.exp(fall[i] - fall[j]) if j <= i else 0.0
                T.gemm(weight, v, out, policy=by_rows)
                T.copy(out, Out[h, first, col * block_V])

                for i, j in T.Parallel(chunk, dim):
                    faded_k[i, j] = k[i, j] * T.exp(fall[chunk - 1] - fall[i])
                for i, j in T.Parallel(dim, block_V):
                    state[i, j] *= T.exp(fall[chunk - 1])
                T.gemm(faded_k, v, state, transpose_A=True, policy=by_rows)

    return scan_kernel
