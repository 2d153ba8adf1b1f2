"""Bounds on a kernel's integer expressions, as formulas of the scalars and sizes that a launch knows."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Set

from tilec.dtypes import bool_, int32, int64
from tilec.ir.expr import COMPARISONS, Const, Expr, Op, Sum, Var, cast, eq, is_op, linear, op, select, terms_of
from tilec.ir.program import Kernel
from tilec.ir.stmt import For, Let, Parallel, walk

ARITHMETIC = ("mul", "floordiv", "floormod", "truncdiv", "truncmod", "min", "max")
_LARGEST = 200  # nodes, of an expression or a bound that is worth following
_MOST_STEPS = 200


class Extremes:
    """Formulas are int64, and stand for exact arithmetic. None means that only running the kernel would tell."""

    def __init__(self, kernel: Kernel, known: Set[Var]) -> None:
        self.known = known
        self.names: dict[Var, Expr] = {}
        self._extents: dict[Var, Expr] = dict(zip(kernel.block, kernel.grid, strict=True))
        self._extents[kernel.thread] = cast(kernel.threads, int32)
        for stmt in walk(kernel.body):
            if isinstance(stmt, Let):
                self.names[stmt.var] = stmt.value
            elif isinstance(stmt, For):
                self._extents[stmt.var] = stmt.extent
            elif isinstance(stmt, Parallel):
                self._extents.update(zip(stmt.vars, stmt.extents, strict=True))
        self._depths = {var: depth for depth, var in enumerate(self._extents)}
        self._exact: dict[Expr, Expr | None] = {}
        self._steps = 0

    def exact(self, expr: Expr) -> Expr | None:
        """An integer or a condition, in terms of counters and known values alone. It never divides by zero."""
        if expr not in self._exact:
            result = None if expr.reads_memory or expr.size > _LARGEST else self._translated(expr)
            self._exact[expr] = result if result is not None and result.size <= _LARGEST else None
        return self._exact[expr]

    def _translated(self, expr: Expr) -> Expr | None:
        if expr.dtype.is_float:
            return None
        if isinstance(expr, Var) and expr in self.names:
            return self.exact(self.names[expr])
        if isinstance(expr, Const) or expr in self.known or expr in self._extents:
            return expr if expr.dtype is bool_ else None if expr.dtype == "uint64" else cast(expr, int64)
        args = [arg for arg in map(self.exact, expr.args) if arg is not None]
        if len(args) < len(expr.args) or expr.dtype not in (int32, int64, bool_):
            return None
        if isinstance(expr, Sum):
            return linear(zip(args, expr.factors, strict=True), expr.offset, int64)
        if not isinstance(expr, Op):
            return None
        if expr.name == "select":
            return select(*args)
        if expr.name == "cast":
            fits = expr.dtype is int64 or (int32.lowest <= expr.args[0].lo and expr.args[0].hi <= int32.highest)
            return cast(args[0], int64) if fits and expr.dtype is not bool_ else None
        if expr.name.endswith(("div", "mod")):
            args[1] = op("max", args[1], 1) if args[1].lo >= 0 else select(eq(args[1], 0), 1, args[1])
        is_logic = expr.dtype is bool_ and expr.name in (*COMPARISONS, "and", "or", "not")
        return op(expr.name, *args) if is_logic or expr.name in ARITHMETIC else None

    def highest(self, exact: Expr) -> Expr | None:
        self._steps = 0
        return self._highest(exact)

    def _bound(self, exact: Expr, is_upper: bool) -> Expr | None:
        bound = self._highest(exact if is_upper else -exact)
        return bound if bound is None or is_upper else -bound

    def _highest(self, exact: Expr) -> Expr | None:
        """Replaces the innermost counter by its last value first, so that a loop's start and its extent cancel."""
        self._steps += 1
        if self._steps > _MOST_STEPS or exact.size > _LARGEST:
            return None
        if exact.variables <= self.known:
            return exact
        terms = terms_of(exact)[0]
        term = max(terms, key=lambda term: max(self._depths.get(var, -1) for var in term.variables))
        factor, rest = terms[term], exact - term * terms[term]
        if not (isinstance(term, Op) and term.name in ("min", "max", "select")):
            bound = self._term_bound(term, factor > 0)
            return None if bound is None else self._highest(rest + bound * factor)
        bounds = [bound for arg in term.args[-2:] if (bound := self._highest(rest + arg * factor)) is not None]
        if term.name == ("min" if factor > 0 else "max"):  # either one is a bound
            return _pick("min", bounds) if bounds else None
        return _pick("max", bounds) if len(bounds) == 2 else None

    def _term_bound(self, term: Expr, is_upper: bool) -> Expr | None:
        counter = term.args[0] if is_op(term, "cast") else term
        if isinstance(counter, Var):
            extent = self.exact(self._extents[counter])
            return cast(0, int64) if not is_upper else None if extent is None else extent - 1
        if counter.dtype is bool_:
            return cast(int(is_upper), int64)
        assert isinstance(term, Op)
        a, b = term.args
        if term.name == "mul" and a.lo >= 0 and b.lo >= 0:
            x, y = self._bound(a, is_upper), self._bound(b, is_upper)
            return None if x is None or y is None else op("max", x, 0) * op("max", y, 0)
        if term.name == "mul":
            ends = itertools.product(*([self._bound(x, False), self._bound(x, True)] for x in (a, b)))
            corners = [x * y for x, y in ends if x is not None and y is not None]
            return _pick("max" if is_upper else "min", corners) if len(corners) == 4 else None
        if term.name == "floormod" and b.lo > 0:
            return b - 1 if is_upper else cast(0, int64)
        if term.name == "floordiv" and b.variables <= self.known and (x := self._bound(a, is_upper)) is not None:
            other = x if b.lo > 0 else self._bound(a, not is_upper)
            return None if other is None else _pick("max" if is_upper else "min", [x // b, other // b])
        return None


def _pick(name: str, values: list[Expr]) -> Expr:
    return functools.reduce(functools.partial(op, name), dict.fromkeys(values))
