"""Finds the blocks of scores in which a mask_mod shows anything, and lists them for attention's kernels to walk."""

from typing import Any

import tilec.language as T
from tilec.hardware.targets import WARP
from tilec.ops.kernels.formula import Formula, captured_types
from tilec.ops.kernels.grids import blocks
from tilec.ops.kernels.scores import BLOCK, Sequences, Variant, column

EMPTY, PARTIAL, FULL = range(3)  # what the mask shows of a block


def survey(variant: Variant) -> Any:
    """Fills `States` of [sequences or 1, heads or 1, blocks of queries, blocks of keys]."""
    shape = T.dynamic("sequences, heads, rows, columns")
    starts = T.dynamic("starts") if variant.packed else 0

    @T.prim_func
    def survey_kernel(
        States: column(shape, "int8"),
        QueryStarts: column((starts,), "int32"),
        KeyStarts: column((starts,), "int32"),
        queries: T.int32,
        keys: T.int32,
        window: T.int32,
        *Captured: captured_types(variant.captured, size_type=variant.size_type),
    ) -> None:
        with blocks(True, *shape[::-1], threads=512) as (col, row, h, n):
            at = Sequences(variant, n, (QueryStarts, KeyStarts), (queries, keys), window)
            top, left = row * BLOCK, col * BLOCK
            start, stop = at.keys_of(top, BLOCK)
            shows, hides = T.alloc_var("bool", False), T.alloc_var("bool", False)
            if start < left + BLOCK and left < stop:
                for i, j in T.Parallel(BLOCK, BLOCK):
                    counts = T.And(top + i < at.queries, at.in_range(top + i, left + j, BLOCK))
                    is_seen = Formula(variant.mask_mod, Captured)(n, h, top + i, left + j)
                    shows = shows | (counts & is_seen)
                    hides = hides | (counts & ~is_seen)
            any_shown, any_hidden = T.syncthreads_or(shows) != 0, T.syncthreads_or(hides) != 0
            if T.get_thread_binding() == 0:
                States[n, h, row, col, 0] = T.Select(any_shown, T.Select(any_hidden, PARTIAL, FULL), EMPTY)

    return survey_kernel


def listing(is_by_keys: bool) -> Any:
    """Makes a list, as `list_types` describes it, of each row of `States`, or of each column. A warp makes one."""
    sequences, heads, rows, columns = T.dynamic("sequences, heads, rows, columns")
    count, length = (columns, rows) if is_by_keys else (rows, columns)

    @T.prim_func
    def listing_kernel(
        States: column((sequences, heads, rows, columns), "int8"),
        Lists: column((sequences, heads, count, 1 + length), "int32"),
    ) -> None:
        with blocks(True, count, heads, sequences, threads=WARP) as (own, h, n):
            lane, total = T.get_thread_binding(), T.alloc_var("int32", 0)
            for first in T.serial(0, length, WARP):
                other = first + lane
                state = States[n, h, other, own, 0] if is_by_keys else States[n, h, own, other, 0]
                shown = T.uint32(T.ballot(state != EMPTY))
                before = T.int32(T.popcount(shown & ((T.uint32(1) << lane) - 1)))
                if state != EMPTY:
                    Lists[n, h, own, 1 + total + before, 0] = 2 * other + T.int32(state == PARTIAL)
                total += T.int32(T.popcount(shown))
            if lane == 0:
                Lists[n, h, own, 0, 0] = total

    return listing_kernel
