"""Pipelines a persistent block's loop over tiles: a result is stored a stage late, during the next tile's loop.

One piece goes out on each iteration of that loop. Legal since nothing else touches the tensor, no release follows, and
the pieces read only their packed fragment and their bounds, which registers carry over.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

from tilec.analysis.effects import releases_after
from tilec.analysis.liveness import Liveness
from tilec.analysis.slicing import escapes
from tilec.analysis.uniformity import divergence
from tilec.dtypes import int32
from tilec.ir.buffer import Buffer
from tilec.ir.context import Context
from tilec.ir.expr import Expr, Load, Var, eq, is_op, le, lt
from tilec.ir.scheduled import TensorCopy, WarpStore
from tilec.ir.stmt import (
    LOOPS,
    Block,
    For,
    Gemm,
    If,
    Parallel,
    Stmt,
    Store,
    replace_statements,
    store,
    substitute,
    walk,
    walk_paths,
    written,
)
from tilec.schedule.memory.registers import register_budget
from tilec.schedule.pipelining.copies import carrier

STORE_REGISTERS = 16  # for the pieces' addresses and the last tile's place
FEW_ITERATIONS = 16


def defer_stores(tile: Block, context: Context) -> tuple[Block, Block, Block]:
    """A block's code before its first tile, for each tile, and after its last."""
    stores = {stmt: parents for stmt, parents in walk_paths(tile) if isinstance(stmt, WarpStore)}
    repeated = _tensors([stmt for stmt, parents in stores.items() if any(isinstance(p, LOOPS) for p in parents)])
    once = [stmt for stmt in stores if repeated.isdisjoint(_tensors([stmt]))]
    if not once:
        if stores:
            reason = "the store stands in a loop; only one that each tile makes once is deferred"
            context.remarks.declined("defer_stores", next(iter(stores)).loc, reason)
        return (), tile, ()
    block = next(block for block in (tile, *(b for s in walk(tile) for b in s.blocks)) if once[-1] in block)
    pieces = [stmt for stmt in once if stmt in block]
    loc = pieces[0].loc
    ahead = tile[: tile.index((*stores[pieces[0]], pieces[0])[0])]
    loops = [
        stmt for stmt in ahead if isinstance(stmt, For) and any(isinstance(s, Gemm) and s.queue for s in stmt.body)
    ]
    obstacle = _obstacle(pieces, tile, context)
    if not loops:
        obstacle = obstacle or "no loop of wgmmas that is sure to be reached comes before it"
    if context.teams > 1:
        obstacle = "the other warpgroup's GEMMs already cover the store"
    overlapped = (*loops[:1], *pieces)
    needed = Liveness(overlapped, context).registers(overlapped) + STORE_REGISTERS
    budget = register_budget(tile, context)
    doubt = f"it would need about {needed} registers, and a thread has {budget}" if needed > budget else None
    gemms = (stmt for loop in loops[:1] for stmt in loop.body if isinstance(stmt, Gemm))
    if busy := next((gemm for gemm in gemms if not gemm.is_asynchronous), None):
        doubt = f"the threads run the GEMM of line {busy.loc.line} themselves, so they have no time to spare there"
    elif loops and loops[0].is_scheduled and loops[0].extent.hi > FEW_ITERATIONS:
        doubt = doubt or "its branch would cost each iteration of a long, pipelined loop more than the store takes once"
    if not context.decide("defer_stores", loc, "the result is stored under the next tile's loop", obstacle, doubt):
        return (), tile, ()

    for stmt in ahead[ahead.index(loops[0]) + 1 :]:
        values_made = (inner.value for inner in walk([stmt]) if isinstance(inner, Store))
        if isinstance(stmt, Parallel) and any(not _only_moves(value) for value in values_made):
            reason = "only the stores are deferred: this arithmetic runs between tiles, while the tensor cores are idle"
            context.remarks.declined("epilogue", stmt.loc, reason)
    return _deferred(pieces, loops[0], tile, context)


def _tensors(pieces: list[WarpStore]) -> set[Buffer]:
    return {buffer for buffer in written(pieces) if buffer.scope == "global"}


def _places(pieces: list[WarpStore]) -> Iterator[Expr]:
    """All that says where they go in their tensors, and which of their rows."""
    for stmt in walk(pieces):
        if isinstance(stmt, TensorCopy):
            yield from stmt.tensor.start
        elif isinstance(stmt, Store) and stmt.place.buffer.scope == "global":
            yield from stmt.place.args
        elif isinstance(stmt, If):
            yield stmt.condition


def _obstacle(pieces: list[WarpStore], tile: Block, context: Context) -> str | None:
    if any(tensor.root.address is not None for tensor in _tensors(pieces)):
        return "its tensor may change from tile to tile"
    if any(at.reads_memory for at in _places(pieces)):
        return "its corner is read from memory; give that value a name first"
    if release := releases_after(tile).get(pieces[0]):
        return f"it must be over before the release of line {release.loc.line}"
    if pieces[0] not in tile and divergence(tile, context.kernel.thread).controls(pieces[0]):
        return "the threads disagree on whether it runs"
    return None


def _deferred(pieces: list[WarpStore], loop: For, tile: Block, context: Context) -> tuple[Block, Block, Block]:
    loc = pieces[0].loc
    bound = {context.kernel.thread, *(var for stmt in walk(pieces) for var in stmt.binds)}
    nodes = (node for at in _places(pieces) for node in at.walk())
    saved = {var: carrier(var, loc) for var in dict.fromkeys(nodes) if isinstance(var, Var) and var not in bound}
    values: dict[Var, Expr] = dict(saved)
    left = Buffer.new("next_piece", (), int32, "local", loc)[()]

    def write(is_due: Callable[[Expr, int], Expr]) -> Block:
        return tuple(If(is_due(left, n), substitute([piece], values), loc=loc) for n, piece in enumerate(pieces))

    last_gemm = max(n for n, stmt in enumerate(loop.body) if isinstance(stmt, Gemm))
    one_piece = If(lt(left, len(pieces)), (*write(eq), store(left, left + 1, loc)), loc=loc)
    looped = replace(loop, body=(*loop.body[: last_gemm + 1], one_piece, *loop.body[last_gemm + 1 :]))
    may_be_short = loop.extent.lo < len(pieces) or escapes(loop.body)
    changes: dict[Stmt, Block] = dict.fromkeys(pieces, ())
    all_done = store(left, len(pieces), loc)  # a tile that stores nothing leaves nothing to the next
    changes[loop] = (looped, *write(le), all_done) if may_be_short else (looped,)
    changes[pieces[-1]] = (*(store(place, var, loc) for var, place in saved.items()), store(left, 0, loc))
    return (replace(all_done),), replace_statements(tile, changes), write(le)


def _only_moves(value: Expr) -> bool:
    return _only_moves(value.args[0]) if is_op(value, "cast") else isinstance(value, Load)
