"""Stores shared tiles to global memory by TMA.

Legal where nothing but such stores touches the tensor, since they are not ordered with the threads' own accesses.
"""

from __future__ import annotations

import math

from tilec.hardware.targets import Feature
from tilec.ir.context import Context
from tilec.ir.scheduled import TensorCopy
from tilec.ir.stmt import Block, Parallel, Stmt, replace_statements, walk
from tilec.ir.taint import divergence
from tilec.selection.copies import move_of, tensor_copy

SMALLEST_STORE = 2048  # bytes; below this, fetching the tensor map costs more than it saves


def store_by_tma(body: Block, context: Context) -> Block:
    if not context.target.has(Feature.TMA) or not context.options.insert_barriers:
        return body
    taint = divergence(body, context.kernel.thread)
    stores: dict[Stmt, TensorCopy] = {}
    for loop in walk(body):
        move = move_of(loop.body) if isinstance(loop, Parallel) else None
        if (
            not isinstance(loop, Parallel)
            or not move
            or (move.src.buffer.scope, move.dst.buffer.scope) != ("shared", "global")
        ):
            continue
        store = tensor_copy(loop, context.tiles[move.src.buffer.root], context)
        if isinstance(store, str):
            context.remarks.declined("tma", loop.loc, f"this store cannot use TMA: {store}")
        elif math.prod(loop.shape) * move.src.dtype.bytes >= SMALLEST_STORE and not taint.in_operands(store):
            stores[loop] = store

    inside = set(walk(stores))
    others = {context.memory(a.buffer): stmt for stmt in walk(body) if stmt not in inside for a in stmt.accesses()}
    chosen = {}
    for loop, store in stores.items():
        if other := others.get(context.memory(store.tensor.buffer)):
            reason = f"line {other.loc.line} also accesses `{store.tensor.buffer.name}`"
            context.remarks.declined("tma", loop.loc, f"this store cannot use TMA: {reason}")
        else:
            context.remarks.applied("tma", loop.loc, "stored by TMA")
            chosen[loop] = [store]
    return replace_statements(body, chosen)
