"""Puts a GEMM's operands where wgmma can read them.

wgmma takes its left operand from registers, in any order. From shared memory it transposes only 16-bit types. So an
operand that the threads compute, or whose K is not contiguous, goes to registers (`register_operands`). If that is the
right one, the product is transposed.

>>> from tests.passes import show
>>> show("place_operands", '''
... x = T.alloc_shared((64, 64), "float16")
... T.clear(acc)
... for k in T.serial(8):
...     for i, j in T.Parallel(64, 64):
...         x[i, j] = b[i, j] * 2
...     T.gemm(a, x, acc, transpose_B=True)
... ''')
  parallel acc[i, j] = 0.0
  for k in range(8):
-   parallel x[i, j] = b[i, j] * 2.0
-   gemm acc += a @ x
+   parallel x_held[i, j] = b[i, j] * 2.0
+   gemm acc += x_held @ a

Failing that, the threads transpose the right operand into a second tile (`transpose_tiles`). They can then put K in
any order, and they take the one in which an earlier GEMM's result is a left operand as it lies (`permute_k`). An
8-bit operand that needs no transposing gets a second tile for that alone.
"""

from __future__ import annotations

from dataclasses import replace

from tilec.analysis.liveness import REGISTER_BYTES, SCALAR_REGISTERS
from tilec.analysis.moves import move_of, only_store
from tilec.analysis.versions import bytes_with_rings, loaded_tiles
from tilec.hardware.mma import WGMMA_M, atom_for
from tilec.hardware.registers import consumer_registers
from tilec.hardware.targets import WARP, Feature
from tilec.ir.buffer import Buffer, Region
from tilec.ir.context import Context, Threads
from tilec.ir.expr import Expr
from tilec.ir.stmt import (
    Block,
    Draw,
    For,
    Gemm,
    Parallel,
    Stmt,
    WarpPolicy,
    accesses,
    copy,
    read,
    replace_statements,
    store,
    walk,
)
from tilec.layout.shared import CHUNK
from tilec.selection.gemms import ROWS_ACROSS_WARPS, atom_of, derived_from, only_accumulates, swapped, wgmma_splits
from tilec.selection.transposes import permuting_loops, transposing_loops

_Changes = dict[Stmt, list[Stmt]]


def place_operands(body: Block, context: Context) -> Block:
    if not context.target.has(Feature.WGMMA):
        return body
    changes: _Changes = {}
    room = context.target.shared_bytes - bytes_with_rings(body)
    for gemm, parents, threads in context.walk(body):
        if not isinstance(gemm, Gemm) or gemm.by_hand or gemm.metadata:
            continue
        if atom_for(gemm.a.buffer.dtype, gemm.b.buffer.dtype):
            placer = _Placer(gemm, parents, threads, body, room, context)
            changes |= placer.as_transposed_product() or placer.as_written() or placer.with_permuted_copy()
            room = placer.room
    return replace_statements(body, changes)


def _needs_transposing(operand: Region, is_k_major: bool) -> bool:
    return operand.buffer.scope == "shared" and not is_k_major and operand.buffer.dtype.bits != 16


def _held(operand: Region, gemm: Gemm) -> Region:
    tile = operand.buffer
    return Buffer.new(f"{tile.name}_held", operand.extents[-2:], tile.dtype, "fragment", gemm.loc).whole()


class _Placer:
    """For one GEMM. `room` is the shared memory that is still free."""

    def __init__(
        self, gemm: Gemm, parents: tuple[Stmt, ...], threads: Threads, body: Block, room: int, context: Context
    ) -> None:
        self.gemm = gemm
        self.parents = parents
        self.threads = threads
        self.body = body
        self.room = room
        self.context = context
        self.gemms = [stmt for stmt in walk(body) if isinstance(stmt, Gemm)]

    def as_transposed_product(self) -> _Changes:
        """With the right operand in registers."""
        gemm, tile = self.gemm, self.gemm.b.buffer
        fill = self._computing_loop(gemm.b, gemm.transpose_b)
        is_loaded = _needs_transposing(gemm.b, gemm.transpose_b)
        if not (fill or is_loaded or tile.scope == "fragment"):
            return {}
        turned = replace(swapped(gemm), policy=WarpPolicy.FullRow)
        new = turned if tile.scope == "fragment" else replace(turned, a=_held(gemm.b, gemm))
        if not self._suits_wgmma(new):
            return {}
        if not only_accumulates(gemm, self.parents):
            doubt: str | None = ROWS_ACROSS_WARPS
        elif any(other is not gemm and (is_loaded or other.c.buffer is gemm.c.buffer) for other in self.gemms):
            doubt = "its result's layout would not suit the other GEMMs"
        elif not self.context.kernel.layouts.keys().isdisjoint((gemm.c.buffer, tile)):
            doubt = "the program gives a layout for the product as it is written"
        elif tile.scope == "fragment" and (gemm.mnk[0] < WGMMA_M or tile in self._results()):
            doubt = f"mma.sync takes `{tile.name}` from registers as it is"
        else:
            doubt = self._doubt_on_registers(new, is_computed=not is_loaded)
        benefit = f"the product is transposed, so that wgmma takes `{tile.name}` from registers"
        if not self.context.decide("register_operands", gemm.loc, benefit, doubt=doubt):
            return {}
        return {gemm: [new]} if tile.scope == "fragment" else self._through_registers(gemm.b, fill, new, [])

    def as_written(self) -> _Changes:
        gemm, context = self.gemm, self.context
        fill = self._computing_loop(gemm.a, not gemm.transpose_a)
        must_hold = _needs_transposing(gemm.a, not gemm.transpose_a)
        must_transpose = _needs_transposing(gemm.b, gemm.transpose_b)
        new = gemm
        if must_transpose:
            tile = gemm.b.buffer
            second = Buffer.new(f"{tile.name}_transposed", gemm.b.extents[:-3:-1], tile.dtype, "shared", gemm.loc)
            new = replace(gemm, b=second.whole(), transpose_b=True)
        held = replace(new, a=_held(gemm.a, gemm))
        if not (fill or must_hold or must_transpose) or not self._suits_wgmma(held if must_hold else new):
            return {}
        if must_hold and context.options.register_operands is False:
            return {}
        if must_transpose and not self._transposes(new.b.buffer, self._doubt_on_registers(held) if must_hold else None):
            return {}

        changes: _Changes = {}
        loops: list[Stmt] = []
        if must_transpose:
            changes = self._with_k_permuted()
            k_at = atom_of(gemm, context).k_as_accumulated if changes else lambda position: position
            loops = transposing_loops(gemm.b, new.b.buffer, k_at, self.threads.size, gemm.loc)
        if fill or must_hold:
            doubt = None if must_hold and must_transpose else self._doubt_on_registers(held, is_computed=not must_hold)
            benefit = f"wgmma takes `{gemm.a.buffer.name}` from registers"
            if context.decide("register_operands", gemm.loc, benefit, doubt=doubt):
                return self._through_registers(gemm.a, fill, held, loops)
        return changes | {gemm: [*loops, new]} if loops else {}

    def with_permuted_copy(self) -> _Changes:
        """For 8-bit operands that wgmma can read as they are. The copy pays only if the producer can make it."""
        gemm, tile, context = self.gemm, self.gemm.b.buffer, self.context
        loop = self.parents[-1] if self.parents else None
        if not isinstance(loop, For) or not loop.stages or tile not in loaded_tiles(loop.body):
            return {}
        if tile.dtype.bits != 8 or not gemm.transpose_b or not gemm.b.is_whole or len(gemm.b.extents) != 2:
            return {}
        is_converted = context.options.producer_converts is not False and context.options.warp_specialize
        if not is_converted or not self._suits_wgmma(gemm) or tile.size * loop.stages > self.room:
            return {}
        if not (changes := self._with_k_permuted()):
            return {}
        self.room -= tile.size * loop.stages
        second = replace(tile, name=f"{tile.name}_permuted", loc=gemm.loc)
        loops = permuting_loops(tile, second, atom_of(gemm, context).k_as_accumulated, self.threads.size, gemm.loc)
        return changes | {gemm: [*loops, replace(gemm, b=second.whole())]}

    def _suits_wgmma(self, gemm: Gemm) -> bool:
        return bool(wgmma_splits(gemm, self.threads, self.context))

    def _results(self) -> set[Buffer]:
        return derived_from({gemm.c.buffer for gemm in self.gemms}, self.body)

    def _only_setter(self, operand: Region) -> Parallel | None:
        """The loop that sets all of an operand on the GEMM's threads, if nothing else but the GEMM touches that."""
        buffer, gemm = operand.buffer, self.gemm
        uses = [access for access in accesses(self.body) if access.buffer.root is buffer.root]
        if len(uses) != 2 or buffer.base is not None or not operand.is_whole or len(operand.extents) != 2:
            return None
        block = next(b for b in (self.parents[-1].blocks if self.parents else [self.body]) if gemm in b)
        for loop in block[: block.index(gemm)]:
            if isinstance(loop, Parallel) and loop.layout is None and loop.shape == operand.extents:
                stmt = only_store(loop.body)
                if stmt is not None and stmt.place == buffer[loop.vars]:
                    return None if any(isinstance(step, Draw) for step in walk(loop.body)) else loop
        return None

    def _computing_loop(self, operand: Region, is_k_major: bool) -> Parallel | None:
        """The loop that computes a shared operand, if it could as well run in the layout of a left operand.

        That layout suits shared tiles and fragments, but neither tensors nor the results of other GEMMs.
        """
        loop = self._only_setter(operand) if operand.buffer.scope == "shared" and is_k_major else None
        if loop is None or not (sources := read([loop])) or any(x.scope == "global" for x in sources):
            return None
        move = move_of(loop.body)
        is_rearranged = move is not None and move.src.buffer.scope != "fragment"
        return None if is_rearranged or not sources.isdisjoint(self._results()) else loop

    def _doubt_on_registers(self, new: Gemm, is_computed: bool = False) -> str | None:
        operand, result = new.a.buffer, new.c.buffer
        copies = self.threads.size // WARP // max(rows for rows, _ in wgmma_splits(new, self.threads, self.context))
        if is_computed and (copies > 1 or new.policy == WarpPolicy.FullCol):
            return "several warpgroups would each compute the same part of the operand"
        nbytes = copies * operand.size * operand.dtype.bytes + result.size * result.dtype.bytes
        needed = nbytes // (self.threads.size * REGISTER_BYTES) + SCALAR_REGISTERS
        budget = consumer_registers(self.threads.size)
        return f"it would need about {needed} registers, and a thread has {budget}" if needed > budget else None

    def _through_registers(self, operand: Region, fill: Parallel | None, new: Gemm, loops: list[Stmt]) -> _Changes:
        if fill is None:
            return {self.gemm: [*loops, copy(operand, new.a, new.loc), new]}
        stmt = only_store(fill.body)
        assert stmt is not None
        computed = replace(fill, body=(replace(stmt, place=new.a.at(fill.vars)),))
        return {fill: [computed], self.gemm: [*loops, new]}

    def _transposes(self, second: Buffer, doubt: str | None) -> bool:
        gemm, tile = self.gemm, self.gemm.b.buffer
        nbytes = second.size * second.dtype.bytes
        obstacle = None
        if nbytes > self.room:
            obstacle = f"no shared memory is left for a transposed copy of `{tile.name}`"
        elif tile.dtype.bytes == 1 and gemm.mnk[1] % CHUNK:
            obstacle = f"the rows of `{tile.name}` are no multiple of {CHUNK} bytes"
        is_emulated = tile.dtype.is_float and tile.dtype.bits == 8  # by mma.sync on Hopper
        if not is_emulated and gemm.mnk[0] <= WGMMA_M:
            doubt = f"for {gemm.mnk[0]} rows, transposing `{tile.name}` costs more than wgmma gains"
        benefit = f"the threads transpose `{tile.name}` into a second tile, which wgmma can read"
        if not self.context.decide("transpose_tiles", gemm.loc, benefit, obstacle, doubt):
            return False
        self.room -= nbytes
        return True

    def _with_k_permuted(self) -> _Changes:
        """Legal since a sum may take its terms in any order, and only this GEMM reads the left operand."""
        gemm, left = self.gemm, self.gemm.a.buffer
        if left.scope != "fragment" or gemm.transpose_a or left not in self._results():
            return {}
        loop = self._only_setter(gemm.a)
        obstacle = None if loop else f"`{left.name}` is not set by one loop for this GEMM alone"
        benefit = f"K is permuted in both operands, so that `{left.name}` stays in the threads that compute it"
        if not self.context.decide("permute_k", gemm.loc, benefit, obstacle):
            return {}
        assert loop is not None
        stmt = only_store(loop.body)
        assert stmt is not None
        column = loop.vars[1]
        value: Expr = stmt.value.substitute({column: atom_of(gemm, self.context).k_as_accumulated(column)})
        return {loop: [replace(loop, body=(store(stmt.place, value, stmt.loc),))]}
