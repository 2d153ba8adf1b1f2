"""Orders tcgen05's GEMMs with the threads. Each accumulator, with the operands that threads write, changes hands.

The issuer and the threads own it strictly in turn, through a channel: the issuer claims it, issues and finishes by a
commit; the threads wait, use it and release it. Every wait follows its signal in the program's own order, so no
deadlock can arise. Where control flow needs one side to go twice running, the other takes an empty turn.

>>> from tests.passes import show
>>> show("hand_over", '''
... T.gemm(a, b, acc, clear_accum=True)
... T.copy(acc, C[bx * 64, 0])
... ''', target="sm_100a", rows=128, sliced_sums=False)
  bx = block_x
+ ByIssuer:
+   claim acc_tmem
    tcgen05 acc_tmem = a @ b
+   finish acc_tmem
+ wait acc_tmem
  TmemMove(acc_tmem, acc, <16x256b>, is_last=True)
+ advance acc_tmem
+ release acc_tmem
  parallel C[bx * 64 + i, j] = acc[i, j]
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace

from tilec.analysis.slicing import escapes
from tilec.errors import Loc
from tilec.inference.operands import PRESCRIBED
from tilec.ir.buffer import PRIVATE_SCOPES, Access, Buffer
from tilec.ir.context import Context
from tilec.ir.expr import as_expr
from tilec.ir.scheduled import Channel, ChannelOp, ProxyFence, Step, channel_of, channels_of, has_gathers
from tilec.ir.stmt import LOOPS, Block, Gemm, If, Jump, Stmt, accesses, redirect, touched, transform, walk, written
from tilec.ir.tmem import ByIssuer, TmemMove, cta_group, is_tcgen05
from tilec.plan.storage import Storage
from tilec.schedule.channels import empty_channel, producers_view
from tilec.schedule.memory.tmem import HANDED_BACK, second_stage_obstacle
from tilec.schedule.sync.hazards import may_clash
from tilec.selection.tcgen05_rows import rows_obstacle, wants_split_rows

ISSUER, THREADS = True, False


def choose_issuer(body: Block, context: Context) -> bool:
    """Whether an added warp issues the MMAs. Legal if it can follow their control flow and find their operands."""
    gemms = [stmt for stmt in walk(body) if _is_automatic(stmt)]
    if not gemms:
        return False
    taint = producers_view(body, context)
    hidden = next((gemm for gemm in gemms if taint.controls(gemm) or taint.in_operands(gemm)), None)
    obstacle = None if hidden is None else f"the block's own results steer the GEMM of line {hidden.loc.line}"
    obstacle = obstacle if channels_of(body) else "there is no producer beside which it could run"
    obstacle = "the producer's gathers take all of the added warps" if has_gathers(body) else obstacle
    reason = obstacle and f"the program's first warp issues the MMAs, since {obstacle}"
    return context.decide("issuer_warp", gemms[0].loc, "an added warp issues the MMAs", reason)


def choose_split_rows(body: Block, has_issuer: bool, context: Context) -> None:
    """Whether each warpgroup has an issuer and handoffs of its own, and so never waits for the other.

    Legal if its MMAs depend on no other threads: it moves only its own rows, in its own half of tensor memory, and the
    operands in shared memory come straight from the producer.
    """
    gemms = [stmt for stmt in walk(body) if isinstance(stmt, Gemm) and _is_automatic(stmt)]
    if not gemms or not wants_split_rows(body, context):
        return
    obstacle = rows_obstacle(body, context)
    if not all(gemm.plan and gemm.plan.parts > 1 for gemm in gemms):
        obstacle = obstacle or "the rows were not laid out for it"
    by_threads = written(stmt for stmt in walk(body) if not stmt.blocks and not channel_of(stmt))
    if own := next((tile for tile in touched(gemms) if tile.scope == "shared" and tile in by_threads), None):
        obstacle = obstacle or f"the threads write `{own.name}` for each other's MMAs; keep it in a fragment"
    obstacle = obstacle or (None if has_issuer else "no added warp issues the MMAs")
    benefit = "each warpgroup has 128 rows and an issuing warp of its own, and works under the other's MMAs"
    context.decide("split_rows", gemms[0].loc, benefit, obstacle)


def hand_over(body: Block, storage: Storage, has_issuer: bool, context: Context) -> Block:
    gemms = [stmt for stmt in walk(body) if isinstance(stmt, Gemm) and _is_automatic(stmt)]
    if not gemms:
        return body
    body = _with_stages_freed_by_commits(body, gemms, storage, has_issuer, context)
    for accumulator in dict.fromkeys(gemm.c.buffer for gemm in gemms):
        body = _with_turns(body, accumulator, storage, has_issuer, context)
    return _merged(transform(body, lambda s: [ByIssuer((s,), loc=s.loc) if _is_automatic(s) else s]))


def _is_automatic(stmt: Stmt) -> bool:
    return is_tcgen05(stmt) and not stmt.by_hand


def _with_stages_freed_by_commits(
    body: Block, gemms: list[Gemm], storage: Storage, is_added: bool, context: Context
) -> Block:
    """The threads stay among a ring's readers if they touch its memory, or one of them is the issuer."""
    operands = touched(gemms)
    by_threads = [b for b in touched(s for s in walk(body) if not s.blocks and s not in gemms) if b.scope == "shared"]
    by_threads += [a.buffer for s in walk(body) if s.blocks for a in s.accesses() if a.buffer.scope == "shared"]

    def rule(stmt: Stmt) -> Block:
        if not isinstance(stmt, ChannelOp) or operands.keys().isdisjoint(stmt.channel.tiles):
            return (stmt,)
        is_shared = not is_added or any(storage.overlap(a, b) for a in stmt.channel.tiles for b in by_threads)
        issuers = [replace(stmt, kind="retire")] if stmt.kind == "release" else ([replace(stmt)] if is_added else [])
        return ((stmt,) if is_shared else ()) + ((ByIssuer(tuple(issuers), loc=stmt.loc),) if issuers else ())

    return transform(body, rule)


def _with_turns(body: Block, accumulator: Buffer, storage: Storage, has_issuer: bool, context: Context) -> Block:
    def placed(stages: int) -> tuple[Block, _Handoffs]:
        channel = empty_channel(accumulator.name, stages, accumulator.loc, context.issuers)
        channel = replace(channel, is_accumulator=True, is_paired=cta_group(tuple(gemms)) > 1)
        turns = _Handoffs(channel, gemms, effects, storage, has_issuer, context)
        block, holder = turns.block(body, ISSUER, ISSUER)
        return (*block, *turns.passed(holder, ISSUER, context.kernel.loc)), turns

    gemms = {stmt for stmt in walk(body) if is_tcgen05(stmt) and stmt.c.buffer is accumulator}
    effects = [access for access in accesses(gemms) if access.buffer.scope not in PRIVATE_SCOPES]
    single, turns = placed(1)
    if not turns.repeats:
        return single
    moves = [stmt for stmt in walk(body) if not stmt.blocks and stmt not in gemms and turns.clashes(stmt)]
    is_passing = not turns.empty and all(isinstance(move, TmemMove) and not move.is_store for move in moves)
    obstacle = second_stage_obstacle(accumulator, body, context) if is_passing else HANDED_BACK
    doubt = None if has_issuer else "the issuer is among the threads, so it cannot run ahead"
    benefit = f"`{accumulator.name}` has two stages, so the next GEMMs run while the threads read it"
    if not context.decide("double_sums", accumulator.loc, benefit, obstacle, doubt):
        return single
    double, turns = placed(2)
    ring = replace(accumulator, shape=(as_expr(2), *accumulator.shape))
    context.tmem[ring] = replace(context.tmem.pop(accumulator), shape=ring.extents)
    context.note_layout(ring, next(iter(gemms)).loc, PRESCRIBED)
    return redirect(double, {accumulator: ring}, (turns.channel.stage[()],))


@dataclass
class _Handoffs:
    """`holder` is the side whose turn is next: the other has signalled, and this one has yet to wait."""

    channel: Channel
    gemms: set[Gemm]
    effects: list[Access]
    storage: Storage
    has_issuer: bool
    context: Context
    empty: int = 0  # turns in which a side does nothing
    repeats: bool = False  # the sides take turns within a loop

    def clashes(self, stmt: Stmt) -> bool:
        return not is_tcgen05(stmt) and any(
            may_clash(a, b, self.storage, self.context) for a in stmt.accesses() for b in self.effects
        )

    def _sides(self, stmt: Stmt) -> list[bool]:
        """Who uses the accumulator in a statement, in order of appearance."""
        return list(dict.fromkeys(s in self.gemms for s in walk([stmt]) if s in self.gemms or self.clashes(s)))

    def _turn(self, side: bool, statements: Block, first: Loc, last: Loc) -> Block:
        def steps(loc: Loc, *kinds: Step) -> Block:
            return tuple(ChannelOp(kind, self.channel, loc=loc) for kind in kinds)

        if side == ISSUER:
            moves_on: list[Step] = ["advance"] if self.has_issuer else []
            claim, finish = steps(first, "claim"), steps(last, "finish", *moves_on)
            return ByIssuer(claim, loc=first), *statements, ByIssuer(finish, loc=last)
        stores = (a for s in walk(statements) if self.clashes(s) for a in s.accesses() if a.mode != "read")
        fence = [ProxyFence(loc=last)] if any(access.buffer.scope == "shared" for access in stores) else []
        return *steps(first, "wait"), *statements, *fence, *steps(last, "advance", "release")

    def passed(self, holder: bool, wanted: bool, loc: Loc) -> Block:
        self.empty += holder != wanted
        return self._turn(holder, (), loc, loc) if holder != wanted else ()

    def block(self, block: Block, holder: bool, at_jumps: bool) -> tuple[Block, bool]:
        result: list[Stmt] = []
        sides = [self._sides(stmt) for stmt in block]
        at = 0
        while at < len(block):
            stmt, end = block[at], at + 1
            if len(sides[at]) > 1 or escapes((stmt,)):
                new, holder = self._compound(stmt, sides[at], holder, at_jumps)
                result += new
            elif sides[at]:
                (side,) = sides[at]
                alike = itertools.takewhile(
                    lambda n: sides[n] in ([], [side]) and not escapes((block[n],)),  # noqa: B023
                    range(at, len(block)),
                )
                end = max(n for n in alike if sides[n]) + 1
                result += self.passed(holder, side, stmt.loc)
                result += self._turn(side, block[at:end], stmt.loc, block[end - 1].loc)
                holder = not side
            else:
                result.append(stmt)
            at = end
        return tuple(result), holder

    def _compound(self, stmt: Stmt, sides: list[bool], holder: bool, at_jumps: bool) -> tuple[Block, bool]:
        loc = stmt.loc
        if isinstance(stmt, Jump):
            return (*self.passed(holder, at_jumps, loc), stmt), holder
        # Threads that test what a GEMM reads only read it too, so no test is anybody's turn.
        if isinstance(stmt, If):
            (then, one), (otherwise, other) = (self.block(branch, holder, at_jumps) for branch in stmt.blocks)
            return (replace(stmt, then=then, otherwise=(*otherwise, *self.passed(other, one, loc))),), one
        assert isinstance(stmt, LOOPS)
        self.repeats = True
        body, last = self.block(stmt.body, sides[0], sides[0])
        loop = replace(stmt, body=(*body, *self.passed(last, sides[0], loc)))
        return (*self.passed(holder, sides[0], loc), loop), sides[0]


def _merged(block: Block) -> Block:
    result: list[Stmt] = []
    for stmt in (stmt.map_blocks(_merged) for stmt in block):
        if isinstance(stmt, ByIssuer) and result and isinstance(last := result[-1], ByIssuer):
            result[-1] = replace(last, body=(*last.body, *stmt.body))
        else:
            result.append(stmt)
    return tuple(result)
