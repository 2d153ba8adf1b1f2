"""Gives a recurrence a warpgroup of its own, beside the one that computes each iteration's output from it.

A recurrence is an accumulator that a loop carries, with all the fragments that it meets. The loop's other GEMMs must
meet those only through shared memory.

>>> from tests.passes import show
>>> show("split_recurrence", '''
... T.clear(acc)
... for k in T.serial(8):
...     T.copy(acc, b)
...     T.gemm(a, b, s, clear_accum=True)
...     T.copy(s, C[k * 64, 0])
...     T.gemm(a, a, acc)
... ''', threads=256, split_recurrence=True)
+ on threads 128 to 255:
    parallel acc[i, j] = 0.0
  for k in range(8):
+   on threads 128 to 255:
      parallel b[i, j] = float16(acc[i, j])
+   on threads 0 to 127:
      gemm s = a @ b
      parallel C[k * 64 + i, j] = s[i, j]
+   on threads 128 to 255:
      gemm acc += a @ a
"""

from __future__ import annotations

from tilec.analysis.liveness import is_set_afresh
from tilec.analysis.moves import tile_load
from tilec.hardware.mma import WGMMA_M
from tilec.ir.context import Context, Threads
from tilec.ir.stmt import Block, For, Gemm, Parallel, Stmt, read, walk, written
from tilec.passes.tasks.placement import (
    FIRST,
    SECOND,
    connected,
    fragments_of,
    has_two_warpgroups,
    placed,
    placement_obstacle,
    tile_operations,
)

_SLOWER = "a warpgroup's own statements are not software-pipelined, which on an H200 cost more than the split gained"


def split_recurrence(body: Block, context: Context) -> Block:
    if not has_two_warpgroups(context) or "hand_off" in context.decisions:
        return body
    operations = tile_operations(body)
    for loop in (stmt for stmt in walk(body) if isinstance(stmt, For)):
        gemms = [stmt for stmt in loop.body if isinstance(stmt, Gemm)]
        for update in (gemm for gemm in gemms if not is_set_afresh(gemm.c.buffer, loop.body)):
            state = connected(update.c.buffer.root, operations)
            handed = written(stmt for stmt in loop.body if fragments_of(stmt) & state)
            others = [gemm for gemm in gemms if not fragments_of(gemm) & state]
            if not handed & read(others) or any(gemm.mnk[0] % WGMMA_M for gemm in gemms):
                continue
            output = set().union(*(connected(gemm.c.buffer.root, operations) for gemm in others))
            benefit = f"one warpgroup updates `{update.c.buffer.name}`, while the other runs the rest of the loop"
            obstacle = placement_obstacle(state | output, body, context)
            if not context.decide("split_recurrence", update.loc, benefit, obstacle, _SLOWER):
                return body
            sides = (SECOND, state), (FIRST, output)
            homes = {stmt: home for home, held in sides for stmt in operations if fragments_of(stmt) & held}
            return placed(body, homes | _helpers(loop, homes, operations))
    return body


def _helpers(loop: For, homes: dict[Stmt, Threads], operations: list[Stmt]) -> dict[Stmt, Threads]:
    """The loops that compute a shared tile for one warpgroup alone."""
    found: dict[Stmt, Threads] = {}
    for stmt in loop.body:
        if isinstance(stmt, Parallel) and not fragments_of(stmt) and not tile_load(stmt):
            tiles = written([stmt])
            readers = {homes.get(other) for other in operations if other is not stmt and tiles & read([other])}
            if len(readers) == 1 and (home := readers.pop()) and all(tile.scope == "shared" for tile in tiles):
                found[stmt] = home
    return found
