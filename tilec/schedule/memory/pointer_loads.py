"""Readies loads through tensors made from pointers for the producer, which then keeps tensor maps for them.

TMA needs an address and pitches that are multiples of 16 bytes. Where that cannot be proved, the pipelined loop is
written twice, and a test picks the version with TMA or the one with ordinary loads. Any two pointers may overlap, so a
load is handed over only if all the stores through pointers come after it.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from tilec.analysis.moves import tile_load
from tilec.analysis.uniformity import Taint
from tilec.hardware.targets import Feature
from tilec.ir.buffer import Buffer
from tilec.ir.context import Context
from tilec.ir.edits import Edits
from tilec.ir.expr import FALSE, TRUE, all_of, conjuncts
from tilec.ir.map_updates import Mappable, mappable
from tilec.ir.scheduled import TensorCopy
from tilec.ir.stmt import LOOPS, Block, For, Parallel, Stmt, guarded, read, transform, walk, walk_paths, written
from tilec.schedule.channels import form_channels
from tilec.selection.copies import has_plain_edges


@dataclass(frozen=True, eq=False)
class _Load:
    stmt: Parallel
    tensor: Buffer
    ready: Mappable
    loop: For | None  # the pipelined loop around it, if the tensor is the same on every iteration


def map_pointer_loads(body: Block, context: Context) -> Block:
    loads = _candidates(body, context) if context.target.has(Feature.TMA) and context.options.tma else []
    while loads:
        context.mapped.update(load.ready.tensor for load in loads)
        mapped, trial = _with_mapped_tensors(body, loads), context.silent()
        handed_over = {s.tensor.buffer for s in walk(form_channels(mapped, trial)) if isinstance(s, TensorCopy)}
        kept = [load for load in loads if load.ready.tensor in handed_over]
        if len(kept) == len(loads):
            for load in (load for load in loads if load.ready.condition != TRUE):
                note = f"if the address or a pitch of `{load.tensor.name}` is off 16 bytes, the loop uses plain loads"
                context.remarks.applied("tensor map", load.stmt.loc, note)
            return mapped
        context.mapped.clear()
        lost = {load.stmt.loc for load in loads if load not in kept}
        for remark in (remark for remark in trial.remarks if remark.loc in lost):
            context.remarks.declined("tensor map", remark.loc, remark.message)
        loads = kept
    return body


def _candidates(body: Block, context: Context) -> list[_Load]:
    paths = dict(walk_paths(body))
    moves = {stmt: move for stmt in paths if (move := tile_load(stmt)) and move.src.buffer.root.address is not None}
    if not moves:
        return []
    changed = {context.memory(buffer) for buffer in written(body)}

    def is_consumers(buffer: Buffer) -> bool:
        return buffer.scope in ("shared", "fragment") or (
            buffer.scope == "global" and context.memory(buffer) in changed
        )

    taint, loads = Taint(body, [context.kernel.thread], is_consumers), []
    for stmt, move in moves.items():
        assert isinstance(stmt, Parallel)
        tensor = move.src.buffer
        if not (stmt.allow_tma and tensor.shape and has_plain_edges(move.src, context)):
            continue
        ready, pipelined = mappable(tensor, stmt.loc), [p for p in paths[stmt] if isinstance(p, For) and p.stages]
        loop = next((loop for loop in pipelined if not _is_made_in(tensor, loop)), None)
        if any(map(taint.in_value, tensor.geometry)) or _is_made_in(tensor, stmt):
            obstacle = "its address or a size depends on the block's own results"
        elif writer := _earlier_store(stmt, paths, context):
            obstacle = f"line {writer.loc.line} may have changed it, through another pointer"
        elif ready.condition == FALSE:
            obstacle = "its address or a pitch is off 16 bytes"
        elif ready.condition != TRUE and loop is None:
            obstacle = "it changes from iteration to iteration, and its address and pitches may be off 16 bytes"
        else:
            loads.append(_Load(stmt, tensor, ready, loop))
            continue
        if pipelined:
            context.remarks.declined("tensor map", stmt.loc, f"`{tensor.name}` gets none: {obstacle}")
    return loads


def _is_made_in(tensor: Buffer, loop: Stmt) -> bool:
    bound = {var for stmt in walk([loop]) for var in stmt.binds}
    return any(not bound.isdisjoint(expr.variables) for expr in tensor.geometry)


def _earlier_store(load: Stmt, paths: dict[Stmt, tuple[Stmt, ...]], context: Context) -> Stmt | None:
    """A store through a pointer that may run before the load's tile has been read."""
    order, tiles = list(paths), written([load])
    reader = next((stmt for stmt in order[order.index(load) :] if not tiles.isdisjoint(read([stmt]))), load)
    loops = [parent for parent in paths[load] if isinstance(parent, LOOPS)]
    for stmt in (*order[: order.index(reader)], *walk(loops)):
        stored = (access.buffer for access in stmt.accesses() if access.mode != "read")
        if any(buffer.scope == "global" and context.memory(buffer) is None for buffer in stored):
            return stmt
    return None


def _with_mapped_tensors(body: Block, loads: list[_Load]) -> Block:
    edits = Edits()
    for load in loads:
        edits.rename(load.stmt, load.tensor, load.ready.tensor)
        if load.loop is None:
            edits.before[load.stmt] += load.ready.bindings
    for loop in (stmt for stmt in reversed(list(walk(body))) if isinstance(stmt, For)):  # inner loops first
        if ready := [load.ready for load in loads if load.loop is loop]:
            fast = (*(binding for each in ready for binding in each.bindings), loop.map_blocks(edits.apply))
            condition = all_of(dict.fromkeys(test for each in ready for test in conjuncts(each.condition)))
            edits.replaced[loop] = guarded(condition, fast, loop.loc, transform([loop], _without_pipelining))
    return edits.apply(body)


def _without_pipelining(stmt: Stmt) -> Block:
    """A new statement in any case, since passes tell statements apart by identity."""
    if isinstance(stmt, For):
        return (replace(stmt, stages=0),)
    return (replace(stmt, allow_tma=False) if isinstance(stmt, Parallel) and tile_load(stmt) else replace(stmt),)
