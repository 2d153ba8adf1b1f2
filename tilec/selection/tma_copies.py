"""Plans the TMA copies that a program issues by hand."""

from __future__ import annotations

from dataclasses import replace

from tilec.errors import ProgramError
from tilec.ir.context import Context
from tilec.ir.explicit import TmaCopy
from tilec.ir.expr import ZERO, Const
from tilec.ir.scheduled import TensorCopy
from tilec.layout.shared import SharedLayout
from tilec.selection.copies import tensor_copy


def plan_tma_copy(stmt: TmaCopy, layout: SharedLayout, context: Context) -> TensorCopy | str:
    """The copy for a tile of this layout, or why there is none.

    The program answers for a corner that is known only at run time: the card faults on a bad one.
    """
    trusted = replace(stmt.tensor, start=tuple(at if isinstance(at, Const) else ZERO for at in stmt.tensor.start))
    allowed = replace(context, options=replace(context.options, tma=True))
    plan = tensor_copy(stmt.as_loop(trusted), layout, allowed, by_hand=True)
    if isinstance(plan, str):
        return plan
    return replace(plan, tensor=stmt.tensor, eviction=stmt.eviction, map_address=stmt.map_address)


def tensor_copy_of(stmt: TmaCopy, context: Context) -> TensorCopy:
    plan = plan_tma_copy(stmt, context.tiles[stmt.tile.buffer.root], context)
    if isinstance(plan, str):
        raise ProgramError(f"TMA cannot make this copy: {plan}", stmt.loc, "T.copy takes any tile and any tensor.")
    return plan
