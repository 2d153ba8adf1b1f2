"""Attention on 8-bit floats. wgmma reads those only along K, so the compiler transposes each tile of values."""

import math

import tilec.language as T
from examples.online_softmax import LOG2E, online_softmax, start_softmax

FP8 = "float8_e4m3fn"


def fp8_attention(heads, seq, dim, block_M=128, block_N=128, stages=2, threads=256):
    """`Scales` has a head's factors for its queries, keys and values, none of them negative."""
    assert seq % block_N == 0, "no tile of keys may be ragged"
    Heads = T.Tensor((heads, seq, dim), FP8)

    @T.prim_func
    def fp8_kernel(
        Q: Heads, K: Heads, V: Heads, Scales: T.Tensor((heads, 3)), Out: T.Tensor((heads, seq, dim), "bfloat16")
    ):
        with T.Kernel(T.ceildiv(seq, block_M), heads, threads=threads) as (tile, h):
            q = T.alloc_shared((block_M, dim), FP8)
            k, v = T.alloc_shared((block_N, dim), FP8), T.alloc_shared((block_N, dim), FP8)
            score, weight = T.alloc_fragment((block_M, block_N), "float32"), T.alloc_fragment((block_M, block_N), FP8)
            to_log2 = Scales[h, 0] * Scales[h, 1] * (LOG2E / math.sqrt(dim))
            T.copy(Q[h, tile * block_M, 0], q)
            peak, total, acc = start_softmax(block_M, dim)
            for step in T.Pipelined(seq // block_N, num_stages=stages):
                T.copy(K[h, step * block_N, 0], k)
                T.copy(V[h, step * block_N, 0], v)
                T.gemm(q, k, score, transpose_B=True, clear_accum=True)
                online_softmax(score, to_log2, peak, total, acc, boost=8)  # which uses the type's whole range
                T.copy(score, weight)
                T.gemm(weight, v, acc)
            for i, j in T.Parallel(block_M, dim):
                Out[h, tile * block_M + i, j] = acc[i, j] * (Scales[h, 2] / total[i])

    return fp8_kernel
