"""Starts a loop's tile loads some iterations early, by cp.async, in the threads that will read them.

A load may start early if its tile carries nothing between iterations, and nothing that it reads, or that decides its
address or whether it runs, changes in the loop: by a store, or at an acquire.

>>> from tests.passes import show
>>> show("prefetch_loads", '''
... T.clear(acc)
... for k in T.Pipelined(8, num_stages=2):
...     T.copy(A[bx * 64, k * 64], a)
...     T.gemm(a, a, acc)
... ''', target="sm_80")
  parallel acc[i, j] = 0.0
+ wait for cp_async, leaving 2
+ Barrier()
+ for warm_up in range(1):
+   Prefetch:
+     k_ahead = warm_up
+     async a[k_ahead % 2, i, j] = A[bx * 64 + i, k_ahead * 64 + j]
+   Commit()
  for k in range(8):
-   parallel a[i, j] = A[bx * 64 + i, k * 64 + j]
+   wait for cp_async, leaving 0
+   Barrier()
+   Prefetch:
+     if k + 1 < 8:
+       k_ahead = k + 1
+       async a[k_ahead % 2, i, j] = A[bx * 64 + i, k_ahead * 64 + j]
+   Commit()
    mma acc += a @ a
"""

from __future__ import annotations

from dataclasses import replace

from tilec.analysis.effects import Effects
from tilec.analysis.moves import tile_load
from tilec.analysis.slicing import backward_slice, escapes
from tilec.analysis.uniformity import Taint
from tilec.analysis.versions import Version, find_versions
from tilec.errors import Loc
from tilec.ir.buffer import Access, Buffer
from tilec.ir.context import Context
from tilec.ir.edits import Edits
from tilec.ir.expr import Expr, Var, as_expr, cast, lt
from tilec.ir.scheduled import Commit, Prefetch, Wait
from tilec.ir.stmt import (
    Barrier,
    Block,
    For,
    If,
    Let,
    Parallel,
    Stmt,
    guarded,
    substitute,
    transform,
    walk,
    walk_paths,
    written,
)
from tilec.selection.copies import cp_async_obstacle


def prefetch_loads(body: Block, context: Context) -> Block:
    done: set[Var] = set()
    while loop := next((s for s in walk(body) if isinstance(s, For) and s.stages > 1 and s.var not in done), None):
        done.add(loop.var)
        if versions := _early_versions(loop, body, context):
            edits = Edits()
            edits.replaced[loop] = _pipelined(loop, versions, context)
            body = edits.apply(body)
    return body


def make_loads_asynchronous(body: Block, context: Context) -> Block:
    """The remaining tile loads run until their first reader needs them."""

    # The compiler's waits would also wait for the groups that the program counts itself.
    if not context.options.insert_barriers or any(s.by_hand and s.queue == "cp_async" for s in walk(body)):
        return body

    def rule(stmt: Stmt) -> Block:
        if isinstance(stmt, Parallel) and not cp_async_obstacle(stmt, context):
            return (replace(stmt, asynchronous=True),)
        return (stmt,)

    return transform(body, rule)


def first_prefetched(body: Block) -> Parallel | None:
    inside = walk(stmt for stmt in walk(body) if isinstance(stmt, Prefetch))
    return next((stmt for stmt in inside if isinstance(stmt, Parallel)), None)


def _early_versions(loop: For, body: Block, context: Context) -> list[Version]:
    own = [stmt for stmt, parents in walk_paths(loop.body) if not any(isinstance(p, For) and p.stages for p in parents)]
    loads = {stmt: move for stmt in own if (move := tile_load(stmt))}
    taint = Taint(loop.body, [], Effects(loop.body, context).may_change)
    early: list[Version] = []
    for tile in dict.fromkeys(move.dst.buffer.root for move in loads.values()):
        versions = find_versions(tile, body)
        if isinstance(versions, str):
            where = next(stmt.loc for stmt, move in loads.items() if move.dst.buffer.root is tile)
            context.remarks.declined("prefetch", where, versions)
            continue
        for version in (version for version in versions if version.loop is loop and version.fills[0] in loads):
            if obstacle := _obstacle(version, loop, taint, context):
                context.remarks.declined("prefetch", version.fills[0].loc, obstacle)
            else:
                early.append(version)
                context.remarks.applied(
                    "prefetch", version.fills[0].loc, f"starts {loop.stages - 1} iterations early, by cp.async"
                )
    return early


def _obstacle(version: Version, loop: For, taint: Taint, context: Context) -> str | None:
    if not context.options.insert_barriers:
        return "the compiler may not insert the barriers that this needs"
    if escapes(loop.body):
        return "the loop has a break, continue or return"
    if not all(isinstance(parent, If) for parent in version.parents[version.parents.index(loop) + 1 :]):
        return "it lies in an inner loop, or belongs to a part of the threads"
    for fill in version.fills:
        if obstacle := cp_async_obstacle(fill, context):
            return obstacle
        if taint.controls(fill) or any(taint.in_operands(stmt) for stmt in walk([fill])):
            if acquire := Effects(loop.body, context).acquire:
                return f"what it reads, its address, or whether it runs may change at line {acquire.loc.line}"
            return "the loop changes what it reads, its address, or whether it runs"
    return None


def _pipelined(loop: For, versions: list[Version], context: Context) -> list[Stmt]:
    stages, loc = loop.stages, loop.loc
    loads, rest = Edits(), Edits()
    rings = []
    for version in versions:
        tile = version.tile
        rings.append(ring := Buffer.new(tile.name, (stages, *tile.extents), tile.dtype, "shared", tile.loc))
        context.tiles[ring] = context.tiles[tile].staged(stages)
        for fill in version.fills:
            loads.replaced[fill], rest.replaced[fill] = [replace(fill, asynchronous=True)], []
            loads.rename(fill, tile, ring, (loop.var % stages,))
        for user in version.users:
            rest.rename(user, tile, ring, (loop.var % stages,))
    marked = loads.apply(loop.body)
    early = backward_slice(
        marked, lambda s: isinstance(s, Parallel) and s.asynchronous and not set(rings).isdisjoint(written([s]))
    )

    def start(iteration: Expr, lag: int = 0) -> list[Stmt]:
        ahead = Var.like(f"{loop.var.name}_ahead", loop.var)
        copies = (Let(ahead, cast(iteration, ahead.dtype), loc=loc), *substitute(early, {loop.var: ahead}))
        return [Prefetch(guarded(lt(iteration, loop.extent), copies, loc), loc=loc, lag=lag), Commit(loc=loc)]

    warm_up = Var.counter("warm_up", stages - 1)
    return [
        *_landed(rings, stages, loc),  # nothing to wait for, but whoever used this storage before must be done
        For(warm_up, as_expr(stages - 1), tuple(start(warm_up)), "unrolled", loc=loc),
        replace(
            loop,
            body=(
                *_landed(rings, stages - 2, loc),
                *start(loop.var + stages - 1, lag=1 - stages),
                *rest.apply(loop.body),
            ),
        ),
    ]


def _landed(rings: list[Buffer], pending: int, loc: Loc) -> list[Stmt]:
    """After this barrier one stage is full, and the stage that the last iteration read is free."""
    return [Wait("cp_async", pending, tuple(Access(ring, "write") for ring in rings), loc=loc), Barrier(loc=loc)]
