"""Keeps in registers a wgmma's left operand that a loop never changes.

The loop then reads less shared memory, and the tile is free for the next block's load as soon as it is copied.

>>> from tests.passes import show
>>> show("hold_operands", '''
... for k in T.serial(8):
...     T.copy(B[k * 64, 0], b)
...     T.gemm(a, b, s, clear_accum=True)
... ''')
+ parallel a_held[i, j] = a[i, j]
  for k in range(8):
    parallel b[i, j] = B[k * 64 + i, j]
-   wgmma s = a @ b
+   wgmma s = a_held @ b
"""

from __future__ import annotations

from dataclasses import replace

from tilec.analysis.effects import Effects
from tilec.analysis.liveness import Liveness, fragment_registers
from tilec.hardware.registers import consumer_registers
from tilec.ir.buffer import Buffer
from tilec.ir.context import Context
from tilec.ir.edits import Edits
from tilec.ir.scheduled import Instruction
from tilec.ir.stmt import Block, For, Gemm, Stmt, copy, walk

SPARE_REGISTERS = 8  # for what layouts and the schedule have yet to add


def hold_operands(body: Block, context: Context) -> Block:
    edits = Edits()
    for loop, _, threads in context.walk(body):
        if not isinstance(loop, For) or threads != context.block or loop.extent.hi < 2:
            continue
        if any(map(_is_by_hand, walk(loop.body))):  # the wait for the tile may be in the loop
            continue
        effects, bound = Effects([loop], context), {var for stmt in walk([loop]) for var in stmt.binds}
        gemms = [stmt for stmt in loop.body if isinstance(stmt, Gemm) and stmt.queue and stmt.plan]
        needed = Liveness(body, context).registers([loop]) + SPARE_REGISTERS if gemms else 0
        for gemm in gemms:
            tile, corner = gemm.a.buffer, gemm.a.start
            if tile.scope != "shared":
                continue
            moves = effects.may_change(tile) or any(at.reads_memory or at.variables & bound for at in corner)
            obstacle = f"the loop changes which values of `{tile.name}` the GEMM reads" if moves else None
            assert gemm.plan is not None
            held = Buffer.new(f"{tile.name}_held", gemm.a.extents[-2:], tile.dtype, "fragment", gemm.loc)
            with_it = needed + fragment_registers(held, threads.size // gemm.plan.warps_n, context)
            budget = consumer_registers(threads.size)
            doubt = f"it would need about {with_it} registers, and a thread has {budget}" if with_it > budget else None
            benefit = f"`{tile.name}` stays in registers through the loop"
            if context.decide("hold_operands", gemm.loc, benefit, obstacle, doubt):
                edits.before[loop].append(copy(gemm.a, held.whole(), gemm.loc))
                edits.replaced[gemm], needed = [replace(gemm, a=held.whole())], with_it
    return edits.apply(body)


def _is_by_hand(stmt: Stmt) -> bool:
    return stmt.by_hand or isinstance(stmt, Instruction)
