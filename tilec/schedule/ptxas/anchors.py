"""Keeps the move of a wgmma's next operand where it stands, behind the wait for the last wgmma.

ptxas 13.0 may put a plain move back among the running wgmmas, and then serialises them all. It does not move a byte
permute that changes nothing. That may cost an instruction a register, so it is a step back (`anchor_operands`).

>>> from tests.passes import show
>>> show("anchor_operands", '''
... q = T.alloc_fragment((64, 64), "float16")
... T.fill(q, 1)
... T.copy(q, p)
... T.gemm(p, b, acc, clear_accum=True)
... ''', anchor_operands=True)
  parallel q[i, j] = 1.0
  parallel p[i, j] = q[i, j]
+ Anchor(p)
  wgmma acc = p @ b
  wait for gemm, leaving 0
"""

from __future__ import annotations

from tilec.analysis.moves import move_of
from tilec.ir.context import Context
from tilec.ir.scheduled import Anchor
from tilec.ir.stmt import Block, Gemm, Parallel, Stmt, transform, walk


def anchor_operands(body: Block, context: Context) -> Block:
    if not context.options.anchor_operands:
        return body
    operands = {stmt.a.buffer for stmt in walk(body) if isinstance(stmt, Gemm) and stmt.queue}

    def rule(stmt: Stmt) -> Block:
        move = move_of(stmt.body) if isinstance(stmt, Parallel) else None
        if move and move.dst.buffer in operands and move.src.buffer.scope == move.dst.buffer.scope == "fragment":
            return stmt, Anchor(move.dst.buffer, loc=stmt.loc)
        return (stmt,)

    return transform(body, rule)
