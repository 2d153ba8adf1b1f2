"""Names the inner indices of nested gathers.

    Y[i] = A[B[C[i]]]    becomes    index = B[C[i]]; Y[i] = A[index]

Bounds tests, swizzles and views each repeat an index, so without names the code would grow exponentially with depth.
An index under a lazy choice is loaded only where that choice holds.
"""

from __future__ import annotations

from tilec.ir.context import Context
from tilec.ir.expr import TRUE, Expr, Load, Var, lazy_conditions, op, select
from tilec.ir.stmt import Block, Let, Stmt, transform, walk


def name_nested_gathers(body: Block, context: Context) -> Block:
    if not any(_is_nested(element) for stmt in walk(body) for element in stmt.elements()):
        return body
    return transform(body, _with_named_indices)


def _is_gather(expr: Expr) -> bool:
    return isinstance(expr, Load) and any(index.reads_memory for index in expr.args)


def _holds_gather(index: Expr) -> bool:
    return index.reads_memory and any(map(_is_gather, index.walk()))


def _is_nested(element: Load) -> bool:
    return any(map(_holds_gather, element.args))


def _with_named_indices(stmt: Stmt) -> Block:
    lets: list[Stmt] = []
    names: dict[Expr, Var] = {}

    def named(name: str, value: Expr) -> Var:
        if value not in names:
            names[value] = Var.like(name, value)
            lets.append(Let(names[value], value, loc=stmt.loc))
        return names[value]

    def visit(expr: Expr, is_needed: Expr) -> Expr:
        if not expr.reads_memory:
            return expr
        args: list[Expr] = []
        for position, arg in enumerate(expr.args):
            condition = lazy_conditions(expr, args[0])[position] if args else TRUE
            new = visit(arg, op("and", is_needed, condition))
            if isinstance(expr, Load) and _holds_gather(new):
                new = named("index", select(is_needed, new, 0))
            args.append(new)
        return expr.with_args(args)

    if not any(map(_is_nested, stmt.elements())):
        return (stmt,)
    stmt = stmt.map_operands(lambda expr: visit(expr, TRUE))
    return *lets, stmt
