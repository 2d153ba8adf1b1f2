"""Gives `num_stages` to a loop in which one role hands single tiles to another, through two mbarriers of its own.

The tiles and both barriers get a copy for each stage, so the loading role runs ahead. Legal if that role only fills
whole tiles from constant tensors, each barrier ends one phase an iteration, and nothing else uses tiles or barriers.
A last wait tells the loading role all that it knew of the other's progress before.

>>> from tests.passes import show
>>> show("deepen_own_rings", '''
... full, empty = T.alloc_barrier(128), T.alloc_barrier(128)
... for k in T.Pipelined(8, num_stages=2):
...     with T.ws(1):
...         T.barrier_wait(empty, (k + 1) % 2)
...         T.tma_copy(A[k * 64, 0], a, barrier=full)
...         T.barrier_arrive(full)
...     with T.ws(0):
...         T.barrier_wait(full, k % 2)
...         T.copy(a, B[k * 64, 0])
...         T.barrier_arrive(empty)
... ''', threads=256)
  for k in range(8):
    on threads 128 to 255:
-     MbarrierOp('wait', empty[0], value=(k + 1) % 2)
-     TmaCopy(A[k * 64 : k * 64 + 64, 0 : 64], a, full[0])
-     MbarrierOp('arrive', full[0])
+     MbarrierOp('wait', empty[k % 2], value=(k // 2 + 1) % 2)
+     TmaCopy(A[k * 64 : k * 64 + 64, 0 : 64], a[k % 2, 0 : 64, 0 : 64], full[k % 2])
+     MbarrierOp('arrive', full[k % 2])
    on threads 0 to 127:
-     MbarrierOp('wait', full[0], value=k % 2)
-     parallel B[k * 64 + i, j] = a[i, j]
-     MbarrierOp('arrive', empty[0])
+     MbarrierOp('wait', full[k % 2], value=k // 2 % 2)
+     parallel B[k * 64 + i, j] = a[k % 2, i, j]
+     MbarrierOp('arrive', empty[k % 2])
+ on threads 128 to 255:
+   MbarrierOp('wait', empty[0], value=1)
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TypeGuard

from tilec.analysis.by_hand import has_cluster
from tilec.analysis.slicing import escapes
from tilec.ir.buffer import Buffer
from tilec.ir.context import Context, Threads
from tilec.ir.explicit import MbarrierOp, SetDescriptor, TmaCopy
from tilec.ir.expr import Expr, Load, Var, as_int, cast, is_op, le
from tilec.ir.stmt import (
    Block,
    For,
    Let,
    OnThreads,
    Stmt,
    accesses,
    guarded,
    redirect,
    replace_statements,
    touched,
    transform,
    walk,
    written,
)
from tilec.layout.shared import SharedLayout

_ALIGNMENT = 1024  # bytes, the most that a tile needs


@dataclass(frozen=True)
class _Handoff:
    """The two roles of a loop, and the waits and arrivals between which each has the tiles."""

    loader: OnThreads
    user: OnThreads
    wait_empty: MbarrierOp
    wait_full: MbarrierOp
    tiles: tuple[Buffer, ...]

    @property
    def barriers(self) -> tuple[Buffer, Buffer]:
        return self.wait_empty.barrier.buffer, self.wait_full.barrier.buffer


def deepen_own_rings(body: Block, context: Context) -> Block:
    for loop in [stmt for stmt in body if isinstance(stmt, For) and stmt.stages > 1]:
        if handoff := _handoff(loop, context):
            benefit = f"its tiles and its two mbarriers become rings of {loop.stages}"
            if context.decide("own_rings", loop.loc, benefit, _obstacle(handoff, loop, body, context)):
                deeper = _deepened(handoff, loop, context)
                body = tuple(new for stmt in body for new in (deeper if stmt is loop else [stmt]))
    return body


def _handoff(loop: For, context: Context) -> _Handoff | None:
    roles = [stmt for stmt in loop.body if not _is_constant_binding(stmt, context)]
    if len(roles) != 2 or escapes(loop.body) or has_cluster(context):
        return None
    first, second = roles
    if not isinstance(first, OnThreads) or not isinstance(second, OnThreads):
        return None
    if Threads(first.first, first.count).overlaps(Threads(second.first, second.count)):
        return None
    return _between(first, second, loop, context) or _between(second, first, loop, context)


def _between(loader: OnThreads, user: OnThreads, loop: For, context: Context) -> _Handoff | None:
    loading = [stmt for stmt in loader.body if not _is_constant_binding(stmt, context)]
    signals = [stmt for stmt in walk(user.body) if stmt.acquires or stmt.releases or isinstance(stmt, MbarrierOp)]
    if len(loading) < 3 or len(signals) != 2 or any(stmt not in user.body for stmt in signals):
        return None
    wait_empty, *loads, filled = loading
    wait_full, emptied = signals
    if not _waits_each_phase(wait_empty, loop.var, behind=1) or not _waits_each_phase(wait_full, loop.var, behind=0):
        return None
    full, empty = wait_full.barrier, wait_empty.barrier
    if (
        full == empty
        or not _ends_phase(filled, full, loader, context)
        or not _ends_phase(emptied, empty, user, context)
    ):
        return None
    copies = [stmt for stmt in loads if isinstance(stmt, TmaCopy) and stmt.barrier == full and not stmt.map_address]
    if len(copies) != len(loads):
        return None
    tiles = tuple(dict.fromkeys(copy.tile.buffer for copy in copies))
    return _Handoff(loader, user, wait_empty, wait_full, tiles)


def _is_constant_binding(stmt: Stmt, context: Context) -> bool:
    return isinstance(stmt, Let) and all(context.is_constant(access.buffer) for access in stmt.accesses())


def _waits_each_phase(stmt: Stmt, step: Var, behind: int) -> TypeGuard[MbarrierOp]:
    """Whether iteration k waits for the end of phase `k - behind`."""
    if not isinstance(stmt, MbarrierOp) or stmt.kind != "wait" or stmt.value is None:
        return False
    even = cast(Var.like("pair", step) * 2, step.dtype)
    parity = stmt.value.rewrite(_as_remainder)
    return all(as_int(parity.substitute({step: even + odd})) == (odd + behind) % 2 for odd in (0, 1))


def _as_remainder(node: Expr) -> Expr:
    return node.args[0] % 2 if is_op(node, "and") and node.dtype.is_integer and as_int(node.args[1]) == 1 else node


def _ends_phase(stmt: Stmt, barrier: Load, role: OnThreads, context: Context) -> bool:
    if not isinstance(stmt, MbarrierOp) or (stmt.kind, stmt.barrier) != ("arrive", barrier):
        return False
    is_by_all = not stmt.elected and stmt.rank is None
    return is_by_all and context.kernel.mbarriers[barrier.buffer].counts == (role.count,)


def _obstacle(handoff: _Handoff, loop: For, body: Block, context: Context) -> str | None:
    using = handoff.user.body
    start, end = (at for at, stmt in enumerate(using) if isinstance(stmt, MbarrierOp))
    held = using[start + 1 : end]
    elsewhere = touched([*(stmt for stmt in body if stmt is not loop), *using[:start], *using[end + 1 :]])
    for buffer in (*handoff.tiles, *handoff.barriers):
        if buffer.root in elsewhere or (buffer in handoff.barriers and buffer in touched(held)):
            return f"`{buffer.name}` is used outside the handoff too"
    viewed = {access.buffer.base for access in accesses(body)}
    described = touched(stmt for stmt in walk(held) if isinstance(stmt, SetDescriptor))
    for tile in handoff.tiles:
        if tile.root in written(held):
            return f"both roles write `{tile.name}`"
        if tile.root in viewed or tile in described or tile in context.kernel.layouts:
            return f"`{tile.name}` has a view, a descriptor or a layout of the program's"
    for copy in (stmt for stmt in handoff.loader.body if isinstance(stmt, TmaCopy)):
        sources = (buffer for buffer in touched([copy]) if buffer not in (*handoff.tiles, *handoff.barriers))
        if not copy.tile.is_whole or not all(map(context.is_constant, sources)):
            return f"line {copy.loc.line} fills only part of its tile, or reads what the kernel may change"
    present = sum(_room(buffer) for buffer in touched(body) if buffer.scope == "shared")
    if present + (loop.stages - 1) * sum(map(_room, handoff.tiles)) > context.target.shared_bytes:
        return "the stages would not fit in shared memory"
    if any(_room(tile) != tile.size * tile.dtype.bytes for tile in handoff.tiles):
        return f"a stage would not start at a multiple of {_ALIGNMENT} bytes"
    return None


def _room(tile: Buffer) -> int:
    return -(-tile.size * tile.dtype.bytes // _ALIGNMENT) * _ALIGNMENT


def _deepened(handoff: _Handoff, loop: For, context: Context) -> Block:
    stages, step = loop.stages, loop.var
    tiles = {old: Buffer.new(old.name, (stages, *old.shape), old.dtype, old.scope, old.loc) for old in handoff.tiles}
    rings = {old: Buffer.new(old.name, (stages,), old.dtype, old.scope, old.loc) for old in handoff.barriers}
    context.own_rings += tiles.values()
    declared = dict(context.kernel.mbarriers)
    for old, ring in rings.items():
        single = declared.pop(old)
        declared[ring] = replace(single, counts=single.counts * stages)
        context.tiles[ring] = SharedLayout(ring.extents, ring.dtype.bytes, aligned_to=ring.dtype.bytes)
    context.kernel = replace(context.kernel, mbarriers=declared)

    def in_ring(node: Expr) -> Expr:
        return rings[node.buffer][(step % stages,)] if isinstance(node, Load) and node.buffer in rings else node

    lap = step // stages
    waits: dict[Stmt, list[Stmt]] = {
        handoff.wait_empty: [replace(handoff.wait_empty, value=(lap + 1) % 2)],
        handoff.wait_full: [replace(handoff.wait_full, value=lap % 2)],
    }
    inner = redirect(replace_statements(loop.body, waits), tiles, (step % stages,))
    inner = transform(inner, lambda stmt: [stmt.map_operands(lambda expr: expr.rewrite(in_ring))])

    known = loop.extent - 2  # the last iteration that the loader of a single stage sees the other role finish
    empty = rings[handoff.wait_empty.barrier.buffer]
    catch_up = replace(handoff.wait_empty, barrier=empty[(known % stages,)], value=known // stages % 2)
    ending = replace(handoff.loader, body=(catch_up,))
    return replace(loop, body=inner, stages=0), *guarded(le(0, known), [ending], loop.loc)
