"""Finds a kernel's main loop, and says whether several blocks may each take a part of its iterations.

That is legal if the iterations hand nothing to each other but sums, and nothing is stored to a tensor until the loop is
over. The sums may be those of an online softmax, which are kept relative to a running maximum.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from tilec.analysis.liveness import is_set_afresh
from tilec.hardware.targets import Feature
from tilec.ir.buffer import Buffer
from tilec.ir.context import Context
from tilec.ir.expr import FALSE, eq, is_op
from tilec.ir.program import Kernel
from tilec.ir.stmt import (
    LOOPS,
    Block,
    For,
    Gemm,
    Jump,
    Parallel,
    Reduce,
    Stmt,
    Store,
    accesses,
    cleared,
    read,
    touched,
    walk,
    walk_paths,
    written,
)
from tilec.passes.splitting.softmax import Softmax, online_softmax
from tilec.passes.thread_counts import ignores_threads


@dataclass(frozen=True)
class Reduction:
    """A kernel's body around its main loop."""

    before: Block
    loop: For
    after: Block
    sums: tuple[Buffer, ...]
    softmax: Softmax | None

    @property
    def results(self) -> tuple[Buffer, ...]:
        """What each part of the loop hands over."""
        return (self.softmax.peak, *self.sums) if self.softmax else self.sums


def find_reduction(kernel: Kernel) -> Reduction | None:
    """The first loop of GEMMs, or else the first loop that sums."""
    loops = [stmt for stmt in kernel.body if isinstance(stmt, For)]
    candidates = [loop for loop in loops if gemms_in([loop])] or [loop for loop in loops if _plain_sums(loop)]
    if not candidates:
        return None
    at = kernel.body.index(candidates[0])
    before, loop = _with_clears_ahead(kernel.body[:at], candidates[0])
    sums = _plain_sums(loop)
    softmax = online_softmax(loop, _carried(loop, sums))
    return Reduction(before, loop, kernel.body[at + 1 :], (*sums, *(softmax.factors if softmax else ())), softmax)


def gemms_in(block: Iterable[Stmt]) -> list[Gemm]:
    return [stmt for stmt in walk(block) if isinstance(stmt, Gemm)]


def _with_clears_ahead(before: Block, loop: For) -> tuple[Block, For]:
    """`clear_accum=k == 0` as a clear before the loop. `fold_clears` then does the same for each part's first step."""
    for gemm in loop.body:
        if isinstance(gemm, Gemm) and gemm.clear == eq(loop.var, 0) and loop.extent.lo > 0:
            acc = gemm.c.buffer
            if gemm.c == acc.whole() and acc not in touched(loop.body[: loop.body.index(gemm)]):
                body = tuple(replace(gemm, clear=FALSE) if stmt is gemm else stmt for stmt in loop.body)
                before, loop = (*before, cleared(acc, gemm.loc)), replace(loop, body=body)
    return before, loop


def _plain_sums(loop: For) -> list[Buffer]:
    """The fragments that the loop only adds to."""

    def is_sum(total: Buffer) -> bool:
        users = (stmt for stmt in walk(loop.body) if any(access.buffer.root is total for access in stmt.accesses()))
        return all(_only_adds(stmt, total) for stmt in users)

    return [x for x in touched(loop.body) if x.scope == "fragment" and x.dtype.bits >= 16 and is_sum(x)]


def _only_adds(stmt: Stmt, total: Buffer) -> bool:
    reads = sum(access.buffer.root is total and access.mode == "read" for access in stmt.accesses())
    match stmt:
        case Gemm(clear=clear):
            return stmt.c.buffer is total and clear == FALSE and reads == 1
        case Reduce(kind="sum" | "abssum", clear=False):
            return stmt.dst.buffer is total and reads == 1
        case Store(place=place, value=value):
            return place.buffer is total and is_op(value, "add") and place in value.args and reads == 1
    return False


def _carried(loop: For, but: Iterable[Buffer]) -> list[Buffer]:
    """What one iteration may hand to the next."""
    changed = written(loop.body).difference(but)
    return [x for x in touched(loop.body) if x in changed and (x.scope == "global" or not is_set_afresh(x, loop.body))]


def split_obstacle(reduction: Reduction, context: Context) -> str | None:
    return _kernel_obstacle(context) or _loop_obstacle(reduction) or _epilogue_obstacle(reduction.after, context)


def _kernel_obstacle(context: Context) -> str | None:
    kernel = context.kernel
    if not context.target.has(Feature.TMA):
        return f"{context.target} has no clusters"
    if context.options.max_sms:
        return "max_sms asks for persistent blocks"
    is_by_hand = not context.options.insert_barriers or kernel.orders_outside or math.prod(kernel.cluster) > 1
    if is_by_hand or not ignores_threads(kernel):
        return "the program synchronises by hand, or gives its threads work of their own"
    if jump := next((stmt for stmt in walk(kernel.body) if isinstance(stmt, Jump)), None):
        return f"line {jump.loc.line} jumps"
    return None


def _loop_obstacle(reduction: Reduction) -> str | None:
    loop, results = reduction.loop, reduction.results
    for stmt in walk((*reduction.before, loop)):
        if any(access.buffer.scope == "global" and access.mode != "read" for access in stmt.accesses()):
            return f"line {stmt.loc.line} stores to a tensor before the loop is over"
    if carried := _carried(loop, results):
        return f"one iteration may hand `{carried[0].name}` to the next, and only sums or a softmax can be split"
    for buffer in (x for x in touched(loop.body) if x in written(loop.body) and x not in results):
        if buffer in read(reduction.after) and not is_set_afresh(buffer, reduction.after):
            return f"what the last iteration leaves in `{buffer.name}` is read after the loop"
    if unset := next((result for result in results if not is_set_afresh(result, reduction.before)), None):
        return f"`{unset.name}` is not set as a whole before the loop; clear it there"
    return None if results else "the loop sums nothing"


def _epilogue_obstacle(after: Block, context: Context) -> str | None:
    """The cluster's barrier also waits for the added warps to exit, so those may not wait for the epilogue."""
    if gemms := gemms_in(after):
        return f"the GEMM of line {gemms[0].loc.line} follows the loop"
    kernel = context.kernel
    if context.target.has(Feature.TCGEN05):  # whose producer stays until the operands' tiles are released
        for tile in touched(gemms_in(kernel.body)):
            if tile.scope == "shared" and tile in touched(after):
                return f"the operand `{tile.name}` is still in use after the loop"
    for stmt, parents in walk_paths(after):
        if isinstance(stmt, Parallel) and any(buffer.scope == "global" for buffer in read([stmt])):
            for tile in (buffer for buffer in written([stmt]) if buffer.scope == "shared"):
                fills = sum(access.buffer.root is tile and access.mode != "read" for access in accesses(kernel.body))
                if fills > 1 or any(isinstance(parent, LOOPS) for parent in parents):
                    return f"line {stmt.loc.line} loads `{tile.name}` again after the loop; use another tile there"
    return None
