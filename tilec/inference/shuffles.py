"""Converts between two layouts with shuffles, where every element stays within its warp."""

from __future__ import annotations

import numpy as np

from tilec.dtypes import int32, uint32
from tilec.hardware.targets import WARP
from tilec.inference.uses import table_lookup
from tilec.ir.context import Context, Threads
from tilec.ir.expr import Load, Var, as_expr, const, eq, select
from tilec.ir.stmt import Collective, Parallel, Stmt, Store
from tilec.layout.fragment import Table, fit_digits

MOST_SHUFFLES_A_REGISTER = 2  # beyond this, shared memory is cheaper
MOST_REGISTERS = 128


def shuffled_copy(loop: Parallel, threads: Threads, context: Context) -> list[Stmt] | None:
    """Thread-level code for `dst[i, j] = f(src[i, j])`, in which fragments are indexed by register."""
    stmt = loop.body[0]
    if len(loop.body) != 1 or not isinstance(stmt, Store) or not threads.are_whole():
        return None
    loads = {node for node in stmt.value.walk() if isinstance(node, Load)}
    if len(loads) != 1 or any(e.args != loop.vars or e.buffer.scope != "fragment" for e in (*loads, stmt.place)):
        return None
    (element,) = loads
    src, dst = (context.fragment_layout(e.buffer, threads.size) for e in (element, stmt.place))
    if src is None or dst is None or not src.shape == dst.shape == loop.shape or dst.overhangs:
        return None
    if dst.registers > MOST_REGISTERS or element.buffer is stmt.place.buffer:
        return None
    if not stmt.value.replaced(element, Var("element", element.dtype)).variables.isdisjoint(loop.vars):
        return None

    # For each of a warp's (lane, register), the lane and register that it comes from; the same in every warp.
    registers = src.register_of(dst.flat).reshape(-1, WARP, dst.registers)
    lanes = (src.first_holder(dst.flat) % WARP).reshape(registers.shape)
    warps = np.arange(len(lanes))[:, None, None] * WARP
    if (lanes != lanes[0]).any() or (registers != registers[0]).any():
        return None
    if not src.holds(warps + lanes, dst.flat.reshape(lanes.shape)).all():
        return None
    choices = [np.unique(column) for column in registers[0].T]
    if max(map(len, choices)) > MOST_SHUFFLES_A_REGISTER:
        return None
    tables: list[Table] = [*lanes[0].T, *registers[0].T]
    if any(fit_digits(table[:, None]) is None for table in tables):
        return None

    lane, result = context.kernel.thread % WARP, list[Stmt]()
    source, target = (context.registers_of(e.buffer) for e in (element, stmt.place))
    for register, options in enumerate(choices):
        wanted, value = table_lookup(registers[0][:, register], lane), as_expr(0)
        for position, option in enumerate(map(int, options)):
            got = Var("moved", element.dtype)
            operands = (
                const(-1, uint32),
                source[option,],
                table_lookup(lanes[0][:, register], lane),
                const(WARP, int32),
            )
            result.append(Collective("shfl_idx", operands, got, loc=loop.loc))
            value = select(eq(wanted, option), got, value) if position else got
        result.append(Store(target[register,], stmt.value.replaced(element, value), loc=loop.loc))
    count = sum(map(len, choices))
    context.remarks.applied(
        "conversion", loop.loc, f"`{element.buffer.name}` changes layout by {count} shuffles a thread"
    )
    return result
