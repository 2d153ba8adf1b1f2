"""Attention's backward pass. A block owns a tile of keys and walks over the queries that see them.

Each block adds its share of dQ atomically. With `deterministic`, a second walk, by tiles of queries, sums dQ in order.
"""

import math
from collections.abc import Sequence
from typing import Any

import tilec.language as T
from tilec.ops.kernels.formula import captured_types
from tilec.ops.kernels.scores import LOG2E, Sequences, Variant, dropout_factor, formulas, strided, tiles

PADDING = 128  # rows of the scratch tensors come in multiples of this
BAND = 16


def place_of(band: Any, position: Any) -> tuple[Any, Any]:
    """The row and column of one of dQ's sums, which are stored in bands of 16 rows, as the tensor cores hold them.

    A warp then adds 512 adjacent bytes straight from its registers.
    """
    row = band * BAND + position // 16 % 8 + position // 2 % 2 * 8
    return row, position // 128 * 8 + position // 4 % 4 * 2 + position % 2


def attention_backward(
    variant: Variant, deterministic: bool = False, learned: Sequence[int] = (),
    block_keys: int = 128, block_queries: int = 64, stages: int = 2, threads: int = 256,
) -> Any:  # fmt: skip
    """`learned` numbers the captured tensors that get a gradient, in float32 tensors that follow them, zeroed."""
    heads, kv_heads, dtype, (dim, value_dim) = variant.heads, variant.kv_heads, variant.dtype, variant.tile_dims
    batch, queries, keys = T.dynamic("batch, queries, keys")
    starts, group = T.dynamic("starts") if variant.packed else 0, heads // kv_heads
    gradients = captured_types([("float32", variant.captured[slot][1]) for slot in learned], "gradient")
    # With fewer than 16 keys for each warp, the weights' rows lie across warps, and pass through shared memory.
    allocate_operand = T.alloc_fragment if 2 * block_keys >= threads else T.alloc_shared

    @T.macro
    def weigh(score: Any, stats: Any, place: Any, at: Any, h: Any, scale: Any, mods: Any) -> None:
        """Turns scores into weights. `place(i, j)` gives their row in `stats`, their query and their key."""
        for i, j in T.Parallel(*score.shape):
            row, query, key = place(i, j)
            if variant.score_mod:
                score[i, j] = T.exp(mods[0](score[i, j] * scale, at.n, h, query, key) - stats[0, row])
            else:
                score[i, j] = T.exp2(score[i, j] * (scale * LOG2E) - stats[0, row])
        for i, j in T.Parallel(*score.shape):
            if not at.in_range(*place(i, j)[1:], math.lcm(block_keys, block_queries)):
                score[i, j] = 0.0
        if variant.mask_mod:
            for i, j in T.Parallel(*score.shape):
                score[i, j] = score[i, j] if mods[1](at.n, h, *place(i, j)[1:]) else 0.0

    @T.macro
    def slope(d_weight: Any, weight: Any, raw: Any, stats: Any, place: Any, at: Any, h: Any, given: Any) -> None:
        """Turns the weights' gradients into those of the scaled scores."""
        scale, rate, Seed, score_mod, sums = given
        for i, j in T.Parallel(*weight.shape):
            row, query, key = place(i, j)
            kept = dropout_factor(Seed[0], rate, at.n, h, query, key) if variant.dropout else 1
            d_weight[i, j] = weight[i, j] * (d_weight[i, j] * kept - stats[1, row])
            if variant.score_mod and weight[i, j] != 0:
                d_weight[i, j] = score_mod.backward(d_weight[i, j], (raw[i, j] * scale, at.n, h, query, key), sums)

    @T.prim_func
    def attention_backward_kernel(
        Q: strided("q", (batch, heads, queries, variant.dim), dtype),
        K: strided("k", (batch, kv_heads, keys, variant.dim), dtype),
        V: strided("v", (batch, kv_heads, keys, variant.value_dim), dtype),
        Out: strided("out", (batch, heads, queries, variant.value_dim), dtype),
        dOut: strided("d_out", (batch, heads, queries, variant.value_dim), dtype),
        dQ: strided("d_q", (batch, heads, queries, variant.dim), dtype),
        dK: strided("d_k", (batch, kv_heads, keys, variant.dim), dtype),
        dV: strided("d_v", (batch, kv_heads, keys, variant.value_dim), dtype),
        Lse: T.Tensor((batch, heads, queries), "float32"),
        dLse: T.Tensor((batch, heads, queries), "float32"),
        QueryStarts: T.Tensor((starts,), "int32"),
        KeyStarts: T.Tensor((starts,), "int32"),
        Seed: T.Tensor((1,), "int32"),
        scale: T.float32,
        rate: T.float32,
        window: T.int32,
        most_queries: T.int32,
        most_keys: T.int32,
        *Captured: (*captured_types(variant.captured), *gradients),
    ) -> None:
        T.annotate_pass_configs({"tl.enable_fast_math": True})
        rows, columns, sequences = (most_queries, most_keys, starts - 1) if variant.packed else (queries, keys, batch)
        padded, mods = T.max(tiles(rows, PADDING), 1) * PADDING, formulas(variant, Captured)
        Stats = T.alloc_global((sequences, heads, 2, padded), "float32")  # each query's lse, and its dOut . Out
        Sums = T.alloc_global((sequences, heads, 0 if deterministic else padded // BAND, BAND * dim), "float32")
        sums = dict(zip(learned, Captured[len(variant.captured) :], strict=True))

        def sequence(n: Any) -> Sequences:
            return Sequences(variant, n, (QueryStarts, KeyStarts), (queries, keys), window)

        with T.Kernel(padded // 32, heads, sequences, threads=128) as (tile, h, n):
            product, row_sum = T.alloc_fragment((32, value_dim), "float32"), T.alloc_fragment((32,), "float32")
            at, top = sequence(n), tile * 32
            for i, j in T.Parallel(32, value_dim):
                element = at.batch, h, at.first_query + top + i, j
                product[i, j] = T.float32(Out[element]) * dOut[element]
            T.reduce_sum(product, row_sum, dim=1)
            for i in T.Parallel(32):
                element = at.batch, h, at.first_query + top + i
                is_seen = top + i < at.queries and Lse[element] > -T.infinity("float32")
                lse = Lse[element] * (1 if variant.score_mod else LOG2E)
                Stats[n, h, 0, top + i] = lse if is_seen else T.infinity("float32")  # which makes every weight 0
                Stats[n, h, 1, top + i] = row_sum[i] - dLse[element] if is_seen else 0.0
            if not deterministic:
                T.clear(Sums[n, h, top // BAND : (top + 32) // BAND, :])

        with T.Kernel(tiles(columns, block_keys), kv_heads, sequences, threads=threads) as (tile, kv_head, n):
            k, v = T.alloc_shared((block_keys, dim), dtype), T.alloc_shared((block_keys, value_dim), dtype)
            q, d_out = T.alloc_shared((block_queries, dim), dtype), T.alloc_shared((block_queries, value_dim), dtype)
            stats = T.alloc_shared((2, block_queries), "float32")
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
            for h in T.serial(kv_head * group, (kv_head + 1) * group):
                for step in T.Pipelined(start // block_queries, T.ceildiv(stop, block_queries), num_stages=stages):
                    top = step * block_queries
                    place = lambda i, j: (j, top + j, left + i)
                    T.copy(Q[at.batch, h, at.first_query + top, 0], q)
                    T.copy(Stats[n, h, 0, top], stats)
                    T.copy(dOut[at.batch, h, at.first_query + top, 0], d_out)
                    T.gemm(k, q, weight, transpose_B=True, clear_accum=True)
                    T.gemm(v, d_out, d_weight, transpose_B=True, clear_accum=True)
                    if variant.score_mod:
                        T.copy(weight, raw)
                    weigh(weight, stats, place, at, h, scale, mods)
                    for i, j in T.Parallel(block_keys, block_queries):
                        kept = dropout_factor(Seed[0], rate, n, h, top + j, left + i) if variant.dropout else 1
                        narrow_weight[i, j] = weight[i, j] * kept
                    slope(d_weight, weight, raw, stats, place, at, h, (scale, rate, Seed, mods[0], sums))
                    T.copy(d_weight, d_score)
                    T.gemm(narrow_weight, d_out, d_v)  # here it hides the wait for the other warps' scores
                    if not deterministic:
                        if allocate_operand is T.alloc_fragment:
                            T.copy(d_score, staged)
                        left_operand = staged if allocate_operand is T.alloc_fragment else d_score
                        T.gemm(left_operand, k, d_q, transpose_A=True, clear_accum=True)
                    T.gemm(d_score, q, d_k)
                    if not deterministic:
                        for band, x in T.Parallel(block_queries // BAND, BAND * dim):
                            T.atomic_add(Sums[n, h, top // BAND + band, x], d_q[place_of(band, x)])
            for Gradient, result, factor in ((dK, d_k, scale), (dV, d_v, 1)):
                for i, j in T.Parallel(*result.shape):
                    if not variant.packed or left + i < at.keys:
                        Gradient[at.batch, kv_head, at.first_key + left + i, j] = result[i, j] * factor

        block_rows = threads // 2 if deterministic and dim <= 128 else 64
        with T.Kernel(tiles(rows, block_rows), heads, sequences, threads=2 * block_rows) as (tile, h, n):
            # The stored sums pass through shared memory, so that each thread writes 16 adjacent bytes of dQ.
            d_q = (T.alloc_fragment if deterministic else T.alloc_shared)((block_rows, dim), "float32")
            at, top = sequence(n), tile * block_rows
            if deterministic:
                q, d_out = T.alloc_shared((block_rows, dim), dtype), T.alloc_shared((block_rows, value_dim), dtype)
                k, v = T.alloc_shared((block_queries, dim), dtype), T.alloc_shared((block_queries, value_dim), dtype)
                weight, d_weight, raw = (T.alloc_fragment((block_rows, block_queries), "float32") for _ in range(3))
                d_score = T.alloc_fragment((block_rows, block_queries), dtype)
                stats = T.alloc_shared((2, block_rows), "float32")
                start, stop = at.keys_of(top, block_rows)
                T.copy(Q[at.batch, h, at.first_query + top, 0], q)
                T.copy(dOut[at.batch, h, at.first_query + top, 0], d_out)
                T.copy(Stats[n, h, 0, top], stats)
                T.clear(d_q)
                for step in T.Pipelined(start // block_queries, T.ceildiv(stop, block_queries), num_stages=stages):
                    left = step * block_queries
                    place = lambda i, j: (i, top + i, left + j)
                    T.copy(K[at.batch, h // group, at.first_key + left, 0], k)
                    T.copy(V[at.batch, h // group, at.first_key + left, 0], v)
                    T.gemm(q, k, weight, transpose_B=True, clear_accum=True)
                    T.gemm(d_out, v, d_weight, transpose_B=True, clear_accum=True)
                    if variant.score_mod:
                        T.copy(weight, raw)
                    weigh(weight, stats, place, at, h, scale, mods)
                    slope(d_weight, weight, raw, stats, place, at, h, (scale, rate, Seed, mods[0], {}))
                    T.copy(d_weight, d_score)
                    T.gemm(d_score, k, d_q)
            else:
                for band, x in T.Parallel(block_rows // BAND, BAND * dim):
                    d_q[place_of(band, x)] = Sums[n, h, top // BAND + band, x]
            for i, j in T.Parallel(block_rows, dim):
                if not variant.packed or top + i < at.queries:
                    dQ[at.batch, h, at.first_query + top + i, j] = d_q[i, j] * scale

    return attention_backward_kernel
