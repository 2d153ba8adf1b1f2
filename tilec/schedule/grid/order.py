"""Decides which tile of the grid each number stands for: tiles that run together should share their operands in L2,
and long tiles should start first. Legal since blocks are independent."""

from __future__ import annotations

import math

import numpy as np

from tilec.analysis.by_hand import waits_for_other_blocks
from tilec.analysis.uniformity import Taint
from tilec.cost.workload import LIKELY_SIZE
from tilec.dtypes import int32
from tilec.hardware.targets import L2_SHARE
from tilec.ir.context import Context
from tilec.ir.evaluate import evaluate, is_enumerable
from tilec.ir.expr import Expr, as_expr, as_int, cast, op
from tilec.ir.program import Kernel
from tilec.ir.scheduled import Gather, TensorCopy
from tilec.ir.stmt import Block, For, walk
from tilec.plan.order import LongestFirst, Order, Panels, RowMajor

DEFAULT_PANEL = 8
LARGEST_SECTION = 1024


def choose_order(producer: Block, context: Context) -> Order:
    kernel, asked = context.kernel, context.kernel.block_order
    is_flat = 1 in (as_int(kernel.grid[0]), as_int(kernel.grid[1]))
    if asked is not None:
        obstacle = "the grid is a single row or column" if is_flat else None
        if kernel.parts > 1:
            obstacle = waits_for_other_blocks(context)
        if kernel.cluster != (1, 1, 1):
            obstacle = "the program's own clusters fix which blocks run together"
        is_taken = context.decide("tile_order", asked.loc, f"blocks walk panels of {asked.panel}", obstacle)
        return Panels(asked.panel, int(asked.order != "row")) if is_taken else RowMajor()
    loads = [stmt for stmt in walk(producer) if isinstance(stmt, TensorCopy | Gather)]
    if not loads:
        return RowMajor()
    obstacle = waits_for_other_blocks(context)
    if order := _longest_first(producer, context):
        size = as_int(order.section) or "as many as fit in L2"
        benefit = f"the longest tiles start first, in sections of {size}"
        return order if context.decide("tile_order", kernel.loc, benefit, obstacle) else RowMajor()
    taints = [Taint(producer, [var], lambda buffer: False) for var in kernel.block[:2]]
    uses = {tuple(any(map(taint.in_operands, walk([load]))) for taint in taints) for load in loads}
    doubt = None if {(True, False), (False, True)} <= uses and not is_flat else "neighbours along x already share most"
    benefit = f"blocks walk panels of {DEFAULT_PANEL}, since rows and columns of the grid each share an operand"
    is_taken = context.decide("tile_order", kernel.loc, benefit, obstacle, doubt)
    return Panels(DEFAULT_PANEL, 0) if is_taken else RowMajor()


def _longest_first(producer: Block, context: Context) -> LongestFirst | None:
    kernel = context.kernel
    for loop in (stmt for stmt in walk(producer) if isinstance(stmt, For)):
        axes = [axis for axis, var in enumerate(kernel.block) if var in loop.extent.variables]
        if len(axes) != 1 or not is_enumerable(loop.extent, loop.extent.variables):
            continue
        ends = np.array([0, min(kernel.grid[axes[0]].hi, 64) - 1], np.int64)
        iterations = evaluate(
            loop.extent, {**dict.fromkeys(loop.extent.variables, np.int64(LIKELY_SIZE)), kernel.block[axes[0]]: ends}
        )
        if iterations[0] == iterations[1]:
            continue
        is_backwards = bool(iterations[1] > iterations[0])
        return LongestFirst(
            axes[0], is_backwards, _section(loop, axes[0], is_backwards, max(iterations), producer, kernel)
        )
    return None


def _section(loop: For, axis: int, is_backwards: bool, likely_iterations: int, producer: Block, kernel: Kernel) -> Expr:
    """How many of the longest tile's operands fit in L2 together."""
    room = L2_SHARE // max(sum(stmt.nbytes for stmt in walk(loop.body) if isinstance(stmt, TensorCopy)), 1)
    index = kernel.block[axis]
    longest = loop.extent.substitute({index: cast((kernel.grid[axis] - 1) * is_backwards, index.dtype)})
    if longest.variables and longest.variables.isdisjoint(var for stmt in walk(producer) for var in stmt.binds):
        return cast(op("max", op("min", as_expr(room) // op("max", longest, 1), LARGEST_SECTION), 1), int32)
    iterations = loop.extent.hi if len(loop.extent.variables) == 1 else likely_iterations
    fit = min(max(room // max(int(min(iterations, likely_iterations * 4)), 1), 1), LARGEST_SECTION)
    others = math.prod(extent.multiple for each, extent in enumerate(kernel.grid) if each != axis)
    even = max(n for n in range(1, fit + 1) if others % n == 0)  # which takes fewer divisions
    is_all = (
        all(as_int(extent) is not None for each, extent in enumerate(kernel.grid) if each != axis) and even == others
    )
    return as_expr(even if is_all or 2 * even >= fit else fit)
