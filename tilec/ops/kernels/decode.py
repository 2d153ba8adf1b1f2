"""Attention of one new token over a paged cache. Several blocks share the keys of a sequence, and a second kernel joins
their results. The query heads that share a key head are the rows of one tile."""

from typing import Any

import tilec.language as T
from tilec.ops.kernels.grids import blocks
from tilec.ops.kernels.scores import LOG2E, LONGEST, LOWEST, Variant, load_pages, strided
from tilec.ops.kernels.tables import check_pages


@T.macro
def weigh_tile(score: Any, weight: Any, mass: Any, acc: Any, peak: Any, decay: Any, slope: Any) -> None:
    """One step of the running softmax, in which a weight is 2^((score - peak) * slope)."""
    T.copy(peak, decay)
    T.reduce_max(score, peak, dim=1, clear=False)
    for i in T.Parallel(peak.shape[0]):
        decay[i] = T.exp2((decay[i] - peak[i]) * slope)
    for i, j in T.Parallel(*score.shape):
        score[i, j] = T.exp2((score[i, j] - peak[i]) * slope)
        mass[i, j] = mass[i, j] * decay[i] + score[i, j]
    T.copy(score, weight)
    for i, j in T.Parallel(*acc.shape):
        acc[i, j] *= decay[i]


@T.macro
def clear_unseen(v: Any, left: Any, start: Any, stop: Any) -> None:
    """Unused slots may hold NaN, which no weight of 0 hides."""
    if left < start or left + v.shape[0] > stop:
        for i, j in T.Parallel(*v.shape):
            v[i, j] = v[i, j] if start <= left + i < stop else 0


def decode(
    variant: Variant, page_size: int, index_types: tuple[str, str] = ("int32", "int32"),
    block_N: int = 64, stages: int = 3, threads: int = 128,
) -> Any:  # fmt: skip
    """`index_types` are those of the page table and of the lengths."""
    heads, kv_heads, dtype, (dim, value_dim) = variant.heads, variant.kv_heads, variant.dtype, variant.tile_dims
    batch, pages, slots = T.dynamic("batch, pages, slots")
    group = heads // kv_heads
    rows = T.align_up(group, 16)

    @T.prim_func
    def decode_kernel(
        Q: strided(variant, "q", (batch, heads, variant.dim)),
        K: strided(variant, "k", (pages, page_size, kv_heads, variant.dim)),
        V: strided(variant, "v", (pages, page_size, kv_heads, variant.value_dim)),
        Table: T.Tensor((batch, slots), index_types[0]),
        Lengths: T.Tensor((batch,), index_types[1]),
        Sinks: T.Tensor((heads,), "float32"),
        Out: T.Tensor((batch, heads, variant.value_dim), dtype),
        Lse: T.Tensor((batch, heads), "float32"),
        scale: T.float32,
        window: T.int32,
        splits: T.int32,
    ) -> None:
        T.annotate_pass_configs({"tl.enable_fast_math": True})
        T.assume(splits > 0)
        T.assume(slots * page_size <= LONGEST)
        Sums = T.alloc_global((batch, splits, heads, value_dim), "float32")
        # A part's weights are relative to its own peak, which is too coarse to absorb their total where it is large.
        Peaks, Totals = (T.alloc_global((batch, splits, heads), "float32") for _ in range(2))

        def seen_keys(n: Any) -> tuple[Any, Any]:
            length = T.int32(T.clamp(Lengths[n], 0, T.min(slots * page_size, LONGEST)))
            return T.max(length - window, 0) if variant.windowed else 0, length

        with blocks(variant.vast, kv_heads, splits, batch, threads=threads) as (kv_head, part, n):
            q, weight = T.alloc_shared((rows, dim), dtype), T.alloc_shared((rows, block_N), dtype)
            k, v = T.alloc_shared((block_N, dim), dtype), T.alloc_shared((block_N, value_dim), dtype)
            score, acc = T.alloc_fragment((rows, block_N), "float32"), T.alloc_fragment((rows, value_dim), "float32")
            mass = T.alloc_fragment((rows, block_N), "float32")  # summed across warps only once, at the end
            peak, decay, total = (T.alloc_fragment((rows,), "float32") for _ in range(3))

            start, length = seen_keys(n)
            first, last = start // block_N, T.ceildiv(length, block_N)
            share = T.ceildiv(last - first, splits)
            T.copy(Q[n, kv_head * group, 0], q)
            T.clear(acc)
            T.clear(mass)
            T.fill(peak, LOWEST)
            for step in T.Pipelined(first + part * share, T.min(first + (part + 1) * share, last), num_stages=stages):
                left = step * block_N
                load_pages(K, lambda slot: Table[n, slot], kv_head, left, k)
                load_pages(V, lambda slot: Table[n, slot], kv_head, left, v)
                T.gemm(q, k, score, transpose_B=True, clear_accum=True)
                for i, j in T.Parallel(rows, block_N):
                    is_seen = start <= left + j < length
                    score[i, j] = T.ieee_mul(score[i, j], scale) if is_seen else -T.infinity("float32")
                weigh_tile(score, weight, mass, acc, peak, decay, LOG2E)
                clear_unseen(v, left, start, length)
                T.gemm(weight, v, acc)
            T.reduce_sum(mass, total, dim=1)
            for i, j in T.Parallel(rows, value_dim):
                if i < group:
                    Sums[n, part, kv_head * group + i, j] = acc[i, j]
            for i in T.Parallel(rows):
                if i < group:
                    Peaks[n, part, kv_head * group + i] = peak[i]
                    Totals[n, part, kv_head * group + i] = total[i]

        with blocks(variant.vast, 2 * heads, batch, threads=value_dim) as (h, n):
            j = T.get_thread_binding()
            # Until here a page outside the cache has read as zeros. Blocks of its own keep the check beside the join.
            if h >= heads:
                readers = lambda slot: Table[n, slot], lambda: Lengths[n]
                check_pages(*readers, seen_keys(n), pages, page_size, (h - heads) * value_dim + j, heads * value_dim)
                T.thread_return()
            sink = Sinks[h] if variant.sinks else -T.infinity("float32")
            level = T.alloc_var("float32", T.max(sink, LOWEST))
            for part in T.serial(splits):
                level = T.max(level, Peaks[n, part, h])
            mass = T.alloc_var("float32", T.exp(sink - level))
            mean = T.alloc_var("float32", 0.0)
            for part in T.serial(splits):
                share = T.exp(Peaks[n, part, h] - level)
                mass += share * Totals[n, part, h]
                mean += share * Sums[n, part, h, j]
            Out[n, h, j] = mean / mass if mass != 0 else 0.0
            if j == 0:
                Lse[n, h] = level + T.log(mass)

    return decode_kernel
