"""Integer divisions: those that round up do not overflow, and those of a loop go through a reciprocal."""

from __future__ import annotations

from dataclasses import replace

from tilec.backends.calls import helper
from tilec.dtypes import int32, uint32
from tilec.ir.context import Context
from tilec.ir.expr import Expr, Op, Var, is_op, terms_of
from tilec.ir.quotients import without_overflow
from tilec.ir.stmt import LOOPS, Block, For, Forever, Let, Stmt, transform, walk
from tilec.passes.launch_limits import sizes_of
from tilec.plan import Work

_RECIPROCAL = helper("DEVICE unsigned reciprocal(int d) { return 0xffffffffu / max(d, 1); }")
_QUOTIENT = helper("""
    // The product falls short of n / d by less than 1/2, so its whole part is the quotient or one less.
    DEVICE int quotient(int n, int d, unsigned reciprocal) {
      const int q = __umulhi(n, reciprocal);
      return q + (n - q * d >= d);
    }
""")
_REMAINDER = helper(
    "DEVICE int modulus(int n, int d, unsigned reciprocal) { return n - quotient(n, d, reciprocal) * d; }", _QUOTIENT
)


def round_up_safely(body: Block, work: Work, context: Context) -> Block:
    """Rewrites the quotients whose sums may overflow. Each launch checks the sums of sizes, and its number of tiles."""
    sizes = sizes_of(context.kernel) - {var for stmt in walk(context.kernel.body) for var in stmt.binds}
    sizes -= {*context.kernel.block, context.kernel.thread}

    def rule(expr: Expr) -> Expr:
        is_checked = is_op(expr, "floordiv") and sizes.issuperset(terms_of(expr.args[0])[0])
        return expr if is_checked or work.blocks in expr.variables else without_overflow(expr)

    return transform(body, lambda stmt: [stmt.map_operands(lambda expr: expr.rewrite(rule))])


def divide_by_reciprocals(role: Block, context: Context) -> Block:
    """Divides by a run-time size through its reciprocal, in the bindings at the top of a role's outermost loops.

    The GPU has no integer division, and the routine for one takes about a hundred cycles, which a persistent block pays
    several times between two tiles. Legal for 32-bit operands that are not negative; the others divide as before.
    """
    result: list[Stmt] = []
    for stmt in role:
        result += _loop_with_reciprocals(stmt, context) if isinstance(stmt, LOOPS) else [stmt]
    return tuple(result)


def _loop_with_reciprocals(loop: For | Forever, context: Context) -> Block:
    changing = {var for stmt in walk([loop]) for var in stmt.binds}
    reciprocals: dict[Expr, Var] = {}
    body: list[Stmt] = []

    def rule(expr: Expr) -> Expr:
        if not isinstance(expr, Op) or expr.name not in ("floordiv", "floormod") or expr.dtype is not int32:
            return expr
        n, d = expr.args
        if not d.variables or expr.reads_memory or not changing.isdisjoint(d.variables) or min(n.lo, d.lo) < 0:
            return expr
        inverse = reciprocals.setdefault(d, Var("inverse", uint32))
        name, divide = ("whole", _QUOTIENT) if expr.name == "floordiv" else ("rest", _REMAINDER)
        changing.add(result := Var.like(name, expr))  # a variable keeps the range, which a call would lose
        body.append(Let(result, divide(n, d, inverse), loc=loop.loc))
        return result

    for stmt in loop.body:
        body.append(replace(stmt, value=stmt.value.rewrite(rule)) if isinstance(stmt, Let) else stmt)
    if not reciprocals:
        return (loop,)
    context.remarks.applied("reciprocals", loop.loc, "each iteration's divisions by run-time sizes are multiplications")
    inverses = (Let(var, _RECIPROCAL(d, dtype=uint32), loc=loop.loc) for d, var in reciprocals.items())
    return *inverses, replace(loop, body=tuple(body))
