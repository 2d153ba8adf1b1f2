"""Lets the producer load what a loop's elementwise work reads of a tensor, such as attention's bias or its key's ids.

The threads would wait for those loads in every iteration, and hold too many of the values to fetch them ahead. Legal
since the kernel does not write the tensor, and a load outside it is harmless.

>>> from tests.passes import show
>>> show("stage_loop_inputs", '''
... for k in T.Pipelined(8, num_stages=2):
...     T.copy(A[k * 64, 0], a)
...     T.gemm(a, a, s, clear_accum=True)
...     for i, j in T.Parallel(64, 64):
...         acc[i, j] = s[i, j] if I[k * 64 + j] == n else 0
... ''')
  for k in range(8):
+   parallel I_staged[j] = I[k * 64 + j]
    parallel a[i, j] = A[k * 64 + i, j]
    gemm s = a @ a
-   parallel acc[i, j] = s[i, j] if I[k * 64 + j] == n else 0.0
+   parallel acc[i, j] = s[i, j] if I_staged[j] == n else 0.0
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tilec.analysis.by_hand import forbids_roles
from tilec.analysis.moves import inlined, tile_load
from tilec.analysis.slicing import escapes
from tilec.analysis.uniformity import Taint
from tilec.analysis.versions import blocks_with_rings
from tilec.hardware.targets import Feature
from tilec.ir.context import Context
from tilec.ir.expr import Load
from tilec.ir.stmt import Block, For, Gemm, If, Let, Parallel, Stmt, Store, read, replace_statements, walk, written
from tilec.selection.gemms import derived_from
from tilec.selection.staging import is_box, may_move, sharers_of, through

FEWEST_COLUMNS = 64  # of fewer, a thread holds so few that `early_loads` can keep them in registers


def stage_loop_inputs(body: Block, context: Context) -> Block:
    if not context.options.warp_specialize or not context.target.has(Feature.TMA) or forbids_roles(body, context):
        return body
    tried: set[Load] = set()
    while found := next((each for each in _inputs(body, context) if each[2] not in tried), None):
        tried.add(found[2])
        body = _with_staged(*found, body, context)
    return body


def _inputs(body: Block, context: Context) -> Iterator[tuple[For, Parallel, Load]]:
    """The loads of tensors by which a pipelined loop changes the results of its GEMMs."""
    for loop, _, threads in context.walk(body):
        if not isinstance(loop, For) or loop.stages < 2 or threads != context.block or escapes(loop.body):
            continue
        results = {stmt.c.buffer for stmt in loop.body if isinstance(stmt, Gemm)}
        if not results or not any(map(tile_load, loop.body)):
            continue
        results = derived_from(results, loop.body)
        users = [stmt for stmt in loop.body if isinstance(stmt, Parallel) and _is_elementwise(stmt)]
        # A loop may also just copy the values to a fragment, for a later one.
        wanted = results.union(read(user for user in users if not results.isdisjoint(written([user]))))
        for user in (user for user in users if not wanted.isdisjoint(written([user]))):
            loads = (element for stmt in walk(user.body) for element in stmt.elements())
            yield from ((loop, user, load) for load in loads if load.buffer.scope == "global")


def _is_elementwise(loop: Parallel) -> bool:
    is_plain = all(type(stmt) in (Let, Store, If) for stmt in walk(loop.body)) and not loop.by_hand
    is_static = bool(loop.vars) and all(extent.lo == extent.hi for extent in loop.extents)
    return is_plain and is_static and all(buffer.scope == "fragment" for buffer in written([loop]))


def _with_staged(loop: For, user: Parallel, load: Load, body: Block, context: Context) -> Block:
    plain = inlined(load, [stmt for stmt in walk(loop.body) if type(stmt) is Let and not stmt.value.reads_memory])
    own = {var for stmt in walk(user.body) for var in stmt.binds}
    if not isinstance(plain, Load) or not own.isdisjoint(plain.variables) or not may_move(plain, context):
        return body
    sharers = sharers_of(plain, user)
    bound = [at for at, stmt in enumerate(loop.body) if stmt is not user and plain.variables.intersection(stmt.binds)]
    if user.shape[-1] // sharers[user.vars[-1]] < FEWEST_COLUMNS or not (bound or loop.var in plain.variables):
        return body
    fill, changed = through("shared", load, plain, sharers, user)
    # As early as its indices allow, since the producer would otherwise first wait for room for the other tiles.
    steps: list[Stmt] = [changed if stmt is user else stmt for stmt in loop.body]
    steps.insert(max(bound, default=-1) + 1, fill)
    staged = replace_statements(body, {loop: [replace(loop, body=tuple(steps))]})
    if not is_box(fill, context) or _is_beyond_the_producer(fill, plain, staged, context):
        return body
    before, after = (blocks_with_rings(each, context) for each in (body, staged))
    obstacle = None if after else "shared memory has no room for a ring of it; use fewer stages or smaller tiles"
    doubt = "its ring would keep a second block off the SM" if after < before and context.teams == 1 else None
    doubt = "with tcgen05 no card has shown that it pays" if context.target.has(Feature.TCGEN05) else doubt
    benefit = f"`{load.buffer.name}` comes through a ring of shared tiles, ahead of its use"
    return staged if context.decide("stage_inputs", user.loc, benefit, obstacle, doubt) else body


def _is_beyond_the_producer(fill: Parallel, element: Load, body: Block, context: Context) -> bool:
    """Whether its place, or whether it runs, depends on the block's own results."""
    taint = Taint(body, [context.kernel.thread], lambda x: x.scope != "local" and not context.is_constant(x))
    return taint.controls(fill) or any(map(taint.in_value, element.args))
