"""Attention with lazy rescaling: a row keeps a stale maximum until it is off by a factor of 2^8.

The result is the same up to rounding, since the weights and their total share the stale maximum. Most trips then scale
the output by exactly 1, which the compiler skips.
"""

import math

import tilec.language as T

HEADROOM = 8  # the weights may reach 2 to this power


def lazy_attention(batch, heads, seq, dim, causal, block_M=128, block_N=128, stages=2, threads=256, dtype="bfloat16"):
    """softmax(Q K^T / sqrt(dim)) V over tensors stored [batch, seq, heads, dim]."""
    Tensor = T.Tensor((batch, seq, heads, dim), dtype)
    to_log2 = math.log2(math.e) / math.sqrt(dim)

    @T.prim_func
    def lazy_attention_kernel(Q: Tensor, K: Tensor, V: Tensor, Out: Tensor):
        with T.Kernel(T.ceildiv(seq, block_M), heads, batch, threads=threads) as (tile, h, n):
            q = T.alloc_shared((block_M, dim), dtype)
            k, v = T.alloc_shared((block_N, dim), dtype), T.alloc_shared((block_N, dim), dtype)
            score = T.alloc_fragment((block_M, block_N), "float32")
            weight = T.alloc_fragment((block_M, block_N), dtype)
            acc = T.alloc_fragment((block_M, dim), "float32")
            seen, peak, decay, mass, total = (T.alloc_fragment((block_M,), "float32") for _ in range(5))

            top = tile * block_M
            T.copy(Q[n, top : top + block_M, h, :], q)
            T.clear(acc)
            T.clear(total)
            T.fill(peak, -T.infinity("float32"))
            visible = T.min(top + block_M, seq) if causal else seq
            for step in T.Pipelined(T.ceildiv(visible, block_N), num_stages=stages):
                left = step * block_N
                T.copy(K[n, left : left + block_N, h, :], k)
                T.gemm(q, k, score, transpose_B=True, clear_accum=True)
                if causal or seq % block_N:
                    for i, j in T.Parallel(block_M, block_N):
                        is_visible = left + j <= (top + i if causal else seq - 1)
                        score[i, j] = score[i, j] if is_visible else -T.infinity("float32")
                T.reduce_max(score, seen, dim=1)
                for i in T.Parallel(block_M):
                    level = seen[i] * to_log2
                    if level > peak[i] + HEADROOM:
                        decay[i] = T.exp2(peak[i] - level)
                        peak[i] = level
                    else:
                        decay[i] = 1.0
                for i, j in T.Parallel(block_M, block_N):
                    score[i, j] = T.exp2(score[i, j] * to_log2 - peak[i])
                T.reduce_sum(score, mass, dim=1)
                for i in T.Parallel(block_M):
                    total[i] = total[i] * decay[i] + mass[i]
                T.copy(score, weight)
                for i, j in T.Parallel(block_M, dim):
                    acc[i, j] *= decay[i]
                T.copy(V[n, left : left + block_N, h, :], v)
                T.gemm(weight, v, acc)
            for i, j in T.Parallel(block_M, dim):
                Out[n, top + i, h, j] = acc[i, j] / total[i]

    return lazy_attention_kernel
