"""Gives warp stores to a result of which only the first rows are wanted, as in `if top + i < end: C[top + i, j] = ...`.

Pieces that lie above the end go by TMA. The lanes copy the one that it cuts, from the same buffer. Legal where warp
stores are, if the result is stored once, and its unwanted rows can be computed without harm.

>>> from tests.passes import show
>>> show("store_ragged_rows", '''
... T.clear(acc)
... for k in T.Pipelined(8, num_stages=2):
...     T.copy(A[bx * 64, k * 64], a)
...     T.gemm(a, a, acc)
... for i, j in T.Parallel(64, 64):
...     if i < n:
...         C[i, j] = acc[i, j]
... ''')
  for k in range(8):
    acquire a
    tma A to a
    commit a
    wait a
    wgmma acc += a @ a, from 0 if k == 0
    advance a
    release a
- parallel if i < n: C[i, j] = acc[i, j]
+ parallel C_tile[i, j] = acc[i, j]
+ warp store
+ warp store
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from tilec.analysis.moves import inlined, only_store
from tilec.analysis.uniformity import divergence
from tilec.ir.buffer import Buffer
from tilec.ir.context import Context
from tilec.ir.expr import Expr, Var, all_of, cast, is_op
from tilec.ir.scheduled import TensorCopy, WarpStore
from tilec.ir.stmt import (
    LOOPS,
    Block,
    If,
    Parallel,
    Stmt,
    Store,
    guarded,
    reads_of,
    replace_statements,
    walk,
    walk_paths,
)
from tilec.schedule.skipping.idle_gemms import idle_gemms
from tilec.schedule.stores.lanes import copied_by_lanes
from tilec.schedule.stores.warp import ROWS, Rings, store_by_warps
from tilec.selection.copies import corner_test


@dataclass(frozen=True)
class _Cut:
    """A loop's store, and a condition on `row` that holds down to some row and for none after it."""

    store: Store
    row: Var
    condition: Expr

    def keeps(self, row: Expr, dim: int) -> Expr:
        """`row` counts along this dimension of the tensor."""
        first = self.store.place.args[dim] - self.row
        return self.condition.substitute({self.row: cast(row - first, self.row.dtype)})


def store_ragged_rows(body: Block, context: Context) -> Block:
    tried: set[Buffer] = set()
    rings: Rings = {}
    while True:
        loops = (s for s, parents in walk_paths(body) if not any(isinstance(parent, LOOPS) for parent in parents))
        cuts = ((loop, cut) for loop in loops if isinstance(loop, Parallel) and (cut := _cut_of(loop)))
        loop, cut = next(((x, cut) for x, cut in cuts if cut.store.place.buffer not in tried), (None, None))
        if loop is None or cut is None:
            return body
        tried.add(tensor := cut.store.place.buffer)
        if any(map(divergence(body, context.kernel.thread).in_value, cut.condition.variables - {cut.row})):
            continue
        uncut = replace_statements(body, {loop: [replace(loop, body=(cut.store,))]})
        whole = store_by_warps(uncut, context, with_its_own := dict(rings))
        steps = (step for piece in walk(whole) if isinstance(piece, WarpStore) for step in piece.body)
        # A copy that already stands under a test of its corner gets a new one.
        copies = {step: copy for step in steps if (copy := _copy_in(step)) and copy.tensor.buffer is tensor}
        if copies:
            context.remarks.applied("warp_stores", loop.loc, "the lanes copy a piece that this condition cuts")
            idle = idle_gemms(loop, cut.condition, body, context)
            cut_copies: dict[Stmt, Block] = {step: _copied_above_cut(x, cut, context) for step, x in copies.items()}
            body, rings = replace_statements(whole, {**cut_copies, **idle}), with_its_own


def _copy_in(step: Stmt) -> TensorCopy | None:
    return next((stmt for stmt in walk([step]) if isinstance(stmt, TensorCopy)), None)


def _cut_of(loop: Parallel) -> _Cut | None:
    *bindings, last = loop.body or (None,)
    if len(loop.vars) != 2 or not isinstance(last, If) or last.otherwise:
        return None
    stmt, condition, (row, column) = only_store((*loop.body[:-1], *last.then)), last.condition, loop.vars
    if stmt is None or stmt.place.buffer.scope != "global":
        return None
    condition = inlined(condition, bindings)
    if not (is_op(condition, "lt") or is_op(condition, "le")) or condition.reads_memory:
        return None
    left, right = condition.args
    is_bound = left.dtype in ("int32", "int64") and (left - right - row).variables.isdisjoint((row, column))
    loads = (load for expr in stmt.expressions() for load in reads_of(expr))
    is_harmless = all(
        load.buffer.scope in ("fragment", "global") and load.buffer.root.address is None for load in loads
    )
    return _Cut(stmt, row, condition) if is_bound and is_harmless else None


def _copied_above_cut(copy: TensorCopy, cut: _Cut, context: Context) -> Block:
    (row_dim, _), _ = copy.pairs
    by_lanes = copied_by_lanes(copy, context, lambda element: cut.keeps(element.args[row_dim], row_dim))
    is_whole = cut.keeps(copy.tensor.start[row_dim] + ROWS - 1, row_dim)
    return guarded(all_of([is_whole, corner_test(copy, context)]), [copy], copy.loc, by_lanes)
