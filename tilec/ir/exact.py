"""Marks float operations that are computed as written: never approximated, fused or flushed to zero."""

from __future__ import annotations

from tilec.ir.expr import ARITY, Expr, Op

EXACT = "exact"  # an `Op.mode`


def exact(expr: Expr) -> Expr:
    """`expr` with all its float operations marked, but for those that name their own rounding or approximation."""
    if is_exact(expr) or not expr.args:
        return expr
    args = tuple(map(exact, expr.args))
    is_plain = isinstance(expr, Op) and expr.name in ARITY and not expr.name.startswith(("ieee_", "fast_"))
    if isinstance(expr, Op) and is_plain and args[0].dtype.is_float:
        return Op(expr.name, args, expr.dtype, EXACT)
    return expr if args == expr.args else expr.with_args(args)


def is_exact(expr: Expr) -> bool:
    return isinstance(expr, Op) and expr.mode == EXACT
