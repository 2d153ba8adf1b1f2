"""Turns what `T.assume` promises at one line into facts that hold wherever their variables have values."""

from __future__ import annotations

from tilec.frontend.builder import Builder
from tilec.ir.expr import Expr, conjuncts, negate, op
from tilec.ir.stmt import If, Jump, Stmt, walk


def note_assumption(promise: Expr, builder: Builder) -> None:
    """Keeps each part that is about one named value at most, besides sizes and block indices.

    The schedule may compute two values in different iterations, and a relation between them would not survive that.
    """
    if (draft := builder.draft) is None:
        return
    bound = {var for scope in builder.scope.lineage() if scope.kind != "host" for var in scope.variables}
    inner = bound - set(draft.block)
    for part in conjuncts(promise):
        fact = _unless_not_reached(part, builder)
        if fact is not None and not fact.reads_memory:
            named = fact.variables & inner
            if len(named) <= 1 and named <= part.variables and draft.thread not in named:
                draft.assumptions.append(fact)


def _unless_not_reached(promise: Expr, builder: Builder) -> Expr | None:
    """The promise, or else a reason why its line does not run once its variables are bound. None if that is unknown."""
    fact = promise
    for scope in builder.scope.lineage():
        for earlier in reversed(scope.statements):
            if not earlier.blocks and not promise.variables.isdisjoint(earlier.binds):
                return fact
            if isinstance(earlier, If) and _only_jumps(earlier):
                fact = op("or", fact, earlier.condition)
            elif _may_jump(earlier):
                return None
        if scope.kind == "kernel":
            return fact
        if scope.condition is None:
            return None
        fact = op("or", fact, negate(scope.condition))
    return None


def _only_jumps(branch: If) -> bool:
    return not branch.otherwise and len(branch.then) == 1 and isinstance(branch.then[0], Jump)


def _may_jump(stmt: Stmt) -> bool:
    return any(isinstance(inner, Jump) for inner in walk([stmt]))
