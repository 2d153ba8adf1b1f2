"""With fast math, lets each lane keep its own part of a running sum, and joins the parts once, after the loop.

Legal where the loop uses the sum only linearly: it is scaled, and added to other such sums.

>>> from tests.passes import show
>>> show("join_sums_late", '''
... for k in T.serial(8):
...     T.gemm(a, b, s, clear_accum=True)
...     T.reduce_sum(s, row, dim=1, clear=False)
... ''', fast_math=True)
  parallel a_held[i, j] = a[i, j]
  for k in range(8):
    wgmma s = a_held @ b
-   row_new = sum of s
+   row_new = sum of s within each lane
    parallel row[i] = row[i] + row_new[i]
"""

from __future__ import annotations

from dataclasses import replace

from tilec.inference.warp_reductions import butterfly, lane_masks
from tilec.ir.buffer import Buffer
from tilec.ir.context import Context
from tilec.ir.edits import Edits
from tilec.ir.expr import Const, Expr, Load, Op, eq, op, select
from tilec.ir.stmt import Block, For, Parallel, Reduce, Stmt, Store, read, reads_of, store, touched, walk


def join_sums_late(body: Block, context: Context) -> Block:
    edits = Edits()
    claimed: set[Buffer] = set()
    for reduce, parents, threads in context.walk(body):
        loop = parents[-1] if parents else None
        if not isinstance(reduce, Reduce) or reduce.kind != "sum" or not isinstance(loop, For):
            continue
        source = context.fragments[reduce.src.buffer]
        masks = lane_masks(source, reduce.dim, threads)
        if not masks or not reduce.dst.buffer.dtype.is_float or source.threads != threads.size:
            continue
        parts = _linear_users(reduce, loop, context)
        obstacle = None if parts and claimed.isdisjoint(parts) else "the loop needs the whole sum"
        if not context.options.fast_math:
            obstacle = "it would reorder a sum across iterations, which needs fast math"
        if context.decide("late_sums", reduce.loc, "lanes join their parts of this sum once, after the loop", obstacle):
            claimed.update(parts)
            inside = set(walk([loop]))
            outside = {a.buffer.root for stmt in walk(body) if stmt not in inside for a in stmt.accesses()}
            edits.replaced[reduce] = [replace(reduce, across_lanes=False)]
            # A value that an outer loop carries round is seen by no statement outside this one, and stays split.
            for fragment in (fragment for fragment in parts if fragment in outside):
                registers = context.registers_of(fragment)
                edits.before[loop] += _split(registers, sum(masks), reduce, context)
                for register in range(registers.size):
                    edits.after[loop] += butterfly(registers[register,], masks, reduce)
    return edits.apply(body)


def _linear_users(reduce: Reduce, loop: For, context: Context) -> list[Buffer]:
    """The fragments that would hold parts of sums, or none if something needs a whole one."""
    parts, layout = [reduce.dst.buffer], context.fragments[reduce.dst.buffer]
    for _ in loop.body:
        users = [stmt for stmt in loop.body if stmt is not reduce and not touched([stmt]).keys().isdisjoint(parts)]
        stores = [
            s.body[0] for s in users if isinstance(s, Parallel) and len(s.body) == 1 and isinstance(s.body[0], Store)
        ]
        if len(stores) < len(users) or any(context.fragments.get(s.place.buffer) != layout for s in stores):
            return []
        if not (found := [s.place.buffer for s in stores if s.place.buffer not in parts and read([s]) & set(parts)]):
            return parts if all(s.place.dtype.is_float and _is_linear(s.value, parts) for s in stores) else []
        parts += dict.fromkeys(found)
    return []


def _is_linear(value: Expr, parts: list[Buffer]) -> bool:
    def is_plain(expr: Expr) -> bool:
        return not any(access.buffer in parts for access in reads_of(expr))

    if isinstance(value, Load):
        return value.buffer in parts
    if isinstance(value, Op) and value.name in ("add", "sub", "neg"):
        return all(_is_linear(arg, parts) for arg in value.args)
    if isinstance(value, Op) and value.name == "mul":
        return any(_is_linear(a, parts) and is_plain(b) for a, b in (value.args, value.args[::-1]))
    return isinstance(value, Const) and value.value == 0


def _split(registers: Buffer, lanes: int, cause: Stmt, context: Context) -> list[Stmt]:
    """The first lane of each group keeps what the sum has reached, and the others start from zero."""
    is_first = eq(op("and", context.kernel.thread, lanes), 0)
    return [store(registers[r,], select(is_first, registers[r,], 0), cause.loc) for r in range(registers.size)]
