"""Reads an accumulator from tensor memory a slice of columns at a time, and finishes each slice before the next.

A thread then holds one slice in place of its whole share, and the first store starts sooner. Legal where the loops and
warp stores that follow the load pass values to each other only element by element.

>>> from tests.passes import show
>>> show("slice_sums", '''
... T.gemm(a, b, acc, clear_accum=True)
... for i, j in T.Parallel(128, 64):
...     C[bx * 128 + i, j] = acc[i, j] * 2
... ''', target="sm_100a", rows=128)
  tcgen05 acc_tmem = a @ b
- TmemMove(acc_tmem, acc, <16x256b>, is_last=True)
+ TmemMove(acc_tmem[0 : 128, 0 : 32], acc, <16x256b>, is_last=True)
  parallel C[bx * 128 + i, j] = acc[i, j] * 2.0
+ TmemMove(acc_tmem[0 : 128, 32 : 64], acc, <16x256b>, is_last=True)
+ parallel C[bx * 128 + i, j + 32] = acc[i, j] * 2.0
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from tilec.analysis.effects import Effects
from tilec.analysis.liveness import Liveness, overwrites
from tilec.hardware import tmem
from tilec.hardware.targets import WARP
from tilec.hardware.tmem import Transfer
from tilec.ir.buffer import Buffer, Region
from tilec.ir.context import Context
from tilec.ir.expr import ZERO, Expr, Load, Var, as_expr
from tilec.ir.scheduled import ChannelOp, WarpStore
from tilec.ir.stmt import (
    Block,
    Draw,
    Extern,
    Let,
    Parallel,
    Print,
    Stmt,
    accesses,
    substitute,
    touched,
    transform,
    walk,
)
from tilec.ir.tmem import TmemMove, uses_tensor_memory
from tilec.schedule.memory.registers import register_budget
from tilec.schedule.memory.tmem import is_unused_after, second_stage_obstacle

LEAST_REGISTERS = 32  # of a slice in each thread, which is what one instruction loads


def slice_sums(body: Block, context: Context) -> Block:
    if not context.tmem or uses_tensor_memory(context.kernel.body):
        return body
    liveness = Liveness(body, context)

    def visit(block: Block) -> Iterator[Stmt]:
        while block:
            first, taken = block[0], 1
            if isinstance(first, TmemMove) and not first.is_store and (run := _longest_run(block, body, context)):
                yield from _sliced(run, liveness, body, context)
                taken = len(run.statements)
            else:
                yield first if isinstance(first, Parallel) else first.map_blocks(visit)
            block = block[taken:]

    return tuple(visit(body))


@dataclass(frozen=True)
class _Run:
    """A load from tensor memory, and what follows it up to the last use of the loaded values."""

    load: TmemMove
    statements: Block

    @property
    def work(self) -> list[Stmt]:
        """What is cut into slices. The scalars go before it, and the releases of other tiles after it."""
        return [stmt for stmt in self.statements if not isinstance(stmt, Let | ChannelOp)]

    @property
    def share(self) -> int:
        """The adjacent columns that a warp holds. Warpgroups may have such shares side by side."""
        return len(np.unique(self.load.transfer.layout.elements[:WARP, :, 1]))


def _longest_run(block: Block, body: Block, context: Context) -> _Run | None:
    load = block[0]
    assert isinstance(load, TmemMove)
    members = tuple(itertools.takewhile(lambda stmt: _can_join(stmt, load, context), block))
    for end in range(len(members), 1, -1):
        run = _Run(load, members[:end])
        is_last_use = all(is_unused_after(move.fragment.buffer, block[end:]) for move in _moves(run))
        if is_last_use and run.statements[-1] in run.work and _is_elementwise(run, context):
            return run
    reason = f"`{load.fragment.buffer.name}` is needed whole, by a reduction or by other work between its uses"
    if not members:
        reason = f"`{load.fragment.buffer.name}` holds the transposed product"
    context.decide("sliced_sums", load.loc, "", reason)
    return None


def _moves(run: _Run) -> list[TmemMove]:
    return [stmt for stmt in run.statements if isinstance(stmt, TmemMove)]


def _can_join(stmt: Stmt, load: TmemMove, context: Context) -> bool:
    layout = load.transfer.layout
    match stmt:
        case TmemMove():
            is_alike = (
                context.tmem[stmt.tile.buffer] == context.tmem[load.tile.buffer] and stmt.transfer == load.transfer
            )
            return is_alike and context.fragments[stmt.fragment.buffer] == layout
        case Parallel():
            has_order = any(isinstance(s, Draw | Extern | Print) or s.acquires or s.releases for s in walk(stmt.body))
            return stmt.layout == layout and not (stmt.asynchronous or has_order)
        case WarpStore():
            return all(context.fragments[x] == layout for x in _fragments([stmt]))
        case Let():
            return not (isinstance(stmt, Draw) or stmt.value.reads_memory)
    return isinstance(stmt, ChannelOp) and stmt.kind in ("advance", "release")


def _fragments(statements: list[Stmt]) -> set[Buffer]:
    return {buffer for buffer in touched(statements) if buffer.scope == "fragment"}


def _at_own_elements(buffer: Buffer, run: _Run) -> bool:
    """Whether each iteration of the run's loops touches only its own element of a fragment."""
    loops = (stmt for stmt in run.work if isinstance(stmt, Parallel))
    uses = ((loop, access) for loop in loops for access in accesses([loop]) if access.buffer.root is buffer)
    is_alike = buffer.scope == "fragment" and buffer.extents == run.load.fragment.extents
    return is_alike and all(access.buffer is buffer and access.indices == loop.vars for loop, access in uses)


def _is_elementwise(run: _Run, context: Context) -> bool:
    """Warp stores order their own buffers, and each slice has its own columns of tensor memory."""
    effects = {stmt: Effects([stmt], context) for stmt in run.work}
    pairs = (pair for pair in itertools.combinations(run.work, 2) if not all(isinstance(s, WarpStore) for s in pair))
    passed = {memory for one, other in pairs for memory in effects[one].conflicts_with(effects[other])}
    passed |= {move.fragment.buffer for move in _moves(run)}
    loaded = {move.fragment.buffer for move in _moves(run) if not move.is_store}
    if any(move.fragment.buffer not in loaded for move in _moves(run)):
        return False
    return all(memory and (memory.scope == "tmem" or _at_own_elements(memory, run)) for memory in passed)


def _sliced(run: _Run, liveness: Liveness, body: Block, context: Context) -> Block:
    name, cut = run.load.fragment.buffer.name, next(_cuts(run, context), None)
    if cut is None:
        context.decide("sliced_sums", run.load.loc, "", f"the warps' shares of `{name}` are too narrow to divide")
        return run.statements
    doubt = None
    if liveness.registers(run.statements) <= register_budget(body, context):
        waiting = (second_stage_obstacle(move.tile.buffer, body, context) for move in _moves(run))
        doubt = next((f"the next GEMM would wait for the last slice, since {why}" for why in waiting if why), None)
    benefit = f"`{name}` leaves tensor memory in {len(cut.transfers)} slices, each finished before the next is read"
    if not context.decide("sliced_sums", run.load.loc, benefit, doubt=doubt):
        return run.statements
    narrow = {whole: cut.fragment_for(whole, context) for whole in _own_fragments(run, body, context)}
    slices = (new for n in range(len(cut.transfers)) for stmt in run.work for new in cut.part(stmt, n, narrow))
    scalars, releases = ([stmt for stmt in run.statements if isinstance(stmt, kind)] for kind in (Let, ChannelOp))
    return *scalars, *slices, *releases


def _own_fragments(run: _Run, body: Block, context: Context) -> list[Buffer]:
    """Those that are loaded, or that only pass values within the run. They need hold only a slice."""
    inside = set(walk(run.work))
    outside = {access.buffer.root for stmt in walk(body) if stmt not in inside for access in stmt.accesses()}

    def is_temporary(fragment: Buffer) -> bool:
        first = next(stmt for stmt in run.work if fragment in touched([stmt]))
        is_alike = context.fragments[fragment] == run.load.transfer.layout and _at_own_elements(fragment, run)
        return is_alike and fragment not in outside and overwrites(first, fragment)

    loaded = {move.fragment.buffer for move in _moves(run)}
    return [x for x in touched(run.work) if x.scope == "fragment" and (x in loaded or is_temporary(x))]


@dataclass(frozen=True)
class _Cut:
    """Slice n has the columns from `n * width` of each warp's `share`."""

    share: int
    width: int
    transfers: list[Transfer]

    def fragment_for(self, whole: Buffer, context: Context) -> Buffer:
        layout = self.transfers[0].layout
        fragment = Buffer.new(whole.name, layout.shape, whole.dtype, "fragment", whole.loc)
        context.fragments[fragment] = layout
        return fragment

    def part(self, stmt: Stmt, number: int, narrow: dict[Buffer, Buffer]) -> Block:
        left, transfer = number * self.width, self.transfers[number]

        def in_slice(statements: Block, column_of: Var | None) -> Block:
            def rule(expr: Expr) -> Expr:
                if not isinstance(expr, Load) or expr.buffer not in narrow:
                    return expr
                row, column = expr.args
                moved = column // self.share * self.width + column % self.share - left
                return narrow[expr.buffer][row, moved if column_of is None else column_of]

            return transform(statements, lambda inner: [inner.map_operands(lambda expr: expr.rewrite(rule))])

        if isinstance(stmt, TmemMove):
            tile = Region(stmt.tile.buffer, (ZERO, as_expr(left)), transfer.layout.shape)
            return (replace(stmt, tile=tile, fragment=narrow[stmt.fragment.buffer].whole(), transfer=transfer),)
        if isinstance(stmt, WarpStore):
            return in_slice((stmt,), None) if stmt.columns.start // self.width == number else ()
        assert isinstance(stmt, Parallel)
        (row, old), extent = stmt.vars, transfer.layout.shape[1]
        new = Var.counter(old.name, extent)
        body = substitute(in_slice(stmt.body, new), {old: new // self.width * self.share + new % self.width + left})
        return (
            replace(
                stmt, vars=(row, new), extents=(stmt.extents[0], as_expr(extent)), body=body, layout=transfer.layout
            ),
        )


def _cuts(run: _Run, context: Context) -> Iterator[_Cut]:
    """Narrowest first. Each warp store lies within a slice, and every element stays with its thread."""
    whole, home, share = run.load.transfer, context.tmem[run.load.tile.buffer], run.share
    pieces = [stmt.columns for stmt in run.work if isinstance(stmt, WarpStore)]
    numbers = np.arange(np.prod(home.shape)).reshape(home.shape)
    for width in (n for n in range(1, share) if share % n == 0):
        is_small = whole.layout.registers * width // share < LEAST_REGISTERS
        if is_small or any(piece[0] // width != piece[-1] // width for piece in pieces):
            continue
        transfers = []
        for columns in np.arange(home.shape[1]).reshape(-1, share // width, width).swapaxes(0, 1):
            lanes, slots, kept = (table[:, columns.ravel()] for table in (*home.tables, numbers))
            shape, count = tmem.SHAPES[whole.shape], whole.layout.threads
            part = tmem.plan_transfer(lanes, slots, home.itemsize, count, shape, by_columns=home.parts > 1)
            threads = np.arange(count)[:, None]
            if part is not None and whole.layout.holds(threads, kept.ravel()[part.layout.flat]).all():
                transfers.append(part)
        if len(transfers) == share // width and all(part.layout == transfers[0].layout for part in transfers):
            yield _Cut(share, width, transfers)
