"""Turns a pipelined loop that skips some iterations into a loop over those that run.

A wgmma cannot stay in flight across a branch, so the test moves out of the way: one scan counts the iterations that
pass it, and each iteration looks for the next. Legal if all threads agree on the test, and the loop does not change it.

>>> from tests.passes import show
>>> show("compact_loops", '''
... for k in T.Pipelined(8, num_stages=2):
...     if I[k] > 0:
...         T.copy(A[k * 64, 0], a)
...         T.gemm(a, a, s, clear_accum=True)
... ''')
+ k_count = 0
  for k in range(8):
+   k_count = k_count + int32(0 < I[k])
+ live_count = k_count
+ k_cursor = -1
+ for live in range(live_count):
+   while True:
+     k_cursor = k_cursor + 1
+     k = k_cursor
      if 0 < I[k]:
+       break
+   k = k_cursor
    parallel a[i, j] = A[k * 64 + i, j]
    wgmma s = a @ a
"""

from __future__ import annotations

from dataclasses import replace

from tilec.analysis.effects import Effects
from tilec.analysis.moves import tile_load
from tilec.analysis.slicing import binds_geometry, escapes
from tilec.analysis.uniformity import divergence
from tilec.ir.buffer import Buffer
from tilec.ir.context import Context
from tilec.ir.expr import Expr, Var, cast, negate
from tilec.ir.stmt import (
    Block,
    For,
    Forever,
    Gemm,
    If,
    Jump,
    Let,
    Stmt,
    accesses,
    rebound,
    store,
    substitute,
    transform,
    walk,
)


def compact_loops(body: Block, context: Context) -> Block:
    def rule(loop: Stmt) -> Block:
        if not isinstance(loop, For) or not loop.stages or not loop.body:
            return (loop,)
        *bindings, branch = _without_continues(loop.body)
        if not isinstance(branch, If) or branch.otherwise or not all(isinstance(stmt, Let) for stmt in bindings):
            return (loop,)
        has_gemm = any(isinstance(stmt, Gemm) and stmt.is_asynchronous for stmt in walk(branch.then))
        if not has_gemm or not any(map(tile_load, walk(branch.then))):
            return (loop,)
        test = (*bindings, replace(branch, then=()))
        effects = Effects(loop.body, context)
        obstacle = None
        if changed := next((access.buffer for access in accesses(test) if effects.may_change(access.buffer)), None):
            obstacle = f"the loop may change `{changed.name}`, which its test reads"
        elif divergence(body, context.kernel.thread).in_value(branch.condition):
            obstacle = "the threads may disagree on its test"
        elif escapes(branch.then) or binds_geometry(loop.body):
            obstacle = "it has a break, or makes a tensor before its test"
        benefit = "the iterations that pass this test are counted first, and the pipeline runs over those alone"
        if not context.decide("compact_loops", branch.loc, benefit, obstacle):
            return (loop,)
        return _compacted(loop, tuple(bindings), branch.condition, branch.then)

    return transform(body, rule)


def _without_continues(block: Block) -> Block:
    """`if skip: continue` is the rest of the body under `if not skip`."""
    at = next((n for n, stmt in enumerate(block) if not isinstance(stmt, Let)), len(block) - 1)
    match block[at]:
        case If(condition, (Jump("continue"),), ()):
            return *block[:at], If(negate(condition), block[at + 1 :], loc=block[at].loc)
    return block


def _compacted(loop: For, bindings: Block, condition: Expr, work: Block) -> Block:
    loc, var = loop.loc, loop.var
    count, cursor = (Buffer.new(f"{var.name}_{name}", (), var.dtype, "local", loc)[()] for name in ("count", "cursor"))
    live_count = Var("live_count", var.dtype, 0, max(loop.extent.hi, 0))

    at_cursor = (Let(var, cursor, loc=loc), *bindings)
    each = Var.like(var.name, var)
    counted = substitute(rebound((*bindings, store(count, count + cast(condition, var.dtype), loc))), {var: each})
    found = If(condition, (Jump("break", loc=loc),), loc=loc)
    search = Forever((store(cursor, cursor + 1, loc), *rebound((*at_cursor, found))), loc=loc)
    return (
        store(count, 0, loc),
        For(each, loop.extent, counted, loc=loc),
        Let(live_count, count, loc=loc),
        store(cursor, -1, loc),
        replace(loop, var=Var.counter("live", live_count), extent=live_count, body=(search, *at_cursor, *work)),
    )
