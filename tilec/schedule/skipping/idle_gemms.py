"""Lets a warpgroup skip its wgmmas when a bound on the rows that are stored leaves out all of its own.

Legal if the result of every wgmma goes nowhere but, row for row, into that store, and the bound is known before them.
All are skipped or none, since a wait counts the wgmmas that follow the one it is for.
"""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import Any

from tilec.hardware.mma import WGMMA_M
from tilec.hardware.targets import WARPGROUP
from tilec.ir.context import Context
from tilec.ir.expr import TRUE, Expr, cast
from tilec.ir.scheduled import warp_uniform
from tilec.ir.stmt import Block, Gemm, Parallel, Stmt, guarded, transform, walk


@dataclass(frozen=True, eq=False)
class _GemmIf(Gemm):
    """Counts as a GEMM until the waits are placed."""

    is_wanted: Expr = TRUE


def idle_gemms(sink: Parallel, keeps: Expr, body: Block, context: Context) -> dict[Stmt, list[Stmt]]:
    """`sink` stores the rows for which `keeps` holds, and those are its first."""
    statements, (row, _) = list(walk(body)), sink.vars
    gemms = [stmt for stmt in statements if stmt.queue == "gemm"]
    if not gemms or not all(isinstance(gemm, Gemm) and _only_feeds(gemm, sink, statements, context) for gemm in gemms):
        return {}
    later = {var for stmt in statements[statements.index(gemms[0]) :] for var in stmt.binds}
    if not later.isdisjoint(keeps.variables - {row}):
        return {}
    context.remarks.applied("idle groups", gemms[0].loc, "a warpgroup skips its GEMMs when none of its rows is stored")
    wanted = keeps.substitute({row: cast(warp_uniform(context.kernel.thread // WARPGROUP) * WGMMA_M, row.dtype)})
    return {gemm: [_GemmIf(**_fields_of(gemm), is_wanted=wanted)] for gemm in gemms}


def _only_feeds(gemm: Gemm, sink: Parallel, statements: list[Stmt], context: Context) -> bool:
    acc, groups = gemm.c.buffer, context.kernel.threads // WARPGROUP
    if gemm.by_hand or gemm.transpose_c or not gemm.plan or not gemm.c.is_whole or gemm.a.buffer.scope != "shared":
        return False
    if groups < 2 or gemm.plan.warps_n > 1 or not gemm.mnk[0] == groups * WGMMA_M == sink.shape[0]:
        return False
    inside = set(walk([sink]))
    others = (stmt for stmt in statements if stmt is not gemm and stmt not in inside)
    if any(x.buffer.root is acc and x.mode != "write" for stmt in others for x in stmt.accesses()):
        return False
    elements = [element for stmt in inside for element in stmt.elements() if element.buffer.root is acc]
    return bool(elements) and all(element.buffer is acc and element.args == sink.vars for element in elements)


def _fields_of(gemm: Stmt) -> dict[str, Any]:
    return {field.name: getattr(gemm, field.name) for field in fields(Gemm)}


def skip_idle_gemms(body: Block, context: Context) -> Block:
    def rule(stmt: Stmt) -> Block:
        if not isinstance(stmt, _GemmIf):
            return (stmt,)
        return guarded(stmt.is_wanted, [Gemm(**_fields_of(stmt))], stmt.loc)

    return transform(body, rule)
