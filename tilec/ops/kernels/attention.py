"""Attention's forward pass. A block owns a tile of queries and walks over the keys that they see.

A row keeps a stale maximum until it is off by a factor of 2^8, so most trips scale the output by exactly 1, which the
compiler skips.
"""

from typing import Any

import tilec.language as T
from tilec.ops.kernels.formula import captured_types
from tilec.ops.kernels.scores import LOG2E, Sequences, Variant, dropout_factor, formulas, strided, tiles

HEADROOM = 8


def attention(variant: Variant, block_M: int = 128, block_N: int = 128, stages: int = 2, threads: int = 256) -> Any:
    """Packed sequences come as one batch, cut by the two tables of starts. None has more queries than `longest`."""
    heads, kv_heads, dtype, (dim, value_dim) = variant.heads, variant.kv_heads, variant.dtype, variant.tile_dims
    batch, queries, keys = T.dynamic("batch, queries, keys")
    starts = T.dynamic("starts") if variant.packed else 0
    # A first peak that is finite lets a row see no key. A score_mod may return anything above it.
    lowest = -3.4028234e38 if variant.score_mod else -1e30

    @T.prim_func
    def attention_kernel(
        Q: strided("q", (batch, heads, queries, variant.dim), dtype),
        K: strided("k", (batch, kv_heads, keys, variant.dim), dtype),
        V: strided("v", (batch, kv_heads, keys, variant.value_dim), dtype),
        Out: strided("out", (batch, heads, queries, variant.value_dim), dtype),
        Lse: T.Tensor((batch, heads, queries), "float32"),
        QueryStarts: T.Tensor((starts,), "int32"),
        KeyStarts: T.Tensor((starts,), "int32"),
        Sinks: T.Tensor((heads,), "float32"),
        Seed: T.Tensor((1,), "int32"),
        scale: T.float32,
        rate: T.float32,
        window: T.int32,
        longest: T.int32,
        *Captured: captured_types(variant.captured),
    ) -> None:
        T.annotate_pass_configs({"tl.enable_fast_math": True})
        rows, sequences = (longest, starts - 1) if variant.packed else (queries, batch)
        with T.Kernel(tiles(rows, block_M), heads, sequences, threads=threads) as (tile, h, n):
            q = T.alloc_shared((block_M, dim), dtype)
            k, v = T.alloc_shared((block_N, dim), dtype), T.alloc_shared((block_N, value_dim), dtype)
            score = T.alloc_fragment((block_M, block_N), "float32")
            weight = T.alloc_fragment((block_M, block_N), dtype)
            acc = T.alloc_fragment((block_M, value_dim), "float32")
            seen, peak, decay, mass, total = (T.alloc_fragment((block_M,), "float32") for _ in range(5))

            at = Sequences(variant, n, (QueryStarts, KeyStarts), (queries, keys), window)
            score_mod, mask_mod = formulas(variant, Captured)
            unit = 1.0 if variant.score_mod else scale  # of what `score` holds
            top, kv_head = tile * block_M, h // (heads // kv_heads)
            start, stop = at.keys_of(top, block_M)
            T.copy(Q[at.batch, h, at.first_query + top, 0], q)
            T.clear(acc)
            T.clear(total)
            T.fill(peak, lowest)
            for step in T.Pipelined(start // block_N, T.ceildiv(stop, block_N), num_stages=stages):
                left = step * block_N
                T.copy(K[at.batch, kv_head, at.first_key + left, 0], k)
                T.gemm(q, k, score, transpose_B=True, clear_accum=True)
                if variant.score_mod:
                    for i, j in T.Parallel(block_M, block_N):
                        score[i, j] = score_mod(score[i, j] * scale, n, h, top + i, left + j)
                for i, j in T.Parallel(block_M, block_N):
                    if not at.in_range(top + i, left + j, block_N):
                        score[i, j] = -T.infinity("float32")
                if variant.mask_mod:
                    for i, j in T.Parallel(block_M, block_N):
                        score[i, j] = score[i, j] if mask_mod(n, h, top + i, left + j) else -T.infinity("float32")
                T.reduce_max(score, seen, dim=1)
                for i in T.Parallel(block_M):
                    growth = (seen[i] - peak[i]) * (unit * LOG2E)
                    if growth > HEADROOM:
                        decay[i], peak[i] = T.exp2(-growth), seen[i]
                    else:
                        decay[i] = 1.0
                for i, j in T.Parallel(block_M, block_N):
                    if variant.score_mod:
                        score[i, j] = T.exp2((score[i, j] - peak[i]) * LOG2E)
                    else:
                        score[i, j] = T.exp2(score[i, j] * (unit * LOG2E) - peak[i] * (unit * LOG2E))
                T.reduce_sum(score, mass, dim=1)
                for i in T.Parallel(block_M):
                    total[i] = total[i] * decay[i] + mass[i]
                for i, j in T.Parallel(block_M, block_N):
                    kept = dropout_factor(Seed[0], rate, n, h, top + i, left + j) if variant.dropout else 1
                    weight[i, j] = score[i, j] * kept
                for i, j in T.Parallel(block_M, value_dim):
                    acc[i, j] *= decay[i]
                T.copy(V[at.batch, kv_head, at.first_key + left, 0], v)
                T.gemm(weight, v, acc)

            for i in T.Parallel(block_M):
                lse = peak[i] * unit + T.log(total[i])
                decay[i] = 1 / total[i] if total[i] != 0 else 0.0
                if variant.sinks:
                    with_sink = T.max(lse, Sinks[h]) + T.log1p(T.exp(-T.abs(lse - Sinks[h])))
                    decay[i] = decay[i] * T.exp(lse - with_sink) if total[i] != 0 else 0.0
                    seen[i] = with_sink if total[i] != 0 else Sinks[h]
                else:
                    seen[i] = lse
                if top + i < at.queries:
                    Lse[at.batch, h, at.first_query + top + i] = seen[i]
            for i, j in T.Parallel(block_M, value_dim):
                if not variant.packed or top + i < at.queries:  # the rows after a packed sequence are the next one's
                    Out[at.batch, h, at.first_query + top + i, j] = acc[i, j] * decay[i]

    return attention_kernel
