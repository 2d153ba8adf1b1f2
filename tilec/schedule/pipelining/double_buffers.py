"""Double-buffers a shared tile that the threads compute for a wgmma, so that the next one is computed under it.

The loop is unrolled by two, and the odd iterations get the second tile (modulo variable expansion). Waits and barriers
then follow from the accesses. Legal if nothing flows through the tile from one iteration to the next: each writes the
same elements before it reads any, and nothing outside the loop uses the tile.

>>> from tests.passes import show
>>> show("double_buffer", '''
... T.clear(acc)
... for k in T.Pipelined(8, num_stages=3):
...     T.copy(A[k * 64, 0], a)
...     for i, j in T.Parallel(64, 64):
...         b[i, j] = a[i, j] * 2
...     T.gemm(a, b, acc)
... ''')
- for k in range(8):
+ for k_pair in range(4):
    acquire a
    tma A to a
    commit a
    wait a
    parallel b[i, j] = a[a_stage, i, j] * 2.0
-   wgmma acc += a @ b, from 0 if k == 0
+   wgmma acc += a @ b, from 0 if k_pair * 2 == 0
    advance a
    release a
+   acquire a
+   tma A to a
+   commit a
+   wait a
+   parallel b_odd[i, j] = a[a_stage, i, j] * 2.0
+   wgmma acc += a @ b_odd
+   advance a
+   release a
"""

from __future__ import annotations

from dataclasses import replace

from tilec.analysis.slicing import binds_geometry, escapes
from tilec.analysis.uniformity import Taint
from tilec.analysis.versions import filled_part
from tilec.ir.buffer import Buffer
from tilec.ir.context import Context
from tilec.ir.expr import Expr, Var, all_of, cast, eq, lt
from tilec.ir.scheduled import ChannelOp, channel_of, channels_of
from tilec.ir.stmt import (
    Block,
    For,
    Gemm,
    Parallel,
    Stmt,
    Store,
    accesses,
    guarded,
    read,
    rebound,
    redirect,
    replace_statements,
    substitute,
    touched,
    walk,
    written,
)
from tilec.schedule.memory.registers import may_share_sm
from tilec.schedule.memory.shared import ROOM_FOR_BARRIERS
from tilec.schedule.pipelining.loads import first_prefetched
from tilec.schedule.pipelining.modulo import only_issues
from tilec.schedule.pipelining.releases import would_release_late

LEAST_ITERATIONS = 4


def double_buffer(body: Block, context: Context) -> Block:
    for loop in [stmt for stmt in walk(body) if isinstance(stmt, For) and any(map(_is_wgmma, stmt.body))]:
        if loop in walk(body) and (tiles := _computed_operands(loop, body)):
            names = " and ".join(f"`{tile.name}`" for tile in tiles)
            benefit = f"{names} is double-buffered, so that the next is computed under this iteration's wgmma"
            if context.decide("double_buffer", loop.loc, benefit, *_objections(tiles, loop, body, context)):
                body = replace_statements(body, {loop: _unrolled(loop, tiles, context)})
    return body


def _objections(tiles: list[Buffer], loop: For, body: Block, context: Context) -> tuple[str | None, str | None]:
    """An obstacle, and a doubt."""
    if carried := next(filter(None, (_carries(tile, loop, body) for tile in tiles)), None):
        return carried, None
    live = {*touched([loop]), *(ring for channel in channels_of(body) for ring in channel.tiles)}
    taken = sum(context.tiles[tile].nbytes for tile in live if tile in context.tiles) + ROOM_FOR_BARRIERS
    needed = taken + sum(context.tiles[tile].nbytes for tile in tiles)
    if needed > context.target.shared_bytes:
        return "shared memory has no room for a second tile; use smaller tiles", None
    if not would_release_late(loop, context):
        return None, "each iteration would still wait for its wgmma, to free a stage; use more stages"
    if may_share_sm(body, taken, context) and not may_share_sm(body, needed, context):
        return None, "a second tile would keep a second block off the SM"
    return None, "the loop is short" if loop.extent.hi < LEAST_ITERATIONS else None


def _is_wgmma(stmt: Stmt) -> bool:
    return isinstance(stmt, Gemm) and stmt.queue == "gemm" and not stmt.by_hand


def _computed_operands(loop: For, body: Block) -> list[Buffer]:
    """Of a loop whose wgmmas could otherwise stay in flight from one iteration into the next."""
    gemms = [stmt for stmt in loop.body if isinstance(stmt, Gemm)]
    if not any(isinstance(stmt, ChannelOp) for stmt in loop.body) or not only_issues(loop, gemms):
        return []
    if escapes(loop.body) or binds_geometry(loop.body) or first_prefetched(loop.body):
        return []
    computed = written(loop.body).difference(ring for channel in channels_of(body) for ring in channel.tiles)
    return [x for x in touched(filter(_is_wgmma, gemms)) if x.scope == "shared" and x in computed]


def _carries(tile: Buffer, loop: For, body: Block) -> str | None:
    if tile in touched(replace_statements(body, {loop: ()})) or any(a.buffer.base is tile for a in accesses(body)):
        return f"`{tile.name}` is also used outside the loop, or through a view"
    last = max(at for at, stmt in enumerate(loop.body) if tile in written([stmt]))
    filling = loop.body[: last + 1]
    if tile not in read(filling):
        if any(_fills_all(stmt, tile) for stmt in filling):
            return None
        varying = Taint(loop.body, [loop.var], lambda _: True)
        writers = [stmt for stmt in walk(filling) if any(a.buffer is tile for a in stmt.accesses())]
        if all(_has_fixed_place(stmt, varying) for stmt in writers):
            return None
    return f"an iteration may see what the last one left in `{tile.name}`"


def _fills_all(stmt: Stmt, tile: Buffer) -> bool:
    part = filled_part(stmt, tile) if isinstance(stmt, Parallel) else None
    return part is not None and bool(part.all())


def _has_fixed_place(stmt: Stmt, varying: Taint) -> bool:
    if not isinstance(stmt, Store) or varying.controls(stmt):
        return False
    return not any(map(varying.in_value, stmt.place.args))


def _with_operands_loaded_last(body: Block) -> Block:
    """A tile that a wgmma reads is freed late, and the producer must not wait for that before it loads the others.

    So its load moves down to its wait, unless it reads a scalar that may change on the way.
    """
    steps = list(body)
    for wait in [stmt for stmt in body if isinstance(stmt, ChannelOp) and stmt.kind == "wait"]:
        before = steps[: steps.index(wait)]
        load = [stmt for stmt in before if channel_of(stmt) is wait.channel]
        is_operand = not touched(filter(_is_wgmma, body)).keys().isdisjoint(wait.channel.tiles)
        is_first = not any(isinstance(stmt, ChannelOp) and stmt.kind == "wait" for stmt in load)
        others = [stmt for stmt in before if stmt not in load]
        is_whole = wait.channel not in map(channel_of, walk(others))
        if is_operand and is_first and is_whole and written(others).isdisjoint(read(load)):
            steps[: len(before)] = (*others, *load)
    return tuple(steps)


def _unrolled(loop: For, tiles: list[Buffer], context: Context) -> Block:
    twins = {tile: replace(tile, name=f"{tile.name}_odd") for tile in tiles}
    for tile, twin in twins.items():
        context.tiles[twin] = context.tiles[tile]
        context.note_layout(twin, loop.loc, f"as `{tile.name}`, of which it is the odd iterations' copy")

    body = _with_operands_loaded_last(loop.body)

    def iteration(number: Expr) -> Block:
        return rebound(substitute(body, {loop.var: cast(number, loop.var.dtype)}))

    pair = Var.counter(f"{loop.var.name}_pair", pairs := loop.extent // 2)
    both = *iteration(pair * 2), *redirect(iteration(pair * 2 + 1), twins)
    is_odd = all_of([lt(0, loop.extent), eq(loop.extent % 2, 1)])
    return replace(loop, var=pair, extent=pairs, body=both), *guarded(is_odd, iteration(loop.extent - 1), loop.loc)
