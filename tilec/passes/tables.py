"""Reads a table that steers a pipeline's loads from the tensor from which it is computed.

The producer cannot see the consumers' registers, nor wait for their stores, but it can read the tensor itself. Legal if
one loop sets the whole table by a formula, nothing else writes it, and the kernel never changes what the formula reads.

>>> from tests.passes import show
>>> show("forward_tables", '''
... table = T.alloc_shared((8,), "int32")
... T.copy(I[bx * 8], table)
... for k in T.Pipelined(8, num_stages=2):
...     T.copy(A[table[k], 0], a)
... ''')
- parallel table[i] = I[bx * 8 + i]
  for k in range(8):
-   start = table[k]
+   start = I[bx * 8 + k]
    parallel a[i, j] = A[start + i, j]
"""

from __future__ import annotations

from collections.abc import Iterator

from tilec.analysis.moves import only_store, tile_load
from tilec.analysis.uniformity import Taint
from tilec.hardware.targets import Feature
from tilec.ir.buffer import Buffer
from tilec.ir.context import Context
from tilec.ir.expr import Expr, Load, cast
from tilec.ir.stmt import Block, Draw, For, Parallel, Stmt, Store, accesses, read, reads_of, transform, walk, written


def forward_tables(body: Block, context: Context) -> Block:
    if not context.target.has(Feature.TMA) or not context.options.warp_specialize:
        return body
    for position in reversed(range(len(body))):
        fill = body[position]
        if not isinstance(fill, Parallel) or (copy := _whole_copy(fill, body, context)) is None:
            continue
        table, rest = copy.place.buffer, body[position + 1 :]
        if _steers_loads(table, rest):
            reason = f"the pipeline works out its entries of `{table.name}` as this line does"
            context.remarks.applied("table", fill.loc, reason)
            rest = tuple(_forwarded(rest, fill, copy))
            body = (*body[:position], *([fill] if table in read(rest) else []), *rest)
    return body


def _whole_copy(fill: Parallel, body: Block, context: Context) -> Store | None:
    copy = only_store(fill.body)
    if copy is None or copy.place.buffer.scope not in ("shared", "fragment") or copy.place.dtype.is_float:
        return None
    table = copy.place.buffer
    if any(isinstance(stmt, Draw) for stmt in walk(fill.body)) or context.kernel.thread in copy.value.variables:
        return None
    if copy.place.args != fill.vars or fill.shape != table.extents:
        return None
    is_constant = all(x.buffer.scope == "global" and context.is_constant(x.buffer) for x in reads_of(copy.value))
    others = [stmt for stmt in body if stmt is not fill]
    has_views = table.base is not None or any(access.buffer.base is table for access in accesses(others))
    is_ordered = any(stmt.acquires and stmt.reaches_outside for stmt in walk(body[body.index(fill) :]))
    return copy if is_constant and table not in written(others) and not has_views and not is_ordered else None


def _steers_loads(table: Buffer, block: Block) -> bool:
    pipelined = (stmt for stmt in walk(block) if isinstance(stmt, For) and stmt.stages)
    loads = [stmt for stmt in walk(pipelined) if tile_load(stmt)]
    if not loads:
        return False
    taint = Taint(block, [], lambda buffer: buffer is table)
    return any(taint.controls(load) or any(map(taint.in_operands, walk([load]))) for load in loads)


def _forwarded(block: Block, fill: Parallel, copy: Store) -> Iterator[Stmt]:
    """Other parallel loops keep the table, which is nearer."""

    def entry(node: Expr) -> Expr:
        if not isinstance(node, Load) or node.buffer is not copy.place.buffer:
            return node
        return copy.value.substitute({var: cast(at, var.dtype) for var, at in zip(fill.vars, node.args, strict=True)})

    def from_tensor(stmt: Stmt) -> Stmt:
        return stmt.map_operands(lambda expr: expr.rewrite(entry))

    for stmt in block:
        if tile_load(stmt):
            yield from transform([stmt], lambda inner: [from_tensor(inner)])
        elif isinstance(stmt, Parallel) or any(access.indices is None for access in stmt.accesses()):
            yield stmt
        else:
            yield from_tensor(stmt).map_blocks(lambda inner: _forwarded(inner, fill, copy))
