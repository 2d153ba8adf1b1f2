"""Lets wgmma or tcgen05 start its accumulator afresh, in place of a loop that sets it first.

>>> from tests.passes import show
>>> show("fold_clears", '''
... T.clear(acc)
... for k in T.serial(8):
...     T.gemm(a, b, acc)
... ''')
- parallel acc[i, j] = 0.0
  for k in range(8):
-   wgmma acc += a @ b
+   wgmma acc += a @ b, from 0 if k == 0
"""

from __future__ import annotations

from dataclasses import replace

from tilec.analysis.effects import Effects
from tilec.analysis.moves import only_store
from tilec.analysis.slicing import escapes
from tilec.ir.buffer import Buffer
from tilec.ir.context import Context
from tilec.ir.expr import FALSE, TRUE, Const, Expr, eq, is_op, lt, select
from tilec.ir.stmt import Block, For, Gemm, Parallel, Stmt, Store, guarded, read, touched, walk


def fold_clears(body: Block, context: Context) -> Block:
    """Legal where the GEMM is the next statement to touch the accumulator. An empty loop keeps the clear."""
    block = [
        stmt if isinstance(stmt, Parallel) else stmt.map_blocks(lambda b: fold_clears(b, context)) for stmt in body
    ]
    summed = {stmt.c.buffer for stmt in walk(block) if isinstance(stmt, Gemm)}
    for seed in [stmt for stmt in block if isinstance(stmt, Parallel)]:
        stmt = only_store(seed.body)
        if stmt is None or stmt.place.buffer not in summed or not _sets_whole_fragment(seed, stmt):
            continue
        start, acc = block.index(seed), stmt.place.buffer
        end = next((n for n in range(start + 1, len(block)) if acc in touched([block[n]])), None)
        if end is None or not any(_adds_to(user, acc) for user in walk(block[end:])):
            continue
        between = tuple(block[start + 1 : end + 1])
        if _is_zero(stmt.value):
            folded = _cleared(seed, block[end], acc, context)
        else:
            folded = _masked_after(seed, stmt, between, context)
        is_legal = folded and not escapes(between)
        obstacle = None if is_legal else f"`{acc.name}` does not go from zero straight into a GEMM that is sure to run"
        if context.decide("fold_clears", seed.loc, f"the GEMM that follows starts `{acc.name}` afresh", obstacle):
            block[start : end + 1] = [*between[:-1], *folded]
    return tuple(block)


def _sets_whole_fragment(loop: Parallel, stmt: Store) -> bool:
    acc = stmt.place.buffer
    is_whole = acc.scope == "fragment" and stmt.place.args == loop.vars and loop.shape == acc.extents
    return is_whole and acc not in read([loop])


def _is_zero(value: Expr) -> bool:
    return isinstance(value, Const) and value.value == 0


def _adds_to(stmt: Stmt, acc: Buffer) -> bool:
    if not isinstance(stmt, Gemm) or not stmt.is_asynchronous or stmt.clear != FALSE:
        return False
    return stmt.c == acc.whole() and acc not in (stmt.a.buffer, stmt.b.buffer)


def _cleared(seed: Parallel, user: Stmt, acc: Buffer, context: Context) -> list[Stmt]:
    if isinstance(user, Gemm):
        return [replace(user, clear=TRUE)] if _adds_to(user, acc) else []
    if not isinstance(user, For) or user.extent.reads_memory or escapes(user.body):
        return []
    first = next((stmt for stmt in user.body if acc in touched([stmt])), None)
    if not isinstance(first, Gemm) or not _adds_to(first, acc):
        return []
    body = tuple(replace(first, clear=eq(user.var, 0)) if stmt is first else stmt for stmt in user.body)
    if_no_iterations = guarded(lt(user.extent, 1), [seed], seed.loc) if context.least(user.extent) < 1 else ()
    return [*if_no_iterations, replace(user, body=body)]


def _masked_after(seed: Parallel, stmt: Store, up_to_gemm: Block, context: Context) -> list[Stmt]:
    """A mask that seeds the sum with zero or a bias is added afterwards, where it can be skipped."""
    gemm, place = up_to_gemm[-1], stmt.place
    if (
        not isinstance(gemm, Gemm)
        or not _adds_to(gemm, place.buffer)
        or gemm.by_hand
        or not is_op(stmt.value, "select")
    ):
        return []
    condition, *sides = stmt.value.args
    if not any(map(_is_zero, sides)) or not Effects([seed], context).commute_with(Effects(up_to_gemm[:-1], context)):
        return []
    value = select(condition, *(place if _is_zero(side) else place + side for side in sides))
    return [replace(gemm, clear=TRUE), replace(seed, body=(replace(stmt, value=value),))]
