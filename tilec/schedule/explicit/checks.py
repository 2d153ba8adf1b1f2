"""Checks the statements with which a program schedules itself, and completes them.

>>> from tests.passes import show
>>> show("resolve_explicit", '''
... for k in T.serial(8):
...     T.wgmma_gemm(a, b, acc, clear_accum=True)
... T.wait_wgmma(0)
... ''')
  for k in range(8):
+   WaitGroups('gemm', 0, completed=(read(a), read(b), write(acc)))
+   WgmmaFence()
    wgmma acc = a @ b
- WaitGroups('gemm', 0)
+ WaitGroups('gemm', 0, completed=(read(a), read(b), write(acc)))
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from tilec.analysis.by_hand import has_cluster, is_own_schedule, without_finished_gemms
from tilec.errors import ProgramError
from tilec.hardware.registers import RegisterPlan
from tilec.hardware.targets import TARGETS, WARPGROUP, Feature
from tilec.ir import explicit as ir
from tilec.ir.buffer import Buffer, Region
from tilec.ir.context import Context, Threads
from tilec.ir.expr import Load
from tilec.ir.scheduled import ProxyFence
from tilec.ir.stmt import (
    Block,
    For,
    Parallel,
    Stmt,
    transform,
    walk,
)
from tilec.ir.tmem import Tcgen05Atom
from tilec.schedule.explicit.budgets import check_budgets, demanded_registers
from tilec.schedule.explicit.epilogues import mark_epilogue
from tilec.schedule.explicit.waits import complete_own_waits
from tilec.schedule.ptxas.accumulators import pin_own_accumulators
from tilec.schedule.ptxas.own_wgmmas import guard_own_wgmmas
from tilec.selection.copies import cp_async_obstacle
from tilec.selection.tma_copies import tensor_copy_of


@dataclass(frozen=True, slots=True)
class Demands:
    """What the program's own statements ask of its launch."""

    registers: RegisterPlan | None = None
    dependent_launch: bool = False
    cooperative: bool = False


def resolve_explicit(body: Block, context: Context) -> Block:
    if has_cluster(context) and not context.target.has(Feature.TMA):
        raise _lacking("clusters", Feature.TMA, None, context)
    for stmt, _, threads in context.walk(body):
        if (needs := _feature_of(stmt)) and not context.target.has(needs[1]):
            raise _lacking(*needs, stmt, context)
        _check(stmt, threads, context)
    if not any(map(is_own_schedule, walk(body))):
        return body
    for step in (
        _with_traced_descriptors, _without_prefetch, guard_own_wgmmas, pin_own_accumulators, _across_blocks,
        check_budgets, complete_own_waits, mark_epilogue,
    ):  # fmt: skip
        body = step(body, context)
    return body


def demands_of(body: Block, context: Context) -> Demands:
    statements = list(walk(body))
    return Demands(
        demanded_registers(body, context),
        any(isinstance(stmt, ir.DependentLaunch) and stmt.kind == "wait" for stmt in statements),
        any(isinstance(stmt, ir.GridBarrier) for stmt in statements),
    )


def _feature_of(stmt: Stmt) -> tuple[str, Feature] | None:
    match stmt:
        case (
            ir.WgmmaAtom()
            | ir.WgmmaFence()
            | ir.SetDescriptor(reader="wgmma")
            | ir.CommitGroup(on="gemm")
            | ir.WaitGroups(on="gemm")
        ):
            return "wgmma", Feature.WGMMA
        case ir.TmaCopy() | ir.WaitGroups(on="tma_store") | ProxyFence():
            return "TMA", Feature.TMA
        case ir.MbarrierOp(kind="expect" | "arrive_expect"):
            return "mbarriers that count bytes", Feature.TMA
        case ir.ClusterBarrier() | ir.RemoteCopy():
            return "clusters", Feature.TMA
        case ir.MbarrierOp() if stmt.rank is not None:
            return "clusters", Feature.TMA
        case ir.DependentLaunch():
            return "dependent launch", Feature.TMA
        case ir.RegisterBudget():
            return "register budgets", Feature.TMA
        case ir.MmaAtom():
            return f"mma.sync on {stmt.a.buffer.dtype}", stmt.atom.needs
    return None


def _lacking(what: str, feature: Feature, stmt: Stmt | None, context: Context) -> ProgramError:
    others = ", ".join(name for name, target in TARGETS.items() if target.has(feature))
    return ProgramError(
        f"{context.target} has no {what}",
        (stmt or context.kernel).loc,
        f"Build for {others}; or use T.copy and T.gemm, which suit every target.",
    )


def _check(stmt: Stmt, threads: Threads, context: Context) -> None:
    match stmt:
        case ir.TmaCopy():
            tensor_copy_of(stmt, context)
        case Parallel(by_hand=True) if obstacle := cp_async_obstacle(stmt, context):
            context.remarks.slow("cp.async", stmt.loc, f"this copy is not asynchronous: {obstacle}")
        case ir.CpAsync():
            layout = context.tiles[stmt.dst.buffer.root]
            if layout.formula is not None and layout.run * layout.itemsize < stmt.nbytes:
                raise ProgramError(
                    f"the layout of `{stmt.dst.buffer.name}` does not keep {stmt.nbytes} bytes together", stmt.loc
                )
        case ir.SetDescriptor(is_raw=False) if context.tiles[stmt.tile.buffer].panel != stmt.panel:
            tile = stmt.tile.buffer
            raise ProgramError(
                f"this descriptor is for {stmt.panel}-byte panels, but `{tile.name}` has {context.tiles[tile]}",
                stmt.loc,
                "Give the emitter and T.annotate_layout the same layout.",
            )
        case ir.WgmmaAtom() | ir.WgmmaFence() if not threads.are_whole(WARPGROUP):
            raise ProgramError(f"wgmma needs whole warpgroups of {WARPGROUP}, but {threads} run this line", stmt.loc)
        case ir.MmaAtom() | ir.MoveAtoms() if not threads.are_whole():
            raise ProgramError(f"an atom needs whole warps, but {threads} run this line", stmt.loc)
        case ir.Semaphore() if threads != context.block:
            raise ProgramError(f"a semaphore is the whole block's, but only {threads} run this line", stmt.loc)
        case ir.GridBarrier() if threads != context.block:
            raise ProgramError(f"every thread must reach T.sync_grid, but only {threads} run this line", stmt.loc)


def _with_traced_descriptors(body: Block, context: Context) -> Block:
    """An atom reads whatever its descriptors are ever pointed at."""
    tiles: dict[Buffer, dict[Region, None]] = {}
    for stmt in walk(body):
        if isinstance(stmt, ir.SetDescriptor):
            tile = stmt.tile.buffer.root
            tiles.setdefault(stmt.place.buffer, {})[tile.whole()] = None
            layout = context.tiles[tile]
            context.tiles[tile] = replace(layout, aligned_to=max(layout.aligned_to, 8 * stmt.panel))

    def rule(stmt: Stmt) -> Block:
        if not isinstance(stmt, ir.WgmmaAtom | Tcgen05Atom):
            return (stmt,)
        descriptors = [operand.buffer for operand in (stmt.a, stmt.b) if isinstance(operand, Load)]
        return (replace(stmt, tiles=tuple(tile for descriptor in descriptors for tile in tiles.get(descriptor, ()))),)

    return transform(body, rule)


def _without_prefetch(body: Block, context: Context) -> Block:
    """No copy may move across the program's own synchronisation, or share the count of its cp.async groups."""
    counts_groups = any(stmt.by_hand and stmt.queue == "cp_async" for stmt in walk(body))

    def rule(loop: Stmt) -> Block:
        if not isinstance(loop, For) or not loop.stages:
            return (loop,)
        if not counts_groups and not any(map(is_own_schedule, walk(without_finished_gemms(loop.body)))):
            return (loop,)
        context.remarks.declined("prefetch", loop.loc, "the program schedules this loop by hand")
        return (replace(loop, stages=0),)

    return transform(body, rule)


def _across_blocks(body: Block, context: Context) -> Block:
    """A block's shared memory must outlive the others' use of it."""
    stores = any(isinstance(stmt, ir.RemoteCopy) for stmt in walk(body))
    if stores:
        body = transform(body, lambda s: [replace(s, cluster_scope=True) if isinstance(s, ir.MbarrierOp) else s])
    reaches_out = stores or any(
        (isinstance(stmt, ir.MbarrierOp) and stmt.rank is not None)
        or (isinstance(stmt, ir.TmaCopy) and stmt.multicast is not None)
        for stmt in walk(body)
    )
    if not reaches_out or (isinstance(body[-1], ir.ClusterBarrier) and body[-1].kind == "sync"):
        return body
    return *body, ir.ClusterBarrier("sync", loc=context.kernel.loc)
