"""Finds which of the work that a program issues by hand may end at each of its own waits.

That is where the work's effects count: for the barriers that follow, and for the registers that nvcc must leave alone.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from tilec.ir.context import Context, Threads
from tilec.ir.explicit import CommitGroup, CpAsync, WaitGroups, WgmmaAtom
from tilec.ir.stmt import LOOPS, Block, If, Jump, OnThreads, Queue, Stmt, accesses, replace_statements, walk

UNCOMMITTED = -1


class _Work(NamedTuple):
    stmt: Stmt
    threads: Threads
    age: int  # the groups committed after its own


InFlight = frozenset[_Work]


def overlap(a: Threads, b: Threads) -> bool:
    return a.first < b.end and b.first < a.end


def complete_own_waits(body: Block, context: Context) -> Block:
    waits = [stmt for stmt in walk(body) if isinstance(stmt, WaitGroups)]
    if not waits:
        return body
    flow = _Flow(oldest=max(wait.pending for wait in waits))
    flow.block(body, frozenset(), context.block)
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


class _Flow:
    def __init__(self, oldest: int) -> None:
        self.oldest = oldest
        self.ended: set[tuple[Stmt, Stmt]] = set()  # (wait, work)
        self.left: set[tuple[Stmt, Stmt]] = set()
        self._at_jumps: InFlight = frozenset()

    def block(self, block: Block, state: InFlight, threads: Threads) -> InFlight:
        for stmt in block:
            state = self._statement(stmt, state, threads)
        return state

    def _statement(self, stmt: Stmt, state: InFlight, threads: Threads) -> InFlight:
        if stmt.by_hand and stmt.queue:
            state |= {_Work(stmt, threads, UNCOMMITTED)}
            return state if isinstance(stmt, CpAsync | WgmmaAtom) else self._committed(stmt.queue, state, threads)
        match stmt:
            case CommitGroup():
                return self._committed(stmt.on, state, threads)
            case WaitGroups():
                own = {work for work in state if work.stmt.queue == stmt.on and overlap(work.threads, threads)}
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
        while not (after := self.block(stmt.body, state, threads) | self._at_jumps) <= state:
            state |= after
        self._at_jumps = outer
        return state

    def _committed(self, queue: Queue, state: InFlight, threads: Threads) -> InFlight:
        return frozenset(
            work._replace(age=min(work.age + 1, self.oldest))
            if work.stmt.queue == queue and overlap(work.threads, threads)
            else work
            for work in state
        )
