"""The manifest's formulas, to and from the compiler's expressions.

A formula is a number, a name, or a list of an operator and its operands. Integers are exact and floats are doubles;
a type's name, as an operator, converts to that type. These meanings are fixed, whatever becomes of the IR.

- `+`, `-`, `*`, `min`, `max`, `abs`, `<`, `<=`, `==`, `!=` are as usual, and `+` takes any number of operands. If one
  operand is a float, all are.
- `//` and `%` round down, and `quot` and `rem` toward zero. `<<`, `>>`, `&`, `^` and `|` work on integers' bits.
- `/`, `floor`, `ceil`, `sqrt` and `log2` work on floats.
- `and`, `or` and `not` are logic, and `["if", condition, a, b]` evaluates only one side.
- In a conversion integers wrap, floats round to even, and a float becomes an integer by truncating and saturating.
- The launcher supplies `["resident_blocks"]`, the blocks that the GPU holds at once; `["launched_blocks"]`; and
  `["counter_slot"]`, a tile counter below 4,096 that no concurrent launch uses, or -1.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from typing import Any

from tilec.dtypes import BY_NAME, bool_, float64, int32, int64
from tilec.errors import ProgramError
from tilec.ir.expr import Const, Expr, Op, Sum, Var, cast, const, op, select
from tilec.ir.launch import COUNTER_SLOT, RESIDENT_BLOCKS
from tilec.ir.map_updates import LAUNCHED_BLOCKS

Formula = Any
_SUPPLIED = {"resident_blocks": RESIDENT_BLOCKS, "launched_blocks": LAUNCHED_BLOCKS, "counter_slot": COUNTER_SLOT}
_LOGIC = ("and", "or", "not")
_ARITHMETIC = {
    "+": "add", "-": "sub", "*": "mul", "/": "div", "//": "floordiv", "%": "floormod", "quot": "truncdiv",
    "rem": "truncmod", "min": "min", "max": "max", "abs": "abs", "<<": "shl", ">>": "shr", "&": "and", "|": "or",
    "^": "xor", "<": "lt", "<=": "le", "==": "eq", "!=": "ne", "floor": "floor", "ceil": "ceil", "sqrt": "sqrt",
    "log2": "log2",
}  # fmt: skip
_SYMBOLS = {name: symbol for symbol, name in _ARITHMETIC.items()}


def encode(expr: Expr, names: Mapping[Any, str]) -> Formula:
    """
    >>> n = Var("n")
    >>> encode((3 * n + 127) // 128, {n: "n"})
    ['//', ['+', ['*', 3, 'n'], 127], 128]
    """
    if isinstance(expr, Const) and math.isfinite(expr.value):
        return float(expr.value) if expr.dtype.is_float else int(expr.value)
    if isinstance(expr, Const):
        return ["/", 0.0 if math.isnan(expr.value) else math.copysign(1, expr.value), 0.0]
    if isinstance(expr, Var):
        return next(([name] for name, var in _SUPPLIED.items() if var is expr), None) or names[expr]
    operands = [encode(arg, names) for arg in expr.args]
    if isinstance(expr, Sum):
        terms = [x if k == 1 else ["*", k, x] for x, k in zip(operands, expr.factors, strict=True)]
        if expr.offset:
            terms.append(expr.offset)
        return ["+", *terms] if len(terms) > 1 else terms[0]
    name, dtype = expr.name if isinstance(expr, Op) and not expr.mode else None, expr.dtype
    if name == "select":
        return ["if", *operands]
    if name == "cast":
        is_widening = dtype is int64 and not expr.args[0].dtype.is_float
        return operands[0] if is_widening else [str(dtype.storage), *operands]
    if name in _LOGIC and dtype is bool_:
        return [name, *operands]
    if name in ("neg", "not"):
        formula = ["*", -1, *operands] if name == "neg" else ["-", -1, *operands]
    elif name in _SYMBOLS:
        formula = [_SYMBOLS[name], *operands]
    else:
        problem = f"a launch depends on {expr!r}, which only Python can work out"
        raise ProgramError(problem, None, "Compute it in the caller, and pass it as a scalar.")
    return formula if dtype in (int32, int64, bool_, float64) else [str(dtype.storage), formula]


def decode(formula: Formula, named: Mapping[str, Any]) -> Expr:
    """An expression of the same value: int64, float64 or bool, unless it is a bare variable."""
    if isinstance(formula, str):
        variable: Expr = named[formula]
        return variable
    if not isinstance(formula, list):
        return const(formula, float64) if isinstance(formula, float) else Const(int(formula), int64)
    symbol, operands = formula[0], [decode(operand, named) for operand in formula[1:]]
    if symbol in _SUPPLIED:
        return _SUPPLIED[symbol]
    if symbol in BY_NAME:
        return cast(operands[0], BY_NAME[symbol])
    if symbol == "if":
        return select(cast(operands[0], bool_), *_alike(operands[1:]))
    name = symbol if symbol in _LOGIC else _ARITHMETIC[symbol]
    operands = [cast(x, bool_) for x in operands] if symbol in _LOGIC else _alike(operands)
    return functools.reduce(functools.partial(op, name), operands) if len(operands) > 1 else op(name, *operands)


def _alike(operands: list[Expr]) -> list[Expr]:
    dtype = float64 if any(operand.dtype.is_float for operand in operands) else int64
    return [cast(operand, dtype) for operand in operands]
