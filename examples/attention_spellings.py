"""Causal attention as other people would write it. The compiler gives each the plain program's schedule.

Tensors are stored [batch, seq, heads, dim].
"""

import math

import tilec.language as T

BY_ROWS = T.GemmWarpPolicy.FullRow
LOWEST = -1e30  # a first peak that is finite, so that a row may see no key in its first step


@T.macro
def softmax_step(score, weight, peak, decay, total, to_log2):
    """Turns scores into weights under the new peak. `decay` is what the earlier sums must be scaled by."""
    rows, columns = score.shape
    mass = T.alloc_fragment((rows,), "float32")
    T.copy(peak, decay)
    T.reduce_max(score, peak, dim=1, clear=False)
    for i in T.Parallel(rows):
        decay[i] = T.exp2((decay[i] - peak[i]) * to_log2)
    for i, j in T.Parallel(rows, columns):
        score[i, j] = T.exp2(score[i, j] * to_log2 - peak[i] * to_log2)
    T.reduce_sum(score, mass, dim=1)
    for i in T.Parallel(rows):
        total[i] = total[i] * decay[i] + mass[i]
    T.copy(score, weight)


@T.macro
def accumulate(weight, v, decay, acc):
    for i, j in T.Parallel(*acc.shape):
        acc[i, j] *= decay[i]
    T.gemm(weight, v, acc, policy=BY_ROWS)


def attention_seeded(batch, heads, seq, dim, block_M=128, block_N=128, stages=2, threads=256, dtype="bfloat16"):
    """The mask seeds the scores. Heads lie along x, both loads come first, and the result is not staged."""
    shape = (batch, seq, heads, dim)
    to_log2 = math.log2(math.e) / math.sqrt(dim)

    @T.prim_func
    def attention_kernel(
        Q: T.Tensor(shape, dtype), K: T.Tensor(shape, dtype), V: T.Tensor(shape, dtype), Out: T.Tensor(shape, dtype)
    ):
        with T.Kernel(heads, batch, T.ceildiv(seq, block_M), threads=threads) as (h, n, tile):
            q = T.alloc_shared((block_M, dim), dtype)
            k = T.alloc_shared((block_N, dim), dtype)
            v = T.alloc_shared((block_N, dim), dtype)
            score = T.alloc_fragment((block_M, block_N), "float32")
            weight = T.alloc_fragment((block_M, block_N), dtype)
            acc = T.alloc_fragment((block_M, dim), "float32")
            peak = T.alloc_fragment((block_M,), "float32")
            old_peak = T.alloc_fragment((block_M,), "float32")
            decay = T.alloc_fragment((block_M,), "float32")
            mass = T.alloc_fragment((block_M,), "float32")
            total = T.alloc_fragment((block_M,), "float32")

            top = tile * block_M
            T.fill(peak, -T.infinity("float32"))
            T.fill(total, 0)
            T.fill(acc, 0)
            T.copy(Q[n, top : top + block_M, h, :], q)
            for step in T.Pipelined(T.ceildiv(T.min(top + block_M, seq), block_N), num_stages=stages):
                first = step * block_N
                T.copy(K[n, first : first + block_N, h, :], k)
                T.copy(V[n, first : first + block_N, h, :], v)
                for i, j in T.Parallel(block_M, block_N):
                    score[i, j] = T.if_then_else(top + i >= first + j, 0, -T.infinity("float32"))
                T.gemm(q, k, score, transpose_B=True, policy=BY_ROWS)
                T.copy(peak, old_peak)
                T.reduce_max(score, peak, dim=1)
                for i in T.Parallel(block_M):
                    peak[i] = T.max(peak[i], old_peak[i])
                    decay[i] = T.exp2((old_peak[i] - peak[i]) * to_log2)
                for i, j in T.Parallel(block_M, dim):
                    acc[i, j] = decay[i] * acc[i, j]
                for i, j in T.Parallel(block_M, block_N):
                    score[i, j] = T.exp2(score[i, j] * to_log2 - peak[i] * to_log2)
                T.copy(score, weight)
                T.gemm(weight, v, acc, policy=BY_ROWS)
                T.reduce_sum(score, mass, dim=1)
                for i in T.Parallel(block_M):
                    total[i] = total[i] * decay[i] + mass[i]
            for i, j in T.Parallel(block_M, dim):
                Out[n, top + i, h, j] = acc[i, j] / total[i]

    return attention_kernel


def attention_window(batch, heads, seq, dim, block_M=128, block_N=128, stages=2, threads=256, dtype="bfloat16"):
    """A query sees only the last `window` keys, its own among them. Written with macros."""
    shape = (batch, seq, heads, dim)
    to_log2 = math.log2(math.e) / math.sqrt(dim)

    @T.prim_func
    def attention_kernel(
        Q: T.Tensor(shape, dtype),
        K: T.Tensor(shape, dtype),
        V: T.Tensor(shape, dtype),
        window: T.int32,
        Out: T.Tensor(shape, dtype),
    ):
        with T.Kernel(T.ceildiv(seq, block_M), heads, batch, threads=threads) as (tile, h, n):
            q = T.alloc_shared((block_M, dim), dtype)
            k = T.alloc_shared((block_N, dim), dtype)
            v = T.alloc_shared((block_N, dim), dtype)
            score = T.alloc_fragment((block_M, block_N), "float32")
            weight = T.alloc_fragment((block_M, block_N), dtype)
            acc = T.alloc_fragment((block_M, dim), "float32")
            peak = T.alloc_fragment((block_M,), "float32")
            decay = T.alloc_fragment((block_M,), "float32")
            total = T.alloc_fragment((block_M,), "float32")

            top = tile * block_M
            T.copy(Q[n, top : top + block_M, h, :], q)
            T.clear(acc)
            T.clear(total)
            T.fill(peak, LOWEST)
            start, stop = T.max(top - window + 1, 0) // block_N, T.ceildiv(T.min(top + block_M, seq), block_N)
            for step in T.Pipelined(start, stop, num_stages=stages):
                first = step * block_N
                T.copy(K[n, first : first + block_N, h, :], k)
                T.gemm(q, k, score, transpose_B=True, policy=BY_ROWS, clear_accum=True)
                for i, j in T.Parallel(block_M, block_N):
                    if first + j > top + i or first + j <= top + i - window:
                        score[i, j] = -T.infinity("float32")
                softmax_step(score, weight, peak, decay, total, to_log2)
                T.copy(V[n, first : first + block_N, h, :], v)
                accumulate(weight, v, decay, acc)
            for i, j in T.Parallel(block_M, dim):
                acc[i, j] /= total[i]
            T.copy(acc, Out[n, top : top + block_M, h, :])

    return attention_kernel


def attention_dynamic(heads, dim, block_M=128, block_N=128, stages=2, threads=256, dtype="bfloat16"):
    """One build for every batch and length. Batches and heads share a block index, and the last queries come first."""
    batch, seq = T.dynamic("batch"), T.dynamic("seq")
    shape = (batch, seq, heads, dim)
    to_log2 = math.log2(math.e) / math.sqrt(dim)

    @T.prim_func
    def attention_kernel(
        Q: T.Tensor(shape, dtype), K: T.Tensor(shape, dtype), V: T.Tensor(shape, dtype), Out: T.Tensor(shape, dtype)
    ):
        with T.Kernel(T.ceildiv(seq, block_M), batch * heads, threads=threads) as (from_end, pair):
            q = T.alloc_shared((block_M, dim), dtype)
            k = T.alloc_shared((block_N, dim), dtype)
            v = T.alloc_shared((block_N, dim), dtype)
            staged = T.alloc_shared((block_M, dim), dtype)
            score = T.alloc_fragment((block_M, block_N), "float32")
            weight = T.alloc_fragment((block_M, block_N), dtype)
            acc = T.alloc_fragment((block_M, dim), "float32")
            peak = T.alloc_fragment((block_M,), "float32")
            decay = T.alloc_fragment((block_M,), "float32")
            total = T.alloc_fragment((block_M,), "float32")

            n, h = pair // heads, pair % heads
            top = (T.ceildiv(seq, block_M) - 1 - from_end) * block_M
            T.copy(Q[n, top : top + block_M, h, :], q)
            T.clear(acc)
            T.clear(total)
            T.fill(peak, -T.infinity("float32"))
            for step in T.Pipelined(T.ceildiv(T.min(top + block_M, seq), block_N), num_stages=stages):
                first = step * block_N
                T.copy(K[n, first : first + block_N, h, :], k)
                T.gemm(q, k, score, transpose_B=True, policy=BY_ROWS, clear_accum=True)
                for i, j in T.Parallel(block_M, block_N):
                    score[i, j] = -T.infinity("float32") if first + j > top + i else score[i, j]
                softmax_step(score, weight, peak, decay, total, to_log2)
                T.copy(V[n, first : first + block_N, h, :], v)
                accumulate(weight, v, decay, acc)
            for i, j in T.Parallel(block_M, dim):
                staged[i, j] = acc[i, j] / total[i]
            T.copy(staged, Out[n, top : top + block_M, h, :])

    return attention_kernel
