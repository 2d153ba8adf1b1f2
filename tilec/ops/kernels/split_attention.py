"""Attention of a few queries over many keys, by the method of `decode`, for every variant but dropout.

Several blocks share the keys of a sequence, and a second kernel joins their results. A tile's rows are the queries of
the heads that share a key head, so that the keys are read once for all of them.
"""

from typing import Any

import tilec.language as T
from tilec.ops.kernels.attention import join_sink
from tilec.ops.kernels.decode import clear_unseen, weigh_tile
from tilec.ops.kernels.formula import captured_types
from tilec.ops.kernels.grids import blocks
from tilec.ops.kernels.scores import (
    LOG2E,
    LOWEST,
    LSE,
    PARTS,
    PEAK,
    REST,
    SINK_WEIGHT,
    Sequences,
    Variant,
    column,
    formulas,
    key_types,
    modify_and_hide,
    out_type,
    query_type,
    table_types,
)


def split_attention(
    variant: Variant, most: int, block_M: int = 16, block_N: int = 64, stages: int = 3, threads: int = 128
) -> Any:
    """No sequence has more queries than `most`. The tensors are those of `attention`."""
    heads, kv_heads, dtype, (dim, value_dim) = variant.heads, variant.kv_heads, variant.dtype, variant.tile_dims
    batch, queries, keys = T.dynamic("batch, queries, keys")
    starts, group = T.dynamic("starts") if variant.packed else 0, heads // kv_heads
    sequences, row_tiles = starts - 1 if variant.packed else batch, -(-group * most // block_M)
    keys_type, values_type = key_types(variant, batch, keys)
    tables = table_types(variant)

    @T.prim_func
    def split_attention_kernel(
        Q: query_type(variant, batch, queries),
        K: keys_type,
        V: values_type,
        Out: out_type(variant, batch, queries),
        Parts: T.Tensor((batch, heads, queries, PARTS), "float32"),
        QueryStarts: column((starts,), "int32"),
        KeyStarts: column((starts,), "int32"),
        Sinks: T.Tensor((heads,), "float32"),
        scale: T.float32,
        window: T.int32,
        splits: T.int32,
        *Captured: (*tables, *captured_types(variant.captured, size_type=variant.size_type)),
    ) -> None:
        T.annotate_pass_configs({"tl.enable_fast_math": True})
        T.assume(splits > 0)
        Sums = T.alloc_global((sequences, splits, heads * most, value_dim), "float32")
        Peaks, Totals = (T.alloc_global((sequences, splits, heads * most), "float32") for _ in range(2))

        def sequence(n: Any) -> Sequences:
            return Sequences(variant, n, (QueryStarts, KeyStarts), (queries, keys), window, Captured)

        with blocks(variant.vast, kv_heads * row_tiles, splits, sequences, threads=threads) as (tile, part, n):
            q, weight = T.alloc_shared((block_M, dim), dtype), T.alloc_shared((block_M, block_N), dtype)
            k, v = T.alloc_shared((block_N, dim), dtype), T.alloc_shared((block_N, value_dim), dtype)
            score, mass = (T.alloc_fragment((block_M, block_N), "float32") for _ in range(2))
            acc = T.alloc_fragment((block_M, value_dim), "float32")
            peak, decay, total = (T.alloc_fragment((block_M,), "float32") for _ in range(3))

            at, mods = sequence(n), formulas(variant, Captured[len(tables) :])
            kv_head = tile // row_tiles
            factor = at.score_scale(scale, kv_head)
            # Row r of the sums is query `r % most` of head `r // most`.
            top, end = kv_head * group * most + tile % row_tiles * block_M, (kv_head + 1) * group * most
            start, stop = at.keys_of(0, most)
            first, last = start // block_N, T.ceildiv(stop, block_N)
            share = T.ceildiv(T.max(last - first, 0), splits)
            for i, j in T.Parallel(block_M, dim):
                q[i, j] = Q[at.batch, (top + i) // most, at.first_query + (top + i) % most, j]
            T.clear(acc)
            T.clear(mass)
            T.fill(peak, LOWEST)
            for step in T.Pipelined(first + part * share, T.min(first + (part + 1) * share, last), num_stages=stages):
                left = step * block_N
                at.load(K, kv_head, left, k)
                at.load(V, kv_head, left, v)
                T.gemm(q, k, score, transpose_B=True, clear_accum=True)
                place = lambda i, j: ((top + i) // most, (top + i) % most, left + j)
                modify_and_hide(variant, at, score, place, factor, mods, True)
                weigh_tile(score, weight, mass, acc, peak, decay, variant.unit(factor) * LOG2E)
                if variant.hides:
                    clear_unseen(v, left, start, stop)
                T.gemm(weight, v, acc)
            T.reduce_sum(mass, total, dim=1)
            for i, j in T.Parallel(block_M, value_dim):
                if top + i < end:
                    Sums[n, part, top + i, j] = acc[i, j]
            for i in T.Parallel(block_M):
                if top + i < end:
                    Peaks[n, part, top + i] = peak[i]
                    Totals[n, part, top + i] = total[i]

        with blocks(variant.vast, heads * most, sequences, threads=value_dim) as (row, n):
            at, h, j = sequence(n), row // most, T.get_thread_binding()
            if row % most >= at.queries:
                T.thread_return()
            unit = variant.unit(at.score_scale(scale, h // group))
            level, joined, mean = (T.alloc_local((1,), "float32") for _ in range(3))
            level[0], joined[0], mean[0] = LOWEST, 0.0, 0.0
            for part in T.serial(splits):
                level[0] = T.max(level[0], Peaks[n, part, row])
            for part in T.serial(splits):
                fade = T.exp2((Peaks[n, part, row] - level[0]) * (unit * LOG2E))
                joined[0] += fade * Totals[n, part, row]
                mean[0] += fade * Sums[n, part, row, j]
            rest = T.log2(joined[0])
            parts = {LSE: level[0] * unit + rest * (1 / LOG2E), PEAK: level[0], REST: rest, SINK_WEIGHT: 0.0}
            mean[0] = mean[0] / joined[0] * at.value_scale(h // group) if joined[0] != 0 else 0.0
            if variant.sinks:
                join_sink(parts, Sinks, h, unit, (level, joined, mean), 0)
            Out[at.batch, h, at.first_query + row % most, j] = mean[0]
            if j == 0:
                for plane, value in parts.items():
                    Parts[at.batch, h, at.first_query + row % most, plane] = value

    return split_attention_kernel
