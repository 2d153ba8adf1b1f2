"""Whether two accesses can touch the same memory, and whether different threads can be behind them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tilec.analysis.slicing import may_wait
from tilec.analysis.uniformity import Taint
from tilec.errors import Loc
from tilec.hardware.targets import WARPGROUP
from tilec.inference.uses import guarded_accesses, static_counters
from tilec.ir.buffer import Access
from tilec.ir.context import Context, Threads
from tilec.ir.evaluate import evaluate, grid, is_enumerable
from tilec.ir.explicit import RemoteCopy, TmaCopy, WaitGroups
from tilec.ir.expr import Expr, Var, eq, le, linear, lt, terms_of
from tilec.ir.scheduled import TensorCopy, Wait
from tilec.ir.stmt import LOOPS, TILE_OPS, Atomic, Block, Extern, Parallel, Stmt, walk_paths
from tilec.ir.tmem import TmemMove, is_left_running, uses_tensor_memory
from tilec.plan.storage import Storage, overlap

LARGEST_FOOTPRINT = 1 << 17


def may_clash(a: Access, b: Access, storage: Storage, context: Context) -> bool:
    """Whether the order of two accesses can matter, going by their buffers alone."""
    if (a.mode == b.mode != "write" and a.update == b.update) or a.buffer.root.scope != b.buffer.root.scope:
        return False
    if a.buffer.scope == "shared":
        return storage.overlap(a.buffer, b.buffer)
    if a.buffer in context.columns and b.buffer in context.columns:
        return overlap(context.columns[a.buffer], context.columns[b.buffer])
    return context.memory(a.buffer) is context.memory(b.buffer)


@dataclass(frozen=True, eq=False)
class SharedAccess:
    """An access to memory that threads share, in terms of the thread's number and of the counters it runs through."""

    access: Access
    threads: Threads
    counters: dict[Var, int]
    conditions: tuple[Expr, ...]
    loc: Loc
    by_hand: bool = False  # it ends at the program's own wait, and until then no barrier orders it
    by_tile_op: bool = False  # the compiler chooses which thread makes it
    acquires: bool = False
    releases: bool = False


def shared_accesses(
    stmt: Stmt, parents: Sequence[Stmt], threads: Threads, context: Context, whole: bool
) -> list[SharedAccess]:
    """The touches of a statement; unless `whole`, without those of the statements inside it."""
    touches = []
    # Tensor memory that the compiler has added changes hands through channels.
    scopes = ("shared", "global", *(["tmem"] if bool(context.tmem) and uses_tensor_memory(context.kernel.body) else []))
    seen: set[tuple[Access, Stmt]] = set()  # a long formula reads the same element many times
    for access, owner, inner, conditions in guarded_accesses((stmt if whole else stmt.map_blocks(lambda _: ()),)):
        if access.buffer.scope not in scopes or access.buffer in context.kernel.mbarriers or (access, owner) in seen:
            continue
        seen.add((access, owner))
        path, running = (*parents, *inner), context.threads_of([*parents, *inner]) if inner else threads
        counters = dict(reversed(static_counters(path).items()))
        loop = next((parent for parent in inner if isinstance(parent, Parallel)), None)
        if loop is not None and loop.layout is not None and access.indices is not None:
            register, thread = Var.counter("register", loop.layout.registers), context.kernel.thread - running.first
            values = {
                var: var * 0 + at for var, at in zip(loop.vars, loop.layout.element(thread, register), strict=True)
            }
            conditions = [condition.substitute(values) for condition in conditions]
            conditions += [
                test for at, n in zip(values.values(), loop.shape, strict=True) for test in (le(0, at), lt(at, n))
            ]
            if access.mode != "read":
                conditions += [eq(digit, 0) for digit in loop.layout.replica_digits(thread)]
            access = replace(access, indices=tuple(index.substitute(values) for index in access.indices))
            counters = {register: loop.layout.registers, **counters}
        by_hand = is_left_running(owner) or any(parent.by_hand for parent in inner)
        touch = SharedAccess(access, running, counters, tuple(conditions), owner.loc, by_hand)
        if loop is not None or _is_tile_op(owner):
            touch = replace(touch, by_tile_op=True)
        if isinstance(owner, Atomic | Extern) and (access.mode == "atomic" or access.indices is None):
            touch = replace(touch, acquires=owner.acquires, releases=owner.releases)
        touches.append(touch)
    return touches


def _is_tile_op(stmt: Stmt) -> bool:
    """A wait stands for the work that it ends."""
    if isinstance(stmt, WaitGroups):
        return stmt.on == "tma_store"
    return isinstance(stmt, (*TILE_OPS, TensorCopy, TmaCopy, RemoteCopy, TmemMove, Wait))


class Hazards:
    def __init__(self, body: Block, taint: Taint, storage: Storage, context: Context) -> None:
        self._storage, self._context, self._taint = storage, context, taint
        self._changing = {
            var
            for stmt, parents in walk_paths(body)
            for var in stmt.binds
            if stmt.blocks or any(isinstance(parent, (*LOOPS, Parallel)) for parent in parents)
        }
        self._polled = {
            stmt.place.buffer.root
            for stmt, parents in walk_paths(body)
            if isinstance(stmt, Atomic) and stmt.result and any(map(may_wait, parents))
        }
        self._known: dict[tuple[SharedAccess, SharedAccess], bool] = {}

    def between(self, a: SharedAccess, b: SharedAccess) -> bool:
        """Whether two different threads, or a thread and an engine, may meet at one place."""
        if not may_clash(a.access, b.access, self._storage, self._context):
            return False
        if a.access.mode == b.access.mode == "atomic" and a.access.buffer.root in self._polled:
            return False  # a thread that waits for a flag would never reach a barrier before the flag's store
        if a.access.buffer.scope == "tmem" and not (a.access.async_proxy or b.access.async_proxy):
            # Each warp reaches only its own lanes, and has waited for its loads and stores.
            return max(a.threads.end, b.threads.end) - min(a.threads.first, b.threads.first) > WARPGROUP
        if a.access.indices is None or b.access.indices is None or a.access.buffer is not b.access.buffer:
            return True
        if any(x.hi < y.lo or y.hi < x.lo for x, y in zip(a.access.indices, b.access.indices, strict=True)):
            return False
        if (a, b) not in self._known:
            self._known[a, b] = self._threads_meet(a, b)
        return self._known[a, b]

    def ordered_by_flag(self, old: SharedAccess, new: SharedAccess) -> SharedAccess | None:
        """The access of a tile operation that must precede a release, or follow an acquire, by one of its threads.

        The other threads need a barrier for that. Threads outside the operation's range are the program's to order.
        """
        if old.acquires and new.by_tile_op:
            flag, data = old, new
        elif new.releases and old.by_tile_op:
            flag, data = new, old
        else:
            return None
        if flag.access.buffer.scope == "global" and data.access.buffer.scope != "global":
            return None
        thread, numbers = self._context.kernel.thread, np.arange(flag.threads.first, flag.threads.end)
        runs = (numbers >= data.threads.first) & (numbers < data.threads.end)
        for condition in flag.conditions:
            if is_enumerable(condition, [thread]):
                runs = runs & evaluate(condition, {thread: numbers})
        return data if runs.any() else None

    def is_exact(self, touch: SharedAccess) -> bool:
        """Whether enumeration sees all that decides where, and if, the access happens."""
        variables = [self._context.kernel.thread, *self._enumerated(touch)]
        indices = touch.access.indices
        return indices is not None and all(is_enumerable(expr, variables) for expr in (*indices, *touch.conditions))

    def _enumerated(self, touch: SharedAccess) -> dict[Var, int]:
        used: set[Var] = set().union(*(index.variables for index in touch.access.indices or ()))
        chosen: dict[Var, int] = {}
        for var, extent in touch.counters.items():
            if var in used and touch.threads.size * math.prod(chosen.values()) * extent <= LARGEST_FOOTPRINT:
                chosen[var] = extent
        return chosen

    def _is_fixed(self, term: Expr, touch: SharedAccess) -> bool:
        """A touch's own counter of registers is bound by no statement, and changes all the same."""
        changes = any(var in self._changing or var in touch.counters for var in term.variables)
        return not (changes or term.reads_memory or self._taint.in_value(term))

    def _threads_meet(self, a: SharedAccess, b: SharedAccess) -> bool:
        """Each index is a part that is enumerated, and a rest of which only a divisor is known."""
        assert a.access.indices is not None and b.access.indices is not None
        thread = self._context.kernel.thread
        spaces = [{thread: touch.threads.size, **self._enumerated(touch)} for touch in (a, b)]
        values = [grid(list(space), list(space.values())) for space in spaces]
        for touch, own in zip((a, b), values, strict=True):
            own[thread] = own[thread] + touch.threads.first
        keys: list[Any] = [0, 0]
        for pair in zip(a.access.indices, b.access.indices, strict=True):
            (left, left_offset), (right, right_offset) = map(terms_of, pair)
            for term in [term for term, k in left.items() if right.get(term) == k and self._is_fixed(term, a)]:
                del left[term], right[term]
            one, other = (
                linear(left.items(), left_offset, pair[0].dtype),
                linear(right.items(), right_offset, pair[1].dtype),
            )
            if one.hi < other.lo or other.hi < one.lo:
                return False
            modulus, parts = 0, []
            for terms, offset, own in zip((left, right), (left_offset, right_offset), values, strict=True):
                known = {term: k for term, k in terms.items() if is_enumerable(term, own)}
                modulus = math.gcd(modulus, *(k * term.multiple for term, k in terms.items() if term not in known))
                parts.append(sum((evaluate(term, own) * k for term, k in known.items()), np.int64(offset)))
            with np.errstate(over="ignore"):  # a hash: a collision only costs a barrier
                keys = [
                    key * np.int64(0x1F3D5B79A1) + (p % modulus if modulus else p)
                    for key, p in zip(keys, parts, strict=True)
                ]

        sides = []
        for touch, space, own, key in zip((a, b), spaces, values, keys, strict=True):
            active = np.ones(tuple(space.values()), bool)
            for condition in touch.conditions:
                if is_enumerable(condition, own):
                    active = active & evaluate(condition, own)
            sides.append(
                (np.broadcast_to(key, active.shape)[active], np.broadcast_to(own[thread], active.shape)[active])
            )
        common = np.intersect1d(sides[0][0], sides[1][0])
        places, threads = (np.concatenate([side[n][np.isin(side[0], common)] for side in sides]) for n in (0, 1))
        order = np.argsort(places, kind="stable")
        return bool(((np.diff(places[order]) == 0) & (np.diff(threads[order]) != 0)).any())
