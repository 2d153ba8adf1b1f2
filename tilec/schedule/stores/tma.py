"""Stores shared tiles to global memory by TMA.

Legal where nothing but such stores touches the tensor, since they are not ordered with the threads' own accesses.

>>> from tests.passes import show
>>> show("store_by_tma", '''
... T.clear(a)
... T.copy(a, A[0, 0])
... ''')
  parallel a[i, j] = 0.0
- parallel A[i, j] = a[i, j]
+ tma a to A
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace

from tilec.analysis.moves import is_plain, move_of, only_sum
from tilec.analysis.uniformity import divergence
from tilec.hardware import tma
from tilec.hardware.targets import L2_SHARE, Feature
from tilec.ir.buffer import Buffer
from tilec.ir.context import Context
from tilec.ir.expr import Load
from tilec.ir.scheduled import TensorCopy
from tilec.ir.stmt import LOOPS, Atomic, Block, Parallel, Stmt, guarded, replace_statements, transform, walk, walk_paths
from tilec.selection.copies import corner_test, tensor_copy

SMALLEST_STORE = 2048  # bytes; below this, fetching the tensor map costs more than it saves


def store_by_tma(body: Block, context: Context) -> Block:
    if not context.target.has(Feature.TMA):
        return body
    taint = divergence(body, context.kernel.thread)
    stores: dict[Stmt, TensorCopy] = {}
    for loop, parents in walk_paths(body):
        move = move_of(loop.body) if isinstance(loop, Parallel) else None
        if (
            not isinstance(loop, Parallel)
            or not move
            or (move.src.buffer.scope, move.dst.buffer.scope) != ("shared", "global")
        ):
            continue
        # The threads' stores keep no order with TMA's, so they may stand in for it only where nothing is stored twice.
        is_once = not any(isinstance(x, LOOPS) for x in parents) and not other_user(
            move.dst.buffer, [loop], body, context
        )
        store = tensor_copy(loop, context.tiles[move.src.buffer.root], context, tests_corner=is_once)
        if isinstance(store, str):
            context.remarks.declined("tma", loop.loc, f"this store cannot use TMA: {store}")
        elif math.prod(loop.shape) * move.src.dtype.bytes >= SMALLEST_STORE and not taint.in_operands(store):
            stores[loop] = store

    chosen = {}
    for loop, store in stores.items():
        if obstacle := other_user(store.tensor.buffer, stores, body, context):
            context.remarks.declined("tma", loop.loc, f"this store cannot use TMA: {obstacle}")
        else:
            context.remarks.applied("tma", loop.loc, "stored by TMA")
            chosen[loop] = guarded(corner_test(store, context), [store], loop.loc, [replace(loop)])
    return replace_statements(body, chosen)


def add_by_tma(body: Block, context: Context) -> Block:
    """Likewise for the atomic sum of a shared tile into a tensor."""
    if not context.target.has(Feature.TMA):
        return body
    taint = divergence(body, context.kernel.thread)
    chosen: dict[Stmt, list[Stmt]] = {}
    for loop in (stmt for stmt in walk(body) if isinstance(stmt, Parallel)):
        added = only_sum(loop.body)
        if added is None or not isinstance(added.value, Load):
            continue
        tile, tensor = added.value.buffer, added.place.buffer
        if (tile.scope, tensor.scope) != ("shared", "global"):
            continue
        copy = tensor_copy(replace(loop, body=(added,)), context.tiles[tile.root], context)
        if isinstance(copy, str):
            context.remarks.declined("tile_sums", loop.loc, f"this sum cannot use TMA: {copy}")
        elif not taint.in_operands(copy):
            obstacle = other_user(tensor, [loop], body, context) or sum_obstacle(tensor, body)
            doubt = "the tile is too small to pay for a tensor map" if copy.nbytes < SMALLEST_STORE else None
            if context.decide("tile_sums", loop.loc, f"TMA adds `{tile.name}` to `{tensor.name}`", obstacle, doubt):
                chosen[loop] = [replace(copy, adds=True)]
    return replace_statements(body, chosen)


def sum_obstacle(tensor: Buffer, body: Block) -> str | None:
    """Why TMA may not make the atomic sums into a tensor."""
    if tensor.dtype.storage not in tma.SUM_CODES:
        return f"TMA does not add {tensor.dtype}"
    if not all(is_plain(stmt) for stmt in walk(body) if isinstance(stmt, Atomic)):
        return "other atomics may order these sums among blocks"
    return None


def other_user(tensor: Buffer, stores: Iterable[Stmt], body: Block, context: Context) -> str | None:
    """Names a statement besides `stores` that touches the tensor."""
    inside = set(walk(stores))
    for stmt in (stmt for stmt in walk(body) if stmt not in inside):
        if any(context.memory(access.buffer) is context.memory(tensor) for access in stmt.accesses()):
            return f"line {stmt.loc.line} also accesses `{tensor.name}`"
    return None


def hint_streaming_stores(body: Block, context: Context) -> Block:
    """A result too large to stay in L2 is marked to leave first, so that it does not push out the operands.

    Sizes that only the launch knows are taken to be large.
    """

    def rule(stmt: Stmt) -> Block:
        if not isinstance(stmt, TensorCopy) or stmt.channel or stmt.eviction != "evict_normal":
            return (stmt,)
        tensor = stmt.tensor.buffer
        is_large = math.prod(extent.hi for extent in tensor.shape) * tensor.dtype.bytes >= 2 * L2_SHARE
        doubt = None if is_large else f"`{tensor.name}` may fit in L2, where its reader would find it"
        doubt = f"later sums come back to `{tensor.name}`" if stmt.adds else doubt
        hinted = context.decide("cache_hints", stmt.loc, f"`{tensor.name}` is stored to be evicted first", doubt=doubt)
        return (replace(stmt, eviction="evict_first") if hinted else stmt,)

    return transform(body, rule)
