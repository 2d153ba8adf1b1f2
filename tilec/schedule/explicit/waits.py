"""Finds which of the work that a program issues by hand may end at each of its own waits.

That is where the work's effects count: for the barriers that follow, and for the registers that nvcc must leave alone.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

from tilec.analysis.dataflow import ForwardFlow, Place
from tilec.ir.buffer import PRIVATE_SCOPES
from tilec.ir.context import Context, Threads
from tilec.ir.explicit import CommitGroup, CpAsync, WaitGroups, WgmmaAtom
from tilec.ir.stmt import (
    Block,
    For,
    Forever,
    Jump,
    Queue,
    Stmt,
    accesses,
    replace_statements,
    walk,
)

UNCOMMITTED = -1


class Work(NamedTuple):
    stmt: Stmt
    threads: Threads
    age: int  # the groups committed after its own


InFlight = frozenset[Work]


def complete_own_waits(body: Block, context: Context) -> Block:
    waits = [stmt for stmt in walk(body) if isinstance(stmt, WaitGroups)]
    if not waits:
        return body
    flow = OwnWork(body, context)
    issued = [stmt for stmt in walk(body) if stmt.by_hand]

    def completed(wait: WaitGroups) -> WaitGroups:
        ended, left = ([stmt for stmt in issued if (wait, stmt) in found] for found in (flow.ended, flow.left))
        busy = {access.buffer for access in accesses(left) if access.buffer.scope in PRIVATE_SCOPES}
        effects = (
            replace(access, indices=None)
            for access in accesses(ended)
            # Scalars and descriptors are read when the work is issued.
            if access.buffer not in busy and (access.buffer.scope in ("global", "shared") or access.indices is None)
        )
        return replace(wait, completed=tuple(dict.fromkeys(effects)))

    return replace_statements(body, {wait: [completed(wait)] for wait in waits})


class OwnWork(ForwardFlow[InFlight]):
    """The work issued by hand that may be in flight at each point of a kernel."""

    def __init__(self, body: Block, context: Context) -> None:
        super().__init__()
        self._context = context
        self.oldest = max((stmt.pending for stmt in walk(body) if isinstance(stmt, WaitGroups)), default=0)
        self.before: defaultdict[Stmt, InFlight] = defaultdict(frozenset)
        self.after_iteration: defaultdict[Stmt, InFlight] = defaultdict(frozenset)  # at the end of a loop's body
        self.ended: set[tuple[Stmt, Stmt]] = set()  # (wait, work)
        self.left: set[tuple[Stmt, Stmt]] = set()
        self.block(body, frozenset())

    def join(self, a: InFlight, b: InFlight) -> InFlight:
        return a | b

    def statement(self, stmt: Stmt, state: InFlight, place: Place) -> tuple[Block, InFlight]:
        self.before[stmt] |= state
        threads = self._context.threads_of(place.parents)
        if stmt.by_hand and stmt.queue:
            state |= {Work(stmt, threads, UNCOMMITTED)}
            if not isinstance(stmt, CpAsync | WgmmaAtom):
                state = self._committed(stmt.queue, state, threads)
        elif isinstance(stmt, CommitGroup):
            state = self._committed(stmt.on, state, threads)
        elif isinstance(stmt, WaitGroups):
            state = self._waited(stmt, state, threads)
        elif isinstance(stmt, Jump):
            self.jump(state)
        else:
            _, state = self.enter(stmt, state, place)
        return (stmt,), state

    def iteration(self, loop: For | Forever, state: InFlight, inside: tuple[Stmt, ...]) -> tuple[Block, InFlight]:
        body, state = super().iteration(loop, state, inside)
        self.after_iteration[loop] |= state
        return body, state

    def _waited(self, wait: WaitGroups, state: InFlight, threads: Threads) -> InFlight:
        own = {work for work in state if work.stmt.queue == wait.on and work.threads.overlaps(threads)}
        done = {work for work in own if work.age >= wait.pending}
        self.ended |= {(wait, work.stmt) for work in done}
        self.left |= {(wait, work.stmt) for work in own - done}
        return state - {work for work in done if threads.contains(work.threads)}

    def _committed(self, queue: Queue, state: InFlight, threads: Threads) -> InFlight:
        return frozenset(
            work._replace(age=min(work.age + 1, self.oldest))
            if work.stmt.queue == queue and work.threads.overlaps(threads)
            else work
            for work in state
        )
