"""Gives a load of its own to the values that many elements of a computed operand share, such as the scales of weights.

The pipeline can then start that load early, as it does the tiles'. Where TMA can load the values they go through a
ring, and otherwise through registers. Legal since the kernel does not write the tensor, and a load outside it is
harmless.

>>> from tests.passes import show
>>> show("stage_scales", '''
... for k in T.Pipelined(8, num_stages=2):
...     for i, j in T.Parallel(64, 64):
...         p[i, j] = a[i, j] * A[k * 2 + j // 32, i]
...     T.gemm(p, b, s, clear_accum=True)
... ''')
  for k in range(8):
-   parallel p[i, j] = a[i, j] * A[k * 2 + j // 32, i]
+   parallel A_staged[j, i] = A[k * 2 + j, i]
+   parallel p[i, j] = a[i, j] * A_staged[j // 32, i]
    gemm s = p @ b
"""

from __future__ import annotations

import math

from tilec.analysis.moves import inlined, move_of
from tilec.analysis.slicing import escapes
from tilec.analysis.versions import blocks_with_rings
from tilec.ir.context import Context
from tilec.ir.expr import Load
from tilec.ir.stmt import Block, For, Gemm, Let, Parallel, Stmt, Store, read, replace_statements, walk, written
from tilec.layout.shared import SharedLayout
from tilec.selection.copies import tensor_copy
from tilec.selection.gemms import derived_from
from tilec.selection.staging import may_move, sharers_of, through

LEAST_SHARERS = 8  # iterations that read one element


def stage_scales(body: Block, context: Context) -> Block:
    results = derived_from({stmt.c.buffer for stmt in walk(body) if isinstance(stmt, Gemm)}, body)
    changes: dict[Stmt, list[Stmt]] = {}
    for loop, _, threads in context.walk(body):
        if not isinstance(loop, For) or loop.stages < 2 or threads != context.block or escapes(loop.body):
            continue
        operands = {x.buffer for stmt in loop.body if isinstance(stmt, Gemm) for x in (stmt.a, stmt.b)}
        for user in loop.body:
            if not isinstance(user, Parallel) or not _only_computes(user) or not results.isdisjoint(read([user])):
                continue
            if not operands.isdisjoint(derived_from(written([user]), loop.body, ("fragment", "shared"))):
                changes[user] = _staged(user, loop, body, changes, context)
    return replace_statements(body, changes)


def _only_computes(loop: Parallel) -> bool:
    return move_of(loop.body) is None and all(type(stmt) in (Let, Store) for stmt in loop.body)


def _staged(user: Parallel, loop: For, body: Block, earlier: dict[Stmt, list[Stmt]], context: Context) -> list[Stmt]:
    """The loads, and then the user."""
    fills: list[Stmt] = []
    current = user
    formulas = [stmt for stmt in (*loop.body, *user.body) if type(stmt) is Let and not stmt.value.reads_memory]
    own = {var for stmt in user.body for var in stmt.binds}
    for load in dict.fromkeys(element for stmt in user.body for element in stmt.elements()):
        plain = inlined(load, formulas)
        if not isinstance(plain, Load) or loop.var not in plain.variables or not own.isdisjoint(plain.variables):
            continue
        sharers = sharers_of(plain, user)
        if not LEAST_SHARERS <= math.prod(sharers.values()) < math.prod(user.shape) or not may_move(plain, context):
            continue
        fill, changed = through("shared", load, plain, sharers, current)
        with_ring = replace_statements(body, earlier | {user: [*fills, fill, changed]})
        fits = blocks_with_rings(with_ring, context) >= max(blocks_with_rings(body, context), 1)
        if not fits or isinstance(tensor_copy(fill, SharedLayout(fill.shape, load.dtype.bytes), context), str):
            fill, changed = through("fragment", load, plain, sharers, current)
        benefit = f"`{load.buffer.name}` has a load of its own, which can start early"
        if context.decide("stage_scales", user.loc, benefit):
            fills.append(fill)
            current = changed
    return [*fills, current]
