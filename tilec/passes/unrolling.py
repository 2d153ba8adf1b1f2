"""Writes out the short loops of tile loads or GEMMs inside a pipelined loop, as a Python loop would be.

The schedule then sees one list of tile operations, however it was spelled. Always legal.

>>> from tests.passes import show
>>> show("unroll_tile_loops", '''
... for k in T.Pipelined(8, num_stages=2):
...     for page in T.serial(2):
...         T.copy(A[k * 256 + page * 128, 0], a[page * 32 : (page + 1) * 32, :])
... ''')
  for k in range(8):
-   for page in range(2):
-     parallel a[page * 32 + i, j] = A[k * 256 + page * 128 + i, j]
+   parallel a[i, j] = A[k * 256 + i, j]
+   parallel a[i + 32, j] = A[k * 256 + i + 128, j]
"""

from __future__ import annotations

from collections.abc import Iterator

from tilec.analysis.moves import tile_load
from tilec.analysis.slicing import binds_geometry, escapes
from tilec.ir.context import Context
from tilec.ir.expr import Const, Expr, Var, as_int
from tilec.ir.stmt import Block, For, Gemm, Let, Parallel, Stmt, rebound, substitute

MOST_GEMM_ITERATIONS = 8
MOST_LOAD_ITERATIONS = 32


def unroll_tile_loops(body: Block, context: Context) -> Block:
    def visit(block: Block, is_pipelined: bool) -> Iterator[Stmt]:
        for stmt in block:
            inside = is_pipelined or (isinstance(stmt, For) and stmt.stages > 0)
            if not isinstance(stmt, Parallel):
                stmt = stmt.map_blocks(lambda inner, inside=inside: visit(inner, inside))  # type: ignore[misc]
            if is_pipelined and isinstance(stmt, For) and _is_worth_unrolling(stmt):
                for iteration in range(as_int(stmt.extent) or 0):
                    yield from _folded(rebound(stmt.body), {stmt.var: stmt.var * 0 + iteration})
            else:
                yield stmt

    return tuple(visit(body, False))


def _is_worth_unrolling(loop: For) -> bool:
    count = as_int(loop.extent)
    work = [stmt for stmt in loop.body if not isinstance(stmt, Let)]
    if (
        count is None
        or not work
        or loop.stages
        or loop.unroll_factor
        or escapes(loop.body)
        or binds_geometry(loop.body)
    ):
        return False
    if all(map(tile_load, work)):
        return count <= MOST_LOAD_ITERATIONS
    gemms = [stmt for stmt in work if isinstance(stmt, Gemm)]
    is_asked = loop.kind == "unrolled" and (bool(gemms) or any(map(tile_load, work)))
    return count <= MOST_GEMM_ITERATIONS and (is_asked or gemms == work)


def _folded(block: Block, values: dict[Var, Expr]) -> Iterator[Stmt]:
    """A scalar that has become a constant is put in where it is used."""
    for stmt in block:
        for new in substitute([stmt], values):
            if isinstance(new, Let) and isinstance(new.value, Const):
                values[new.var] = new.value
            else:
                yield new
