"""Finds which of the work that a program issues by hand may end at each of its own waits.

That is where the work's effects count: for the barriers that follow, and for the registers that nvcc must leave alone.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

from tilec.ir.context import Context, Threads
from tilec.ir.explicit import CommitGroup, CpAsync, WaitGroups, WgmmaAtom
from tilec.ir.stmt import LOOPS, Block, If, Jump, OnThreads, Queue, Stmt, accesses, replace_statements, walk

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
        busy = {access.buffer for access in accesses(left) if access.buffer.scope in ("fragment", "local")}
        effects = (
            replace(access, indices=None)
            for access in accesses(ended)
            # Scalars and descriptors are read when the work is issued.
            if access.buffer not in busy and (access.buffer.scope in ("global", "shared") or access.indices is None)
        )
        return replace(wait, completed=tuple(dict.fromkeys(effects)))

    return replace_statements(body, {wait: [completed(wait)] for wait in waits})


class OwnWork:
    """The work issued by hand that may be in flight at each point of a kernel."""

    def __init__(self, body: Block, context: Context) -> None:
        self.oldest = max((stmt.pending for stmt in walk(body) if isinstance(stmt, WaitGroups)), default=0)
        self.before: defaultdict[Stmt, InFlight] = defaultdict(frozenset)
        self.after_trip: dict[Stmt, InFlight] = {}  # of a loop, on the path through the end of its body
        self.ended: set[tuple[Stmt, Stmt]] = set()  # (wait, work)
        self.left: set[tuple[Stmt, Stmt]] = set()
        self._at_jumps: InFlight = frozenset()
        self.block(body, frozenset(), context.block)

    def block(self, block: Block, state: InFlight, threads: Threads) -> InFlight:
        for stmt in block:
            self.before[stmt] |= state
            state = self._statement(stmt, state, threads)
        return state

    def _statement(self, stmt: Stmt, state: InFlight, threads: Threads) -> InFlight:
        if stmt.by_hand and stmt.queue:
            state |= {Work(stmt, threads, UNCOMMITTED)}
            return state if isinstance(stmt, CpAsync | WgmmaAtom) else self._committed(stmt.queue, state, threads)
        match stmt:
            case CommitGroup():
                return self._committed(stmt.on, state, threads)
            case WaitGroups():
                own = {work for work in state if work.stmt.queue == stmt.on and work.threads.overlaps(threads)}
                done = {work for work in own if work.age >= stmt.pending}
                self.ended |= {(stmt, work.stmt) for work in done}
                self.left |= {(stmt, work.stmt) for work in own - done}
                return state - {work for work in done if threads.contains(work.threads)}
            case Jump():
                self._at_jumps |= state
            case If():
                return self.block(stmt.then, state, threads) | self.block(stmt.otherwise, state, threads)
            case OnThreads():
                return self.block(stmt.body, state, Threads(stmt.first, stmt.count))
        if not isinstance(stmt, LOOPS):
            return self.block(stmt.blocks[0], state, threads) if stmt.blocks else state
        outer, self._at_jumps = self._at_jumps, frozenset()
        while True:
            self.after_trip[stmt] = self.block(stmt.body, state, threads)
            if (after := self.after_trip[stmt] | self._at_jumps) <= state:
                break
            state |= after
        self._at_jumps = outer
        return state

    def _committed(self, queue: Queue, state: InFlight, threads: Threads) -> InFlight:
        return frozenset(
            work._replace(age=min(work.age + 1, self.oldest))
            if work.stmt.queue == queue and work.threads.overlaps(threads)
            else work
            for work in state
        )
