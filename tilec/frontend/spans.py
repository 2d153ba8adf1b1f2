"""`stop - start` for loops and slices. The program does not write this subtraction, so it must not overflow."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping

from tilec.dtypes import int32, int64
from tilec.ir.expr import Bound, Expr, Op, Sum, Var, cast, is_op, lt, select

_Range = tuple[Bound, Bound]


def span_of(start: Expr, stop: Expr, names: Mapping[Var, Expr], may_descend: bool = False) -> Expr:
    """The plain difference where it fits 32 bits, and otherwise the cheapest form that gives the same elements.

    With `may_descend`, the result can be negated too. `names` has the values of the variables that are bound.

    >>> from tilec.ir.expr import op
    >>> lo, hi = Var("lo"), Var("hi")
    >>> span_of(lo // 64, hi // 64, {})
    (floordiv(hi, 64) + floordiv(lo, 64) * -1)
    >>> span_of(Var("thread", lo=0, hi=127), hi, {})
    (select(lt(hi, thread), thread, hi) + thread * -1)
    >>> span_of(lo, hi, {}).dtype
    'int64'
    >>> part, share = Var("part", lo=0), hi // 64 // Var("parts")
    >>> span_of(part * share, op("min", (part + 1) * share, 1000), {}).dtype
    'int32'
    """
    span = stop - start
    lowest = -int32.highest if may_descend else int32.lowest
    if span.dtype is not int32 or (lowest <= span.lo and span.hi <= int32.highest):
        return span
    lo, hi = _gap(start, stop, _ranges(names))
    if hi > int32.highest or (lo < lowest and may_descend):
        return cast(stop, int64) - cast(start, int64)
    # Not `0 if stop < start else span`: nvcc makes `max(span, 0)` of that, overflow and all.
    return span if lo >= lowest else select(lt(stop, start), start, stop) - start


def with_plain_spans(expr: Expr) -> Expr:
    """Without the tests that `span_of` puts before its subtractions."""

    def rule(node: Expr) -> Expr:
        is_test = is_op(node, "select") and is_op(node.args[0], "lt") and node.args[0].args == node.args[:0:-1]
        return node.args[2] if is_test else node

    return expr.rewrite(rule)


def _gap(start: Expr, stop: Expr, range_of: Callable[[Expr], _Range]) -> _Range:
    """The range of `stop - start`, in exact arithmetic. A part's end is often `min((part + 1) * share, last)`."""
    if is_op(stop, "min") or is_op(stop, "max"):
        pick = min if is_op(stop, "min") else max
        los, his = zip(*(_gap(start, each, range_of) for each in stop.args), strict=True)
        return pick(los), pick(his)
    (first_lo, first_hi), (last_lo, last_hi) = range_of(start), range_of(stop)
    span = stop.rewrite(_multiplied_out) - start.rewrite(_multiplied_out)
    lo, hi = _from_operands(span, range_of) if isinstance(span, Sum) or is_op(span, "mul") else range_of(span)
    return max(lo, last_lo - first_hi), min(hi, last_hi - first_lo)


def _multiplied_out(expr: Expr) -> Expr:
    """`(x + c) * y` as `x * y + c * y`, so that such terms cancel."""
    if is_op(expr, "mul"):
        x, y = expr.args
        if isinstance(x, Sum) and x.offset:
            return (x - x.offset) * y + x.offset * y
        if isinstance(y, Sum) and y.offset:
            return x * (y - y.offset) + y.offset * x
    return expr


def _ranges(names: Mapping[Var, Expr]) -> Callable[[Expr], _Range]:
    """As `lo` and `hi`, but each value that the program computes lies within its type."""

    @functools.cache
    def range_of(expr: Expr) -> _Range:
        lo, hi = range_of(names[expr]) if isinstance(expr, Var) and expr in names else _from_operands(expr, range_of)
        return max(lo, expr.lo, expr.dtype.lowest), min(hi, expr.hi, expr.dtype.highest)

    return range_of


def _from_operands(expr: Expr, range_of: Callable[[Expr], _Range]) -> _Range:
    if is_op(expr, "floordiv") and expr.args[1].lo < 0:
        largest = max(map(abs, range_of(expr.args[0])))
        return -largest, largest
    if isinstance(expr, Sum | Op):
        stand_ins = {x: Var("", x.dtype, *range_of(x)) for x in expr.args if x.dtype.is_integer and x.lo < x.hi}
        expr = expr.with_args([stand_ins.get(x, x) for x in expr.args])
    return expr.lo, expr.hi
