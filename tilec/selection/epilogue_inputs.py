"""Lets the producer load the tiles that an epilogue reads, such as a residual, while the main loop still runs.

Loaded by the threads, they would arrive late, and in pieces of 16 bytes, since each thread holds a few columns of many
rows. Legal since the kernel does not write the tensor, and a load outside it is harmless.

>>> from tests.passes import show
>>> show("stage_inputs", '''
... for k in T.Pipelined(8, num_stages=2):
...     T.copy(A[k * 64, 0], a)
...     T.gemm(a, a, acc, clear_accum=k == 0)
... for i, j in T.Parallel(64, 64):
...     C[i, j] = acc[i, j] + B[i, 64 + j]
... ''')
  for k in range(8):
    parallel a[i, j] = A[k * 64 + i, j]
    gemm acc += a @ a, from 0 if k == 0
- parallel C[i, j] = acc[i, j] + float32(B[i, j + 64])
+ parallel B_staged[i, j] = B[i, j + 64]
+ parallel C[i, j] = acc[i, j] + float32(B_staged[i, j])
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tilec.analysis.by_hand import forbids_roles
from tilec.analysis.moves import inlined, tile_load
from tilec.analysis.uniformity import divergence
from tilec.analysis.versions import blocks_with_rings
from tilec.hardware.targets import WARP, Feature
from tilec.ir.context import Context
from tilec.ir.expr import Load
from tilec.ir.stmt import Block, For, Gemm, If, Let, Parallel, Store, replace_statements, touched, walk
from tilec.selection.staging import is_box, may_move, through

STORE_BYTES = 2048  # of shared memory, for one buffer of a warp's stores
FEWEST_STAGES = 3  # that a main loop keeps when it gives up one. On a card that cost less than the threads' loads.


def stage_inputs(body: Block, context: Context) -> Block:
    if not context.options.warp_specialize or context.kernel.parts > 1 or forbids_roles(body, context):
        return body
    for number, user in enumerate(list(_epilogue(body, context))):
        for load, plain in _whole_tiles(user, context):
            # Each change makes new statements, so the loop is found again by its number.
            body = _with_staged(load, plain, list(_epilogue(body, context))[number], body, context)
    return body


def _with_staged(load: Load, plain: Load, user: Parallel, body: Block, context: Context) -> Block:
    fill, changed = through("shared", load, plain, dict.fromkeys(user.vars, 1), user)
    if not is_box(fill, context):
        return body
    staged = replace_statements(body, {user: [fill, changed]})
    benefit = f"`{load.buffer.name}` comes through a shared tile, whose load can start during the main loop"
    if not _fits(staged, context) and (loop := _main_loop(staged)) and loop.stages > FEWEST_STAGES:
        staged = replace_statements(staged, {loop: [replace(loop, stages=loop.stages - 1)]})
        benefit += f"; to make room, that loop has {loop.stages - 1} stages"
    return staged if context.decide("stage_inputs", user.loc, benefit, *_objections(body, staged, context)) else body


def _main_loop(body: Block) -> For | None:
    """The last loop that pipelines loads, if it has GEMMs."""
    fed = [s for s in walk(body) if isinstance(s, For) and s.stages > 1 and any(map(tile_load, s.body))]
    return fed[-1] if any(isinstance(stmt, Gemm) for stmt in walk(fed[-1:])) else None


def _epilogue(body: Block, context: Context) -> Iterator[Parallel]:
    """The whole block's loops over a fragment of two dimensions, which follow its main loop."""
    if (loop := _main_loop(body)) is None:
        return
    *_, last = walk([loop])
    taint, is_after = divergence(body, context.kernel.thread), False
    for stmt, parents, threads in context.walk(body):
        is_plain = isinstance(stmt, Parallel) and all(type(inner) in (Let, Store, If) for inner in walk(stmt.body))
        if is_after and is_plain and threads == context.block and not taint.controls(stmt):
            assert isinstance(stmt, Parallel)
            is_piped = any(isinstance(parent, For) and parent.stages for parent in parents)
            if len(stmt.vars) == 2 and not is_piped and any(buffer.scope == "fragment" for buffer in touched([stmt])):
                yield stmt
        is_after |= stmt is last


def _whole_tiles(user: Parallel, context: Context) -> Iterator[tuple[Load, Load]]:
    """Each load of another element for every iteration, and the same without the loop's named scalars."""
    formulas = [stmt for stmt in walk(user.body) if type(stmt) is Let and not stmt.value.reads_memory]
    own = {var for stmt in walk(user.body) for var in stmt.binds}
    for load in dict.fromkeys(element for stmt in walk(user.body) for element in stmt.elements()):
        plain = inlined(load, formulas)
        is_whole = plain.variables >= set(user.vars) and own.isdisjoint(plain.variables)
        if isinstance(plain, Load) and is_whole and may_move(plain, context):
            yield load, plain


def _store_bytes(context: Context) -> int:
    return context.consumers.size // WARP * STORE_BYTES


def _fits(body: Block, context: Context) -> bool:
    return blocks_with_rings(body, context, _store_bytes(context)) > 0


def _objections(body: Block, staged: Block, context: Context) -> tuple[str | None, str | None]:
    """An obstacle, and a doubt."""
    target, buffers = context.target, _store_bytes(context)
    if not _fits(staged, context):
        return "shared memory has no room for it; use fewer stages or smaller tiles", None
    before, after = (blocks_with_rings(each, context, 2 * buffers) for each in (body, staged))
    if context.teams == 1 and before > max(after, 1):
        return None, "its tile would keep a second block off the SM"
    return None, "with tcgen05 no card has shown that it pays" if target.has(Feature.TCGEN05) else None
