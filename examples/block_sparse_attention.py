"""Causal attention in which each block of queries visits only the blocks of keys that a table lists."""

import math

import tilec.language as T
from examples.online_softmax import LOG2E, online_softmax, start_softmax

BLOCK = 128


def block_sparse_attention(heads, seq, dim, most, block_M=128, stages=2, threads=256):
    """Block b of a head's queries sees the first `Counts[head, b]` of `Lists[head, b]`, among which is itself."""
    Heads = T.Tensor((heads, seq, dim), "bfloat16")

    @T.prim_func
    def sparse_kernel(
        Q: Heads,
        K: Heads,
        V: Heads,
        Lists: T.Tensor((heads, seq // BLOCK, most), "int32"),
        Counts: T.Tensor((heads, seq // BLOCK), "int32"),
        Out: Heads,
    ):
        with T.Kernel(seq // block_M, heads, threads=threads) as (tile, h):
            q = T.alloc_shared((block_M, dim), "bfloat16")
            k, v = T.alloc_shared((BLOCK, dim), "bfloat16"), T.alloc_shared((BLOCK, dim), "bfloat16")
            score, weight = (
                T.alloc_fragment((block_M, BLOCK), "float32"),
                T.alloc_fragment((block_M, BLOCK), "bfloat16"),
            )
            top = tile * block_M
            T.copy(Q[h, top, 0], q)
            peak, total, acc = start_softmax(block_M, dim)
            for entry in T.Pipelined(Counts[h, top // BLOCK], num_stages=stages):
                left = Lists[h, top // BLOCK, entry] * BLOCK
                T.copy(K[h, left, 0], k)
                T.copy(V[h, left, 0], v)
                T.gemm(q, k, score, transpose_B=True, clear_accum=True)
                for i, j in T.Parallel(block_M, BLOCK):
                    if left + j > top + i:
                        score[i, j] = -T.infinity("float32")
                online_softmax(score, LOG2E / math.sqrt(dim), peak, total, acc)
                T.copy(score, weight)
                T.gemm(weight, v, acc)
            for i, j in T.Parallel(block_M, dim):
                Out[h, top + i, j] = acc[i, j] / total[i]

    return sparse_kernel
