"""Zeroes an accumulator that a GEMM adds to before anything has set it.

>>> from tests.passes import show
>>> show("zero_unset_accumulators", "T.gemm(a, b, acc)")
+ parallel acc[i, j] = 0.0
  gemm acc += a @ b
"""

from __future__ import annotations

from tilec.errors import Loc, ProgramError
from tilec.ir.buffer import Buffer
from tilec.ir.context import Context
from tilec.ir.expr import FALSE
from tilec.ir.stmt import Block, Gemm, Stmt, parallel, store, walk, written
from tilec.ir.tmem import cta_group


def zero_unset_accumulators(body: Block, context: Context) -> Block:
    # Roles may be written in any order, so whatever sets a tile in tensor memory counts from the start.
    setters = (stmt for stmt in walk(body) if not stmt.blocks and not (isinstance(stmt, Gemm) and stmt.clear == FALSE))
    initialised = {buffer for buffer in written(setters) if buffer.scope == "tmem"}
    result: list[Stmt] = []
    for outermost in body:
        for stmt in walk([outermost]):
            if isinstance(stmt, Gemm) and stmt.clear == FALSE and (acc := stmt.c.buffer.root) not in initialised:
                if cta_group((stmt,)) > 1:
                    raise ProgramError(f"`{acc.name}` is added to, and nothing sets it", stmt.loc, "Pass clear_accum.")
                context.remarks.suspect(
                    "accumulator",
                    stmt.loc,
                    f"`{acc.name}` is added to before anything sets it, so it starts at zero. "
                    f"Write T.clear({acc.name}) first, or pass clear_accum.",
                )
                result.append(_cleared(acc, stmt.loc))
            initialised.update(access.buffer.root for access in stmt.accesses() if access.mode != "read")
        result.append(outermost)
    return tuple(result)


def _cleared(acc: Buffer, loc: Loc) -> Stmt:
    return parallel(acc.shape, lambda at: [store(acc[at], 0, loc)], loc)
