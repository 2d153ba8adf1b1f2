"""Gives early stages to the loads that a pipelined loop's own threads make.

A tile load goes `num_stages - 1` iterations ahead, by cp.async, through a ring. That is legal if its tile carries
nothing between iterations, and the loop changes nothing that it reads: by a store, or at an acquire. The scalars that
decide its address, and whether it runs, are computed again for it.

>>> from tests.passes import show
>>> show("start_loads_early", '''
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
+   Commit(lag=-1)
    mma acc += a @ a

A small load into registers, such as of a GEMM's scales, goes one iteration ahead. That is legal if the kernel does not
write the tensor, and the address follows from the loop's variable. One for an iteration that never comes is harmless,
since all are held to the tensor's shape.

>>> show("start_loads_early", '''
... T.clear(acc)
... for k in T.Pipelined(8, num_stages=2):
...     T.gemm(a, b, s, clear_accum=True)
...     for i, j in T.Parallel(64, 64):
...         acc[i, j] += s[i, j] * C[0, k]
... ''')
  parallel acc[i, j] = 0.0
  parallel a_held[i, j] = a[i, j]
+ next_C = C[0, 0]
  for k in range(8):
    wgmma s = a_held @ b
-   parallel acc[i, j] = acc[i, j] + s[i, j] * C[0, k]
+   parallel acc[i, j] = acc[i, j] + s[i, j] * next_C
+   next_C = C[0, k + 1]
"""

from __future__ import annotations

from collections.abc import Mapping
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
from tilec.ir.expr import Expr, Load, Var
from tilec.ir.scheduled import Commit, Prefetch, Wait, channel_of
from tilec.ir.stmt import (
    Barrier,
    Block,
    For,
    Gemm,
    If,
    Let,
    Parallel,
    Stmt,
    Store,
    redirect,
    store,
    touched,
    transform,
    walk,
    walk_paths,
    written,
)
from tilec.schedule.pipelining.expand import expand
from tilec.selection.copies import cp_async_obstacle

MOST_REGISTERS = 8  # that early loads may hold


def start_loads_early(body: Block, context: Context) -> Block:
    done: set[Var] = set()
    while loop := next((s for s in walk(body) if isinstance(s, For) and s.stages and s.var not in done), None):
        done.add(loop.var)
        edits = Edits()
        edits.replaced[loop] = _staged(loop, body, context)
        body = edits.apply(body)
    return body


def _staged(loop: For, body: Block, context: Context) -> Block:
    stages: dict[Stmt, int] = {}
    before: Block = ()
    if loop.stages > 1 and (versions := _early_versions(loop, body, context)):
        before, loop = _through_rings(loop, versions, context)
        stages = {stmt: 1 - loop.stages for stmt in loop.body if isinstance(stmt, Prefetch | Commit)}
    if any(isinstance(stmt, Gemm) for stmt in loop.body):
        changed = {None, *map(context.memory, written(body))}
        for user in [stmt for stmt in loop.body if isinstance(stmt, Parallel)]:
            loads = _moving_loads(loop, user, changed, context)
            if loads and (steps := _through_registers(loop, user, loads, context)):
                at = loop.body.index(user)
                loop = replace(loop, body=(*loop.body[:at], *steps, *loop.body[at + 1 :]))
                stages.update(dict.fromkeys(steps[1:], -1))
    return *before, *expand(loop, stages, harmless=[stmt for stmt in stages if not isinstance(stmt, Prefetch)])


def make_loads_asynchronous(body: Block, context: Context) -> Block:
    """The remaining tile loads run until their first reader needs them."""

    # The compiler's waits would also wait for the groups that the program counts itself.
    if any(s.by_hand and s.queue == "cp_async" for s in walk(body)):
        return body

    def rule(stmt: Stmt) -> Block:
        if isinstance(stmt, Parallel) and not stmt.asynchronous and not cp_async_obstacle(stmt, context):
            return (replace(stmt, asynchronous=True),)
        return (stmt,)

    return transform(body, rule)


def first_prefetched(body: Block) -> Parallel | None:
    inside = walk(stmt for stmt in walk(body) if isinstance(stmt, Prefetch))
    return next((stmt for stmt in inside if isinstance(stmt, Parallel)), None)


def _early_versions(loop: For, body: Block, context: Context) -> list[Version]:
    own = [stmt for stmt, parents in walk_paths(loop.body) if not any(isinstance(p, For) and p.stages for p in parents)]
    loads = {stmt: move for stmt in own if (move := tile_load(stmt)) and not channel_of(stmt)}
    effects = Effects(loop.body, context)
    taint = Taint(loop.body, [], lambda buffer: effects.may_change(buffer) and not _is_scalar(buffer))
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


def _is_scalar(buffer: Buffer) -> bool:
    return buffer.scope == "local" and buffer.size == 1


def _through_rings(loop: For, versions: list[Version], context: Context) -> tuple[Block, For]:
    """What must precede the loop; and the loop with its loads gathered at its head, and their tiles made rings."""
    depth, loc = loop.stages, loop.loc
    loads, rest = Edits(), Edits()
    rings = []
    for version in versions:
        tile = version.tile
        rings.append(ring := Buffer.new(tile.name, (depth, *tile.extents), tile.dtype, "shared", tile.loc))
        context.tiles[ring] = context.tiles[tile].staged(depth)
        for fill in version.fills:
            loads.replaced[fill], rest.replaced[fill] = [replace(fill, asynchronous=True)], []
            loads.rename(fill, tile, ring, (loop.var % depth,))
        for user in version.users:
            rest.rename(user, tile, ring, (loop.var % depth,))
    marked = loads.apply(loop.body)
    early = backward_slice(
        marked, lambda s: isinstance(s, Parallel) and s.asynchronous and not set(rings).isdisjoint(written([s]))
    )
    # The loads count their own way through the scalars that the loop updates.
    own = {x: replace(x, name=f"{x.name}_ahead") for x in touched(early) if _is_scalar(x) and x in written(early)}
    starts = (store(twin[(0,) * len(x.shape)], x[(0,) * len(x.shape)], loc) for x, twin in own.items())
    head = (*_landed(rings, depth - 2, loc), Prefetch(redirect(early, own), loc=loc), Commit(loc=loc))
    # Before the loop there is nothing to wait for, but whoever used this storage before must be done.
    return (*starts, *_landed(rings, depth, loc)), replace(loop, body=(*head, *rest.apply(loop.body)))


def _landed(rings: list[Buffer], pending: int, loc: Loc) -> list[Stmt]:
    """After this barrier one stage is full, and the stage that the last iteration read is free."""
    return [Wait("cp_async", pending, tuple(Access(ring, "write") for ring in rings), loc=loc), Barrier(loc=loc)]


def _moving_loads(loop: For, user: Parallel, changed: set[Buffer | None], context: Context) -> dict[Load, Expr]:
    """Each load that moves with the loop, and the same in terms of nothing else that an iteration computes."""
    if not all(isinstance(stmt, Let | Store) for stmt in user.body):
        return {}
    if any(buffer.scope != "fragment" for buffer in written([user])):
        return {}
    formulas: dict[Var, Expr] = {}
    for stmt in (*loop.body, *user.body):
        if isinstance(stmt, Let) and not stmt.value.reads_memory:
            formulas[stmt.var] = stmt.value.substitute(formulas)
    unknown = {var for stmt in walk(loop.body) if stmt is not user for var in stmt.binds} - formulas.keys()
    loads = {}
    for load in (element for stmt in user.body for element in stmt.elements()):
        plain, tensor = load.substitute(formulas), load.buffer
        if tensor.scope != "global" or tensor.root.address is not None or context.memory(tensor) in changed:
            continue
        is_known = unknown.isdisjoint(plain.variables) and not any(index.reads_memory for index in load.args)
        is_fixed = all(x.variables.isdisjoint((*unknown, *formulas, loop.var)) for x in tensor.geometry)
        if is_known and is_fixed and loop.var in plain.variables:
            loads[load] = plain
    return loads


def _through_registers(loop: For, user: Parallel, loads: Mapping[Load, Expr], context: Context) -> Block:
    """The user as it reads these values from registers, and then the statements that load them. Empty if declined."""
    assert user.layout is not None
    spread = [load for load, plain in loads.items() if not plain.variables.isdisjoint(user.vars)]
    needed = len(loads) + (user.layout.registers - 1) * len(spread)
    names = " and ".join(dict.fromkeys(f"`{load.buffer.name}`" for load in loads))
    obstacle = "the loop has a break or a continue" if escapes(loop.body) else None
    effects = Effects(loop.body, context)
    if effects.acquire and any(effects.may_change(load.buffer) for load in loads):
        obstacle = f"{names} may change at the acquire of line {effects.acquire.loc.line}"
    doubt = f"{names} would hold {needed} more registers" if needed > MOST_REGISTERS else None
    if all(
        x.substitute({loop.var: loop.var * 0}) == x.substitute({loop.var: loop.var * 0 + 1}) for x in loads.values()
    ):
        doubt = f"iterations in a row read the same elements of {names}, which are then in the cache"
    if not context.decide("early_loads", user.loc, f"the loads of {names} start an iteration early", obstacle, doubt):
        return ()
    held: dict[Expr, Load] = {}
    for load in loads:
        name = f"next_{load.buffer.name}"
        if load in spread:
            held[load] = Buffer.new(name, user.shape, load.dtype, "fragment", user.loc)[user.vars]
            context.fragments[held[load].buffer] = user.layout
        else:
            held[load] = Buffer.new(name, (), load.dtype, "local", user.loc)[()]

    stores = {load: store(held[load], plain, user.loc) for load, plain in loads.items()}
    together = tuple(stores.pop(load) for load in spread)

    def from_registers(expr: Expr) -> Expr:
        return expr.rewrite(lambda node: held.get(node, node))

    fed = replace(user, body=tuple(stmt.map_operands(from_registers) for stmt in user.body))
    return fed, *([replace(user, body=together)] if together else []), *stores.values()
