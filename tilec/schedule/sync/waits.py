"""Waits for asynchronous work as late as possible, and for no more of it than the next statement needs.

>>> from tests.passes import show
>>> show("insert_waits", '''
... T.gemm(a, b, s, clear_accum=True)
... T.gemm(a, b, acc, clear_accum=True)
... T.copy(s, p)
... ''')
  wgmma s = a @ b
  wgmma acc = a @ b
+ wait for gemm, leaving 1
  parallel p[i, j] = float16(s[i, j])
+ wait for gemm, leaving 0
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import get_args

from tilec.analysis.dataflow import ForwardFlow, Place
from tilec.analysis.slicing import escapes
from tilec.errors import Loc
from tilec.ir.buffer import Access
from tilec.ir.context import Context
from tilec.ir.explicit import is_meeting
from tilec.ir.scheduled import Channel, ChannelOp, Commit, SelfOrdered, Wait, channels_of
from tilec.ir.stmt import (
    Block,
    For,
    Forever,
    Gemm,
    If,
    OnThreads,
    Parallel,
    Queue,
    Stmt,
    accesses,
    touched,
    walk,
    written,
)
from tilec.plan.storage import Storage
from tilec.schedule.ptxas.accumulators import drops_result_of, is_stranger_to, pins_before
from tilec.schedule.sync.hazards import may_clash

OLDEST = 7  # ages stop here, so that loops reach a fixed point


@dataclass(frozen=True)
class _Group:
    stmt: Stmt
    left_behind: frozenset[Channel] = frozenset()  # channels that have advanced past the stage that it reads

    @property
    def effects(self) -> list[Access]:
        """Scalars, and the indices of a gather, are read when the work is issued."""
        found = (access for access in accesses([self.stmt]) if access.buffer.root.scope != "local")
        return [replace(access, indices=None) for access in found]


# For each group that may be in flight, the least number of younger groups.
InFlight = dict[_Group, int]


def insert_waits(body: Block, storage: Storage, context: Context) -> Block:
    for queue in get_args(Queue):
        by_hand = {stmt.by_hand for stmt in walk(body) if stmt.queue == queue}
        if False in by_hand:
            # Among the program's own wgmmas, T.gemm must be over when it returns, and so must all before it.
            waits = _Waits(queue, body, storage, context, at_once=queue == "gemm" and True in by_hand)
            body, left = waits.block(body, {})
            body += tuple(replace(wait, reads_only=True) for wait in waits.drain(left, body[-1].loc))
    return body


def _hand_overs(body: Block, context: Context) -> Callable[[Stmt], bool]:
    """Where a program with signals of its own counts on T.copy and T.gemm being over.

    That is at a release; at its own barriers, after which one thread may release for all; and where its roles part.
    """
    if not any(stmt.releases for stmt in walk(body)):
        return lambda stmt: False
    lines = {stmt.loc for stmt in walk(context.kernel.body) if is_meeting(stmt)}
    return lambda stmt: stmt.releases or isinstance(stmt, OnThreads) or (is_meeting(stmt) and stmt.loc in lines)


class _Waits(ForwardFlow[InFlight]):
    """Nothing is in flight at a jump, since `_must_finish` ends all work before one."""

    def __init__(self, queue: Queue, body: Block, storage: Storage, context: Context, at_once: bool) -> None:
        super().__init__()
        self.queue: Queue = queue
        self.storage = storage
        self.context = context
        self.at_once = at_once
        self.hands_over = _hand_overs(body, context)
        self.channels = channels_of(body)

    def join(self, a: InFlight, b: InFlight) -> InFlight:
        return {group: min(a.get(group, OLDEST), b.get(group, OLDEST)) for group in (*a, *b)}

    def statement(self, stmt: Stmt, state: InFlight, place: Place) -> tuple[Block, InFlight]:
        result: list[Stmt] = []
        descends = stmt.blocks and not isinstance(stmt, Parallel | SelfOrdered) and self._changes_queue(stmt)
        own = stmt.map_blocks(lambda _: ()) if descends and not isinstance(stmt, OnThreads) else stmt
        due = (
            group
            for group in state
            if self._must_finish(group, own) or drops_result_of(stmt, group.stmt) or is_stranger_to(stmt, group.stmt)
        )
        if ages := [state[group] for group in due]:
            wait, state = self._wait(Wait(self.queue, min(ages), loc=stmt.loc), state)
            result.append(wait)
        if descends and isinstance(stmt, OnThreads):  # its threads start with no work of their own, and leave none
            body, left = self.block(stmt.body, {})
            stmt = replace(stmt, body=body + self.drain(left, stmt.loc))
        elif descends:
            (stmt,), after = self.enter(stmt, state, place)
            result += pins_before(stmt, (group.stmt for group in state), (group.stmt for group in after))
            state = after
        elif isinstance(stmt, Wait) and stmt.on == self.queue:
            stmt, state = self._wait(stmt, state)
        else:
            state = self._after(stmt, state)
        if self.at_once and state:
            return (*result, stmt, *self.drain(state, stmt.loc)), {}
        return (*result, stmt), state

    def drain(self, state: InFlight, loc: Loc) -> tuple[Wait, ...]:
        return (self._wait(Wait(self.queue, 0, loc=loc), state)[0],) if state else ()

    def _issues(self, stmt: Stmt) -> bool:
        """Work issued by hand is not counted, which can only make a wait stricter."""
        return stmt.queue == self.queue and not stmt.by_hand

    def _changes_queue(self, stmt: Stmt) -> bool:
        return any(
            self._issues(inner) or (isinstance(inner, ChannelOp) and inner.kind == "advance") for inner in walk([stmt])
        )

    def branch(self, branch: If, state: InFlight, inside: tuple[Stmt, ...]) -> tuple[Stmt, InFlight]:
        then, one = self.block(branch.then, state, inside)
        otherwise, other = self.block(branch.otherwise, state, inside)
        if self.queue == "gemm" and one != other:
            then += self.drain(one, branch.loc)
            otherwise += self.drain(other, branch.loc)
            one = other = {}
        return replace(branch, then=then, otherwise=otherwise), self.join(one, other)

    def iteration(self, loop: For | Forever, state: InFlight, inside: tuple[Stmt, ...]) -> tuple[Block, InFlight]:
        """A wgmma ends in its own iteration if the next gives its left operand's registers new values.

        No wait holds back what does not depend on it, so nvcc may set those registers above a wait in the next
        iteration.
        """
        body, out = self.block(loop.body, state, inside)
        own, changed = set(walk([loop])), written([loop])
        gemms = ((group.stmt, age) for group, age in out.items() if isinstance(group.stmt, Gemm) and group.stmt in own)
        if ages := [age for gemm, age in gemms if not changed.isdisjoint(gemm.register_operands)]:
            wait, out = self._wait(Wait(self.queue, min(ages), loc=loop.loc), out)
            body += (wait,)
        return body, out

    def _after(self, stmt: Stmt, state: InFlight) -> InFlight:
        if isinstance(stmt, ChannelOp) and stmt.kind == "advance":
            marked: InFlight = {}
            for group, age in state.items():
                reads_it = any(access.buffer in stmt.channel.tiles for access in group.effects)
                new = replace(group, left_behind=group.left_behind | {stmt.channel}) if reads_it else group
                marked = self.join(marked, {new: age})
            return marked
        if self._issues(stmt) or (isinstance(stmt, Commit) and self.queue == "cp_async"):
            state = {group: min(age + 1, OLDEST) for group, age in state.items()}
            behind = frozenset(channel for channel in self.channels if channel.previous in touched([stmt]))
            return state | {_Group(stmt, behind): 0} if stmt.queue else state
        return state

    def _wait(self, wait: Wait, state: InFlight) -> tuple[Wait, InFlight]:
        done = [access for group, age in state.items() if age >= wait.pending for access in group.effects]
        left = {group: age for group, age in state.items() if age < wait.pending}
        busy = {access.buffer for group in left for access in group.effects if access.buffer.scope == "fragment"}
        done = [access for access in done if access.buffer not in busy]
        return replace(wait, completed=tuple(dict.fromkeys((*wait.completed, *done)))), left

    def _must_finish(self, group: _Group, stmt: Stmt) -> bool:
        if escapes((stmt,)) or any(map(self.hands_over, walk([stmt]))):
            return True
        if any(
            isinstance(s, ChannelOp) and s.kind == "release" and s.channel in group.left_behind for s in walk([stmt])
        ):
            return True
        effects = group.effects
        if (
            isinstance(stmt, Gemm)
            and isinstance(group.stmt, Gemm)
            and (stmt.c, stmt.plan) == (group.stmt.c, group.stmt.plan)
        ):
            effects = [access for access in effects if access.buffer is not stmt.c.buffer]  # the hardware chains these
        return any(may_clash(a, b, self.storage, self.context) for a in accesses([stmt]) for b in effects)
