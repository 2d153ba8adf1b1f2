"""Attention of one new token, written with no split of the keys. Where the grid is small, the compiler adds one."""

import math

import tilec.language as T


def plain_decode(batch, heads, kv_heads, room, dim, block_N=128, stages=2, threads=128, dtype="bfloat16"):
    """The caches are stored [batch, kv_heads, room, dim], and each sequence has 1 to `room` keys.

    Unused rows of V are multiplied by zero, so they must be finite: make the cache with zeros.
    """
    group, to_log2 = heads // kv_heads, math.log2(math.e) / math.sqrt(dim)
    rows = T.align_up(group, 16)

    @T.prim_func
    def plain_decode_kernel(
        Q: T.Tensor((batch, kv_heads, group, dim), dtype),
        K: T.Tensor((batch, kv_heads, room, dim), dtype),
        V: T.Tensor((batch, kv_heads, room, dim), dtype),
        Lengths: T.Tensor((batch,), "int32"),
        Out: T.Tensor((batch, kv_heads, group, dim), dtype),
    ):
        with T.Kernel(kv_heads, batch, threads=threads) as (h, n):
            q = T.alloc_shared((rows, dim), dtype)
            k, v = T.alloc_shared((block_N, dim), dtype), T.alloc_shared((block_N, dim), dtype)
            score, acc = T.alloc_fragment((rows, block_N), "float32"), T.alloc_fragment((rows, dim), "float32")
            weight = T.alloc_shared((rows, block_N), dtype)
            peak, decay, mass, total = (T.alloc_fragment((rows,), "float32") for _ in range(4))

            length = Lengths[n]
            T.copy(Q[n, h, 0, 0], q)
            T.clear(acc)
            T.clear(total)
            T.fill(peak, -T.infinity("float32"))
            for step in T.Pipelined(T.ceildiv(length, block_N), num_stages=stages):
                T.copy(K[n, h, step * block_N, 0], k)
                T.copy(V[n, h, step * block_N, 0], v)
                T.gemm(q, k, score, transpose_B=True, clear_accum=True)
                for i, j in T.Parallel(rows, block_N):
                    score[i, j] = T.if_then_else(step * block_N + j < length, score[i, j], -T.infinity("float32"))
                T.copy(peak, decay)
                T.reduce_max(score, peak, dim=1, clear=False)
                for i in T.Parallel(rows):
                    decay[i] = T.exp2((decay[i] - peak[i]) * to_log2)
                for i, j in T.Parallel(rows, block_N):
                    score[i, j] = T.exp2((score[i, j] - peak[i]) * to_log2)
                T.reduce_sum(score, mass, dim=1)
                for i in T.Parallel(rows):
                    total[i] = total[i] * decay[i] + mass[i]
                T.copy(score, weight)
                for i, j in T.Parallel(rows, dim):
                    acc[i, j] *= decay[i]
                T.gemm(weight, v, acc)
            for i, j in T.Parallel(rows, dim):
                Out[n, h, i, j] = acc[i, j] / total[i]

    return plain_decode_kernel
