"""Joins the barriers that several roles write without a count into one barrier for the whole block.

    if tx < 128: produce(); T.sync_threads()       both wait at the same barrier,
    else:        T.sync_threads(); consume()       so `consume` sees what `produce` wrote

That is what a program means if it places its own barriers, or gives the barrier a number. Where the compiler orders the
roles, or only one role has such a barrier, it is for that role's threads alone.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from dataclasses import replace

from tilec.analysis.slicing import is_return
from tilec.analysis.uniformity import Taint
from tilec.ir.context import Context, Threads
from tilec.ir.expr import Expr
from tilec.ir.stmt import Barrier, Block, OnThreads, Stmt, replace_statements, walk


def join_role_barriers(body: Block, divergence: Taint, context: Context) -> Block:
    by_number: defaultdict[Expr | None, dict[Barrier, Threads]] = defaultdict(dict)
    for stmt, _, threads in context.walk(body):
        if isinstance(stmt, Barrier) and stmt.count is None and (stmt.number or not context.options.insert_barriers):
            by_number[stmt.number][stmt] = threads
    # What follows a role that ends its threads is, in effect, another role.
    ending = {
        Threads(stmt.first, stmt.count)
        for stmt in walk(body)
        if isinstance(stmt, OnThreads) and any(map(is_return, stmt.body))
    }
    joined: dict[Stmt, list[Stmt]] = {}
    for barriers in by_number.values():
        ranges = set(barriers.values())
        has_two_roles = any(not a.overlaps(b) for a, b in itertools.combinations(ranges, 2))
        # Threads that are no range, such as those on both sides of one, are a role too.
        has_scattered_role = len(ranges) > 1 and any(map(divergence.controls, barriers))
        if has_two_roles or has_scattered_role or (len(ranges) > 1 and ranges & ending):
            joined |= {barrier: [replace(barrier, whole_block=True)] for barrier in barriers}
    return replace_statements(body, joined) if joined else body
