"""Places barriers and proxy fences, by carrying forward the accesses that no barrier has ordered yet.

>>> from tests.passes import show
>>> show("insert_barriers", '''
... T.fill(a, 1)
... T.gemm(a, a, acc, clear_accum=True)
... ''')
  parallel a[i, j] = 1.0
+ ProxyFence()
+ Barrier()
  wgmma acc = a @ a
  wait for gemm, leaving 0
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from tilec.analysis.by_hand import forbids_roles
from tilec.analysis.dataflow import ForwardFlow, Place
from tilec.analysis.uniformity import divergence
from tilec.errors import Loc, ProgramError
from tilec.ir.buffer import Buffer
from tilec.ir.context import Context, Threads
from tilec.ir.explicit import (
    ClusterBarrier,
    GridBarrier,
    MbarrierOp,
    RemoteCopy,
    TmaCopy,
    WaitGroups,
    is_meeting,
    is_signal,
    orders_roles,
)
from tilec.ir.expr import Var
from tilec.ir.scheduled import ProxyFence, SelfOrdered, Wait
from tilec.ir.stmt import (
    LOOPS,
    Barrier,
    Block,
    Collective,
    If,
    Jump,
    Let,
    OnThreads,
    Parallel,
    Stmt,
    Store,
    accesses,
    read,
    replace_statements,
    touched,
    transform,
    walk,
    written,
)
from tilec.ir.tmem import ByIssuer
from tilec.plan.storage import Storage
from tilec.schedule.sync.convergence import converged
from tilec.schedule.sync.hazards import Hazards, SharedAccess, shared_accesses

# For each access that some thread may not have seen yet, the ranges of threads that have met since.
Pending = dict[SharedAccess, frozenset[Threads]]
FENCED = Threads(0, 0)  # stands among those ranges once the access has passed a proxy fence
MOST_PENDING = 256  # beyond this a barrier starts afresh, since each access is compared with all that are pending


def insert_barriers(body: Block, storage: Storage, context: Context) -> Block:
    while True:
        placer = _Placer(body, storage, context)
        placed, _ = placer.block(body, {}, ())
        if not placer.rewrites:
            return placed
        body = replace_statements(body, placer.rewrites)


class _Placer(ForwardFlow[Pending]):
    def __init__(self, body: Block, storage: Storage, context: Context) -> None:
        super().__init__()
        self.context = context
        self.is_by_hand = not context.options.insert_barriers or forbids_roles(body, context) is not None
        self.taint = divergence(body, context.kernel.thread)
        self.hazards = Hazards(body, self.taint, storage, context)
        self.engine_tiles = {access.buffer.root for access in accesses(body) if access.async_proxy}
        # Even a program that places its own barriers cannot order the compiler's scratch tiles, nor know which of a
        # role's threads a tile operation uses.
        own = touched(context.kernel.body) | dict.fromkeys(context.own_rings)
        self.left_to_user = {} if context.options.insert_barriers else own
        # Ranges that share no thread are roles. A program that orders them itself gets no barrier between them.
        self.between_roles = own if orders_roles(body) else self.left_to_user
        if not context.options.insert_fences:
            self.engine_tiles -= own.keys()
        self.loaded_by_hand = written(stmt for stmt in walk(body) if isinstance(stmt, TmaCopy)) & self.engine_tiles
        self.fenced_waits = _fenced_waits(body, self.engine_tiles)
        # Statements that need a barrier inside, where not all threads would reach it, and what to run instead.
        self.rewrites: dict[Stmt, Block] = {}
        self._touches: dict[tuple[Stmt, bool], list[SharedAccess]] = {}

    def touches(self, stmt: Stmt, parents: tuple[Stmt, ...], whole: bool = True) -> list[SharedAccess]:
        if (stmt, whole) not in self._touches:
            threads = self.context.threads_of(parents)
            self._touches[stmt, whole] = shared_accesses(stmt, parents, threads, self.context, whole)
        return self._touches[stmt, whole]

    def join(self, a: Pending, b: Pending) -> Pending:
        return a | {touch: a.get(touch, met) & met for touch, met in b.items()}

    def statement(self, stmt: Stmt, state: Pending, place: Place) -> tuple[Block, Pending]:
        parents, threads = place.parents, self.context.threads_of(place.parents)
        result: list[Stmt] = []
        if isinstance(stmt, SelfOrdered):
            if self._must_follow_an_acquire(stmt, state, parents):
                state = self._barrier(Barrier(loc=stmt.loc), state, threads, result)
            state = self._after_reads(self._lookups(stmt, parents), state, threads, stmt.loc, result)
            result.append(stmt)
        elif isinstance(stmt, Barrier) or (isinstance(stmt, Collective) and stmt.name.startswith("block_")):
            state = self._after_reads(self.touches(stmt, parents), state, threads, stmt.loc, result)
            state = self._barrier(stmt, state, threads if self._holds_all(stmt, threads) else None, result)
        elif isinstance(stmt, GridBarrier) or (isinstance(stmt, ClusterBarrier) and stmt.kind == "sync"):
            state = self._barrier(stmt, state, threads, result)
            if stmt in self.fenced_waits:
                result.append(ProxyFence(loc=stmt.loc))
        else:
            state = self._accessing(stmt, state, place, result)
        return tuple(result), state

    def _accessing(self, stmt: Stmt, state: Pending, place: Place, result: list[Stmt]) -> Pending:
        """Places a statement that does not synchronise the threads itself."""
        parents, threads = place.parents, self.context.threads_of(place.parents)
        if len(state) > MOST_PENDING and threads == self.context.block and not self.is_by_hand:
            state = self._barrier(Barrier(loc=stmt.loc), state, threads, result)
        is_leaf = not stmt.blocks or isinstance(stmt, Parallel) or self.taint.steers(stmt)
        own = self.touches(stmt, parents, whole=is_leaf)
        # A barrier before a loop is met once; before a range of threads, it is met by the others too.
        ahead = own if isinstance(stmt, If) else self.touches(stmt, parents)
        inside = [] if is_leaf else _ranges_in(stmt)
        if self.between_roles and _ranges_in(stmt):
            state = self._before_roles(place.block[place.position :], state, parents, result)
        if not isinstance(stmt, Wait | WaitGroups):
            state = self._ordered(state, ahead, inside, threads, stmt.loc, result)
        if is_leaf and self.between_roles and any(map(_hands_over, walk([stmt]))):
            state = self._fence(state, threads, stmt.loc, result, self._may_be_overtaken)
        state = state | dict.fromkeys(own, frozenset())
        if not is_leaf:
            placed, state = self.enter(stmt, state, place)
            result += placed
            return state
        self._check_inside(stmt, own, parents)
        if any(isinstance(inner, Jump) for inner in walk([stmt])):
            self.jump(state)
        result += self._with_own_fences(stmt, own)
        return state

    def _holds_all(self, barrier: Stmt, threads: Threads) -> bool:
        """Whether each of the threads that run it waits for all the others."""
        if not isinstance(barrier, Barrier) or barrier.count is None:
            return True
        return barrier.count.lo >= threads.size and not self.taint.in_operands(barrier)

    def _must_follow_an_acquire(self, stmt: SelfOrdered, state: Pending, parents: tuple[Stmt, ...]) -> bool:
        acquires = {touch: met for touch, met in state.items() if touch.acquires}
        if not acquires or isinstance(stmt, ByIssuer):
            return False
        return self._conflict(acquires, self.touches(stmt, parents)) is not None

    def _after_reads(
        self, reads: list[SharedAccess], state: Pending, threads: Threads, loc: Loc, result: list[Stmt]
    ) -> Pending:
        """Even a statement that synchronises reads its operands first."""
        return self._ordered(state, reads, [], threads, loc, result) | dict.fromkeys(reads, frozenset())

    def _lookups(self, stmt: SelfOrdered, parents: tuple[Stmt, ...]) -> list[SharedAccess]:
        """A prefetch or a warp's store orders only the tiles that it fills, and not those that hold its addresses."""
        tables = {buffer for buffer in read([stmt]) - written([stmt]) if buffer.scope == "shared"}
        if isinstance(stmt, ByIssuer) or not tables:
            return []
        return [touch for touch in self.touches(stmt, parents) if touch.access.buffer.root in tables]

    def _before_roles(self, rest: Block, state: Pending, parents: tuple[Stmt, ...], result: list[Stmt]) -> Pending:
        """One role may wait for another that is written after it, so all must meet before the first begins."""
        threads = self.context.threads_of(parents)
        common = {touch: met for touch, met in state.items() if touch.threads.contains(threads)}
        later = [touch for stmt in rest[1:] if _ranges_in(stmt) for touch in self.touches(stmt, parents)]
        if not self._conflict(common, later):
            return state
        return self._barrier(Barrier(loc=rest[0].loc), state, threads, result)

    def _ordered(
        self,
        state: Pending,
        ahead: list[SharedAccess],
        inside: list[Threads],
        threads: Threads,
        loc: Loc,
        result: list[Stmt],
    ) -> Pending:
        """Among the program's own roles, a barrier takes in no more threads than it must."""
        while pair := self._conflict(state, ahead, inside):
            first, end = min(touch.threads.first for touch in pair), max(touch.threads.end for touch in pair)
            both = Threads(first, end - first)
            if not (self.between_roles and both.size < threads.size and threads.contains(both) and both.are_whole()):
                return self._barrier(Barrier(loc=loc), state, threads, result)
            meeting: list[Stmt] = []
            state = self._barrier(Barrier(loc=loc), state, both, meeting)
            result.append(OnThreads(*both, tuple(meeting), loc=loc))
        return state

    def _conflict(
        self, state: Pending, touches: list[SharedAccess], inside: Sequence[Threads] = ()
    ) -> tuple[SharedAccess, SharedAccess] | None:
        """A conflict that lies within one of the ranges `inside` is settled there, without the other threads."""
        for old, met in state.items():
            buffer = old.access.buffer.root
            meetings = (*met, *inside)
            for new in () if old.by_hand else touches:
                if old.acquires or new.releases:
                    data = self.hazards.ordered_by_flag(old, new)
                    if data and not any(both.contains(data.threads) for both in meetings):
                        return old, new
                is_ordered = any(both.contains(old.threads) and both.contains(new.threads) for both in meetings)
                is_ordered |= buffer in self.between_roles and not old.threads.overlaps(new.threads)
                # The program cannot know which of its tiles lie over each other.
                is_overlaid = buffer.scope == "shared" and new.access.buffer.root is not buffer
                is_ordered |= buffer in self.left_to_user and not (old.by_tile_op or new.by_tile_op or is_overlaid)
                if not is_ordered and self.hazards.between(old, new):
                    return old, new
        return None

    def _barrier(self, barrier: Stmt, state: Pending, threads: Threads | None, result: list[Stmt]) -> Pending:
        state = self._fence(state, threads, barrier.loc, result, self._is_unseen_store)
        result.append(barrier)
        if threads is None:
            return state
        return {} if threads == self.context.block else {touch: met | {threads} for touch, met in state.items()}

    def _is_unseen_store(self, touch: SharedAccess) -> bool:
        access = touch.access
        is_threads_store = access.mode != "read" and not access.async_proxy and not touch.by_hand
        return is_threads_store and access.buffer.scope == "shared" and access.buffer.root in self.engine_tiles

    def _may_be_overtaken(self, touch: SharedAccess) -> bool:
        """An arrival may pass its warp's loads too, and TMA then overwrite what they have yet to read."""
        is_threads_load = not touch.access.async_proxy and touch.access.buffer.root in self.loaded_by_hand
        return self._is_unseen_store(touch) or (is_threads_load and touch.access.buffer.scope == "shared")

    def _fence(
        self,
        state: Pending,
        threads: Threads | None,
        loc: Loc,
        result: list[Stmt],
        needs_it: Callable[[SharedAccess], bool],
    ) -> Pending:
        """With no `threads`, it is not known which of them run the fence."""
        stores = [touch for touch, met in state.items() if FENCED not in met and needs_it(touch)]
        if not any(threads is None or threads.overlaps(touch.threads) for touch in stores):
            return state
        result.append(ProxyFence(loc=loc))
        return state | {
            touch: state[touch] | {FENCED} for touch in stores if threads and threads.contains(touch.threads)
        }

    def _with_own_fences(self, leaf: Stmt, touches: list[SharedAccess]) -> Block:
        """The fences inside a statement that the dataflow does not enter, and those that a reader must run."""
        stores = bool(self.between_roles) and any(map(self._may_be_overtaken, touches))
        if not stores and self.fenced_waits.isdisjoint(walk([leaf])):
            return (leaf,)

        def rule(stmt: Stmt) -> Block:
            before = [ProxyFence(loc=stmt.loc)] if stores and _hands_over(stmt) else []
            after = [ProxyFence(loc=stmt.loc)] if stmt in self.fenced_waits else []
            return *before, stmt, *after

        return transform([leaf], rule)

    def _check_inside(self, stmt: Stmt, touches: list[SharedAccess], parents: tuple[Stmt, ...]) -> None:
        """Finds the hazards within one store, or within a branch or loop on which the threads disagree."""
        if isinstance(stmt, Store):
            reads = {touch: frozenset[Threads]() for touch in touches if touch.access.mode == "read"}
            if self._conflict(reads, [touch for touch in touches if touch.access.mode != "read"]):
                value = Var("value", stmt.value.dtype)
                self.rewrites[stmt] = (Let(value, stmt.value, loc=stmt.loc), replace(stmt, value=value))
        elif isinstance(stmt, If) and len(stmt.then) == 1 and not stmt.otherwise and not stmt.then[0].blocks:
            step = stmt.then[0]
            self._check_inside(step, touches, parents)
            if split := self.rewrites.pop(step, None):
                self.rewrites[stmt] = converged(replace(stmt, then=split), self.taint) or (stmt,)
        elif self.taint.steers(stmt) and (pair := self._inner_conflict(stmt, parents)):
            if (uniform := converged(stmt, self.taint)) is not None:
                self.rewrites[stmt] = uniform
                return
            lines = f"lines {pair[0].loc.line} and {pair[1].loc.line}"
            cause = f"threads run this loop different numbers of times, so no barrier can order {lines}"
            if all(map(self.hazards.is_exact, pair)):
                raise ProgramError(cause, stmt.loc, "Give all threads the same trip count, and test inside the loop.")
            self.context.remarks.suspect("barrier", stmt.loc, f"{cause}, which may touch the same memory")

    def _inner_conflict(self, stmt: Stmt, parents: tuple[Stmt, ...]) -> tuple[SharedAccess, SharedAccess] | None:
        """Accesses by different statements, or by one in two iterations. The user's barriers there are trusted."""
        if any(isinstance(inner, Barrier) for inner in walk([stmt])):
            return None
        touches = self.touches(stmt, parents)
        repeats = any(isinstance(inner, LOOPS) for inner in walk([stmt]))
        for position, new in enumerate(touches):
            # Two iterations of one scatter have no order between threads to keep.
            earlier = [old for old in (touches if repeats else touches[:position]) if old is not new]
            if pair := self._conflict(dict.fromkeys(earlier, frozenset()), [new]):
                return pair
        return None


def _ranges_in(stmt: Stmt) -> list[Threads]:
    ranges = (Threads(inner.first, inner.count) for inner in walk([stmt]) if isinstance(inner, OnThreads))
    return [threads for threads in ranges if threads.are_whole()]


def _hands_over(stmt: Stmt) -> bool:
    return is_signal(stmt) or is_meeting(stmt)


def _fenced_waits(body: Block, engine_tiles: set[Buffer]) -> set[Stmt]:
    """The waits for stores that their own thread cannot fence: those of cp.async, and those from another block."""
    statements = list(walk(body))
    if any(isinstance(stmt, RemoteCopy) and stmt.dst.buffer.root in engine_tiles for stmt in statements):
        return {s for s in statements if isinstance(s, MbarrierOp | ClusterBarrier) and s.kind in ("wait", "sync")}
    if engine_tiles.isdisjoint(written(stmt for stmt in statements if stmt.by_hand and stmt.queue == "cp_async")):
        return set()
    on_barriers = [stmt for stmt in statements if isinstance(stmt, MbarrierOp)]
    followers = {stmt.barrier.buffer for stmt in on_barriers if stmt.kind == "arrive_after_copies"}
    return {stmt for stmt in on_barriers if stmt.kind == "wait" and stmt.barrier.buffer in followers}
