"""Gives the TMA copies through tensors made from pointers their maps, which each launched block keeps in scratch."""

from __future__ import annotations

from dataclasses import replace
from typing import TypeVar

from tilec.analysis.uniformity import divergence
from tilec.dtypes import bool_, int32, int64
from tilec.errors import ProgramError
from tilec.hardware import tma
from tilec.hardware.targets import WARP
from tilec.ir.buffer import Buffer
from tilec.ir.context import Context, Threads
from tilec.ir.edits import Edits
from tilec.ir.explicit import TmaCopy
from tilec.ir.expr import TRUE, Expr, address_of, eq, lt, select
from tilec.ir.map_updates import LAUNCHED_BLOCKS, MAP_WORDS, MapSlot, MapUpdate
from tilec.ir.scheduled import TensorCopy
from tilec.ir.stmt import Block, If, Let, store, walk
from tilec.layout.shared import SharedLayout
from tilec.selection.tma_copies import tensor_copy_of

_Copy = TypeVar("_Copy", TensorCopy, TmaCopy)


def update_tensor_maps(body: Block, context: Context) -> Block:
    edits = Edits()
    for stmt, _, threads in context.walk(body):
        if isinstance(stmt, MapUpdate):
            _serve_copies(stmt, threads, body, edits, context)
        elif isinstance(stmt, TensorCopy) and stmt.channel and stmt.tensor.buffer.address is not None:
            _update_when_stale(stmt, body, edits, context)
    return edits.apply(body) if edits.replaced else body


def _update_when_stale(load: TensorCopy, body: Block, edits: Edits, context: Context) -> None:
    """The producer rewrites a map at the first load after the tensor was made.

    It takes the slots in turn. With as many slots as stages, a free stage proves the oldest slot free too.
    """
    assert load.channel is not None
    tensor, loc = load.tensor.buffer, load.loc
    count = max(load.channel.stages, 2)  # a persistent kernel may add a stage to a single one
    is_stale = Buffer.new(f"{tensor.name}_is_stale", (), bool_, "local", loc)[()]
    slot = Buffer.new(f"{tensor.name}_slot", (), int32, "local", loc)[()]
    for stmt in walk(body):
        if isinstance(stmt, Let) and stmt.var is tensor.address:
            edits.after[stmt].append(store(is_stale, TRUE, loc))
    home = _new_slots(load, count, context)
    update = (
        store(slot, select(eq(slot, count - 1), 0, slot + 1), loc),
        MapUpdate(tensor, TRUE, slot, by_producer=True, maps=(home,), loc=loc),
        store(is_stale, False, loc),
    )
    edits.replaced[load] = [If(is_stale, update, loc=loc), _through(load, home, slot)]
    context.remarks.applied("tensor map", loc, f"the producer points a tensor map at `{tensor.name}`")


def _serve_copies(update: MapUpdate, threads: Threads, body: Block, edits: Edits, context: Context) -> None:
    homes: dict[object, MapSlot] = {}
    for stmt in walk(body):
        if isinstance(stmt, TmaCopy) and stmt.tensor.buffer is update.tensor:
            copy = tensor_copy_of(stmt, context)
            kind = copy.box, tuple(dim for dim, _ in copy.pairs), context.tiles[copy.tile.buffer].panel
            if kind not in homes:
                homes[kind] = _new_slots(copy, int(update.slot.hi) + 1, context)
            edits.replaced[stmt] = [_through(stmt, homes[kind], update.slot)]
    if not homes:
        return
    _check_threads(update, threads, body, context)
    staging = None
    if update.is_staged:
        staging = Buffer.new(f"{update.tensor.name}_map_copy", (MAP_WORDS,), int64, "shared", update.loc)
        context.tiles[staging] = SharedLayout(staging.extents, int64.bytes)
    edits.replaced[update] = [replace(update, maps=tuple(homes.values()), staging=staging)]


def _check_threads(update: MapUpdate, threads: Threads, body: Block, context: Context) -> None:
    taint = divergence(body, context.kernel.thread)
    if taint.controls(update) or (threads.size > 1 and taint.in_operands(update)):
        advice = "All the threads of a block or of a role run it, with the same values; one of them is elected."
        raise ProgramError("the threads may disagree on this update of a tensor map", update.loc, advice)
    if update.is_staged and (threads.first % WARP or threads.size < WARP):
        message = f'mode="shared" takes a whole warp, but this update belongs to {threads}'
        raise ProgramError(message, update.loc, 'Give it a warp, or use mode="global".')


def _new_slots(copy: TensorCopy, count: int, context: Context) -> MapSlot:
    ring = Buffer.new(f"{copy.tensor.buffer.name}_maps", (LAUNCHED_BLOCKS, count, MAP_WORDS), int64, "global")
    context.scratch.append(ring)
    return MapSlot(copy, ring)


def _through(copy: _Copy, home: MapSlot, slot: Expr) -> _Copy:
    """No map has an extent of 0, so an empty dimension gets 1, and its copies are sent beyond that."""
    sides = zip(copy.tensor.start, copy.tensor.buffer.shape, strict=True)
    start = tuple(select(lt(0, extent), at, tma.MAX_BOX) for at, extent in sides)
    return replace(copy, tensor=replace(copy.tensor, start=start), map_address=address_of(home.at(slot), "r"))
