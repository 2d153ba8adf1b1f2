"""Has a persistent block read its lane again for each tile, which trades a few instructions for registers.

nvcc otherwise works out the epilogue's addresses once, and holds them through every tile's loop. Always legal.
"""

from __future__ import annotations

from dataclasses import replace

from tilec.backends import library
from tilec.hardware.targets import WARP
from tilec.ir.context import Context
from tilec.ir.expr import Var
from tilec.ir.stmt import Block, For, Forever, Let, Stmt, substitute
from tilec.plan import Work


def reread_lane(consumer: Block, lane: Var, work: Work, context: Context) -> Block:
    if not context.options.reread_lane:
        return consumer
    obstacle = None if work.is_persistent else "a block takes only one tile"
    benefit = "addresses are worked out again for each tile, so that no register holds them from one to the next"
    if not context.decide("reread_lane", context.kernel.loc, benefit, obstacle):
        return consumer
    return tuple(_with_own_lane(stmt, lane) for stmt in consumer)


def _with_own_lane(stmt: Stmt, lane: Var) -> Stmt:
    if not (isinstance(stmt, Forever) or (isinstance(stmt, For) and stmt.unroll_factor == 1)):
        return stmt
    own = Var.counter("tile_lane", WARP)
    read = Let(own, library.THREAD_INDEX_AGAIN() % WARP, loc=stmt.loc)
    return replace(stmt, body=(read, *substitute(stmt.body, {lane: own})))
