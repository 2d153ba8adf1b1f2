"""Turns index expressions and conditions into linear constraints on two runs of a kernel's code."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Set

from tilec.dtypes import int32, int64
from tilec.ir.expr import FALSE, TRUE, Const, Expr, Op, Sum, Var, as_int, conjuncts, is_op, negate
from tilec.runtime.aliasing.integers import ONE, Row, combine, may_hold

SIDES = (0, 1)


class Constraints:
    """Each side has its own value of a variable, unless that is in `shared`.

    What is not linear becomes an unknown, or is left out. So there may be too many solutions, but never too few.
    """

    def __init__(self, shared: Set[Var]) -> None:
        self.is_exact = True
        self._shared = shared
        self._rows: list[Row] = []
        self._known: dict[Hashable, Row] = {}
        self._numbers = itertools.count(ONE + 1)

    def may_hold(self) -> bool:
        return may_hold(self._rows)

    def may_differ(self, a: Row, b: Row) -> bool:
        gaps = (combine((a, sign), (b, -sign), ({ONE: -1}, 1)) for sign in (1, -1))
        return any(may_hold([*self._rows, gap]) for gap in gaps)

    def unknown(self, lo: float, hi: float) -> Row:
        row = {next(self._numbers): 1}
        if math.isfinite(lo):
            self.at_most({ONE: int(lo)}, row)
        if math.isfinite(hi):
            self.at_most(row, {ONE: int(hi)})
        return row

    def at_most(self, a: Row, b: Row, gap: int = 0) -> None:
        """a + gap <= b"""
        self._rows.append(combine((b, 1), (a, -1), ({ONE: -gap}, 1)))

    def equal(self, a: Row, b: Row) -> None:
        self.at_most(a, b)
        self.at_most(b, a)

    def overlap(self, a: Row, a_bytes: int, b: Row, b_bytes: int) -> None:
        """The elements at these two addresses have a byte in common."""
        self.at_most(a, b, 1 - b_bytes)
        self.at_most(b, a, 1 - a_bytes)

    def require(self, condition: Expr, side: int) -> None:
        for part in conjuncts(condition):
            if part == FALSE:
                self._rows.append({ONE: -1})
            elif is_op(part, "not") and is_op(part.args[0], "or"):
                for alternative in part.args[0].args:
                    self.require(negate(alternative), side)
            elif isinstance(part, Op) and part.name in ("lt", "le", "eq") and part.args[0].dtype.is_integer:
                a, b = (self.value(arg, side) for arg in part.args)
                self.at_most(a, b, int(part.name == "lt"))
                if part.name == "eq":
                    self.at_most(b, a)
            elif part != TRUE:
                self.is_exact = False

    def value(self, expr: Expr, side: int) -> Row:
        if isinstance(expr, Const):
            return {ONE: int(expr.value)}
        if isinstance(expr, Sum):
            terms = ((self.value(arg, side), k) for arg, k in zip(expr.args, expr.factors, strict=True))
            return combine(({ONE: expr.offset}, 1), *terms)
        if _keeps_value(expr):
            return self.value(expr.args[0], side)
        key = (expr, None if expr.variables <= self._shared else side)
        if key not in self._known:
            self._known[key] = self._term(expr, side)
        return self._known[key]

    def _term(self, expr: Expr, side: int) -> Row:
        is_division = (is_op(expr, "floordiv") or is_op(expr, "floormod")) and expr.dtype in (int32, int64)
        if not is_division or (divisor := as_int(expr.args[1]) or 0) <= 0:
            self.is_exact &= isinstance(expr, Var)
            return self.unknown(expr.lo, expr.hi)
        whole = self.value(expr.args[0], side)
        key = (frozenset(whole.items()), divisor)
        if key not in self._known:
            self._known[key] = self.unknown(-math.inf, math.inf)
            rest = combine((whole, 1), (self._known[key], -divisor))
            self.at_most({}, rest)
            self.at_most(rest, {ONE: divisor - 1})
        quotient = self._known[key]
        return quotient if is_op(expr, "floordiv") else combine((whole, 1), (quotient, -divisor))


def _keeps_value(expr: Expr) -> bool:
    """Whether it is a cast between integers that cannot wrap."""
    if not is_op(expr, "cast") or not (source := expr.args[0]).dtype.is_integer:
        return False
    lo, hi = max(source.lo, source.dtype.lowest), min(source.hi, source.dtype.highest)
    return expr.dtype.lowest <= lo and hi <= expr.dtype.highest
