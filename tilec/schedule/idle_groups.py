"""Lets a warpgroup skip its wgmmas when a bound on the rows that are stored leaves out all of its own.

Legal if the GEMM's result goes nowhere but, row for row, into that store, and the bound is known before the GEMM.
"""

from __future__ import annotations

from dataclasses import dataclass, fields

from tilec.hardware.mma import WGMMA_M
from tilec.hardware.targets import WARPGROUP
from tilec.ir.context import Context
from tilec.ir.expr import TRUE, Expr, cast
from tilec.ir.scheduled import warp_uniform
from tilec.ir.stmt import Block, Gemm, Parallel, Stmt, guarded, read, transform, walk


@dataclass(frozen=True, eq=False)
class _GemmIf(Gemm):
    """Counts as a GEMM until the waits are placed, which are right whether it runs or not."""

    is_wanted: Expr = TRUE


def idle_gemms(sink: Parallel, keeps: Expr, body: Block, context: Context) -> dict[Stmt, list[Stmt]]:
    """`sink` stores the rows for which `keeps` holds, and those are its first."""
    statements, groups, changed = list(walk(body)), context.kernel.threads // WARPGROUP, {}
    inside = set(walk([sink]))
    for at, gemm in enumerate(statements):
        if not isinstance(gemm, Gemm) or not gemm.queue or gemm.by_hand or gemm.transpose_c or not gemm.plan:
            continue
        acc = gemm.c.buffer
        is_by_rows = groups > 1 and gemm.plan.warps_n == 1 and gemm.mnk[0] == groups * WGMMA_M == sink.shape[0]
        if not is_by_rows or not gemm.c.is_whole or gemm.a.buffer.scope != "shared" or acc not in read([sink]):
            continue
        others = (stmt for stmt in statements if stmt is not gemm and stmt not in inside)
        is_private = not any(x.buffer.root is acc and x.mode != "write" for stmt in others for x in stmt.accesses())
        elements = (element for stmt in inside for element in stmt.elements() if element.buffer.root is acc)
        later = {var for stmt in statements[at:] for var in stmt.binds} - {sink.vars[0]}
        if is_private and all(x.buffer[sink.vars] == x for x in elements) and later.isdisjoint(keeps.variables):
            first_row = warp_uniform(context.kernel.thread // WARPGROUP) * WGMMA_M
            is_wanted = keeps.substitute({sink.vars[0]: cast(first_row, sink.vars[0].dtype)})
            changed[gemm] = [_GemmIf(**{f.name: getattr(gemm, f.name) for f in fields(gemm)}, is_wanted=is_wanted)]
            context.remarks.applied("idle groups", gemm.loc, "a warpgroup skips this when none of its rows is stored")
    return changed


def skip_idle_gemms(body: Block, context: Context) -> Block:
    def rule(stmt: Stmt) -> Block:
        if not isinstance(stmt, _GemmIf):
            return (stmt,)
        return guarded(stmt.is_wanted, [Gemm(**{f.name: getattr(stmt, f.name) for f in fields(Gemm)})], stmt.loc)

    return transform(body, rule)
