"""Attention's backward pass. A block owns a tile of keys and walks over the queries that see them.

Each block adds its share of dQ atomically, and for a deterministic result in the order of the keys, behind a semaphore.
Where a block cannot tell its place in that order, or the heads are wide, a second walk by tiles of queries sums dQ.
"""

import math
from collections.abc import Sequence
from typing import Any

import tilec.language as T
from tilec.ops.kernels.formula import captured_types
from tilec.ops.kernels.grids import blocks
from tilec.ops.kernels.scores import (
    LOG2E,
    LSE,
    PARTS,
    PEAK,
    REST,
    Sequences,
    Variant,
    Walk,
    column,
    formulas,
    list_types,
    strided,
    tiles,
)
from tilec.ops.kernels.weights import (
    DELTA,
    OFFSET,
    PADDING,
    PLANES,
    PRODUCT,
    SHIFT,
    Tile,
    first_pad,
    place_in_stats,
    slope,
    weigh,
)

_COARSE = 2**10  # from here on, the rounding of a log-sum-exp would show in the weights
BAND = 16
GROUP = 32  # rows for a block of the first kernel


def place_of(band: Any, position: Any) -> tuple[Any, Any]:
    """The row and column of one of dQ's sums, which are stored in bands of 16 rows, as the tensor cores hold them.

    A warp then adds 512 adjacent bytes straight from its registers.
    """
    row = band * BAND + position // 16 % 8 + position // 2 % 2 * 8
    return row, position // 128 * 8 + position // 4 % 4 * 2 + position % 2


def first_band(at: Sequences, top: Any) -> Any:
    return first_pad(at) * (PADDING // BAND) + top // BAND


@T.macro
def report(gradient: Any, Spoiled: Any) -> None:
    size = T.alloc_var("float32", 0.0)
    for i, j in T.Parallel(*gradient.shape):
        size += gradient[i, j]
    if not T.isfinite(size):
        Spoiled[0] = 1


def walks_twice(variant: Variant, deterministic: bool) -> bool:
    is_sparse = variant.windowed or variant.listed
    return (deterministic and is_sparse) or max(variant.tile_dims) > 128


def attention_backward(
    variant: Variant, deterministic: bool = False, learned: Sequence[int] = (),
    block_keys: int = 128, block_queries: int = 64, stages: int = 2, threads: int = 256,
    second_block: tuple[int, int] = (128, 64),
) -> Any:  # fmt: skip
    """`learned` numbers the captured tensors that get a gradient, in float32 tensors that follow them, zeroed.

    Those gradients lack dropout's gain. `Stats` is scratch. `Shifted` comes zeroed, and is set if any row has a SHIFT.
    Where the variant hides keys, `Spoiled` tells whether a gradient may not be finite. Before the captured tensors
    come the lists of each block of keys, and for a second walk those of each block of queries. That takes tiles of
    `second_block` queries and keys.
    """
    heads, kv_heads, dtype, (dim, value_dim) = variant.heads, variant.kv_heads, variant.dtype, variant.tile_dims
    batch, queries, keys = T.dynamic("batch, queries, keys")
    starts, group = T.dynamic("starts") if variant.packed else 0, heads // kv_heads
    sequences = starts - 1 if variant.packed else batch
    pads = T.dynamic("pads")
    twice = walks_twice(variant, deterministic)
    in_order = deterministic and not twice
    # A block waits about an iteration for the one before it. Launching those of other heads between them fills that.
    together = math.gcd(kv_heads, 8) if in_order else 1
    lists = list_types(variant, "columns", *["rows"] * twice)
    width = math.lcm(block_keys, block_queries)
    gradients = captured_types(
        [("float32", variant.captured[slot][1]) for slot in learned], "gradient", variant.size_type
    )
    # With fewer than 16 keys for each warp, the weights' rows lie across warps, and pass through shared memory.
    allocate_operand = T.alloc_fragment if 2 * block_keys >= threads else T.alloc_shared

    @T.prim_func
    def attention_backward_kernel(
        Q: strided(variant, "q", (batch, heads, queries, variant.dim)),
        K: strided(variant, "k", (batch, kv_heads, keys, variant.dim)),
        V: strided(variant, "v", (batch, kv_heads, keys, variant.value_dim)),
        Out: strided(variant, "out", (batch, heads, queries, variant.value_dim)),
        dOut: strided(variant, "d_out", (batch, heads, queries, variant.value_dim)),
        dQ: strided(variant, "d_q", (batch, heads, queries, variant.dim)),
        dK: strided(variant, "d_k", (batch, kv_heads, keys, variant.dim)),
        dV: strided(variant, "d_v", (batch, kv_heads, keys, variant.value_dim)),
        Stats: T.Tensor((batch, heads, pads, PLANES, PADDING), "float32"),
        Parts: T.Tensor((batch, heads, queries, PARTS), "float32"),
        dParts: T.Tensor((batch, heads, queries, PARTS), "float32"),
        Shifted: T.Tensor((1,), "int32"),
        Spoiled: T.Tensor((1,), "int32"),
        QueryStarts: column((starts,), "int32"),
        KeyStarts: column((starts,), "int32"),
        Seed: T.Tensor((1,), "int32"),
        scale: T.float32,
        cut: T.uint32,
        gain: T.float32,
        window: T.int32,
        most_queries: T.int32,
        most_keys: T.int32,
        *Captured: (*lists, *captured_types(variant.captured, size_type=variant.size_type), *gradients),
    ) -> None:
        T.annotate_pass_configs({"tl.enable_fast_math": True})
        rows, columns = (most_queries, most_keys) if variant.packed else (queries, keys)
        mods = formulas(variant, Captured[len(lists) :])
        kept_gain: Any = gain if variant.dropout else 1
        Sums = T.alloc_global((batch, heads, 0 if twice else pads * (PADDING // BAND), BAND * dim), "float32")
        if in_order:  # one for each band, of which each tile of queries uses its first
            Turns = T.alloc_global((batch, heads, pads * (PADDING // BAND), 1), "int32")
        sums = dict(zip(learned, Captured[len(lists) + len(variant.captured) :], strict=True))

        def sequence(n: Any) -> Sequences:
            return Sequences(variant, n, (QueryStarts, KeyStarts), (queries, keys), window)

        groups = tiles(rows, PADDING) * (PADDING // GROUP)
        with blocks(variant.vast, groups, heads, sequences) as (tile, h, n):
            product, size = (T.alloc_fragment((GROUP, value_dim), "float32") for _ in range(2))
            row_sum, row_size = (T.alloc_shared((GROUP,), "float32") for _ in range(2))
            at, top = sequence(n), tile * GROUP
            if variant.hides and tile + h + n + T.get_thread_binding() == 0:
                Spoiled[0] = 0
            if variant.packed and top >= T.align_up(at.queries, PADDING):
                T.thread_return()
            lane = T.get_thread_binding()  # the first warp has one for each row
            row = at.first_query + top + lane % GROUP
            peak = Parts[at.batch, h, row, PEAK]
            rest = Parts[at.batch, h, row, REST]
            d_lse = dParts[at.batch, h, row, LSE]
            for i, j in T.Parallel(GROUP, value_dim):
                element = at.batch, h, at.first_query + top + i, j
                product[i, j] = T.ieee_mul(T.float32(Out[element]), T.float32(dOut[element]))
                size[i, j] = T.abs(T.float32(dOut[element]))
            T.reduce_sum(product, row_sum, dim=1)
            T.reduce_sum(size, row_size, dim=1)
            if lane < GROUP:
                # A row that nothing depends on is padding, whatever it holds.
                has_gradient = row_size[lane] != 0 or d_lse != 0
                is_used = top + lane < at.queries and rest != -T.infinity("float32") and has_gradient
                level = peak * (variant.unit(scale) * LOG2E)
                is_coarse = is_used and T.abs(level) >= _COARSE
                offset = rest if is_coarse else level + rest
                values = {
                    OFFSET: offset if is_used else T.infinity("float32"),
                    DELTA: (row_sum[lane] - d_lse) / kept_gain if is_used else 0.0,
                    SHIFT: peak if is_coarse else 0.0,
                    PRODUCT: row_sum[lane] / kept_gain if is_used else 0.0,
                }
                if is_coarse:
                    Shifted[0] = 1
                for plane, value in values.items():
                    Stats[place_in_stats(at, h, top, plane, lane)] = value
            bands = at.batch, h, slice(first_band(at, top), first_band(at, top) + GROUP // BAND), slice(None)
            if not twice:
                T.clear(Sums[bands])
            if in_order:
                T.clear(Turns[bands])

        key_tiles = tiles(columns, block_keys)
        with blocks(variant.vast, key_tiles * together, kv_heads // together, sequences, threads=threads) as (x, y, n):
            tile, kv_head = x // together, y * together + x % together
            k, v = T.alloc_shared((block_keys, dim), dtype), T.alloc_shared((block_keys, value_dim), dtype)
            q, d_out = T.alloc_shared((block_queries, dim), dtype), T.alloc_shared((block_queries, value_dim), dtype)
            stats = T.alloc_shared((PLANES, block_queries), "float32")
            # These hold a key in each row, so that they feed the GEMMs for dK and dV from registers.
            weight, d_weight, raw = (T.alloc_fragment((block_keys, block_queries), "float32") for _ in range(3))
            narrow_weight, d_score = (allocate_operand((block_keys, block_queries), dtype) for _ in range(2))
            staged = T.alloc_shared((block_keys, block_queries), dtype)
            d_q = T.alloc_fragment((block_queries, dim), "float32")
            d_k, d_v = (T.alloc_fragment((block_keys, width), "float32") for width in (dim, value_dim))

            at, left = sequence(n), tile * block_keys
            start, stop = at.queries_of(left, block_keys)
            T.copy(K[at.batch, kv_head, at.first_key + left, 0], k)
            T.copy(V[at.batch, kv_head, at.first_key + left, 0], v)
            T.clear(d_k)
            T.clear(d_v)

            @T.macro
            def walk(is_shifted: Any) -> None:
                for h in T.serial(kv_head * group, (kv_head + 1) * group):
                    others = Walk((start, stop), block_queries, Captured[: len(lists)], n, h, left)
                    first, end = others.steps
                    for count in T.Pipelined(first, end, num_stages=stages):
                        # From the last queries on, which all keys see, the blocks of a head keep in step.
                        step = first + end - 1 - count if in_order else count
                        top = others.start(step)
                        place = lambda i, j: (j, top + j, left + i)
                        scores = Tile(variant, at, h, stats, place, scale, mods, Seed, cut, others.is_masked(step))
                        T.copy(Q[at.batch, h, at.first_query + top, 0], q)
                        T.copy(Stats[place_in_stats(at, h, top)], stats)
                        T.copy(dOut[at.batch, h, at.first_query + top, 0], d_out)
                        T.gemm(k, q, weight, transpose_B=True, clear_accum=True)
                        T.gemm(v, d_out, d_weight, transpose_B=True, clear_accum=True)
                        if variant.score_mod:
                            T.copy(weight, raw)
                        weigh(scores, weight, width, is_shifted)
                        for i, j in T.Parallel(block_keys, block_queries):
                            narrow_weight[i, j] = scores.dropped(weight[i, j], i, j)
                        slope(scores, d_weight, weight, raw, sums, is_shifted)
                        T.copy(d_weight, d_score)
                        T.gemm(narrow_weight, d_out, d_v)  # here it hides the wait for the other warps' scores
                        if not twice:
                            if allocate_operand is T.alloc_fragment:
                                T.copy(d_score, staged)
                            left_operand = staged if allocate_operand is T.alloc_fragment else d_score
                            T.gemm(left_operand, k, d_q, transpose_A=True, clear_accum=True)
                        T.gemm(d_score, q, d_k)
                        if in_order:
                            T.semaphore_wait(Turns[at.batch, h, first_band(at, top), 0], Sums, tile)
                        if not twice:
                            for band, j in T.Parallel(block_queries // BAND, BAND * dim):
                                T.atomic_add(Sums[at.batch, h, first_band(at, top) + band, j], d_q[place_of(band, j)])
                        if in_order:
                            T.semaphore_signal(Turns[at.batch, h, first_band(at, top), 0], Sums)

            # A branch within an iteration keeps the exponentials from overlapping the rest, so a light loop is written
            # twice.
            if variant.score_mod or variant.mask_mod or variant.dropout:
                walk(Shifted[0] != 0)
            elif Shifted[0] != 0:
                walk(True)
            else:
                walk(False)
            if variant.hides:
                report(d_k, Spoiled)
            if variant.hides and variant.dropout:  # otherwise, whatever spoils dV spoils dK too
                report(d_v, Spoiled)
            for Gradient, result, factor in ((dK, d_k, kept_gain * scale), (dV, d_v, kept_gain)):
                for i, j in T.Parallel(*result.shape):
                    if not variant.packed or left + i < at.keys:
                        Gradient[at.batch, kv_head, at.first_key + left + i, j] = result[i, j] * factor

        block_rows, block_columns = second_block if twice else (64, 0)
        with blocks(variant.vast, tiles(rows, block_rows), heads, sequences, threads=2 * block_rows) as (tile, h, n):
            # The stored sums pass through shared memory, so that each thread writes 16 adjacent bytes of dQ.
            d_q = (T.alloc_fragment if twice else T.alloc_shared)((block_rows, dim), "float32")
            at, top = sequence(n), tile * block_rows
            if twice:
                q, d_out = T.alloc_shared((block_rows, dim), dtype), T.alloc_shared((block_rows, value_dim), dtype)
                k, v = T.alloc_shared((block_columns, dim), dtype), T.alloc_shared((block_columns, value_dim), dtype)
                weight, d_weight, raw = (T.alloc_fragment((block_rows, block_columns), "float32") for _ in range(3))
                d_score = T.alloc_fragment((block_rows, block_columns), dtype)
                stats = T.alloc_shared((PLANES, block_rows), "float32")
                start, stop = at.keys_of(top, block_rows)
                T.copy(Q[at.batch, h, at.first_query + top, 0], q)
                T.copy(dOut[at.batch, h, at.first_query + top, 0], d_out)
                T.copy(Stats[place_in_stats(at, h, top)], stats)
                T.clear(d_q)
                is_shifted = Shifted[0] != 0
                others = Walk((start, stop), block_columns, Captured[1 : len(lists)], n, h, top)
                for step in T.Pipelined(*others.steps, num_stages=stages):
                    left = others.start(step)
                    place = lambda i, j: (i, top + i, left + j)
                    scores = Tile(variant, at, h, stats, place, scale, mods, Seed, cut, others.is_masked(step))
                    T.copy(K[at.batch, h // group, at.first_key + left, 0], k)
                    T.copy(V[at.batch, h // group, at.first_key + left, 0], v)
                    T.gemm(q, k, weight, transpose_B=True, clear_accum=True)
                    T.gemm(d_out, v, d_weight, transpose_B=True, clear_accum=True)
                    if variant.score_mod:
                        T.copy(weight, raw)
                    weigh(scores, weight, block_columns, is_shifted)
                    slope(scores, d_weight, weight, raw, {}, is_shifted)
                    T.copy(d_weight, d_score)
                    T.gemm(d_score, k, d_q)
            else:
                if variant.packed and top >= at.queries:
                    T.thread_return()
                for band, x in T.Parallel(block_rows // BAND, BAND * dim):
                    d_q[place_of(band, x)] = Sums[at.batch, h, first_band(at, top) + band, x]
            if variant.hides:
                report(d_q, Spoiled)
            for i, j in T.Parallel(block_rows, dim):
                if not variant.packed or top + i < at.queries:
                    dQ[at.batch, h, at.first_query + top + i, j] = d_q[i, j] * (kept_gain * scale)

    return attention_backward_kernel
