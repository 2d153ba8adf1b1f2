"""One warpgroup computes a softmax, and hands its weights to both, which share the next GEMM's accumulator by columns.

With 64 rows, two warpgroups would otherwise split the scores by columns too. Each would then read all of the left
operand, and every reduction along a row would pass through shared memory.

>>> from tests.passes import show
>>> show("hand_off", '''
... T.clear(acc)
... for k in T.serial(8):
...     T.gemm(a, b, s, clear_accum=True)
...     T.reduce_max(s, row, dim=1)
...     for i, j in T.Parallel(64, 64):
...         p[i, j] = s[i, j] - row[i]
...     T.gemm(p, b, acc)
... ''', threads=256, hand_off=True)
  parallel acc[i, j] = 0.0
  for k in range(8):
+   on threads 0 to 127:
      gemm s = a @ b
      row_new = max of s
      parallel row[i] = row_new[i]
      parallel p[i, j] = float16(s[i, j] - row[i])
-   gemm acc += p @ b
+   on threads 0 to 127:
+     parallel p_handed[i, j] = p[i, j]
+   gemm acc += p_handed @ b
"""

from __future__ import annotations

import itertools

from tilec.analysis.liveness import SCALAR_REGISTERS, fragment_registers
from tilec.hardware.mma import WGMMA_M
from tilec.hardware.registers import consumer_registers
from tilec.hardware.targets import MAX_REGISTERS, WARPGROUP
from tilec.ir.buffer import Buffer
from tilec.ir.context import Context
from tilec.ir.stmt import Block, For, Gemm, Reduce, Stmt, walk, written
from tilec.passes.tasks.placement import (
    FIRST,
    connected,
    fragments_of,
    has_two_warpgroups,
    placed,
    placement_obstacle,
    tile_operations,
)


def hand_off(body: Block, context: Context) -> Block:
    if not has_two_warpgroups(context):
        return body
    operations = tile_operations(body)
    for loop in (stmt for stmt in walk(body) if isinstance(stmt, For)):
        gemms = [stmt for stmt in loop.body if isinstance(stmt, Gemm) and stmt.mnk[0] == WGMMA_M]
        for first, second in itertools.combinations(gemms, 2):
            wide = _computed_from(second.c.buffer.root, operations)
            others = [stmt for stmt in operations if not fragments_of(stmt) & wide]
            narrow = connected(first.c.buffer.root, others)
            own = [stmt for stmt in others if fragments_of(stmt) & narrow]
            reduces = any(isinstance(stmt, Reduce) and stmt in own for stmt in loop.body)
            if first in own and reduces and second.a.buffer in written(own):
                benefit = f"one warpgroup computes `{second.a.buffer.name}`, and hands it to both for the next GEMM"
                obstacle, doubt = placement_obstacle(narrow, body, context), _doubt(first, second, context)
                is_taken = context.decide("hand_off", first.loc, benefit, obstacle, doubt)
                return placed(body, dict.fromkeys(own, FIRST)) if is_taken else body
    return body


def _computed_from(fragment: Buffer, operations: list[Stmt]) -> set[Buffer]:
    reached = {fragment}
    while True:
        users = [stmt for stmt in operations if reached & fragments_of(stmt)]
        if not (more := {x for x in written(users) if x.scope == "fragment"} - reached):
            return reached
        reached |= more


def _doubt(first: Gemm, second: Gemm, context: Context) -> str | None:
    scores, sums = (fragment_registers(gemm.c.buffer, WARPGROUP, context) for gemm in (first, second))
    needed, budget = scores * 3 // 2 + sums // 2 + 2 * SCALAR_REGISTERS, consumer_registers(2 * WARPGROUP)
    if needed > budget:
        return f"it would need about {needed} registers, and a thread has {budget}"
    if scores + sums + SCALAR_REGISTERS <= MAX_REGISTERS:
        return f"one warpgroup could hold all of `{second.c.buffer.name}`; threads={WARPGROUP} needs no hand-off"
    return None
