"""Takes the load of a tensor's elements out of the parallel loop that uses them, into a loop of its own."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from tilec.ir.buffer import Buffer, Scope
from tilec.ir.context import Context
from tilec.ir.expr import Const, Expr, Load, Op, Var, as_expr, cast
from tilec.ir.stmt import Parallel, store, transform, written
from tilec.layout.shared import SharedLayout
from tilec.selection.copies import tensor_copy


def may_move(element: Load, context: Context) -> bool:
    """Whether it has the same value before its loop, and does no harm where the loop would have skipped it."""
    tensor = element.buffer
    nodes = (node for node in element.walk() if isinstance(node, Op))
    may_fault = any(node.name.endswith(("div", "mod")) and not isinstance(node.args[1], Const) for node in nodes)
    is_indirect = tensor.root.address is not None or any(index.reads_memory for index in element.args)
    return context.is_constant(tensor) and not (may_fault or is_indirect or context.kernel.thread in element.variables)


def sharers_of(element: Load, user: Parallel) -> dict[Var, int]:
    """For each of the loop's variables, the longest runs of its values that each read one element."""
    return {var: _sharers(element, var, extent) for var, extent in zip(user.vars, user.shape, strict=True)}


def _sharers(element: Load, var: Var, extent: int) -> int:
    for run in (n for n in range(extent, 1, -1) if extent % n == 0):
        group = Var.counter("group", extent // run) if run < extent else as_expr(0)
        within = Var.counter("within", run)
        if within not in element.substitute({var: cast(group * run + within, var.dtype)}).variables:
            return run
    return 1


def is_box(fill: Parallel, context: Context) -> bool:
    """Whether TMA could make this load of a staged tile, in some layout."""
    (tile,) = written([fill])
    layouts = SharedLayout.candidates(fill.shape, tile.dtype.bytes)
    return not all(isinstance(tensor_copy(fill, layout, context), str) for layout in layouts)


def through(
    scope: Scope, load: Load, plain: Load, sharers: dict[Var, int], user: Parallel
) -> tuple[Parallel, Parallel]:
    """The loop that loads each element once, in the tensor's order, and the user as it then reads them."""
    counts = {var: extent // sharers[var] for var, extent in zip(user.vars, user.shape, strict=True)}
    moving = sorted((var for var in user.vars if counts[var] > 1), key=lambda var: var in plain.args[-1].variables)
    groups = {var: Var.counter(var.name, counts[var]) for var in moving}
    firsts = {var: cast(groups.get(var, as_expr(0)) * sharers[var], var.dtype) for var in user.vars}
    staged = Buffer.new(f"{load.buffer.name}_staged", [counts[var] for var in moving], load.dtype, scope, user.loc)
    at = tuple(groups.values())
    fill = Parallel(at, staged.shape, (store(staged[at], plain.substitute(firsts), user.loc),), loc=user.loc)
    change = partial(Expr.replaced, old=load, new=staged[[var // sharers[var] for var in moving]])
    return fill, replace(user, body=transform(user.body, lambda stmt: [stmt.map_operands(change)]))
