"""Loop fission: a parallel loop that does several things becomes a loop for each, so that each can take its fast path.

The iterations of a parallel loop are independent, so this is legal unless a statement needs a scalar that cannot be
computed again. Here it frees the tile loads; stores and scalings are split off by the passes that want them.

>>> from tests.passes import show
>>> show("split_tile_loads", '''
... for k in T.Pipelined(8, num_stages=2):
...     for i, j in T.Parallel(64, 64):
...         a[i, j] = A[k * 64 + i, j]
...         b[i, j] = B[k * 64 + i, j]
... ''')
  for k in range(8):
-   parallel a[i, j] = A[k * 64 + i, j]; b[i, j] = B[k * 64 + i, j]
+   parallel a[i, j] = A[k * 64 + i, j]
+   parallel b[i, j] = B[k * 64 + i, j]
"""

from __future__ import annotations

from dataclasses import replace

from tilec.analysis.effects import Effects
from tilec.analysis.moves import tile_load
from tilec.analysis.slicing import needs
from tilec.ir.context import Context
from tilec.ir.stmt import Block, For, If, Let, Parallel, Stmt, accesses, replace_statements, walk, written


def split_tile_loads(body: Block, context: Context) -> Block:
    changes: dict[Stmt, list[Parallel]] = {}
    for loop, parents, _ in context.walk(body):
        if isinstance(loop, Parallel) and any(isinstance(parent, For) and parent.stages for parent in parents):
            parts = distributed(loop, context)
            # Parts of one tile, such as its odd and even columns, are better written together.
            if len(parts) > 1 and all(map(tile_load, parts)) and len(written(parts)) == len(parts):
                changes[loop] = parts
    return replace_statements(body, changes)


def distributed(loop: Parallel, context: Context) -> list[Parallel]:
    """A loop for each statement of the body, with the scalars and the test that it needs; or the loop itself."""
    keeps_scalars = any(buffer.scope == "local" for buffer in written([loop]))
    if keeps_scalars or any(stmt.acquires or stmt.releases for stmt in walk([loop])):
        return [loop]
    bodies = _parts(loop.body, context)
    return [replace(loop, body=body) for body in bodies] if len(bodies) > 1 else [loop]


def _parts(block: Block, context: Context) -> list[Block]:
    parts: list[Block] = []
    for position, stmt in enumerate(block):
        if isinstance(stmt, Let):
            continue
        bindings = _bindings_for(stmt, block[:position])
        pieces = [stmt]
        if isinstance(stmt, If) and not stmt.otherwise and _keeps(replace(stmt, then=()), stmt.then, context):
            pieces = [replace(stmt, then=then) for then in _parts(stmt.then, context)]
        for number, piece in enumerate(pieces):
            earlier = {x: (*block[block.index(x) : position], *pieces[:number]) for x in bindings}
            if stmt.binds or not all(_keeps(x, between, context) for x, between in earlier.items()):
                return [block]
            parts.append((*map(replace, bindings), piece))
    return parts


def _bindings_for(stmt: Stmt, before: Block) -> list[Stmt]:
    wanted = {value for inner in walk([stmt]) for value in needs(inner)}
    bindings: list[Stmt] = []
    for binding in reversed(before):
        if isinstance(binding, Let) and binding.var in wanted:
            bindings.insert(0, binding)
            wanted.update(needs(binding))
    return bindings


def _keeps(reader: Stmt, between: Block, context: Context) -> bool:
    """Whether what a statement reads is the same after these others."""
    effects = Effects(between, context)
    return not any(effects.may_change(access.buffer) for access in accesses([reader]))
