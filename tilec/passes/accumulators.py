"""Zeroes an accumulator that a GEMM adds to before anything has set it."""

from __future__ import annotations

from tilec.errors import Loc
from tilec.ir.buffer import Buffer
from tilec.ir.context import Context
from tilec.ir.expr import FALSE
from tilec.ir.stmt import Block, Gemm, Stmt, parallel, store, walk


def zero_unset_accumulators(body: Block, context: Context) -> Block:
    initialised: set[Buffer] = set()
    result: list[Stmt] = []
    for outermost in body:
        for stmt in walk([outermost]):
            if isinstance(stmt, Gemm) and stmt.clear == FALSE and (acc := stmt.c.buffer.root) not in initialised:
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
