"""Evaluates index expressions over whole arrays of variable values, so that questions can be settled by enumeration."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from tilec.dtypes import bool_
from tilec.ir.expr import FOLD_INTEGER, Const, Expr, Op, Sum, Var
from tilec.layout.fragment import Table

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **FOLD_INTEGER,
    "min": np.minimum,
    "max": np.maximum,
    "select": np.where,
    "not": np.invert,
    "cast": lambda x: x,
    "truncdiv": lambda a, b: (a - np.fmod(a, b)) // b,
    "truncmod": np.fmod,
}


def is_enumerable(expr: Expr, variables: Collection[Var]) -> bool:
    """Whether `expr` is integer arithmetic on these variables alone."""
    return (
        not expr.reads_memory
        and all(var in variables for var in expr.variables)
        and all(
            not node.dtype.is_float and (not isinstance(node, Op) or node.name in _FUNCTIONS) for node in expr.walk()
        )
    )


def evaluate(expr: Expr, values: Mapping[Var, Any]) -> Any:
    if isinstance(expr, Var):
        return values[expr]
    if isinstance(expr, Const):
        return np.bool_(expr.value) if expr.dtype is bool_ else np.int64(np.array(expr.value).astype(np.int64))
    args = [evaluate(arg, values) for arg in expr.args]
    if isinstance(expr, Sum):
        return sum((arg * factor for arg, factor in zip(args, expr.factors, strict=True)), np.int64(expr.offset))
    assert isinstance(expr, Op)
    with np.errstate(all="ignore"):  # lanes that a guard keeps out may divide by zero
        result = np.asarray(_FUNCTIONS[expr.name](*args))
    wraps = expr.dtype.kind != "int" or expr.dtype.bits < 32
    result = result.astype(expr.dtype.as_numpy()) if wraps else result
    return result if expr.dtype is bool_ else result.astype(np.int64, copy=False)


def evaluate_indices(indices: Sequence[Expr], values: Mapping[Var, Any], shape: Sequence[int]) -> Table:
    """An array of `shape`, with one more axis for the indices."""
    table = np.empty((*shape, len(indices)), np.int64)
    for dim, index in enumerate(indices):
        table[..., dim] = evaluate(index, values)
    return table


def grid(variables: Sequence[Var], shape: Sequence[int]) -> dict[Var, Any]:
    """Values for variables that count through `shape`, each along its own axis."""
    return dict(zip(variables, np.indices(tuple(shape), sparse=True), strict=True))
