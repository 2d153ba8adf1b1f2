"""Has a warp's lanes copy out a piece where TMA may not: one that a bound cuts, or whose corner is negative."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from tilec.hardware.targets import VECTOR_BYTES, WARP
from tilec.ir.context import Context
from tilec.ir.expr import TRUE, Expr, Load, Var
from tilec.ir.scheduled import TensorCopy, Wait
from tilec.ir.stmt import Block, guarded, parallel, store
from tilec.layout.fragment import FragmentLayout


def copied_by_lanes(copy: TensorCopy, context: Context, is_wanted: Callable[[Load], Expr] = lambda _: TRUE) -> Block:
    """What to run in place of a warp's TMA store, for the elements of the tensor that are wanted."""
    (row_dim, _), (column_dim, _) = copy.pairs
    thread, loc = context.kernel.thread, copy.loc
    rows, width = copy.box
    run, warps = VECTOR_BYTES // copy.tile.buffer.dtype.bytes, context.kernel.threads // WARP
    rows_at_once = WARP * run // width
    layout = FragmentLayout.of(
        (warps, rows, width),
        [(width // run, 2, run), (rows_at_once, 1, 1), (warps, 0, 1)],
        [(run, 2, 1), (rows // rows_at_once, 1, rows_at_once)],
    )

    def element(at: tuple[Var, ...]) -> Block:
        warp, i, j = at
        offsets = [{row_dim: i, column_dim: j}.get(dim, i * 0) for dim in range(len(copy.tensor.start))]
        place, value = (x.substitute({thread: warp * WARP}) for x in (copy.tensor.at(offsets), copy.tile.at((i, j))))
        target = copy.tensor.buffer[place.args]
        return guarded(is_wanted(target), [store(target, value, loc)], loc)

    # The next piece takes it that this one left a store in flight, and would not wait for the one before.
    return replace(parallel(layout.shape, element, loc), layout=layout), Wait("tma_store", 0, (), True, loc=loc)
