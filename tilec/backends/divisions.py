"""Integer divisions: those that round up do not overflow, and a loop repeats as few as it can."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field

from tilec.backends.calls import helper, is_pure
from tilec.dtypes import int32, uint32
from tilec.ir.context import Context
from tilec.ir.expr import Expr, Op, Var, eq, is_op, op, select, terms_of
from tilec.ir.quotients import without_overflow
from tilec.ir.stmt import LOOPS, Block, For, Let, Stmt, transform, walk
from tilec.passes.launch_limits import sizes_of
from tilec.plan import Work

_DIVISIONS = ("floordiv", "floormod", "truncdiv", "truncmod")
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
_SIGNED_QUOTIENT = helper(
    """
    // Rounds down. The complement of a negative number is not negative, and has the complement of its quotient.
    DEVICE int signed_quotient(int n, int d, unsigned reciprocal) {
      return quotient(n ^ n >> 31, d, reciprocal) ^ n >> 31;
    }
    """,
    _QUOTIENT,
)
_SIGNED_REMAINDER = helper(
    """
    DEVICE int signed_modulus(int n, int d, unsigned reciprocal) {
      return n - (unsigned)signed_quotient(n, d, reciprocal) * d;
    }
    """,
    _SIGNED_QUOTIENT,
)
_DIVIDE = {"floordiv": _QUOTIENT, "floormod": _REMAINDER}
_DIVIDE_SIGNED = {"floordiv": _SIGNED_QUOTIENT, "floormod": _SIGNED_REMAINDER}


def round_up_safely(body: Block, work: Work, context: Context) -> Block:
    """Rewrites the quotients whose sums may overflow. Each launch checks the sums of sizes, and its number of tiles."""
    sizes = sizes_of(context.kernel) - {var for stmt in walk(context.kernel.body) for var in stmt.binds}
    sizes -= {*context.kernel.block, context.kernel.thread}

    def rule(expr: Expr) -> Expr:
        is_checked = is_op(expr, "floordiv") and sizes.issuperset(terms_of(expr.args[0])[0])
        return expr if is_checked or work.blocks in expr.variables else without_overflow(expr)

    if all(rule(node) is node for node in _divisions(body)):
        return body
    return transform(body, lambda stmt: [stmt.map_operands(lambda expr: expr.rewrite(rule))])


def _divisions(body: Block) -> Iterator[Expr]:
    """Each distinct one, once."""
    seen: set[Expr] = set()
    pending = [expr for stmt in walk(body) for expr in stmt.expressions()]
    while pending:
        if (expr := pending.pop()).args and expr not in seen:
            seen.add(expr)
            pending += expr.args
            if isinstance(expr, Op) and expr.name in _DIVISIONS:
                yield expr


def divide_once(role: Block, context: Context) -> Block:
    """Computes a division by a run-time value outside the loops that do not change it, or else through a reciprocal.

    >>> from tests.passes import show_cuda
    >>> show_cuda("divide_once", '''
    ... for k in T.serial(64):
    ...     C[k, tx] = k // T.max(n, 1)
    ... ''')
    + const unsigned inverse = reciprocal(max(n, 1));
      for (int k = 0; k < 64; ++k) {
    -   C[k * 256 + thread] = (float)(k / max(n, 1));
    +   const int whole = quotient(k, max(n, 1), inverse);
    +   C[k * 256 + thread] = (float)whole;
      }

    The GPU has no integer division, and the routine for one takes about a hundred cycles. nvcc moves none out of a
    branch, so each bounds test would have its own. A reciprocal serves 32-bit operands whose divisor is not negative.
    """
    return _Divider(context).block(role, None) if any(map(_is_slow, _divisions(role))) else role


def may_divide_by_zero(expr: Expr, context: Context) -> bool:
    """Such a value may not be computed ahead of its tests: nvcc takes a division as a promise about the divisor."""
    return any(_is_slow(node) and context.least(node.args[1]) <= 0 for node in expr.walk())


def _is_slow(expr: Expr) -> bool:
    is_division = isinstance(expr, Op) and expr.name in _DIVISIONS
    return is_division and expr.dtype.is_integer and bool(expr.args[1].variables)


@dataclass
class _Scope:
    """A block, as far as it has been rewritten."""

    owner: Stmt | None
    statements: list[Stmt] = field(default_factory=list)
    names: dict[Expr, Var] = field(default_factory=dict)


class _Divider:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._scopes: list[_Scope] = []
        self._depths: dict[Var, int] = {}
        self._unrolled: set[Var] = set()  # the counters that nvcc turns into constants
        self._loc = context.kernel.loc

    def block(self, block: Block, owner: Stmt | None) -> Block:
        self._scopes.append(scope := _Scope(owner))
        self._bind(owner.binds if owner else [])
        if isinstance(owner, For) and owner.kind == "unrolled":
            self._unrolled.add(owner.var)
        for stmt in block:
            self._loc = stmt.loc
            stmt = stmt.map_operands(lambda expr: expr.rewrite(self._cheaper))
            scope.statements.append(stmt.map_blocks(functools.partial(self.block, owner=stmt)))
            self._bind([] if stmt.blocks else stmt.binds)
        return tuple(self._scopes.pop().statements)

    def _bind(self, variables: list[Var]) -> None:
        scope = self._scopes[-1]
        for var in variables:
            self._depths[var] = len(self._scopes) - 1
            scope.names = {value: name for value, name in scope.names.items() if var not in value.variables}

    def _loop_without(self, expr: Expr, innermost: int) -> int | None:
        """The depth of the outermost loop's body, down to `innermost`, in which the value stays the same."""
        first = max((self._depths.get(var, 0) for var in expr.variables), default=0) + 1
        loops = (depth for depth in range(first, innermost + 1) if isinstance(self._scopes[depth].owner, LOOPS))
        return next(loops, None) if is_pure(expr) else None

    def _named(self, var: Var, value: Expr, depth: int) -> Var:
        scope = self._scopes[depth]
        if value not in scope.names:
            scope.names[value] = var
            scope.statements.append(Let(var, value, loc=self._loc))
            self._depths[var] = depth
        return scope.names[value]

    def _home(self, division: Expr) -> int:
        """Before a loop; or outside the branches of an unrolled one, where nvcc finds the iterations that agree."""
        here = len(self._scopes) - 1
        if (loop := self._loop_without(division, here)) is not None:
            return loop - 1
        depth = max((self._depths.get(var, 0) for var in division.variables), default=0)
        owner = self._scopes[depth].owner
        return depth if isinstance(owner, For) and owner.kind == "unrolled" and is_pure(division) else here

    def _cheaper(self, division: Expr) -> Expr:
        if not _is_slow(division) or division.args[1].variables <= self._unrolled:
            return division
        assert isinstance(division, Op)
        (n, d), home = division.args, self._home(division)
        least = self._context.least(d)
        is_quotient = division.name.endswith("div")
        has_reciprocal = division.dtype is int32 and least >= 0 and division.name.startswith("floor")
        value: Expr
        if has_reciprocal and (loop := self._loop_without(d, home)) is not None:
            inverse = self._named(Var("inverse", uint32), _RECIPROCAL(d, dtype=uint32), loop - 1)
            value = (_DIVIDE if n.lo >= 0 else _DIVIDE_SIGNED)[division.name](n, d, inverse)
            benefit = "each iteration's divisions by run-time sizes are multiplications"
            self._context.remarks.applied(
                "reciprocals", (self._scopes[loop].owner or self._context.kernel).loc, benefit
            )
        elif home < len(self._scopes) - 1:  # where it now stands, nothing has tested the divisor
            value = division.with_args([n, op("max", d, 1) if least >= 0 else select(eq(d, 0), 1, d)])
        else:
            return division
        # A variable keeps the range, which a call would lose.
        return self._named(Var.like("whole" if is_quotient else "rest", division), value, home) if is_pure(n) else value
