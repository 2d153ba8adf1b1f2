"""Mends what attention's kernels get wrong where a hidden position holds NaN or infinity.

The tensor cores hide a position by a weight of 0, and 0 * NaN is NaN. To clean each tile before its product would slow
every call, so these kernels run afterwards. They end at once unless a few elements of a result show that it is spoiled.
The backward pass, where those elements would be many, says first whether to look.
Then they compute its spoiled tiles again, slowly, leaving out every term that has no weight.

A few elements suffice. Each result is a sum of products `coefficients @ operand`. A bad element of the operand spoils a
column of the whole tile, and a bad coefficient a whole row.
"""

from typing import Any

import tilec.language as T
from tilec.ops.kernels.formula import captured_types
from tilec.ops.kernels.grids import blocks
from tilec.ops.kernels.scores import (
    HIDING,
    PARTS,
    PEAK,
    REST,
    Sequences,
    Variant,
    column,
    formulas,
    key_types,
    out_type,
    query_type,
    strided,
    table_types,
    tiles,
)
from tilec.ops.kernels.weights import OFFSET, PADDING, PLANES, SHIFT, Tile, place_in_stats, slope, weigh

SPAN = 1024  # rows for a block
THREADS = 128
# No tile of the kernels before has fewer rows than these, and all have a multiple.
_FORWARD_ROWS = 64
_BACKWARD_ROWS = 16  # and forwards, for the widest heads


def _is_bad(value: Any) -> Any:
    return T.Not(T.isfinite(T.float32(value)))


def _flag(condition: Any) -> Any:
    return T.Select(condition, 1.0, 0.0)


@T.macro
def _is_spoiled(Result: Any, corner: Any, rows: Any, span: int, step: int, by_column: bool) -> Any:
    """Looks at every `step`-th of `span` rows, and perhaps at their first column. Only the first `rows` count."""
    batch, h, first = corner
    size = T.alloc_var("float32", 0.0)  # a sum, and no chain of tests, so that all the loads are in flight together
    for i, j in T.Parallel(span // step, T.align_up(Result.shape[3], 32)):
        size += T.Select(i * step < rows, T.float32(Result[batch, h, first + i * step, j]), 0.0)
    if by_column:
        for i in T.Parallel(span):
            size += T.Select(i < rows, T.float32(Result[batch, h, first + i, 0]), 0.0)
    return T.syncthreads_or(_is_bad(size)) != 0


@T.macro
def _add_product(scores: Tile, coefficient: Any, weight: Any, operand: Any, acc: Any, by_key: bool) -> None:
    """A bad row of the operand makes NaN of the rows of `acc` that take something from it, and leaves the others."""
    is_bad = T.alloc_fragment(operand.shape, "float32")
    is_bad_row = T.alloc_shared(operand.shape[:1], "float32")
    narrow = T.alloc_shared(weight.shape, operand.dtype)
    for i, j in T.Parallel(*operand.shape):
        is_bad[i, j] = _flag(_is_bad(operand[i, j]))
        operand[i, j] = operand[i, j] if is_bad[i, j] == 0 else 0
    T.reduce_max(is_bad, is_bad_row, dim=1)
    for i, j in T.Parallel(*weight.shape):
        value = coefficient[i, j] if is_bad_row[i if by_key else j] == 0 else float("nan")
        narrow[i, j] = value if scores.counts(weight[i, j], i, j) else 0.0
    T.gemm(narrow, operand, acc, transpose_A=by_key)


@T.macro
def _hide_from_spoiled_rows(weight: Any, score: Any) -> None:
    """A row whose log-sum-exp is NaN has NaN for every weight, even of a key that a float mask hides from it."""
    for i, j in T.Parallel(*weight.shape):
        weight[i, j] = T.Select(T.And(_is_bad(weight[i, j]), score[i, j] < HIDING), 0.0, weight[i, j])


@T.macro
def _is_lost(acc: Any) -> Any:
    """Whether no element is left that could be mended."""
    has_finite = T.alloc_var("bool", False)
    for i, j in T.Parallel(*acc.shape):
        has_finite = has_finite | T.isfinite(acc[i, j])
    return T.syncthreads_or(has_finite) == 0


def mending(variant: Variant, is_backward: bool, starts_early: bool = False) -> Any:
    """Before the captured tensors come `Parts` and those of the pages; or backwards, `Spoiled`, `Stats`, dQ, dK, dV.

    With `starts_early` these are dependent launches, which hides most of their time.
    """
    heads, kv_heads, dtype, (dim, value_dim) = variant.heads, variant.kv_heads, variant.dtype, variant.tile_dims
    batch, queries, keys = T.dynamic("batch, queries, keys")
    starts, group = T.dynamic("starts") if variant.packed else 0, heads // kv_heads
    sequences = starts - 1 if variant.packed else batch
    is_widest = max(dim, value_dim) > 256
    side = 16 if is_widest else 32  # of a tile of scores
    keys_type, values_type = key_types(variant, batch, keys)
    own = [T.Tensor((batch, heads, queries, PARTS), "float32"), *table_types(variant)]
    if is_backward:
        own = [
            T.Tensor((1,), "int32"),
            T.Tensor((batch, heads, T.dynamic("pads"), PLANES, PADDING), "float32"),
            strided(variant, "d_q", (batch, heads, queries, variant.dim)),
            strided(variant, "d_k", (batch, kv_heads, keys, variant.dim)),
            strided(variant, "d_v", (batch, kv_heads, keys, variant.value_dim)),
        ]

    @T.prim_func
    def mending_kernel(
        Q: query_type(variant, batch, queries),
        K: keys_type,
        V: values_type,
        Out: out_type(variant, batch, queries),  # or its gradient
        QueryStarts: column((starts,), "int32"),
        KeyStarts: column((starts,), "int32"),
        Seed: T.Tensor((1,), "int32"),
        scale: T.float32,
        cut: T.uint32,
        gain: T.float32,
        window: T.int32,
        most_queries: T.int32,
        most_keys: T.int32,
        *Rest: (*own, *captured_types(variant.captured, size_type=variant.size_type)),
    ) -> None:
        T.annotate_pass_configs({"tl.enable_fast_math": True, "tilec.tcgen05": False, "tilec.wgmma": False})
        Spoiled, Rows, *Gradients = Rest[: len(own)] if is_backward else (None, Rest[0])
        mods = formulas(variant, Rest[len(own) :])
        results = dict(zip(("d_q", "d_k", "d_v"), Gradients, strict=True)) if is_backward else {"out": Out}
        most = (most_queries, most_keys) if variant.packed else (queries, keys)

        for name, Result in results.items():
            by_key = name in ("d_k", "d_v")
            has_slopes = name in ("d_q", "d_k")
            grid = tiles(most[by_key], SPAN), Result.shape[1], sequences
            with blocks(variant.vast, *grid, threads=THREADS) as (span, head, n):
                q, k = (T.alloc_shared((side, dim), dtype) for _ in range(2))
                v, d_out = (T.alloc_shared((side, value_dim), dtype) for _ in range(2))
                stats = T.alloc_shared((PLANES, side), "float32")
                weight, coefficient, raw = (T.alloc_fragment((side, side), "float32") for _ in range(3))
                operand = {"out": v, "d_q": k, "d_k": q, "d_v": d_out}[name]
                acc = T.alloc_fragment(operand.shape, "float32")

                if starts_early:
                    T.pdl_trigger()
                    T.pdl_sync()
                if is_backward and Spoiled[0] == 0:
                    T.thread_return()
                at = Sequences(variant, n, (QueryStarts, KeyStarts), (queries, keys), window, Rest[1:])
                first, length = (at.first_key, at.keys) if by_key else (at.first_query, at.queries)
                begin, value_scale = span * SPAN, at.value_scale
                step = _BACKWARD_ROWS if is_backward or is_widest else _FORWARD_ROWS
                if begin >= length:
                    T.thread_return()
                if not _is_spoiled(Result, (at.batch, head, first + begin), length - begin, SPAN, step, is_backward):
                    T.thread_return()
                for own_tile in T.serial(begin // side, T.ceildiv(T.min(begin + SPAN, length), side)):
                    row = own_tile * side
                    if not _is_spoiled(Result, (at.batch, head, first + row), length - row, side, 1, False):
                        continue
                    start, stop = at.queries_of(row, side) if by_key else at.keys_of(row, side)
                    T.clear(acc)
                    for member in T.serial(group if by_key else 1):
                        h, kv_head = (head * group + member, head) if by_key else (head, head // group)
                        for other in T.serial(start // side, T.ceildiv(stop, side)):
                            top, left = (other * side, row) if by_key else (row, other * side)
                            place = lambda i, j: (i, top + i, left + j)
                            scores = Tile(variant, at, h, stats, place, at.score_scale(scale, kv_head), mods, Seed, cut)
                            T.copy(Q[at.batch, h, at.first_query + top, 0], q)
                            at.load(K, kv_head, left, k)
                            if name != "d_v":
                                at.load(V, kv_head, left, v)
                            if is_backward:
                                T.copy(Out[at.batch, h, at.first_query + top, 0], d_out)
                                T.copy(Rows[place_in_stats(at, h, top)], stats)
                            else:
                                for i in T.Parallel(side):
                                    rest = Rows[at.batch, h, at.first_query + top + i, REST]
                                    stats[OFFSET, i] = T.infinity("float32") if rest == -T.infinity("float32") else rest
                                    stats[SHIFT, i] = Rows[at.batch, h, at.first_query + top + i, PEAK]
                            T.gemm(q, k, weight, transpose_B=True, clear_accum=True)
                            if has_slopes and variant.score_mod:
                                T.copy(weight, raw)
                            weigh(scores, weight, side, True, coefficient if by_key else None)
                            if by_key and variant.score_mod:
                                _hide_from_spoiled_rows(weight, coefficient)
                            if has_slopes:
                                T.gemm(d_out, v, coefficient, transpose_B=True, clear_accum=True)
                                slope(scores, coefficient, weight, raw, {}, True)
                                _add_product(scores, coefficient, weight, operand, acc, by_key)
                            else:
                                for i, j in T.Parallel(side, side):
                                    weight[i, j] = scores.dropped(weight[i, j], i, j)
                                _add_product(scores, weight, weight, operand, acc, by_key)
                            if _is_lost(acc):
                                break
                    for i, j in T.Parallel(*acc.shape):
                        element = at.batch, head, first + row + i, j
                        if row + i < length and _is_bad(Result[element]) and T.isfinite(acc[i, j]):
                            Result[element] = acc[i, j] * gain * (scale if has_slopes else value_scale(head // group))

    return mending_kernel
