"""Takes over the waits for `T.wgmma_gemm` where they are all that a program schedules by hand, and stand in the way.

The program then keeps its pipeline and the reuse of its tiles. Legal since the compiler waits for a wgmma before
anything can tell that it still runs.

>>> from tests.passes import show
>>> show("adopt_own_gemms", '''
... for k in T.Pipelined(8, num_stages=2):
...     T.copy(A[k * 64, 0], a)
...     T.wgmma_gemm(a, a, s, clear_accum=True)
...     T.wait_wgmma(0)
... ''')
  for k in range(8):
    parallel a[i, j] = A[k * 64 + i, j]
    wgmma s = a @ a
-   WaitGroups('gemm', 0)
"""

from __future__ import annotations

from dataclasses import replace

from tilec.analysis.by_hand import forbids_roles
from tilec.analysis.moves import tile_load
from tilec.ir.context import Context
from tilec.ir.explicit import CommitGroup, WaitGroups
from tilec.ir.stmt import Block, For, Gemm, Stmt, touched, transform, walk


def adopt_own_gemms(body: Block, context: Context) -> Block:
    gemm = next((stmt for stmt in walk(body) if isinstance(stmt, Gemm) and stmt.by_hand and stmt.queue), None)
    if gemm is None:
        return body
    pipelined = (stmt for stmt in walk(body) if isinstance(stmt, For) and stmt.stages)
    nbytes = sum(tile.size * tile.dtype.bytes for tile in touched(body) if tile.scope == "shared")
    if not any(map(tile_load, walk(pipelined))) and nbytes <= context.target.shared_bytes:
        return body
    adopted = transform(body, _adopted)
    if forbids_roles(adopted, context):
        return body
    context.remarks.applied("wgmma wait", gemm.loc, "tilec places the waits, so that tiles can be pipelined and reused")
    return adopted


def _adopted(stmt: Stmt) -> Block:
    if isinstance(stmt, CommitGroup | WaitGroups) and stmt.on == "gemm":
        return ()
    return (replace(stmt, by_hand=False) if isinstance(stmt, Gemm) and stmt.queue else stmt,)
