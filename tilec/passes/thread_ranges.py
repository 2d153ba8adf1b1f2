"""Finds the range of threads that each tile operation belongs to, and gives each fragment one such range.

>>> from tests.passes import show
>>> show("assign_thread_ranges", '''
... if tx < 64:
...     T.clear(a)
... else:
...     T.clear(b)
... ''')
- if thread < 64:
+ on threads 0 to 63:
    parallel a[i, j] = 0.0
- else:
+ on threads 64 to 127:
    parallel b[i, j] = 0.0
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tilec.analysis.slicing import escapes, is_return
from tilec.analysis.uniformity import divergence
from tilec.errors import Loc, ProgramError
from tilec.ir.buffer import Buffer
from tilec.ir.context import Context, Threads
from tilec.ir.evaluate import evaluate, is_enumerable
from tilec.ir.explicit import ATOMS, RemoteCopy, Semaphore, TmaCopy, atom_fragments
from tilec.ir.expr import TRUE, Expr, all_of, conjuncts, negate
from tilec.ir.scheduled import Instruction
from tilec.ir.stmt import (
    TILE_OPS,
    Barrier,
    Block,
    If,
    OnThreads,
    Parallel,
    Stmt,
    guarded,
    read,
    redirect,
    replace_statements,
    touched,
    transform,
    walk,
    written,
)
from tilec.ir.tmem import Issued
from tilec.layout.fragment import FragmentLayout
from tilec.passes.role_barriers import join_role_barriers

_HOLDERS = (*TILE_OPS, *ATOMS)  # the statements in which each thread has its own part of a fragment


def assign_thread_ranges(body: Block, context: Context) -> Block:
    body = _with_ranges(body, context.block, context)
    taint = divergence(body, context.kernel.thread)
    for stmt, parents, _ in context.walk(body):
        if _is_shared_work(stmt) and (branch := next(filter(taint.steers, parents), None)):
            raise ProgramError(
                f"the threads that reach this tile operation depend on line {branch.loc.line}, where they may disagree",
                stmt.loc,
                "A tile operation is shared by the whole block, or by one range of it such as `if tx < 128:`.",
                "Say which threads issue a copy each with leader_scope_threads, or make the test the same in all."
                if isinstance(stmt, TmaCopy)
                else "Move the test inside a T.Parallel loop, or make its value the same in every thread.",
            )
    return settle_homes(join_role_barriers(body, taint, context), context)


def settle_homes(body: Block, context: Context) -> Block:
    if any(isinstance(stmt, (OnThreads, *ATOMS)) for stmt in walk(body)):
        while moves := _moves_home(body, context):
            body = replace_statements(body, moves)
        body = _one_fragment_a_range(body, context)
    return body


def _is_shared_work(stmt: Stmt) -> bool:
    is_common_copy = isinstance(stmt, TmaCopy) and stmt.scope is None
    return is_common_copy or isinstance(stmt, (*TILE_OPS, RemoteCopy, Issued, Semaphore))


def _is_collective(block: Block) -> bool:
    """Whether it matters to a statement in here which threads run it together."""
    return any(isinstance(stmt, (*TILE_OPS, Instruction, Barrier)) for stmt in walk(block))


def _with_ranges(block: Block, threads: Threads, context: Context) -> Block:
    result: list[Stmt] = []
    for stmt in block:
        ranged = _branch_by_range(stmt, threads, context) if isinstance(stmt, If) and _is_collective((stmt,)) else None
        if isinstance(stmt, Parallel):
            result.append(stmt)
        elif ranged is None:
            result.append(stmt.map_blocks(lambda inner: _with_ranges(inner, threads, context)))
        else:
            result.extend(ranged)
    return tuple(result)


def _branch_by_range(branch: If, threads: Threads, context: Context, among: Expr = TRUE) -> list[Stmt] | None:
    """`among` picks the threads that reach the branch, if they are not a range."""
    thread, parts, loc = context.kernel.thread, conjuncts(branch.condition), branch.loc
    on_thread = all_of(part for part in parts if is_enumerable(part, [thread]))
    rest = all_of(part for part in parts if not is_enumerable(part, [thread]))
    if on_thread == TRUE or escapes(transform([branch], lambda stmt: [] if is_return(stmt) else [stmt])):
        return None
    passing, failing = (all_of([among, test]) for test in (on_thread, negate(on_thread)))
    left: Block = ()  # for the threads that pass the test on their number, and fail the rest
    if rest != TRUE and branch.otherwise:
        left = tuple(_by_range(passing, transform(branch.otherwise, lambda s: [replace(s)]), threads, context, loc))
        if _is_collective(left) and len(_chosen(failing, threads, context)):
            return None
        left = branch.otherwise if _is_collective(left) else left
    arms = (passing, guarded(rest, branch.then, loc, left)), (failing, branch.otherwise)
    return [stmt for test, body in arms for stmt in _by_range(test, body, threads, context, loc)]


def _chosen(test: Expr, threads: Threads, context: Context) -> list[int]:
    numbers = np.arange(threads.first, threads.end)
    return [*numbers[np.broadcast_to(evaluate(test, {context.kernel.thread: numbers}), numbers.shape)].tolist()]


def _by_range(test: Expr, body: Block, threads: Threads, context: Context, loc: Loc) -> Sequence[Stmt]:
    if not (chosen := _chosen(test, threads, context)) or not body:
        return ()
    if (inner := Threads(chosen[0], len(chosen))) == threads:
        return _with_ranges(body, threads, context)
    if chosen[-1] == inner.end - 1:
        return [OnThreads(*inner, ranged, loc=loc)] if (ranged := _with_ranges(body, inner, context)) else ()
    # The next arm of an `elif` may pick a range again.
    is_arm = len(body) == 1 and _is_collective(body)
    arms = _branch_by_range(body[0], threads, context, test) if is_arm and isinstance(body[0], If) else None
    return [If(test, body, loc=loc)] if arms is None else arms


def _homes(body: Block, context: Context) -> dict[Buffer, list[Threads]]:
    """For each fragment, the narrowest ranges that use it."""
    ranges: dict[Buffer, set[Threads]] = {}
    exposed = atom_fragments(body)
    for stmt, _, threads in context.walk(body):
        if isinstance(stmt, _HOLDERS):
            for fragment in (buffer for buffer in touched([stmt]) if buffer.scope == "fragment"):
                ranges.setdefault(fragment, set()).add(threads)
                layout = context.kernel.layouts[fragment][0] if fragment in exposed else None
                if (
                    isinstance(layout, FragmentLayout)
                    and threads.size > layout.threads
                    and threads.size % layout.threads
                ):
                    ranges[fragment].add(Threads(threads.first, layout.threads))
    return {
        fragment: sorted(one for one in used if not any(one != other and one.contains(other) for other in used))
        for fragment, used in ranges.items()
    }


def _moves_home(body: Block, context: Context) -> dict[Stmt, list[Stmt]]:
    """An operation on more threads than hold its fragment runs on the holders instead."""
    homes, moves = _homes(body, context), dict[Stmt, list[Stmt]]()
    for stmt, _, threads in context.walk(body):
        for fragment in touched([stmt]) if isinstance(stmt, _HOLDERS) else ():
            inside = [home for home in homes.get(fragment, ()) if threads.contains(home) and home != threads]
            if len(inside) > 1 and any(buffer.scope != "fragment" for buffer in written([stmt])):
                raise ProgramError(
                    f"{inside[0]} and {inside[1]} each have their own `{fragment.name}`, and this line names neither",
                    stmt.loc,
                    "Move the line under the range that it is meant for.",
                )
            if inside:
                moves[stmt] = [OnThreads(*home, (replace(stmt),), loc=stmt.loc) for home in inside]
    return moves


def _one_fragment_a_range(body: Block, context: Context) -> Block:
    copies = {
        fragment: {home: replace(fragment) for home in homes}
        for fragment, homes in _homes(body, context).items()
        if len(homes) > 1
    }
    given = context.kernel.layouts
    inherited = {new: given[old] for old, news in copies.items() if old in given for new in news.values()}
    context.kernel = replace(context.kernel, layouts={**given, **inherited})
    renamed: dict[Stmt, Block] = {}
    for stmt, parents, threads in context.walk(body):
        if (isinstance(stmt, TILE_OPS) or not stmt.blocks) and not any(isinstance(p, TILE_OPS) for p in parents):
            own = {old: new for old, news in copies.items() for home, new in news.items() if home.contains(threads)}
            renamed[stmt] = redirect([stmt], own)
    body = replace_statements(body, renamed)
    unset = read(body) - written(body)
    for stmt, _, threads in context.walk(body):
        for access in stmt.accesses():
            clones = (clone for news in copies.values() for clone in news.values())
            if access.buffer in unset and (access.buffer in copies or access.buffer in clones):
                raise ProgramError(
                    f"{threads} read `{access.buffer.name}`, which only other threads have written",
                    stmt.loc,
                    "A fragment lives in the registers of one range of threads. Pass it on through a shared tile.",
                )
    return body
