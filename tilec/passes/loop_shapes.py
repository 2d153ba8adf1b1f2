"""Gives every parallel loop a static shape of moderate size, so that it can have a layout.

>>> from tests.passes import show
>>> show("shape_loops", '''
... for i in T.Parallel(n):
...     I[i] = 0
... ''')
- parallel I[i] = 0
+ for i_piece in range((n + 2047) // 2048):
+   parallel if i_piece * 2048 + i < n: I[i_piece * 2048 + i] = 0
"""

from __future__ import annotations

import math
from dataclasses import replace

from tilec.ir.context import Context
from tilec.ir.expr import Expr, Op, Var, all_of, as_expr, as_int, cast, ceildiv, lt
from tilec.ir.stmt import Block, For, Parallel, Stmt, accesses, guarded, substitute, transform, walk

LARGEST_LOOP = 1 << 17  # iterations
ITERATIONS_PER_THREAD = 16  # in each piece of a loop that is cut up


def shape_loops(body: Block, context: Context) -> Block:
    return transform(body, lambda stmt: _shaped(stmt, context) if isinstance(stmt, Parallel) else [stmt])


def _shaped(loop: Parallel, context: Context) -> Block:
    if any(extent.hi <= 0 for extent in loop.extents):
        return ()
    bounds = [_bound(loop, var, extent) for var, extent in zip(loop.vars, loop.extents, strict=True)]
    if math.prod(bounds) > LARGEST_LOOP:
        room, shape = context.kernel.threads * ITERATIONS_PER_THREAD, list[int]()
        for bound in reversed(bounds):
            shape.insert(0, int(min(bound, room)))
            room = max(1, room // shape[0])
    elif all(as_int(extent) is not None and extent.dtype.bits == 32 for extent in loop.extents):
        return (loop,)
    else:
        shape = [int(bound) for bound in bounds]

    inner = tuple(Var.counter(var.name, size) for var, size in zip(loop.vars, shape, strict=True))
    indices: dict[Var, Expr] = {}
    pieces: list[tuple[Var, Expr]] = []
    for var, new, extent, size, bound in zip(loop.vars, inner, loop.extents, shape, bounds, strict=True):
        index: Expr = new
        if size < bound:
            pieces.append((Var.counter(f"{var.name}_piece", ceildiv(extent, size)), ceildiv(extent, size)))
            index = pieces[-1][0] * size + new
        indices[var] = cast(index, var.dtype)
    inside = all_of(lt(indices[var], extent) for var, extent in zip(loop.vars, loop.extents, strict=True))
    body = guarded(inside, substitute(loop.body, indices), loop.loc)
    layout = loop.layout if loop.layout is not None and loop.layout.shape == tuple(shape) else None
    result: Stmt = replace(loop, vars=inner, extents=tuple(map(as_expr, shape)), body=body, layout=layout)
    for piece, count in reversed(pieces):
        result = For(piece, count, (result,), loc=loop.loc)
    return (result,)


def _bound(loop: Parallel, var: Var, extent: Expr) -> float:
    """A run-time extent cannot exceed a tile that its variable indexes in every iteration."""
    bound = extent.hi
    if as_int(extent) is None:
        unconditional = [stmt for stmt in loop.body if not stmt.blocks and not _has_select(stmt)]
        for access in accesses(unconditional):
            if access.buffer.scope != "global" and access.indices:
                for index, size in zip(access.indices, access.buffer.extents, strict=True):
                    if var in index.variables and var not in (corner := index - var).variables and corner.lo >= 0:
                        bound = min(bound, size - corner.lo)
    return bound


def _has_select(stmt: Stmt) -> bool:
    nodes = (node for inner in walk([stmt]) for expr in inner.expressions() for node in expr.walk())
    return any(isinstance(node, Op) and node.name in ("select", "and", "or") for node in nodes)
