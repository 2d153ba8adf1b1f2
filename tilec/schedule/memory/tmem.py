"""Gives the fragments that tcgen05 uses a home in tensor memory, and moves them only where threads need them.

Between two GEMMs into an accumulator, it is loaded before its first use, unless it has no value yet or is overwritten
unread, and stored after its last change, unless nothing reads that value from tensor memory.

>>> from tests.passes import show
>>> show("move_to_tensor_memory", '''
... T.fill(acc, 1)
... T.gemm(a, b, acc)
... T.copy(acc, C[bx * 64, 0])
... ''', target="sm_100a", rows=128)
  parallel acc[i, j] = 1.0
- tcgen05 acc += a @ b
+ TmemMove(acc_tmem, acc, <16x256b>, is_store=True)
+ tcgen05 acc_tmem += a @ b
+ TmemMove(acc_tmem, acc, <16x256b>, is_last=True)
  parallel C[bx * 64 + i, j] = acc[i, j]
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from tilec.analysis.slicing import escapes
from tilec.analysis.uniformity import Taint, divergence
from tilec.analysis.versions import filled_part
from tilec.hardware.tmem import COLUMNS, Transfer, aligned
from tilec.inference.conversions import overwrites
from tilec.inference.operands import PRESCRIBED
from tilec.ir.buffer import Buffer
from tilec.ir.context import Context
from tilec.ir.edits import Edits
from tilec.ir.expr import TRUE, eq
from tilec.ir.stmt import (
    LOOPS,
    Block,
    For,
    Gemm,
    If,
    Jump,
    Parallel,
    Reduce,
    Stmt,
    read,
    touched,
    walk,
    walk_paths,
    written,
)
from tilec.ir.tmem import TmemMove, is_tcgen05
from tilec.layout.tmem import TmemLayout
from tilec.selection.tcgen05 import tmem_layouts, transfers

HANDED_BACK = "the threads hand something back to the next GEMM"


def move_to_tensor_memory(body: Block, context: Context) -> Block:
    body = _with_stored_operands(body, context)
    gemms = {s.c.buffer: s for s in walk(body) if is_tcgen05(s) and s.c.buffer.scope == "fragment"}
    for fragment, gemm in gemms.items():
        transfer, _ = transfers(gemm, context.kernel.threads)
        assert transfer is not None
        home = _home(fragment, tmem_layouts(gemm)[0], gemm, context)
        placer = _Placer(fragment, home, transfer, divergence(body, context.kernel.thread), context)
        body, _ = placer.block(body, False, _Exits(False, False), has_value=False)
    return body


def second_stage_obstacle(accumulator: Buffer, body: Block, context: Context) -> str | None:
    """Why the next GEMMs could not fill other columns while the threads read these."""
    moves = (stmt for stmt in walk(body) if isinstance(stmt, TmemMove) and stmt.tile.buffer is accumulator)
    if not all(move.is_last for move in moves):
        return HANDED_BACK
    if context.columns:
        return "the results already share their columns"
    taken = sum(aligned(context.tmem[tile].columns) for tile in touched(body) if tile.scope == "tmem")
    if (total := (taken + context.tmem[accumulator].columns) * context.tmem_parts) > COLUMNS:
        return f"the kernel would need {total} columns of tensor memory, which has {COLUMNS}"
    return None


def is_unused_after(fragment: Buffer, rest: Block) -> bool:
    """Whatever needs an accumulator beyond its block, or after a GEMM, loads it again."""
    user = next((stmt for stmt in rest if fragment in touched([stmt])), None)
    return user is None or (isinstance(user, TmemMove) and not user.is_store)


def _home(fragment: Buffer, layout: TmemLayout, gemm: Gemm, context: Context) -> Buffer:
    """It has the instruction's rows and columns, even if the fragment holds the transpose."""
    home = Buffer.new(f"{fragment.name}_tmem", layout.shape, fragment.dtype, "tmem", fragment.loc)
    context.tmem[home] = layout
    context.note_layout(home, gemm.loc, PRESCRIBED)
    return home


def _with_stored_operands(body: Block, context: Context) -> Block:
    """A left operand is stored outside the loops that leave it alone."""
    edits, homes = Edits(), dict[tuple[Buffer, bool], Buffer]()
    for gemm, parents in walk_paths(body):
        if is_tcgen05(gemm) and (fragment := gemm.a.buffer).scope == "fragment":
            _, transfer = transfers(gemm, context.kernel.threads)
            assert transfer is not None
            if (key := (fragment, gemm.transpose_a)) not in homes:
                homes[key] = _home(fragment, tmem_layouts(gemm)[1], gemm, context)
            place = next((p for p in parents if isinstance(p, LOOPS) and fragment not in written([p])), gemm)
            edits.before[place].append(TmemMove(homes[key].whole(), gemm.a, transfer, True, loc=gemm.loc))
            edits.replaced[gemm] = [replace(gemm, a=homes[key].whole(), transpose_a=False)]
    return edits.apply(body)


class _Exits(NamedTuple):
    """Whether the value in tensor memory is still needed where the innermost loop's jumps lead."""

    after_break: bool
    after_continue: bool


@dataclass
class _Placer:
    """Works backwards. `live` says whether something will read what tensor memory holds at that point."""

    fragment: Buffer
    home: Buffer
    transfer: Transfer
    divergence: Taint
    context: Context

    def block(self, block: Block, live: bool, exits: _Exits, has_value: bool = True) -> tuple[Block, bool]:
        result: Block = ()
        run: Block = ()
        for stmt in reversed(block):
            if not (escapes((stmt,)) or any(map(self._is_gemm, walk([stmt])))):
                run = (stmt, *run)
                continue
            run, live = self._in_registers(run, live, exits)
            stmt, live = self._statement(stmt, live, exits)
            result, run = (stmt, *run, *result), ()
        run, live = self._in_registers(run, live, exits, has_value)
        return (*run, *result), live

    def _is_gemm(self, stmt: Stmt) -> bool:
        return is_tcgen05(stmt) and stmt.c.buffer is self.fragment

    def _statement(self, stmt: Stmt, live: bool, exits: _Exits) -> tuple[Stmt, bool]:
        if isinstance(stmt, Gemm):
            return replace(stmt, c=self.home.whole(), transpose_c=False), stmt.clear != TRUE
        if isinstance(stmt, Jump):
            return stmt, exits.after_break if stmt.kind == "break" else exits.after_continue
        if isinstance(stmt, If):
            (then, one), (otherwise, other) = (self.block(branch, live, exits) for branch in stmt.blocks)
            return replace(stmt, then=then, otherwise=otherwise), one or other
        assert isinstance(stmt, LOOPS)
        body, at_head = self.block(stmt.body, live, _Exits(live, live))
        if at_head and not live:
            body, _ = self.block(stmt.body, True, _Exits(live, True))
        may_be_skipped = not isinstance(stmt, For) or self.context.least(stmt.extent) < 1
        return replace(stmt, body=body), (at_head and not self._starts_afresh(stmt)) or (live and may_be_skipped)

    def _starts_afresh(self, loop: Stmt) -> bool:
        if not isinstance(loop, For) or escapes(loop.body):
            return False
        return self._clears_on_first_iteration(loop) and self._is_gemm(self._first_user(loop.body))

    def _clears_on_first_iteration(self, loop: For) -> bool:
        first = self._first_user(loop.body)
        if not isinstance(first, Gemm) or self.fragment in (first.a.buffer, first.b.buffer):
            return False
        return first.c.is_whole and first.clear == eq(loop.var, 0)

    def _first_user(self, block: Block) -> Stmt:
        return next(stmt for stmt in block if self.fragment in touched([stmt]))

    def _in_registers(self, run: Block, live: bool, exits: _Exits, has_value: bool = True) -> tuple[Block, bool]:
        users = [stmt for stmt in run if self.fragment in touched([stmt])]
        if not users:
            return run, live
        edits, first = Edits(), users[0]
        is_branch = len(users) == 1 and isinstance(first, If) and not self.divergence.steers(first)
        arms = [arm for arm in first.blocks if self.fragment in touched(arm)]
        if is_branch and (has_value or all(map(self._is_set_unread, arms))):
            edited, live = self._statement(first, live, exits)
            return tuple(edited if stmt is first else stmt for stmt in run), live
        writers = [stmt for stmt in users if self.fragment in written([stmt])]
        move = TmemMove(self.home.whole(), self.fragment.whole(), self.transfer, loc=first.loc)
        if loads := has_value and not self._is_set_unread(users):
            edits.before[first].append(replace(move, is_last=not live))
        if writers and live:
            edits.after[writers[-1]].append(replace(move, is_store=True, loc=writers[-1].loc))
        return edits.apply(run), loads

    def _is_set_unread(self, block: Iterable[Stmt]) -> bool:
        """Whether the first statements that touch the fragment fill it, at once or in parts."""
        filled = np.zeros(self.fragment.size, bool)
        for stmt in (stmt for stmt in block if self.fragment in touched([stmt])):
            if overwrites(stmt, self.fragment):
                return True
            if isinstance(stmt, Gemm | Reduce):
                return self.fragment not in read([stmt]) and (stmt.c if isinstance(stmt, Gemm) else stmt.dst).is_whole
            if isinstance(stmt, For) and self.context.least(stmt.extent) >= 1 and not escapes(stmt.body):
                return self._clears_on_first_iteration(stmt) or self._is_set_unread(stmt.body)
            if isinstance(stmt, If):
                is_tested = any(access.buffer is self.fragment for access in stmt.accesses())
                return not is_tested and all(map(self._is_set_unread, stmt.blocks))
            if not isinstance(stmt, Parallel) or (part := filled_part(stmt, self.fragment)) is None:
                return False
            if (filled := filled | part).all():
                return True
        return False
