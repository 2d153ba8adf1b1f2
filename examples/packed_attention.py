"""Attention over sequences of different lengths, packed end to end, with keys and values shared among heads."""

import math

import tilec.language as T


def packed_attention(heads, kv_heads, dim, causal=True, block_M=128, block_N=128, stages=2, threads=256,
                     dtype="bfloat16"):  # fmt: skip
    """Sequence n is the tokens from Starts[n] to Starts[n + 1], and none is longer than `longest`.

    The numbers of tokens and sequences are read at each call, so one build serves every batch.
    """
    assert heads % kv_heads == 0, "each key head must serve the same number of query heads"
    tokens, batch = T.dynamic("tokens"), T.dynamic("batch")
    to_log2 = math.log2(math.e) / math.sqrt(dim)
    by_rows = T.GemmWarpPolicy.FullRow

    @T.prim_func
    def packed_attention_kernel(
        Q: T.Tensor((tokens, heads, dim), dtype),
        K: T.Tensor((tokens, kv_heads, dim), dtype),
        V: T.Tensor((tokens, kv_heads, dim), dtype),
        Starts: T.Tensor((batch + 1,), "int32"),
        longest: T.int32,
        Out: T.Tensor((tokens, heads, dim), dtype),
    ):
        with T.Kernel(T.ceildiv(longest, block_M), heads, batch, threads=threads) as (tile, h, n):
            q = T.alloc_shared((block_M, dim), dtype)
            k = T.alloc_shared((block_N, dim), dtype)
            v = T.alloc_shared((block_N, dim), dtype)
            score = T.alloc_fragment((block_M, block_N), "float32")
            weight = T.alloc_fragment((block_M, block_N), dtype)
            acc = T.alloc_fragment((block_M, dim), "float32")
            peak = T.alloc_fragment((block_M,), "float32")
            decay = T.alloc_fragment((block_M,), "float32")
            mass = T.alloc_fragment((block_M,), "float32")
            total = T.alloc_fragment((block_M,), "float32")

            start = Starts[n]
            length = Starts[n + 1] - start
            top = tile * block_M
            kv_head = h // (heads // kv_heads)
            visible = T.min(top + block_M, length) if causal else length
            steps = T.ceildiv(visible, block_N) if top < length else 0

            T.copy(Q[start + top : start + top + block_M, h, :], q)
            T.clear(acc)
            T.clear(total)
            T.fill(peak, -T.infinity("float32"))
            for step in T.Pipelined(steps, num_stages=stages):
                first = start + step * block_N
                T.copy(K[first : first + block_N, kv_head, :], k)
                T.gemm(q, k, score, transpose_B=True, policy=by_rows, clear_accum=True)
                # The end of a sequence is no edge of the tensor: the rows after it are the next sequence's.
                for i, j in T.Parallel(block_M, block_N):
                    last = top + i if causal else length - 1
                    score[i, j] = score[i, j] if step * block_N + j <= last else -T.infinity("float32")
                T.copy(peak, decay)
                T.reduce_max(score, peak, dim=1, clear=False)
                for i in T.Parallel(block_M):
                    decay[i] = T.exp2((decay[i] - peak[i]) * to_log2)
                for i, j in T.Parallel(block_M, block_N):
                    score[i, j] = T.exp2(score[i, j] * to_log2 - peak[i] * to_log2)
                T.reduce_sum(score, mass, dim=1)
                for i in T.Parallel(block_M):
                    total[i] = total[i] * decay[i] + mass[i]
                T.copy(score, weight)
                for i, j in T.Parallel(block_M, dim):
                    acc[i, j] *= decay[i]
                T.copy(V[first : first + block_N, kv_head, :], v)
                T.gemm(weight, v, acc, policy=by_rows)
            for i, j in T.Parallel(block_M, dim):
                if top + i < length:
                    Out[start + top + i, h, j] = acc[i, j] / total[i]

    return packed_attention_kernel
