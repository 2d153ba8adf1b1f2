"""Renumbers the blocks as T.use_swizzle asks, so that those which run together share their operands in L2."""

from __future__ import annotations

from tilec.ir.context import Context
from tilec.ir.expr import Expr, Var, as_int, cast, eq, op, select
from tilec.ir.stmt import Block, Let, Stmt


def bind_block_indices(body: Block, launched: tuple[Var, Var, Var], context: Context) -> Block:
    """Binds the program's block indices, given those of the launch."""
    kernel = context.kernel
    values: list[Expr] = list(launched)
    bindings: list[Stmt] = []
    order = kernel.block_order
    loc = order.loc if order else kernel.loc

    def named(name: str, value: Expr) -> Expr:
        bindings.append(Let(var := Var.like(name, value), value, loc=loc))
        return var

    if order is not None and 1 in (as_int(kernel.grid[0]), as_int(kernel.grid[1])):
        context.remarks.declined("block order", loc, "the grid is a single row or column")
    elif order is not None:
        across, down = (0, 1) if order.order == "row" else (1, 0)
        width, height = kernel.grid[across], kernel.grid[down]
        number = named("number", launched[1] * kernel.grid[0] + launched[0])
        panel = named("panel", number // (width * order.panel))
        within = named("within", number % (width * order.panel))
        rows = named("rows", op("max", op("min", height - panel * order.panel, order.panel), 1))
        values[down] = panel * order.panel + within % rows
        values[across] = select(eq(panel % 2, 0), within // rows, width - 1 - within // rows)
        context.remarks.applied("block order", loc, f"blocks walk panels of {order.panel}")
    bindings += [Let(var, cast(value, var.dtype), loc=loc) for var, value in zip(kernel.block, values, strict=True)]
    return (*bindings, *body)
