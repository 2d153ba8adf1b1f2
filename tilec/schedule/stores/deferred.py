"""In a persistent block, writes a tile's result during the next tile's loop, one piece on each iteration.

Legal since nothing else touches the tensor, no release follows, and the pieces read only their packed fragment and
their bounds.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from tilec.analysis.effects import releases_after
from tilec.analysis.liveness import Liveness
from tilec.analysis.slicing import escapes
from tilec.dtypes import int32
from tilec.hardware.registers import consumer_registers
from tilec.ir.buffer import Buffer
from tilec.ir.context import Context
from tilec.ir.expr import Expr, Load, Var, eq, is_op, le, lt
from tilec.ir.scheduled import TensorCopy, WarpStore
from tilec.ir.stmt import Block, For, Gemm, If, Parallel, Stmt, Store, store, substitute, walk

STORE_REGISTERS = 16  # for the pieces' addresses and the last tile's place


def defer_stores(tile: Block, context: Context) -> tuple[Block, Block, Block]:
    """A block's code before its first tile, for each tile, and after its last."""
    pieces = [stmt for stmt in tile if isinstance(stmt, WarpStore)]
    if not pieces:
        if nested := next((stmt for stmt in walk(tile) if isinstance(stmt, WarpStore)), None):
            reason = "the store stands under a branch or in a loop; only one that each tile makes once is deferred"
            context.remarks.declined("defer_stores", nested.loc, reason)
        return (), tile, ()
    loc, ahead = pieces[0].loc, tile[: tile.index(pieces[0])]
    loops = [
        stmt for stmt in ahead if isinstance(stmt, For) and any(isinstance(s, Gemm) and s.queue for s in stmt.body)
    ]
    corners = [at for stmt in walk(pieces) if isinstance(stmt, TensorCopy) for at in stmt.tensor.start]
    obstacle = None if loops else "no loop of wgmmas that is sure to be reached comes before it"
    if any(stmt.tensor.buffer.root.address is not None for stmt in walk(pieces) if isinstance(stmt, TensorCopy)):
        obstacle = "its tensor may change from tile to tile"
    elif any(at.reads_memory for at in corners):
        obstacle = "its corner is read from memory"
    elif release := releases_after(tile).get(pieces[0]):
        obstacle = f"it must be over before the release of line {release.loc.line}"
    overlapped = (*loops[:1], *pieces)
    needed = Liveness(overlapped, context).registers(overlapped) + STORE_REGISTERS
    budget = consumer_registers(context.kernel.threads)
    doubt = f"it would need about {needed} registers, and a thread has {budget}" if needed > budget else None
    if not context.decide("defer_stores", loc, "the result is stored under the next tile's loop", obstacle, doubt):
        return (), tile, ()

    for stmt in ahead[ahead.index(loops[0]) + 1 :]:
        values_made = (inner.value for inner in walk([stmt]) if isinstance(inner, Store))
        if isinstance(stmt, Parallel) and any(not _only_moves(value) for value in values_made):
            reason = "only the stores are deferred: this arithmetic runs between tiles, while the tensor cores are idle"
            context.remarks.declined("epilogue", stmt.loc, reason)

    bound = {var for stmt in walk(pieces) for var in stmt.binds}
    cuts = [stmt.condition for stmt in walk(pieces) if isinstance(stmt, If)]
    variables = dict.fromkeys(x for at in (*corners, *cuts) for x in at.walk() if isinstance(x, Var) and x not in bound)
    saved = {
        var: Buffer.new(f"last_{var.name}", (), var.dtype, "local", loc)[()]
        for var in variables
        if var is not context.kernel.thread
    }
    left = Buffer.new("next_piece", (), int32, "local", loc)[()]
    values: dict[Var, Expr] = dict(saved)

    def write(is_due: Callable[[Expr, int], Expr]) -> Block:
        return tuple(If(is_due(left, n), substitute([piece], values), loc=loc) for n, piece in enumerate(pieces))

    loop = loops[0]
    last_gemm = max(n for n, stmt in enumerate(loop.body) if isinstance(stmt, Gemm))
    one_piece = If(lt(left, len(pieces)), (*write(eq), store(left, left + 1, loc)), loc=loc)
    looped = replace(loop, body=(*loop.body[: last_gemm + 1], one_piece, *loop.body[last_gemm + 1 :]))
    body: list[Stmt] = []
    for stmt in tile:
        if stmt is loop:
            body += [looped, *(write(le) if loop.extent.lo < len(pieces) or escapes(loop.body) else ())]
        elif stmt is pieces[-1]:
            body += [*(store(place, var, loc) for var, place in saved.items()), store(left, 0, loc)]
        elif stmt not in pieces:
            body.append(stmt)
    return (store(left, len(pieces), loc),), tuple(body), write(le)


def _only_moves(value: Expr) -> bool:
    return _only_moves(value.args[0]) if is_op(value, "cast") else isinstance(value, Load)
