"""Expressions of a call's scalars and sizes: their values, and the sizes that given extents imply."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any

from tilec.errors import ArgumentError
from tilec.ir.expr import FOLD_INTEGER, Const, Expr, Op, Sum, Var, const, is_op

Number = int | float


def evaluate(expr: Expr, values: Mapping[Var, Number]) -> Number:
    """Sums and products are exact, so that a result too large for its type can be seen."""
    if isinstance(expr, Const):
        return expr.value
    if isinstance(expr, Var):
        if expr not in values:
            raise ArgumentError(f"no argument tells the size `{expr.name}`", None, "Use it in the shape of an input.")
        return values[expr]
    if isinstance(expr, Sum):
        return expr.offset + sum(k * evaluate(arg, values) for arg, k in zip(expr.args, expr.factors, strict=True))
    if is_op(expr, "select"):
        return evaluate(expr.args[1 if evaluate(expr.args[0], values) else 2], values)
    if _is_widening(expr):
        return evaluate(expr.args[0], values)
    if expr.dtype.kind == "bool" and (is_op(expr, "and") or is_op(expr, "or")):
        return (all if is_op(expr, "and") else any)(evaluate(arg, values) for arg in expr.args)
    operands = [evaluate(arg, values) for arg in expr.args]
    if isinstance(expr, Op) and expr.name in FOLD_INTEGER and expr.args[0].dtype in ("int32", "int64"):
        try:
            return FOLD_INTEGER[expr.name](*operands)
        except (ZeroDivisionError, ValueError) as error:
            raise ArgumentError(f"with these arguments {expr!r} is undefined: {error}") from None
    folded = expr.with_args([const(value, arg.dtype) for value, arg in zip(operands, expr.args, strict=True)])
    return folded.value if isinstance(folded, Const) else _evaluate_rare(folded)


def _evaluate_rare(expr: Expr) -> Number:
    import numpy as np

    from tilec.interpreter import lanes

    if expr.reads_memory:
        raise ArgumentError(f"{expr!r} is needed before the launch, and so cannot read a tensor")
    with np.errstate(all="ignore"):
        value = lanes.evaluate(expr, lanes.Lanes.one({}))
    return float(value) if expr.dtype.is_float else int(value)


def evaluate_all(exprs: Sequence[Expr], values: Mapping[Var, Number]) -> tuple[int, ...]:
    return tuple(int(evaluate(expr, values)) for expr in exprs)


def _is_widening(expr: Expr) -> bool:
    return is_op(expr, "cast") and expr.dtype == "int64" and expr.args[0].dtype.is_integer


def bare_variable(expr: Expr) -> Var | None:
    while is_op(expr, "cast") and expr.args[0].dtype.is_integer:
        expr = expr.args[0]
    return expr if isinstance(expr, Var) else None


Solver = Callable[[Sequence[int], Mapping[Var, Number]], dict[Var, int]]


def solver_for(formulas: Sequence[Expr], known: Set[Var]) -> Solver:
    """A function from the formulas' values and the known variables to the other variables that these determine.

    It rounds down where no whole solution exists, so the caller has to check its answers against the formulas.

    >>> m, n = Var("m"), Var("n")
    >>> solver_for([m + n, 2 * n + 1], set())([10, 7], {})
    {n: 3, m: 7}
    """
    import sympy

    variables = list(dict.fromkeys(node for formula in formulas for node in formula.walk() if isinstance(node, Var)))
    symbols = {variable: sympy.Symbol(f"v{i}") for i, variable in enumerate(variables)}
    extents = [sympy.Symbol(f"e{i}") for i in range(len(formulas))]
    unknown = {symbols[variable]: variable for variable in variables if variable not in known}
    solved: dict[Any, Any] = {}
    for formula, extent in sorted(zip(formulas, extents, strict=True), key=lambda pair: len(pair[0].variables - known)):
        if (polynomial := _polynomial(formula, symbols)) is None:
            continue
        equation = sympy.together(polynomial.subs(solved) - extent).as_numer_denom()[0]
        if linear := [symbol for symbol in unknown if sympy.degree(equation, symbol) == 1]:
            (value,) = sympy.solve(equation, linear[0], check=False)
            solved = {symbol: old.subs(linear[0], value) for symbol, old in solved.items()} | {linear[0]: value}
    given = [variable for variable in variables if variable in known]
    inputs = [*extents, *(symbols[variable] for variable in given)]
    fractions = {
        unknown[symbol]: sympy.lambdify(inputs, fraction.as_numer_denom(), "math")
        for symbol, value in solved.items()
        if (fraction := sympy.cancel(value)).free_symbols.isdisjoint(unknown)
    }

    def solve(actual: Sequence[int], values: Mapping[Var, Number]) -> dict[Var, int]:
        numbers = [*actual, *(values[variable] for variable in given)]
        quotients = ((variable, fraction(*numbers)) for variable, fraction in fractions.items())
        return {variable: top // bottom if bottom else 0 for variable, (top, bottom) in quotients}

    return solve


def _polynomial(expr: Expr, symbols: Mapping[Var, Any]) -> Any:
    """`expr` for SymPy, or None if it has an operation that loses information, such as `//`."""
    import sympy

    if variable := bare_variable(expr):
        return symbols[variable]
    if isinstance(expr, Const):
        return sympy.Integer(expr.value)
    parts = [_polynomial(arg, symbols) for arg in expr.args]
    if any(part is None for part in parts):
        return None
    if isinstance(expr, Sum):
        return expr.offset + sum(k * part for k, part in zip(expr.factors, parts, strict=True))
    return parts[0] * parts[1] if is_op(expr, "mul") else parts[0] if _is_widening(expr) else None


def show(expr: Expr) -> str:
    text = re.sub(r"\bint64\((\w+)\)", r"\1", repr(expr))
    return text.removeprefix("(").removesuffix(")") if isinstance(expr, Sum) else text
