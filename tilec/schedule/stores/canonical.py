"""Brings the loops that store a GEMM's result to the form that warp stores take: one store each, and no needless test.

A test for the tensor's own edges is needless, since a store outside a tensor is dropped anyway.

>>> from tests.passes import show
>>> show("separate_stores", '''
... for k in T.Pipelined(8, num_stages=2):
...     T.copy(A[bx * 64, k * 64], a)
...     T.gemm(a, a, acc, clear_accum=k == 0)
... for i, j in T.Parallel(64, 64):
...     if n + i < 4096:
...         B[n + i, j] = acc[i, j]
...         C[n + i, j] = acc[i, j]
... ''')
  for k in range(8):
    acquire a
    tma A to a
    commit a
    wait a
    wgmma acc += a @ a, from 0 if k == 0
    advance a
    release a
- parallel if n + i < 4096: B[n + i, j] = float16(acc[i, j]); C[n + i, j] = acc[i, j]
+ parallel B[n + i, j] = float16(acc[i, j])
+ parallel C[n + i, j] = acc[i, j]
"""

from __future__ import annotations

from dataclasses import replace

from tilec.analysis.moves import inlined, only_store
from tilec.ir.context import Context
from tilec.ir.expr import TRUE, Expr, Load, all_of, conjuncts, is_op
from tilec.ir.scheduled import channels_of
from tilec.ir.stmt import Block, If, Parallel, Stmt, Store, accesses, replace_statements, walk, written
from tilec.passes.fission import distributed
from tilec.schedule.stores.warp import suits_warp_stores


def separate_stores(body: Block, context: Context) -> Block:
    if not channels_of(body):
        return body
    changes: dict[Stmt, list[Parallel]] = {}
    for loop, _, threads in context.walk(body):
        if not isinstance(loop, Parallel) or threads != context.block:
            continue
        stores = [stmt for stmt in walk(loop.body) if isinstance(stmt, Store) and stmt.place.buffer.scope == "global"]
        if stores and suits_warp_stores(loop):
            # Warp stores need a tensor to themselves.
            parts = distributed(loop, context) if len(written(stores)) == len(stores) else [loop]
            changes[loop] = [_without_edge_tests(part) for part in parts]
    return replace_statements(body, changes)


def _without_edge_tests(loop: Parallel) -> Parallel:
    *bindings, branch = loop.body
    if not isinstance(branch, If) or branch.otherwise or (stmt := only_store((*bindings, *branch.then))) is None:
        return loop
    # What is then read in vain must be harmless.
    buffers = (access.buffer for access in accesses([stmt]))
    if stmt.place.buffer.scope != "global" or any(
        x.scope not in ("fragment", "global") or x.root.address is not None for x in buffers
    ):
        return loop
    tests = conjuncts(branch.condition)
    needed = [test for test in tests if not _is_edge(inlined(test, bindings), stmt.place)]
    if len(needed) == len(tests):
        return loop
    condition = all_of(needed)
    return replace(
        loop, body=(*bindings, *(branch.then if condition == TRUE else [replace(branch, condition=condition)]))
    )


def _is_edge(test: Expr, place: Load) -> bool:
    """Whether it holds wherever the element lies inside its tensor."""
    if not (is_op(test, "lt") or is_op(test, "le")) or test.args[0].dtype not in ("int32", "int64"):
        return False
    slack = test.args[1] - test.args[0] - int(is_op(test, "lt"))  # the test is 0 <= slack
    sides = zip(place.args, place.buffer.shape, strict=True)
    return any((slack - room).lo >= 0 for at, extent in sides for room in (at, extent - 1 - at))
