"""Skips a masking loop on the iterations where its mask keeps every element.

>>> from tests.passes import show
>>> show("guard_masks", '''
... for i, j in T.Parallel(64, 64):
...     s[i, j] = T.if_then_else(j < n, s[i, j], 0)
... ''')
+ if n <= 63:
    parallel s[i, j] = s[i, j] if j < n else 0.0
"""

from __future__ import annotations

from tilec.analysis.moves import inlined, only_store
from tilec.analysis.uniformity import divergence
from tilec.ir.context import Context
from tilec.ir.expr import FALSE, Expr, Op, is_op, linear, negate, op, terms_of
from tilec.ir.stmt import Block, If, Let, Parallel, Stmt, guarded, transform, written


def guard_masks(body: Block, context: Context) -> Block:
    """Legal since the loop changes nothing when the bound holds, and the bound is the same in every thread."""

    taint = divergence(body, context.kernel.thread)

    def rule(loop: Stmt) -> Block:
        if not isinstance(loop, Parallel) or (keeps := _keeping_condition(loop)) is None:
            return (loop,)
        is_named = any(var in keeps.variables for stmt in loop.body for var in stmt.binds)
        keeps_all = FALSE if is_named else _holds_throughout(keeps, loop)
        is_unknown = keeps_all == FALSE or taint.in_value(keeps_all)
        obstacle = "no bound on the loop's indices shows when it keeps everything" if is_unknown else None
        benefit = "skipped when its indices' bounds show that it keeps every element"
        if not context.decide("guard_masks", loop.loc, benefit, obstacle):
            return (loop,)
        return guarded(negate(keeps_all), [loop], loop.loc)

    return transform(body, rule)


def _keeping_condition(loop: Parallel) -> Expr | None:
    """When an iteration leaves its fragments as they are."""
    if not loop.body or any(buffer.scope != "fragment" for buffer in written(loop.body)):
        return None
    *bindings, last = loop.body
    if isinstance(last, If) and not last.otherwise and all(isinstance(stmt, Let) for stmt in bindings):
        return negate(inlined(last.condition, bindings))
    if (stmt := only_store(loop.body)) and is_op(stmt.value, "select") and stmt.place in stmt.value.args[1:]:
        condition, if_true, _ = stmt.value.args
        return condition if if_true == stmt.place else negate(condition)
    return None


def _holds_throughout(condition: Expr, loop: Parallel) -> Expr:
    """A condition without the loop's variables that implies `condition` in every iteration."""
    if condition.reads_memory:
        return FALSE
    if condition.variables.isdisjoint(loop.vars):
        return condition
    if not isinstance(condition, Op):
        return FALSE
    if condition.name in ("and", "or"):
        return op(condition.name, *(_holds_throughout(part, loop) for part in condition.args))
    if condition.name == "not" and isinstance(inner := condition.args[0], Op) and inner.name in ("and", "or"):
        opposite = op("or" if inner.name == "and" else "and", *map(negate, inner.args))
        return _holds_throughout(opposite, loop)
    if condition.name not in ("lt", "le") or condition.args[0].dtype not in ("int32", "int64"):
        return FALSE
    gap = condition.args[0] - condition.args[1]
    terms, offset = terms_of(gap)
    fixed = {term: k for term, k in terms.items() if term.variables.isdisjoint(loop.vars)}
    moving = linear(((term, k) for term, k in terms.items() if term not in fixed), offset, gap.dtype)
    if moving.hi >= 2**31:
        return FALSE
    greatest = linear(fixed.items(), int(moving.hi), gap.dtype)
    if gap.dtype.lowest <= greatest.lo and greatest.hi <= gap.dtype.highest:
        return op(condition.name, greatest, 0)
    # `63 - n` overflows where `j < n` does not, so each term stays on its own side.
    left = linear(((term, k) for term, k in fixed.items() if k > 0), int(moving.hi), gap.dtype)
    return op(condition.name, left, linear(((term, -k) for term, k in fixed.items() if k < 0), 0, gap.dtype))
