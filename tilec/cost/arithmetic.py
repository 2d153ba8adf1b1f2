"""The instructions that an expression costs for each element."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from tilec.ir.expr import Expr, Load, Op, is_op

_ONE_SPECIAL = {"exp2", "rsqrt", "exp", "exp10"}
_SEVERAL = {"div", "sqrt", "log", "log2", "log10", "sigmoid", "tanh", "sin", "cos"}
_LIBRARY = {"erf", "pow", "tan", "sinh", "cosh", "asin", "acos", "atan", "atan2", "fmod", "log1p"}
_FREE = {"neg", "abs", "reinterpret", "address", "warp_uniform"}


def instructions(expr: Expr, varies: Callable[[Expr], bool], fast_math: bool) -> tuple[float, int]:
    """All instructions, and those for the special-function unit. What does not vary is computed once, and is free."""
    total, special = 0.0, 0
    for node in dict.fromkeys(_computed(expr, varies)):
        if not isinstance(node, Op):
            total += len(node.args) > 1
        elif node.name == "div" and not varies(node.args[1]) and fast_math:
            total += 1
        elif (name := node.name.removeprefix("fast_")) in _ONE_SPECIAL | _SEVERAL | _LIBRARY or name == "rcp":
            is_quick = fast_math or name != node.name
            total += 20 if name in _LIBRARY else (1 if is_quick else 3) * (1 if name in _ONE_SPECIAL else 3)
            special += 1
        elif name == "cast":
            total += 0.5  # two at a time
        elif name not in _FREE:
            fuses = name in ("add", "sub") and any(is_op(arg, "mul") and varies(arg) for arg in node.args)
            total += not fuses
    return total, special


def _computed(expr: Expr, varies: Callable[[Expr], bool]) -> Iterator[Expr]:
    """Indices are left out: unrolling turns most into constants."""
    if expr.args and not isinstance(expr, Load) and varies(expr):
        yield expr
        for arg in expr.args:
            yield from _computed(arg, varies)
