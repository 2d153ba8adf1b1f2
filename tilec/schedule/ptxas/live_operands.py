"""Works around a fault of ptxas 13.0 (13.5 is free of it) with a wgmma's left operand in registers.

If a loop never changes such an operand, ptxas may take it for dead after the iteration's wait, and give its registers
to other values. A use after the loop keeps it.

>>> from tests.passes import show
>>> show("keep_operands_alive", '''
... for k in T.serial(8):
...     T.gemm(p, b, s, clear_accum=True)
...     T.copy(s, acc)
... ''')
  for k in range(8):
    wgmma s = p @ b
    wait for gemm, leaving 0
    parallel acc[i, j] = s[i, j]
+ KeepAlive(p)
"""

from __future__ import annotations

from tilec.ir.buffer import PRIVATE_SCOPES, Buffer
from tilec.ir.context import Context
from tilec.ir.edits import Edits
from tilec.ir.explicit import WaitGroups
from tilec.ir.scheduled import KeepAlive, Wait
from tilec.ir.stmt import LOOPS, Block, Stmt, touched, walk, written


def keep_operands_alive(body: Block, context: Context) -> Block:
    edits = Edits()
    kept: set[tuple[Stmt, Buffer]] = set()
    for stmt, parents, _ in context.walk(body):
        for operand in _register_operands(stmt):
            loops = (parent for parent in parents if isinstance(parent, LOOPS) and operand not in written([parent]))
            if (loop := next(loops, None)) and (loop, operand) not in kept and _waits_for_gemms(loop):
                kept.add((loop, operand))
                edits.after[loop].append(KeepAlive(operand, loc=loop.loc))
                reason = f"`{operand.name}` gets a use after the loop, or ptxas 13.0 might overwrite it within"
                context.remarks.applied("live operand", stmt.loc, reason)
    return edits.apply(body)


def _register_operands(stmt: Stmt) -> list[Buffer]:
    if stmt.queue != "gemm":
        return []
    inputs = (buffer for buffer in touched([stmt]) if buffer not in written([stmt]))
    return [buffer for buffer in inputs if buffer.scope in PRIVATE_SCOPES and buffer.size > 1]


def _waits_for_gemms(loop: Stmt) -> bool:
    return any(isinstance(stmt, Wait | WaitGroups) and stmt.on == "gemm" for stmt in walk([loop]))
