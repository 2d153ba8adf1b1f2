"""Splits a pipelined loop's converting load into a plain load, which can start early, and a conversion.

Always legal. It takes a ring for the values as they are stored, so it is done only where that costs no block on an SM.

>>> from tests.passes import show
>>> show("split_converting_loads", '''
... for k in T.Pipelined(8, num_stages=2):
...     T.copy(C[k * 64, 0], a)
...     T.gemm(a, a, s, clear_accum=True)
... ''')
  for k in range(8):
-   parallel a[i, j] = float16(C[k * 64 + i, j])
+   parallel a_stored[i, j] = C[k * 64 + i, j]
+   parallel a[i, j] = float16(a_stored[i, j])
    gemm s = a @ a
"""

from __future__ import annotations

from dataclasses import replace

from tilec.analysis.moves import only_store
from tilec.analysis.versions import blocks_with_rings
from tilec.ir.buffer import Buffer
from tilec.ir.context import Context
from tilec.ir.expr import Load, is_op
from tilec.ir.stmt import Block, For, Gemm, Parallel, Stmt, replace_statements, store, walk
from tilec.selection.copies import cp_async_obstacle


def split_converting_loads(body: Block, context: Context) -> Block:
    for loop in [stmt for stmt in walk(body) if isinstance(stmt, For) and stmt.stages > 1]:
        if not any(isinstance(stmt, Gemm) for stmt in loop.body):
            continue
        for load in loop.body:
            if isinstance(load, Parallel) and (parts := _split(load, context)):
                changed = replace_statements(body, {load: parts})
                if blocks_with_rings(changed, context) == blocks_with_rings(body, context):
                    body = changed
                else:
                    reason = "it converts the type, and a ring for the values as stored would take too much memory"
                    context.remarks.slow("prefetch", load.loc, f"this load does not start early: {reason}")
    return body


def _split(load: Parallel, context: Context) -> list[Stmt]:
    stmt = only_store(load.body)
    if stmt is None or stmt.place.buffer.scope != "shared" or not is_op(stmt.value, "cast") or not load.vars:
        return []
    source = stmt.value.args[0]
    if not isinstance(source, Load) or source.buffer.scope != "global" or not context.is_constant(source.buffer):
        return []
    stored = Buffer.new(f"{stmt.place.buffer.name}_stored", load.shape, source.dtype, "shared", load.loc)[load.vars]
    plain = replace(load, body=(store(stored, source, load.loc),), layout=None)
    if cp_async_obstacle(plain, context):
        return []
    return [plain, replace(load, body=(replace(stmt, value=stmt.value.with_args([stored])),))]
