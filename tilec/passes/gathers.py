"""Gives a name to each loaded index, and to each element of a tensor that one statement reads twice.

>>> from tests.passes import show_cuda
>>> show_cuda("name_loads", "C[I[tx], 0] = 0")
- if (0 <= I[thread] && I[thread] < 4096) {
-   C[I[thread] * 256] = 0.0f;
+ const int I_value = I[thread];
+ if (0 <= I_value && I_value < 4096) {
+   C[I_value * 256] = 0.0f;
  }

Bounds tests, swizzles and views each repeat an index, so without names the code would grow exponentially with the depth
of a gather, and nvcc does not merge loads that have tests of their own. What is under a lazy choice is loaded only
where that choice holds.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from tilec.ir.context import Context
from tilec.ir.expr import TRUE, Expr, Load, Var, is_op, lazy_conditions, op, select
from tilec.ir.stmt import Block, Let, Stmt, transform


def name_loads(body: Block, context: Context) -> Block:
    """For the statements of one thread."""
    return transform(body, _with_named_loads)


def name_nested_gathers(body: Block, context: Context) -> Block:
    """Only `A[B[C[i]]]`, which becomes `index = B[C[i]]; A[index]`. A plain gather stays a copy that passes know."""
    return transform(body, lambda stmt: _with_names(stmt, set(), set()) if _has_nested_gather(stmt) else (stmt,))


def _has_nested_gather(stmt: Stmt) -> bool:
    return any(_holds_gather(index) for element in stmt.elements() for index in element.args)


def _is_gather(expr: Expr) -> bool:
    return isinstance(expr, Load) and any(index.reads_memory for index in expr.args)


def _holds_gather(index: Expr) -> bool:
    return index.reads_memory and any(map(_is_gather, index.walk()))


def _loads(expr: Expr, is_certain: bool) -> Iterator[tuple[Load, bool]]:
    """Each element of shared or global memory that `expr` reads, and whether it does so in any case."""
    if not expr.reads_memory:
        return
    if is_op(expr, "address"):
        expr = expr.args[0]
    elif isinstance(expr, Load) and expr.buffer.scope != "local":
        yield expr, is_certain
    for arg, condition in zip(expr.args, lazy_conditions(expr, expr.args[0]) if expr.args else (), strict=True):
        yield from _loads(arg, is_certain and condition == TRUE)


def _with_named_loads(stmt: Stmt) -> Block:
    loads = [each for expr in stmt.expressions() for each in _loads(expr, True)]
    certain = {load for load, is_certain in loads if is_certain}
    counts = Counter(load for load, _ in loads if load.buffer.scope == "global")
    indices = (index for element in stmt.elements() for index in element.args)
    wanted = {load for index in indices for load, _ in _loads(index, True)}
    wanted.update(load for load in certain if counts[load] > 1)
    return _with_names(stmt, wanted, certain) if wanted or _has_nested_gather(stmt) else (stmt,)


def _with_names(stmt: Stmt, wanted: set[Load], certain: set[Load]) -> Block:
    """Names the `wanted` loads, and each index that holds a gather. The `certain` loads happen in any case."""
    lets: list[Stmt] = []
    names: dict[Expr, Var] = {}

    def named(name: str, value: Expr) -> Var:
        if value not in names:
            names[value] = Var.like(name, value)
            lets.append(Let(names[value], value, loc=stmt.loc))
        return names[value]

    def with_operands(expr: Expr, is_needed: Expr) -> Expr:
        args: list[Expr] = []
        for position, arg in enumerate(expr.args):
            condition = lazy_conditions(expr, args[0])[position] if args else TRUE
            new = visit(arg, op("and", is_needed, condition))
            if isinstance(expr, Load) and _holds_gather(new):
                new = named("index", select(is_needed, new, 0))
            args.append(new)
        return expr.with_args(args)

    def visit(expr: Expr, is_needed: Expr) -> Expr:
        if not expr.reads_memory:
            return expr
        if is_op(expr, "address"):
            return expr.with_args([with_operands(expr.args[0], is_needed)])
        is_needed = TRUE if expr in certain else is_needed
        new = with_operands(expr, is_needed)
        if isinstance(expr, Load) and expr in wanted:
            return named(f"{expr.buffer.name}_value", select(is_needed, new, 0))
        return new

    place = getattr(stmt, stmt.place_field, None)
    if place is not None:  # a copy, since the same object may also stand for the value that is there
        place = Load(place.buffer, place.args)
        fields: dict[str, Any] = {stmt.place_field: place}
        stmt = replace(stmt, **fields)
    stmt = stmt.map_operands(lambda expr: (with_operands if expr is place else visit)(expr, TRUE))
    return *lets, stmt
