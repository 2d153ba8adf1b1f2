"""Starts to fetch weights before the wait for the previous kernel: the first ring of their boxes is prefetched into L2.

L2 is coherent, so a prefetch is harmless even if that kernel does write the tensor. It is legal where the boxes can be
found without reading global memory, which is not yet up to date.

>>> from tests.passes import show
>>> show("prefetch_weights", '''
... T.annotate_weights(B)
... T.clear(acc)
... for k in T.Pipelined(8, num_stages=3):
...     T.copy(A[bx * 64, k * 64], a)
...     T.copy(B[k * 64, 0], b)
...     T.gemm(a, b, acc)
... ''', dependent_launch=True)  # doctest: +ELLIPSIS
  producer:
+   let the next kernel start
+   for k in range(3):
+     prefetch B
+   wait for the previous kernel
    bx = block_x
    for k in range(8):
      acquire a_b
      tma A to a
      tma B to b
      commit a_b
  consumer:
...
"""

from __future__ import annotations

from collections.abc import Set
from dataclasses import replace

from tilec.analysis.slicing import backward_slice
from tilec.ir.context import Context
from tilec.ir.explicit import DependentLaunch, awaits_last_kernel
from tilec.ir.expr import Var, as_expr, op
from tilec.ir.scheduled import PrefetchBox, TensorCopy
from tilec.ir.stmt import Block, For, Forever, Stmt, read, rebound, replace_statements, walk


def prefetch_weights(producer: Block, awaits_at_start: bool, context: Context) -> Block:
    """`awaits_at_start` says that the compiler has chosen a dependent launch, and so supplies the wait."""
    weights, loc = context.kernel.weights, context.kernel.loc
    if not weights and not context.options.weights_first:
        return producer
    loads = (stmt for stmt in walk(producer) if isinstance(stmt, TensorCopy) and stmt.map_address is None)
    loads = (load for load in loads if not load.im2col)
    boxes = {x: PrefetchBox(x.tensor, x, loc=x.loc) for x in loads if not weights or x.tensor.buffer.root in weights}
    marked = replace_statements(producer, {load: [box] for load, box in boxes.items()})
    known = [box for box in boxes.values() if not _reads_tensors(_first_ring(marked, {box}))]
    obstacle = None
    if not boxes:
        obstacle = "no producer warp loads the weights by TMA"
    elif not known:
        obstacle = "a tensor says where the weights lie, and it cannot be read before the previous kernel has ended"
    elif not awaits_at_start and not any(map(awaits_last_kernel, walk(producer))):
        obstacle = "the kernel does not start early; the remark on dependent_launch says why"
    names = " and ".join(dict.fromkeys(f"`{box.tensor.buffer.name}`" for box in known))
    benefit = f"the first tiles of {names} are fetched into L2 while the previous kernel ends"
    if not context.decide("weights_first", loc, benefit, obstacle):
        return producer
    prefetches = rebound(_first_ring(marked, set(known)))
    if not awaits_at_start:
        return *prefetches, *producer
    return DependentLaunch("trigger", loc=loc), *prefetches, DependentLaunch("wait", loc=loc), *producer


def _first_ring(producer: Block, boxes: Set[Stmt]) -> Block:
    """What leads to the boxes: the first `stages` iterations of a pipelined loop, and the first of any other."""

    def has_box(stmt: Stmt) -> bool:
        return not boxes.isdisjoint(walk([stmt]))

    def up_to_last_box(block: Block) -> Block:
        last = max((at for at, stmt in enumerate(block) if has_box(stmt)), default=-1)
        return tuple(map(shortened, block[: last + 1]))

    def shortened(stmt: Stmt) -> Stmt:
        if not has_box(stmt):
            return stmt
        if isinstance(stmt, For) and stmt.stages:
            return replace(stmt, extent=op("min", stmt.extent, stmt.stages), stages=0)
        if isinstance(stmt, Forever):
            stmt = For(Var.counter("once", 1), as_expr(1), stmt.body, loc=stmt.loc)
        elif isinstance(stmt, For):
            stmt = replace(stmt, extent=op("min", stmt.extent, 1))
        return stmt.map_blocks(up_to_last_box)

    return backward_slice(up_to_last_box(producer), boxes.__contains__)


def _reads_tensors(block: Block) -> bool:
    return any(buffer.scope != "local" for buffer in read(block))
