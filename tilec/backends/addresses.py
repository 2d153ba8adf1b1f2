"""Where an element lies in its buffer's memory, and whether it lies inside a tensor at all."""

from __future__ import annotations

from dataclasses import replace

from tilec.dtypes import int32, int64
from tilec.ir.buffer import Buffer, flatten, unflatten
from tilec.ir.context import Context
from tilec.ir.expr import TRUE, Expr, Load, all_of, as_expr, as_int, cast, const, is_op, le, linear, lt, select
from tilec.ir.stmt import Block, Stmt, Store, guarded, transform


def is_inside(element: Load) -> Expr:
    if element.buffer.scope != "global":
        return TRUE
    sides = zip(element.args, element.buffer.shape, strict=True)
    return all_of(test for index, extent in sides for test in (le(0, index), lt(index, extent)))


def registers_of(array: Buffer, context: Context) -> Buffer:
    """What one thread has of a fragment or a local array, in order."""
    if array.scope == "fragment":
        return context.registers_of(array)
    return Buffer(array.name, (as_expr(array.size),), array.dtype, "local", base=array.root)


def guard_global_accesses(body: Block, context: Context) -> Block:
    """What takes an element's address has its own guard."""

    def checked(expr: Expr) -> Expr:
        if not expr.reads_memory:
            return expr
        if is_op(expr, "address"):
            return expr.with_args([expr.args[0].with_args([checked(arg) for arg in expr.args[0].args])])
        if isinstance(expr, Load):
            element = indexed(expr)
            safe = context.kernel.safe_values.get(expr.buffer, const(0, expr.dtype))
            return select(is_inside(element), element, cast(safe, expr.dtype))
        return expr.with_args([checked(arg) for arg in expr.args])

    def indexed(element: Load) -> Load:
        return Load(element.buffer, [checked(index) for index in element.args])

    def rule(stmt: Stmt) -> Block:
        if isinstance(stmt, Store):
            place = indexed(stmt.place)
            return guarded(is_inside(place), [replace(stmt, place=place, value=checked(stmt.value))], stmt.loc)
        return (stmt.map_operands(checked),)

    return transform(body, rule)


def offset_of(element: Load, context: Context, swizzled: bool = True) -> Expr:
    """From the start of the root buffer, in elements of the element's own type."""
    buffer, root = element.buffer, element.buffer.root
    if buffer.scope == "global":
        sides = list(zip(element.args, buffer.shape, buffer.steps, strict=True))
        is_small = sum((extent * step).hi for _, extent, step in sides) < 2**31 and all(
            as_int(s) is not None for s in buffer.steps
        )
        dtype = int32 if is_small and all(index.dtype is int32 for index in element.args) else int64
        return linear(((cast(index, dtype) * cast(step, dtype), 1) for index, _, step in sides), 0, dtype)
    indices = [cast(index, int32) for index in element.args]
    if buffer.scope != "shared":
        return flatten(indices, buffer.extents)
    layout = context.tiles[root]
    if buffer is root:
        return as_expr(layout.offset(indices, swizzled))
    byte = flatten(indices, buffer.extents) * buffer.dtype.bytes
    first = as_expr(layout.offset(unflatten(byte // layout.itemsize, root.extents), swizzled))
    return (first * layout.itemsize + byte % layout.itemsize) // buffer.dtype.bytes
