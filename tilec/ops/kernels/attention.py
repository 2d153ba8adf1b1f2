"""Attention's forward pass. A block owns a tile of queries and walks over the keys that they see.

A row keeps a stale maximum until it is off by a factor of 2^8, so most iterations scale the output by exactly 1, which
the compiler skips. Weights that dropout keeps are scaled only in the end, since float16 could not hold them.
"""

from typing import Any, NamedTuple

import tilec.language as T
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
    Walk,
    column,
    formulas,
    is_kept,
    key_types,
    list_types,
    modify_and_hide,
    out_type,
    query_type,
    table_types,
    tiles,
)


class Weights(NamedTuple):
    """How a row's weights are placed in the range of their type. All but `steep` are powers of two."""

    headroom: int  # by which the largest may outgrow a stale peak
    boost: int  # of all of them, which keeps small ones from vanishing
    steep: int  # the exponent from which its rounding could overflow a weight

    def offset(self, peak: Any, slope: Any) -> Any:
        """Its rounding is common to the row, and cancels."""
        return T.ieee_mul(peak, slope) - self.boost if self.boost else T.ieee_mul(peak, slope)

    def exponent(self, score: Any, peak: Any, slope: Any) -> Any:
        """Of a weight, in one fused multiply-add."""
        return score * slope - self.offset(peak, slope)

    def slope_at(self, peak: Any, slope: Any) -> Any:
        """The slope for a row with this peak.

        From `steep` on, a score that lies below the peak by more than its own error has no weight to speak of. So a
        power of two, which takes the peak to about 2^32 with no rounding, gives the same softmax.
        """
        magnitude = T.reinterpret(peak, "uint32") & 0x7F800000
        power = T.reinterpret(T.uint32((2 * 127 + 32) << 23) - magnitude, "float32")
        return T.Select(T.abs(peak * slope) < self.steep, slope, power)


IN_16_BITS, IN_8_BITS = Weights(8, 0, 2**27), Weights(2, 6, 2**22)


@T.macro
def join_sink(parts: dict[int, Any], Sinks: Any, h: Any, unit: Any, rows: tuple[Any, Any, Any], i: Any) -> None:
    """Puts the sink into row i's `parts`. `rows` are the peaks, the totals, and the factors of the output."""
    peak, total, factor = rows
    # The sink's weight is 2^lead times that of all the keys.
    gap = T.ieee_fmaf(-peak[i], unit, Sinks[h]) * LOG2E
    lead = gap - parts[REST] if total[i] != 0 else T.infinity("float32")
    lesser = T.log2(1 + T.exp2(-T.abs(lead)))
    factor[i] /= 1 + T.exp2(lead)
    parts[LSE] = T.max(parts[LSE], Sinks[h]) + lesser * (1 / LOG2E)
    parts[REST] = T.max(parts[REST], gap) + lesser if total[i] != 0 else parts[REST]
    parts[SINK_WEIGHT] = 1 / (1 + T.exp2(-lead))


def attention(
    variant: Variant, block_M: int = 128, block_N: int = 128, stages: int = 2, threads: int = 256, in_fp8: bool = False
) -> Any:
    """Packed sequences come as one batch, cut by the two tables of starts. None has more queries than `longest`.

    Before the captured tensors come those of `table_types`, and the lists of each block of queries. Unless `in_fp8`,
    8-bit tensors are widened as they are loaded.
    """
    heads, kv_heads, (dim, value_dim) = variant.heads, variant.kv_heads, variant.tile_dims
    dtype, weights = (variant.eights, IN_8_BITS) if in_fp8 else (variant.dtype, IN_16_BITS)
    batch, queries, keys = T.dynamic("batch, queries, keys")
    starts = T.dynamic("starts") if variant.packed else 0
    keys_type, values_type = key_types(variant, batch, keys)
    tables = table_types(variant) + list_types(variant, "rows")

    @T.prim_func
    def attention_kernel(
        Q: query_type(variant, batch, queries),
        K: keys_type,
        V: values_type,
        Out: out_type(variant, batch, queries),
        Parts: T.Tensor((batch, heads, queries, PARTS), "float32"),
        QueryStarts: column((starts,), "int32"),
        KeyStarts: column((starts,), "int32"),
        Sinks: T.Tensor((heads,), "float32"),
        Seed: T.Tensor((1,), "int32"),
        scale: T.float32,
        cut: T.uint32,
        gain: T.float32,
        window: T.int32,
        longest: T.int32,
        *Captured: (*tables, *captured_types(variant.captured, size_type=variant.size_type)),
    ) -> None:
        T.annotate_pass_configs({"tl.enable_fast_math": True})
        rows, sequences = (longest, starts - 1) if variant.packed else (queries, batch)
        with blocks(variant.vast, tiles(rows, block_M), heads, sequences, threads=threads) as (tile, h, n):
            q = T.alloc_shared((block_M, dim), dtype)
            k, v = T.alloc_shared((block_N, dim), dtype), T.alloc_shared((block_N, value_dim), dtype)
            score = T.alloc_fragment((block_M, block_N), "float32")
            weight = T.alloc_fragment((block_M, block_N), "float8_e4m3fn" if in_fp8 else dtype)
            acc = T.alloc_fragment((block_M, value_dim), "float32")
            seen, peak, slope, decay, mass, total = (T.alloc_fragment((block_M,), "float32") for _ in range(6))

            at = Sequences(variant, n, (QueryStarts, KeyStarts), (queries, keys), window, Captured)
            mods = formulas(variant, Captured[len(tables) :])
            top, kv_head = tile * block_M, h // (heads // kv_heads)
            factor = at.score_scale(scale, kv_head)
            unit = variant.unit(factor)
            start, stop = at.keys_of(top, block_M)
            walk = Walk((start, stop), block_N, Captured[len(tables) - variant.listed : len(tables)], n, h, top)
            T.copy(Q[at.batch, h, at.first_query + top, 0], q)
            T.clear(acc)
            T.clear(total)
            T.fill(peak, LOWEST)
            T.fill(slope, weights.slope_at(T.float32(LOWEST), unit * LOG2E))
            for step in T.Pipelined(*walk.steps, num_stages=stages):
                left = walk.start(step)
                at.load(K, kv_head, left, k)
                T.gemm(q, k, score, transpose_B=True, clear_accum=True)
                place = lambda i, j: (h, top + i, left + j)
                modify_and_hide(variant, at, score, place, factor, mods, walk.is_masked(step))
                T.reduce_max(score, seen, dim=1)
                for i in T.Parallel(block_M):
                    has_grown = (seen[i] - peak[i]) * slope[i] > weights.headroom
                    new_slope = weights.slope_at(seen[i], unit * LOG2E)
                    drop = weights.offset(peak[i], slope[i]) - weights.offset(seen[i], new_slope)
                    fade = T.exp2(T.Select(new_slope == slope[i], drop, -T.infinity("float32")))
                    decay[i] = T.Select(has_grown, fade, 1.0)
                    peak[i] = T.Select(has_grown, seen[i], peak[i])
                    slope[i] = T.Select(has_grown, new_slope, slope[i])
                for i, j in T.Parallel(block_M, block_N):
                    score[i, j] = T.exp2(weights.exponent(score[i, j], peak[i], slope[i]))
                T.reduce_sum(score, mass, dim=1)
                for i in T.Parallel(block_M):
                    total[i] = total[i] * decay[i] + mass[i]
                for i, j in T.Parallel(block_M, block_N):
                    kept = is_kept(Seed[0], cut, n, h, top + i, left + j) if variant.dropout else True
                    weight[i, j] = T.Select(kept, score[i, j], 0.0)
                for i, j in T.Parallel(block_M, value_dim):
                    acc[i, j] *= decay[i]
                at.load(V, kv_head, left, v)
                T.gemm(weight, v, acc)

            for i in T.Parallel(block_M):
                rest = T.log2(total[i]) - weights.exponent(peak[i], peak[i], slope[i])
                parts = {LSE: peak[i] * unit + rest * (1 / LOG2E), PEAK: peak[i], REST: rest, SINK_WEIGHT: 0.0}
                decay[i] = (gain if variant.dropout else at.value_scale(kv_head)) / total[i] if total[i] != 0 else 0.0
                if variant.sinks:
                    join_sink(parts, Sinks, h, unit, (peak, total, decay), i)
                # Before the output: a branch that ends the tile makes ptxas doubt that warps stay converged.
                if top + i < at.queries:
                    for part, value in parts.items():
                        Parts[at.batch, h, at.first_query + top + i, part] = value
            for i, j in T.Parallel(block_M, value_dim):
                if not variant.packed or top + i < at.queries:  # the rows after a packed sequence are the next one's
                    Out[at.batch, h, at.first_query + top + i, j] = acc[i, j] * decay[i]

    return attention_kernel
