"""Says which gathers TMA can make four rows at a time, by Blackwell's `tile::gather4`.

    for i, j in T.Parallel(128, 64):            for group in range(32):  # shared out among the producer's lanes
        a[i, j] = X[Rows[i], k * 64 + j]    ->      gather4(a[4 * group], X, k * 64, Rows[4 * group], ...)

A row outside the tensor arrives as zeros, so one that a condition hides is given the number -1.
"""

from __future__ import annotations

from typing import NamedTuple

from tilec.analysis.moves import tile_load
from tilec.dtypes import int32, int64
from tilec.hardware.targets import WARP, WARPGROUP
from tilec.ir.context import Context
from tilec.ir.expr import Expr, Var, cast, select
from tilec.ir.scheduled import TensorCopy
from tilec.ir.stmt import Parallel, store
from tilec.selection.copies import tensor_copy

ROWS = 4  # of one instruction
WARPS = WARPGROUP // WARP


class FourRows(NamedTuple):
    first: TensorCopy  # the copy of a group's first row, whose number in the tensor is left open
    numbers: tuple[Expr, ...]


def four_rows(gather: Parallel, group: Expr, context: Context) -> FourRows | str:
    """One group's part of the loop, or why it has none."""
    move = tile_load(gather)
    if move is None or len(gather.vars) != 2 or len(move.src.args) != 2:
        return "it does not take the rows of a matrix"
    (i, j), (row, column), tensor, loc = gather.vars, move.src.args, move.src.buffer, gather.loc
    if j in row.variables | move.condition.variables or i in column.variables or move.dst.args[-2:] != (i, j):
        return "it does not take the same columns of each row"
    if gather.shape[0] % (ROWS * WARPS) or gather.shape[0] > ROWS * WARPGROUP:
        return f"its rows are no multiple of {ROWS * WARPS}, or more than {ROWS * WARPGROUP}"
    layout = context.tiles[move.dst.buffer.root]
    if not layout.panel:
        return f"`{move.dst.buffer.name}` has no swizzle of the hardware's"
    place = move.dst.buffer[*move.dst.args[:-2], group * ROWS, j]
    body = (store(place, tensor[Var("row"), column], loc),)
    one_row = Parallel((j,), gather.extents[1:], body, allow_tma=gather.allow_tma, eviction=gather.eviction, loc=loc)
    if isinstance(first := tensor_copy(one_row, layout, context), str):
        return first
    number = select(move.condition, cast(row, int32 if -(2**31) <= row.lo <= row.hi < 2**31 else int64), -1)
    return FourRows(first, tuple(number.substitute({i: cast(group * ROWS + n, i.dtype)}) for n in range(ROWS)))
