"""Unrolls a long loop that only reads global memory into a thread's registers, so that more loads are in flight.

Left to itself, nvcc unrolls such a loop by four, and then ptxas spreads the loads out to stay within 32 registers.
Unrolling changes no order, so it is always legal.

>>> from tests.passes import show_cuda
>>> show_cuda("unroll_loads", '''
... total = T.alloc_var("float32")
... for k in T.serial(64):
...     total += C[k, tx]
... D[0, tx] = total
... ''')  # doctest: +ELLIPSIS
- ... __launch_bounds__(128) ...
+ ... __launch_bounds__(128, 1) ...
"""

from __future__ import annotations

import math
from dataclasses import replace

from tilec.analysis.slicing import escapes
from tilec.ir.context import Context
from tilec.ir.stmt import Block, Extern, For, Gemm, If, Let, Stmt, Store, transform, walk, walk_paths, written

FACTOR = 8
LEAST_ITERATIONS = 2 * FACTOR
MOST_BYTES = 32  # that an iteration loads, which makes 64 registers in flight


def unroll_loads(body: Block, context: Context) -> Block:
    """A kernel with a GEMM has no registers to spare for this."""

    def rule(stmt: Stmt) -> Block:
        if isinstance(stmt, For) and _streams_in(stmt):
            benefit = f"the loop is unrolled by {FACTOR}, and its loads start together"
            if context.decide("unroll_loads", stmt.loc, benefit):
                return (replace(stmt, unroll_factor=FACTOR),)
        return (stmt,)

    return body if any(isinstance(stmt, Gemm) for stmt in walk(body)) else transform(body, rule)


def _streams_in(loop: For) -> bool:
    if loop.kind != "serial" or loop.unroll_factor or loop.extent.hi < LEAST_ITERATIONS or escapes(loop.body):
        return False
    is_plain = all(isinstance(stmt, Let | Store | If | For | Extern) for stmt in walk(loop.body))
    is_private = all(buffer.scope == "local" for buffer in written(loop.body))
    return is_plain and is_private and 0 < _loaded_bytes(loop.body) <= MOST_BYTES


def _loaded_bytes(body: Block) -> float:
    return sum(
        access.buffer.dtype.bytes * math.prod(parent.extent.hi for parent in parents if isinstance(parent, For))
        for stmt, parents in walk_paths(body)
        for access in stmt.accesses()
        if access.buffer.scope == "global"
    )
