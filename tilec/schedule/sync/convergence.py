"""Opens up a branch or loop on which threads disagree, so that all of them can reach a barrier between its steps."""

from __future__ import annotations

from dataclasses import replace

from tilec.analysis.uniformity import Taint
from tilec.dtypes import bool_
from tilec.ir.buffer import Buffer
from tilec.ir.expr import TRUE, Expr, Var, all_of, as_expr, lt, negate
from tilec.ir.stmt import Block, For, Forever, If, Jump, Let, Stmt, guarded, store, walk

MOST_ITERATIONS = 4096  # of a loop that every thread runs in full


def converged(stmt: Stmt, taint: Taint) -> Block | None:
    """The same work with control flow that all threads share, and each step under its own test."""
    bound = {var for inner in walk([stmt]) for var in inner.binds}
    for inner in walk([stmt]):
        if isinstance(inner, Forever | Jump):
            return None
        if (
            isinstance(inner, For)
            and inner.extent.hi > MOST_ITERATIONS
            and (taint.steers(inner) or inner.extent.variables & bound)
        ):
            return None
    return _predicated((stmt,), TRUE)


def _predicated(block: Block, active: Expr) -> Block:
    result: list[Stmt] = []
    for stmt in block:
        loc = stmt.loc
        if isinstance(stmt, If):
            taken = all_of([active, stmt.condition])
            if taken.reads_memory:
                result.append(Let(var := Var("taken", bool_), taken, loc=loc))
                taken = var
            result += _predicated(stmt.then, taken) + _predicated(stmt.otherwise, all_of([active, negate(taken)]))
        elif isinstance(stmt, For):
            extent = stmt.extent if stmt.extent.hi > MOST_ITERATIONS else as_expr(int(stmt.extent.hi))
            body = _predicated(stmt.body, all_of([active, lt(stmt.var, stmt.extent)]))
            result.append(replace(stmt, extent=extent, body=body, kind="serial"))
        else:
            # What a step binds must outlive its test, so it passes through a variable.
            kept = {var: Buffer.new(var.name, (), var.dtype, "local", loc)[()] for var in stmt.binds}
            result += [store(place, 0, loc) for place in kept.values()]
            result += guarded(active, [stmt, *(store(place, var, loc) for var, place in kept.items())], loc)
            result += [Let(var, place, loc=loc) for var, place in kept.items()]
    return tuple(result)
